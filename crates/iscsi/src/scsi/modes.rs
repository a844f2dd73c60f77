//! MODE SENSE. No mode can be changed.

use weft_volume::SECTOR_BYTES;

use super::Sense;

const ALL_PAGES: u8 = 0x3f;
const CHANGEABLE: u8 = 1;
const SAVED: u8 = 3;
/// DPO and FUA are understood. Neither has anything to do, since every write is durable.
const DEVICE_FLAGS: u8 = 0x10;

/// Each page's code and contents.
const PAGES: [(u8, &[u8]); 4] = [
    // Error recovery: bad places are replaced on reads and writes.
    (0x01, &[0xc0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
    // Caching: of reads only.
    (0x08, &[0; 18]),
    // Control: a task set for each session, fixed sense data, commands in any order, and no limit on being busy.
    (0x0a, &[0x20, 0x10, 0, 0, 0, 0, 0xff, 0xff, 0, 0]),
    // Informational exceptions: none are reported.
    (0x1c, &[0x08, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
];

pub fn report(cdb: &[u8; 16], size_bytes: u64) -> Result<Vec<u8>, Sense> {
    let (control, wanted, mut pages) = (cdb[2] >> 6, cdb[2] & ALL_PAGES, Vec::new());
    for (code, page) in PAGES.into_iter().filter(|(code, _)| wanted == ALL_PAGES || wanted == *code) {
        pages.extend([code, page.len() as u8]);
        pages.extend(page.iter().map(|&byte| if control == CHANGEABLE { 0 } else { byte }));
    }
    if control == SAVED {
        return Err(Sense::SAVING_NOT_SUPPORTED);
    } else if pages.is_empty() || !matches!(cdb[3], 0 | 0xff) {
        return Err(Sense::INVALID_FIELD_IN_CDB);
    }
    let (sectors, is_long) = (size_bytes / u64::from(SECTOR_BYTES), cdb[1] == 0x10);
    let descriptor = match cdb[1] {
        0 => [u32::try_from(sectors).unwrap_or(u32::MAX), SECTOR_BYTES].map(u32::to_be_bytes).concat(),
        _ if is_long => [sectors, SECTOR_BYTES.into()].map(u64::to_be_bytes).concat(),
        _ => Vec::new(),
    };
    let (descriptor_bytes, body_bytes) = (descriptor.len() as u8, (descriptor.len() + pages.len()) as u8);
    let header = match cdb[0] {
        0x1a => vec![3 + body_bytes, 0, DEVICE_FLAGS, descriptor_bytes],
        _ => vec![0, 6 + body_bytes, 0, DEVICE_FLAGS, is_long.into(), 0, 0, descriptor_bytes],
    };
    Ok([header, descriptor, pages].concat())
}
