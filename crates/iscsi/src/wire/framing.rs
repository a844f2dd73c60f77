//! What surrounds a header: further header segments, the data segment, its padding, and a CRC32C after each part.

use crc_fast::{CrcAlgorithm, Digest, crc32_iscsi};

use super::{HEADER_BYTES, Header};

pub const DIGEST_BYTES: usize = 4;

/// Which digests a connection has agreed on. There are none during the login.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digests {
    pub header: bool,
    pub data: bool,
}

/// The three parts of a PDU, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lengths {
    /// All header segments and their digest.
    pub head_bytes: usize,
    pub data_bytes: usize,
    /// The data's padding and digest.
    pub tail_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a header has a wrong digest")]
    HeaderDigest,
    #[error("a data segment has a wrong digest")]
    DataDigest,
}

impl Lengths {
    pub fn total_bytes(&self) -> usize {
        self.head_bytes + self.data_bytes + self.tail_bytes
    }
}

/// The zeros that follow so much data.
pub fn padding(data_bytes: usize) -> &'static [u8] {
    &[0; 3][..data_bytes.wrapping_neg() % 4]
}

impl Digests {
    /// What the header claims. It is not proven before [`Self::check_head`].
    pub fn lengths(self, header: &[u8; HEADER_BYTES]) -> Lengths {
        let data_bytes = u32::from_be_bytes([0, header[5], header[6], header[7]]) as usize;
        Lengths {
            head_bytes: HEADER_BYTES + 4 * usize::from(header[4]) + DIGEST_BYTES * usize::from(self.header),
            data_bytes,
            tail_bytes: padding(data_bytes).len() + DIGEST_BYTES * usize::from(self.data && data_bytes > 0),
        }
    }

    pub fn check_head(self, head: &[u8]) -> Result<(), Malformed> {
        let is_sound = |(covered, digest): (&[u8], &[u8; DIGEST_BYTES])| crc32_iscsi(covered).to_le_bytes() == *digest;
        if !self.header || head.split_last_chunk().is_some_and(is_sound) {
            Ok(())
        } else {
            Err(Malformed::HeaderDigest)
        }
    }

    pub fn check_data(self, data: &[u8], tail: &[u8]) -> Result<(), Malformed> {
        let is_sound = |(padding, digest): (&[u8], &[u8; DIGEST_BYTES])| checksum([data, padding]) == *digest;
        match !self.data || data.is_empty() || tail.split_last_chunk().is_some_and(is_sound) {
            true => Ok(()),
            false => Err(Malformed::DataDigest),
        }
    }

    /// Gives `put` what stands before the data.
    pub fn put_head(self, header: &Header, data_bytes: usize, mut put: impl FnMut(&[u8])) {
        let encoded = header.encode(data_bytes);
        put(&encoded);
        if self.header {
            put(&crc32_iscsi(&encoded).to_le_bytes());
        }
    }

    /// Gives `put` what follows the data, which may be in several pieces.
    pub fn put_tail(self, data: &[impl AsRef<[u8]>], mut put: impl FnMut(&[u8])) {
        let data_bytes = data.iter().map(|piece| piece.as_ref().len()).sum();
        put(padding(data_bytes));
        if self.data && data_bytes > 0 {
            put(&checksum(data.iter().map(AsRef::as_ref).chain([padding(data_bytes)])));
        }
    }

    /// Appends a whole PDU.
    pub fn encode(self, header: impl Into<Header>, data: &[u8], out: &mut Vec<u8>) {
        self.put_head(&header.into(), data.len(), |bytes| out.extend_from_slice(bytes));
        out.extend_from_slice(data);
        self.put_tail(&[data], |bytes| out.extend_from_slice(bytes));
    }
}

fn checksum<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> [u8; DIGEST_BYTES] {
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    pieces.into_iter().for_each(|piece| digest.update(piece));
    (digest.finalize() as u32).to_le_bytes()
}
