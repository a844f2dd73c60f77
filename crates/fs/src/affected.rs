//! Which files have lost data, by path. The share stays in use meanwhile, and memory follows the number asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use weft_shard::{Sequence, Survey};

use crate::entry::Entry;
use crate::error::Result;
use crate::inode::Inode;
use crate::layout::{self, OFFSET_END, Space};
use crate::limits::{DEPTH_MAX, INODE_NUMBER_END};
use crate::{Fs, ROOT};

const ALL_INODES: RangeInclusive<u64> = 0..=INODE_NUMBER_END - 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Affected {
    /// One for each file, in order. Each starts with a slash, which stands for the share's top directory.
    pub paths: Vec<Vec<u8>>,
    /// There may be more: the limit was passed, some of the index cannot be read, or a file's path was not found.
    pub is_partial: bool,
}

/// A directory and a name in it, by inode.
type Names = BTreeMap<u64, (u64, Vec<u8>)>;

impl Fs {
    /// Up to `limit` files with data in `extents` that no disk gives. Fails only if the share itself is unavailable.
    pub async fn affected_files(&self, extents: &BTreeSet<Sequence>, limit: usize) -> Result<Affected> {
        let (mut files, mut survey) = (Vec::new(), self.survey(Space::Data, ALL_INODES));
        while files.len() <= limit
            && let Some(found) = survey.unreadable_objects(extents).await?
        {
            files.extend(found);
        }
        let mut names = Names::new();
        self.find_names(ALL_INODES, files.iter().copied().take(limit).collect(), &mut names).await?;
        // A directory knows its parent, so only that is searched for its name.
        for (parent, children) in self.ancestry(&names).await {
            self.find_names(parent..=parent, children, &mut names).await?;
        }
        let mut paths: Vec<_> = files.iter().filter_map(|&file| path(file, &names)).collect();
        paths.sort_unstable();
        Ok(Affected { is_partial: survey.is_partial || paths.len() < files.len(), paths })
    }

    fn survey(&self, space: Space, objects: RangeInclusive<u64>) -> Survey<'_> {
        self.shard().survey(space.key(*objects.start(), 0)..=space.key(*objects.end(), OFFSET_END))
    }

    async fn find_names(
        &self,
        within: RangeInclusive<u64>,
        mut wanted: BTreeSet<u64>,
        names: &mut Names,
    ) -> Result<()> {
        let mut survey = self.survey(Space::Entries, within);
        while !wanted.is_empty()
            && let Some(items) = survey.items().await?
        {
            for (key, item) in items {
                if let Ok(Entry { inode, name, .. }) = layout::decode(&item)
                    && wanted.remove(&inode)
                {
                    names.insert(inode, (key.object(), name.to_vec()));
                }
            }
        }
        Ok(())
    }

    /// The directories above the named files, by parent, as far as their inodes can be read.
    async fn ancestry(&self, files: &Names) -> BTreeMap<u64, BTreeSet<u64>> {
        let mut children = BTreeMap::<u64, BTreeSet<u64>>::new();
        for &(mut directory, _) in files.values() {
            for _ in 0..DEPTH_MAX {
                match self.view(|view| Ok(Inode::load(view, directory)?.directory()?.parent)).await {
                    Ok(parent) if directory != ROOT && children.entry(parent).or_default().insert(directory) => {
                        directory = parent;
                    }
                    _ => break,
                }
            }
            self.shard().world().yield_now().await;
        }
        children
    }
}

/// The depth is bounded, since names that were read at different times can form a loop.
fn path(mut inode: u64, names: &Names) -> Option<Vec<u8>> {
    let mut parts: Vec<&[u8]> = Vec::new();
    while inode != ROOT {
        let (directory, name) = names.get(&inode).filter(|_| parts.len() <= 2 * DEPTH_MAX)?;
        parts.extend([&name[..], b"/"]);
        inode = *directory;
    }
    parts.reverse();
    Some(parts.concat())
}
