//! How a client names a file. A handle holds no path and no node, so it outlives renames, restarts and failovers.

use serde::{Deserialize, Serialize};

use crate::ROOT;
use crate::distributed::numbers::{are_consistent, is_top_level, member_of, top_of};
use crate::limits::INODE_NUMBER_END;

const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Handle {
    /// The id of the share, or of the part of it that holds the inode. It is that shard's id too.
    pub share: u64,
    /// In a distributed share, the top-level directory that the inode is or lies in, or else [`ROOT`]. Otherwise 0.
    pub top: u64,
    /// 0 for the live file system.
    pub snapshot: u64,
    pub inode: u64,
}

impl Handle {
    pub const BYTES: usize = 32;

    /// The version byte, seven bytes of inode number, then share, top and snapshot; all big-endian.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let words = [u64::from(VERSION) * INODE_NUMBER_END + self.inode, self.share, self.top, self.snapshot];
        let mut bytes = [0; Self::BYTES];
        bytes.copy_from_slice(words.map(u64::to_be_bytes).as_flattened());
        bytes
    }

    /// `None` if this release cannot have made it.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[first, share, top, snapshot], []) = bytes.as_chunks::<8>() else { return None };
        let [inode, share, top, snapshot] = [first, share, top, snapshot].map(u64::from_be_bytes);
        let inode = inode % INODE_NUMBER_END;
        let is_sound = first[0] == VERSION && (top == 0 || are_consistent(share, top, inode));
        is_sound.then_some(Self { share, top, snapshot, inode })
    }

    /// The handle of an inode that this directory has a name for.
    pub fn to(self, inode: u64) -> Self {
        match self.top {
            0 => Self { inode, ..self },
            _ if inode == ROOT => Self { share: top_of(self.share), top: ROOT, inode, ..self },
            _ if is_top_level(inode) => {
                Self { share: top_of(self.share) + member_of(inode), top: inode, inode, ..self }
            }
            _ => Self { inode, ..self },
        }
    }

    /// Whether a rename, a link or a copy can join the two.
    pub fn is_in_file_system_of(self, other: Self) -> bool {
        Self { inode: other.inode, ..self } == other
    }

    /// The id of the whole share.
    pub fn whole(&self) -> u64 {
        if self.top == 0 { self.share } else { top_of(self.share) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_handle_names_a_junction_or_what_a_part_hides() {
        let top = Handle { share: 160, top: ROOT, snapshot: 0, inode: ROOT };
        let (directory, decodes) = (top.to(19), |handle: Handle| Handle::decode(&handle.encode()).is_some());
        assert_eq!((directory.share, directory.to(35).top, directory.to(ROOT)), (163, 19, top));
        assert!([top, top.to(32), directory, directory.to(35)].into_iter().all(decodes));
        for (share, top, inode) in [(160, ROOT, 19), (160, 19, 19), (163, ROOT, ROOT), (161, 17, ROOT), (163, 19, 51)] {
            assert!(!decodes(Handle { share, top, snapshot: 0, inode }));
        }
    }

    #[test]
    fn only_whole_handles_of_this_version_decode() {
        let handle = Handle { share: u64::MAX, top: 0, snapshot: 3, inode: INODE_NUMBER_END - 1 };
        let mut bytes = handle.encode();
        assert_eq!(Handle::decode(&bytes), Some(handle));
        assert_eq!(Handle::decode(&bytes[..24]), None);
        assert_eq!(Handle::decode(&[&bytes[..], &[0]].concat()), None);
        bytes[0] += 1;
        assert_eq!(Handle::decode(&bytes), None);
    }
}
