//! What can be asked of a node about shares, whichever node owns them.

use std::sync::Arc;

use futures_util::future::join;

use crate::calls::{Reports, Scope};
use crate::mounting::Mountable;
use crate::store::{Kind, StoreRecord};
use crate::{Error, NfsAccess, Node, ShareChange, ShareInfo, StoreName};

impl Node {
    pub async fn shares(self: &Arc<Self>) -> Vec<ShareInfo> {
        self.run(async |node| {
            let records = Vec::from_iter(node.records().into_iter().filter(|record| record.kind() == Kind::Share));
            node.share_infos(&records, &node.ask_owners(&records, Scope::All).await)
        })
        .await
    }

    pub async fn share(self: &Arc<Self>, name: StoreName) -> Result<ShareInfo, Error> {
        self.run(async move |node| node.named_info(&name).await).await
    }

    pub async fn create_share(self: &Arc<Self>, name: StoreName, change: ShareChange) -> Result<ShareInfo, Error> {
        self.run(async move |node| {
            node.catalogue.create(name.clone(), change).await?;
            node.named_info(&name).await
        })
        .await
    }

    pub async fn set_share(self: &Arc<Self>, name: StoreName, change: ShareChange) -> Result<ShareInfo, Error> {
        self.run(async move |node| {
            node.catalogue.set(&name, change).await?;
            node.named_info(&name).await
        })
        .await
    }

    /// Ties the share to the node with this id, or unties it.
    pub async fn move_share(self: &Arc<Self>, name: StoreName, home: Option<String>) -> Result<ShareInfo, Error> {
        self.run(async move |node| {
            node.move_store(Kind::Share, &name, home).await?;
            node.named_info(&name).await
        })
        .await
    }

    pub async fn delete_share(self: &Arc<Self>, name: StoreName) -> Result<(), Error> {
        self.run(async move |node| node.catalogue.delete(&name).await).await
    }

    async fn named_info(&self, name: &StoreName) -> Result<ShareInfo, Error> {
        let records = [self.find(Kind::Share, name).await?];
        let (reports, distribution) =
            join(self.ask_owners(&records, Scope::One(records[0].id)), self.distribution(&records[0])).await;
        Ok(ShareInfo { distribution, ..self.share_infos(&records, &reports).remove(0) })
    }

    /// Of those of `records` that are shares.
    pub(crate) fn share_infos(&self, records: &[StoreRecord], reports: &Reports) -> Vec<ShareInfo> {
        let (mountable, port, place) = (Mountable::of(self), self.nfs.service.port.unwrap_or_default(), self.placer());
        let info = |record: &StoreRecord| {
            let (settings, usage) = (record.share()?, self.reported_usage(record, reports));
            let known = usage.as_ref().ok().copied();
            let reachable = mountable.best_first(self.fabric().holder(record.shard));
            Some(ShareInfo {
                name: record.name.clone(),
                id: format!("{:016x}", record.id),
                problem: usage.err(),
                placement: place(record),
                settings: settings.clone(),
                used_bytes: known.map(|usage| usage.used_bytes),
                free_bytes: known.map(|usage| usage.free_bytes),
                files: known.map(|usage| usage.files),
                distribution: None,
                nfs: NfsAccess::new(&record.name, settings, &reachable, port),
            })
        };
        records.iter().filter(|record| !record.is_part()).filter_map(info).collect()
    }
}
