//! The bytes of one append: a header, the writer's summary, and the payload, padded to whole sectors.
//!
//! The header's checksum covers the extent's identity and the append's offset, so neither the old contents of a
//! recycled file nor a payload that imitates an append can pass as one.

use bytes::{Buf, BufMut, Bytes};
use weft_disk::{Buffer, SECTOR_BYTES, is_aligned};

use crate::ExtentId;

/// Summary and payload together. Far above what the shard sends; it bounds the memory that reading one back takes.
pub const APPEND_BYTES_MAX: usize = 48 << 20;

pub(crate) const SECTOR: u32 = SECTOR_BYTES as u32;
const HEADER_BYTES: usize = 32;
const MAGIC: [u8; 6] = *b"WeftAp";
const VERSION: u8 = 1;

/// CRC-32C, the checksum of everything that Weft stores in extents.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Written for the stream's user.
    Content = 1,
    /// Empty. It carries the acknowledged length when no other append follows.
    Confirmation = 2,
    /// Empty. The extent ends where this begins.
    Seal = 3,
}

/// What an append's checksum is bound to.
#[derive(Clone, Copy)]
pub(crate) struct Site {
    pub extent: ExtentId,
    pub salt: u64,
    pub offset: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub kind: Kind,
    pub summary_bytes: u32,
    pub payload_bytes: u32,
    /// The extent's acknowledged length when this was sent.
    pub acknowledged: u32,
    summary_checksum: u32,
    payload_checksum: u32,
}

impl Header {
    /// `None` unless `sector` begins an append that was written at `site`.
    pub fn parse(sector: &[u8], site: Site) -> Option<Self> {
        let (fields, mut stored) = sector.get(..HEADER_BYTES)?.split_at(HEADER_BYTES - 4);
        let mut rest = fields.strip_prefix(&MAGIC)?.strip_prefix(&[VERSION])?;
        if stored.get_u32_le() != bound_checksum(fields, site) {
            return None;
        }
        let code = rest.get_u8();
        let header = Self {
            kind: [Kind::Content, Kind::Confirmation, Kind::Seal].into_iter().find(|&kind| kind as u8 == code)?,
            summary_bytes: rest.get_u32_le(),
            payload_bytes: rest.get_u32_le(),
            acknowledged: rest.get_u32_le(),
            summary_checksum: rest.get_u32_le(),
            payload_checksum: rest.get_u32_le(),
        };
        (header.summary_bytes as usize + header.payload_bytes as usize <= APPEND_BYTES_MAX).then_some(header)
    }

    fn encode(&self, site: Site, out: &mut Buffer) {
        out.put_slice(&MAGIC);
        out.put_slice(&[VERSION, self.kind as u8]);
        let Self { summary_bytes, payload_bytes, acknowledged, summary_checksum, payload_checksum, .. } = *self;
        for field in [summary_bytes, payload_bytes, acknowledged, summary_checksum, payload_checksum] {
            out.put_u32_le(field);
        }
        out.put_u32_le(bound_checksum(out, site));
    }

    pub fn summary_end(&self) -> u32 {
        HEADER_BYTES as u32 + self.summary_bytes
    }

    /// A payload of a sector or more starts on a sector, so that it is written without a copy and read without waste.
    pub fn payload_start(&self) -> u32 {
        if self.payload_bytes < SECTOR { self.summary_end() } else { self.summary_end().next_multiple_of(SECTOR) }
    }

    pub fn total_bytes(&self) -> u32 {
        (self.payload_start() + self.payload_bytes).next_multiple_of(SECTOR)
    }

    /// The summary within `append`, if it is intact.
    pub fn summary(&self, append: &Bytes) -> Option<Bytes> {
        let summary = append.get(HEADER_BYTES..self.summary_end() as usize)?;
        (checksum(summary) == self.summary_checksum).then(|| append.slice_ref(summary))
    }

    pub fn has_intact_payload(&self, append: &[u8]) -> bool {
        let payload =
            append.get(self.payload_start() as usize..).and_then(|rest| rest.get(..self.payload_bytes as usize));
        payload.is_some_and(|payload| self.is_of(payload))
    }

    pub fn is_of(&self, payload: &[u8]) -> bool {
        checksum(payload) == self.payload_checksum
    }
}

fn bound_checksum(fields: &[u8], site: Site) -> u32 {
    let mut covered = [0; HEADER_BYTES - 4 + 28];
    let mut out = &mut covered[..];
    out.put_slice(fields);
    for word in [site.extent.shard.0, site.extent.sequence.0, site.salt] {
        out.put_u64_le(word);
    }
    out.put_u32_le(site.offset);
    checksum(&covered)
}

/// An append that has no place yet.
pub(crate) struct Draft<'a> {
    pub header: Header,
    summary: &'a [u8],
    /// In whole aligned sectors, unless it is shorter than one.
    padded_payload: Bytes,
}

impl<'a> Draft<'a> {
    pub fn new(kind: Kind, summary: &'a [u8], chunks: &[Bytes]) -> Self {
        let payload_bytes: usize = chunks.iter().map(Bytes::len).sum();
        assert!(summary.len() + payload_bytes <= APPEND_BYTES_MAX);
        let padded_payload = match chunks {
            _ if payload_bytes < SECTOR_BYTES => chunks.concat().into(),
            [whole] if is_aligned(whole) => whole.clone(),
            _ => {
                let mut buffer = Buffer::with_capacity(payload_bytes);
                chunks.iter().for_each(|chunk| buffer.put_slice(chunk));
                buffer.pad();
                buffer.freeze()
            }
        };
        let header = Header {
            kind,
            summary_bytes: summary.len() as u32,
            payload_bytes: payload_bytes as u32,
            acknowledged: 0,
            summary_checksum: checksum(summary),
            payload_checksum: checksum(&padded_payload[..payload_bytes]),
        };
        Self { header, summary, padded_payload }
    }

    /// The sectors to write at `site`.
    pub fn encode(&self, site: Site, acknowledged: u32) -> Vec<Bytes> {
        let is_packed = self.header.payload_bytes < SECTOR;
        let head_bytes = if is_packed { self.header.total_bytes() } else { self.header.payload_start() };
        let mut head = Buffer::with_capacity(head_bytes as usize);
        Header { acknowledged, ..self.header }.encode(site, &mut head);
        head.put_slice(self.summary);
        if is_packed {
            head.put_slice(&self.padded_payload);
        }
        head.pad();
        if is_packed { vec![head.freeze()] } else { vec![head.freeze(), self.padded_payload.clone()] }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Sequence, ShardId};

    const SITE: Site = Site { extent: ExtentId { shard: ShardId(7), sequence: Sequence(9) }, salt: 11, offset: SECTOR };

    fn stored(payload_bytes: usize) -> Bytes {
        Draft::new(Kind::Content, b"summary", &[vec![5; payload_bytes].into()]).encode(SITE, SECTOR).concat().into()
    }

    fn is_intact(append: &Bytes, site: Site) -> bool {
        Header::parse(append, site)
            .is_some_and(|header| header.summary(append).is_some() && header.has_intact_payload(append))
    }

    #[test]
    fn an_append_of_any_size_reads_back() {
        for payload_bytes in [0, 1, 4057, 4058, 4095, 4096, 4097, 1 << 20] {
            let append = stored(payload_bytes);
            assert!(is_intact(&append, SITE));
            assert_eq!(Header::parse(&append, SITE).unwrap().total_bytes() as usize, append.len());
        }
    }

    #[test]
    fn an_append_does_not_pass_anywhere_else() {
        let extent = ExtentId { sequence: Sequence(10), ..SITE.extent };
        for site in [Site { extent, ..SITE }, Site { salt: 12, ..SITE }, Site { offset: 0, ..SITE }] {
            assert!(!is_intact(&stored(100), site));
        }
    }

    #[test]
    fn every_flipped_bit_is_noticed() {
        for bit in 0..(HEADER_BYTES + 7 + 100) * 8 {
            let mut append = stored(100).to_vec();
            append[bit / 8] ^= 1 << (bit % 8);
            assert!(!is_intact(&append.into(), SITE), "bit {bit}");
        }
    }
}
