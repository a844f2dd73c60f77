//! INQUIRY: what the device is, what it is called, and its limits. The answers are the same through every node.

use bytes::BufMut;
use weft_volume::{COMPARED_BYTES_MAX, Description, PHYSICAL_SECTOR_BYTES, PIECE_BYTES, SECTOR_BYTES};

use super::Sense;
use crate::limits::{SAME_BYTES_MAX, TRANSFER_BYTES_MAX, UNMAP_RANGES_MAX};
use crate::target_name;

const VENDOR: &[u8; 8] = b"WEFT    ";
const PRODUCT: &[u8; 16] = b"Volume          ";
/// Of what the device does, and so not the release's number, which may differ between two paths.
const REVISION: &[u8; 4] = b"0001";
/// SAM-5, iSCSI, SPC-4 and SBC-3.
const STANDARDS: [u16; 4] = [0x00a0, 0x0960, 0x0460, 0x04c0];
const STANDARD_BYTES: usize = 96;
/// Of the pages with limits and with characteristics, without their header.
const BLOCK_PAGE_BYTES: usize = 60;
/// NAA 6, and a company id from the range that is administered locally. The serial number gives the other 100 bits.
const NAA_PREFIX: u128 = 0x602_5746;

const DISK: u8 = 0x00;
const NO_DEVICE: u8 = 0x7f;

/// `volume` is `None` for a logical unit that does not exist.
pub fn report(cdb: &[u8; 16], volume: Option<&Description>) -> Result<Vec<u8>, Sense> {
    let page = match (cdb[1] == 1, cdb[2], volume) {
        (false, 0, _) => return Ok(standard(volume.map_or(NO_DEVICE, |_| DISK))),
        (true, _, None) => return Err(Sense::NO_SUCH_UNIT),
        (true, 0x00, _) => vec![0x00, 0x80, 0x83, 0xb0, 0xb1, 0xb2],
        (true, 0x80, Some(volume)) => serial_number(volume),
        (true, 0x83, Some(volume)) => identification(volume),
        (true, 0xb0, _) => limits(),
        // It does not rotate.
        (true, 0xb1, _) => padded(vec![0, 1], BLOCK_PAGE_BYTES),
        // UNMAP and both kinds of WRITE SAME make holes, which read as zeros, in a thin volume.
        (true, 0xb2, _) => vec![0, 0xe4, 0x02, 0],
        _ => return Err(Sense::INVALID_FIELD_IN_CDB),
    };
    Ok([&[DISK, cdb[2]][..], &(page.len() as u16).to_be_bytes(), &page].concat())
}

fn padded(mut bytes: Vec<u8>, length: usize) -> Vec<u8> {
    bytes.resize(length, 0);
    bytes
}

fn standard(device: u8) -> Vec<u8> {
    // SPC-4, hierarchical unit numbers, several ports, and a queue.
    let header = [device, 0, 0x06, 0x12, STANDARD_BYTES as u8 - 5, 0, 0x10, 0x02];
    let standards = STANDARDS.map(u16::to_be_bytes);
    padded([&header[..], VENDOR, PRODUCT, REVISION, &[0; 22], standards.as_flattened()].concat(), STANDARD_BYTES)
}

fn serial_number(volume: &Description) -> Vec<u8> {
    format!("{:032x}", volume.serial).into()
}

fn identification(volume: &Description) -> Vec<u8> {
    let naa = NAA_PREFIX << 100 | volume.serial & ((1 << 100) - 1);
    // Each has its protocol and encoding, and then what it names and how.
    let designators = [
        ([0x01, 0x03], naa.to_be_bytes().into()),
        ([0x02, 0x01], [VENDOR, &serial_number(volume)[..]].concat()),
        ([0x53, 0xa8], super::terminated(&target_name(volume))),
    ];
    designators.into_iter().flat_map(|(kind, name)| [&kind[..], &[0, name.len() as u8], &name].concat()).collect()
}

fn limits() -> Vec<u8> {
    let sectors = |bytes: u32| bytes / SECTOR_BYTES;
    // A WRITE SAME must name its length.
    let mut page = vec![0x01, sectors(COMPARED_BYTES_MAX) as u8];
    page.put_u16(sectors(PHYSICAL_SECTOR_BYTES) as u16);
    // The longest and the best transfer, and no limit on a prefetch.
    [TRANSFER_BYTES_MAX, PIECE_BYTES, 0].into_iter().for_each(|bytes| page.put_u32(sectors(bytes)));
    // An UNMAP's sectors, ranges and granularity, which is aligned with the first sector.
    [u32::MAX, UNMAP_RANGES_MAX as u32, sectors(PHYSICAL_SECTOR_BYTES), 1 << 31]
        .into_iter()
        .for_each(|it| page.put_u32(it));
    page.put_u64(sectors(SAME_BYTES_MAX).into());
    padded(page, BLOCK_PAGE_BYTES)
}
