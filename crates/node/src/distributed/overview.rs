//! Where a distributed share's directories live and how busy they are, as their owners say when they are asked.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use weft_fs::{Family, member_of};

use crate::Node;
use crate::limits::DIRECTORIES_SHOWN_MAX;
use crate::store::StoreRecord;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Distribution {
    pub parts: Vec<PartInfo>,
    /// The busiest first, then by name.
    pub directories: Vec<DirectoryInfo>,
    /// There are more directories, or the top directory does not answer.
    pub is_partial: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartInfo {
    /// From 1 on.
    pub part: u64,
    pub owner: Option<String>,
    /// `None` while it does not answer.
    pub operations_per_second: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DirectoryInfo {
    pub name: String,
    pub inode: u64,
    pub part: u64,
    pub owner: Option<String>,
    pub operations_per_second: Option<u64>,
}

impl Node {
    /// `None` for a standard share.
    pub(crate) async fn distribution(&self, record: &StoreRecord) -> Option<Distribution> {
        let family = record.is_distributed().then(|| Family::new(record.id, self.catalogue.courier()))?;
        let survey = async |part: StoreRecord| {
            let (index, holder) = (part.id - record.id, self.fabric().holder(part.shard));
            let loads = family.loads(index).await.ok().map(|loads| {
                BTreeMap::from_iter(loads.iter().map(|it| (it.directory, it.operations_per_second.ceil() as u64)))
            });
            let (owner, operations_per_second) =
                (holder.and_then(|holder| self.name_of(holder)), loads.as_ref().map(|loads| loads.values().sum()));
            (PartInfo { part: index, owner, operations_per_second }, loads)
        };
        let parts = join_all(record.parts().map(survey)).await;
        let named = family.directories(DIRECTORIES_SHOWN_MAX + 1).await.ok();
        let is_partial = named.as_ref().is_none_or(|named| named.len() > DIRECTORIES_SHOWN_MAX);
        let describe = |(name, inode): (Vec<u8>, u64)| {
            let (PartInfo { part, owner, .. }, loads) = parts.iter().find(|(it, _)| it.part == member_of(inode))?;
            let operations_per_second = loads.as_ref().map(|loads| loads.get(&inode).copied().unwrap_or(0));
            let name = String::from_utf8_lossy(&name).into_owned();
            Some(DirectoryInfo { name, inode, part: *part, owner: owner.clone(), operations_per_second })
        };
        let mut directories =
            Vec::from_iter(named.into_iter().flatten().take(DIRECTORIES_SHOWN_MAX).filter_map(describe));
        directories.sort_by(|one, other| {
            (other.operations_per_second, &one.name).cmp(&(one.operations_per_second, &other.name))
        });
        Some(Distribution { parts: parts.into_iter().map(|(part, _)| part).collect(), directories, is_partial })
    }
}
