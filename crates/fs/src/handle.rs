//! How a client names a file. A handle holds no path and no node, so it outlives renames, restarts and failovers.

use crate::limits::INODE_NUMBER_END;

const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle {
    pub share: u64,
    pub shard: u64,
    /// 0 for the live file system.
    pub snapshot: u64,
    pub inode: u64,
}

impl Handle {
    pub const BYTES: usize = 32;

    /// The version byte, seven bytes of inode number, then share, shard and snapshot; all big-endian.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let words = [u64::from(VERSION) * INODE_NUMBER_END + self.inode, self.share, self.shard, self.snapshot];
        let mut bytes = [0; Self::BYTES];
        bytes.copy_from_slice(words.map(u64::to_be_bytes).as_flattened());
        bytes
    }

    /// `None` if this release cannot have made it.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[first, share, shard, snapshot], []) = bytes.as_chunks::<8>() else { return None };
        let [inode, share, shard, snapshot] = [first, share, shard, snapshot].map(u64::from_be_bytes);
        (first[0] == VERSION).then_some(Self { share, shard, snapshot, inode: inode % INODE_NUMBER_END })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_handles_of_this_version_decode() {
        let handle = Handle { share: u64::MAX, shard: 2, snapshot: 3, inode: INODE_NUMBER_END - 1 };
        let mut bytes = handle.encode();
        assert_eq!(Handle::decode(&bytes), Some(handle));
        assert_eq!(Handle::decode(&bytes[..24]), None);
        assert_eq!(Handle::decode(&[&bytes[..], &[0]].concat()), None);
        bytes[0] += 1;
        assert_eq!(Handle::decode(&bytes), None);
    }
}
