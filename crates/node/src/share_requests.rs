//! What can be asked of a node about shares, whichever node owns them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join;
use weft_fabric::Copies;

use crate::calls::{Reports, Scope, Usage};
use crate::limits::{POLL_INTERVAL, SHARE_CHANGE_PATIENCE};
use crate::mounting::Mountable;
use crate::share::ShareRecord;
use crate::{Error, NfsAccess, Node, ShareChange, ShareInfo, ShareName};

impl Node {
    pub async fn shares(self: &Arc<Self>) -> Vec<ShareInfo> {
        self.run(async |node| node.ask_owners(node.share_records(), Scope::Shares).await).await
    }

    pub async fn share(self: &Arc<Self>, name: ShareName) -> Result<ShareInfo, Error> {
        self.run(async move |node| {
            node.find_share(&name).await?;
            node.named_info(&name).await
        })
        .await
    }

    pub async fn create_share(self: &Arc<Self>, name: ShareName, change: ShareChange) -> Result<ShareInfo, Error> {
        self.run(async move |node| {
            node.catalogue.create(name.clone(), change).await?;
            node.named_info(&name).await
        })
        .await
    }

    pub async fn set_share(self: &Arc<Self>, name: ShareName, change: ShareChange) -> Result<ShareInfo, Error> {
        self.run(async move |node| {
            node.catalogue.set(&name, change).await?;
            node.named_info(&name).await
        })
        .await
    }

    /// Ties the share to the node with this id, or unties it.
    pub async fn move_share(self: &Arc<Self>, name: ShareName, home: Option<String>) -> Result<ShareInfo, Error> {
        self.run(async move |node| {
            let home = home.map(|id| node.known_node(&id)).transpose()?;
            if let Some(home) = home.as_ref().filter(|home| !home.is_reached || home.is_draining) {
                let fault = if home.is_reached { "is being drained" } else { "does not answer" };
                return Err(Error::Invalid(format!("node {} {fault}; choose another from weft node list", home.name)));
            }
            node.catalogue.tie(&name, home.map(|home| home.id)).await?;
            let deadline = Instant::now() + SHARE_CHANGE_PATIENCE;
            loop {
                let share = node.named_info(&name).await?;
                if share.problem.is_none() || Instant::now() > deadline {
                    return Ok(share);
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        })
        .await
    }

    pub async fn delete_share(self: &Arc<Self>, name: ShareName) -> Result<(), Error> {
        self.run(async move |node| node.catalogue.delete(&name).await).await
    }

    /// Also one that was made through another node a moment ago. Without etcd, what is known must do.
    pub(crate) async fn find_share(&self, name: &ShareName) -> Result<ShareRecord, Error> {
        if self.catalogue.find(name).is_err() && self.fabric().has_lease() {
            let _ = self.fabric().catch_up().await;
        }
        Ok(self.catalogue.find(name)?.record)
    }

    pub(crate) fn share_records(&self) -> Vec<ShareRecord> {
        self.catalogue.list().into_iter().map(|slot| slot.record).collect()
    }

    async fn named_info(&self, name: &ShareName) -> Result<ShareInfo, Error> {
        let record = self.catalogue.find(name)?.record;
        let scope = Scope::Share(record.id);
        let (mut infos, distribution) =
            join(self.ask_owners(vec![record.clone()], scope), self.distribution(&record)).await;
        Ok(ShareInfo { distribution, ..infos.remove(0) })
    }

    async fn ask_owners(&self, records: Vec<ShareRecord>, scope: Scope) -> Vec<ShareInfo> {
        let fabric = self.fabric();
        let owners = records.iter().map(|record| fabric.holder(record.shard).unwrap_or(fabric.node())).collect();
        self.share_infos(&records, &self.reports(owners, scope).await)
    }

    pub(crate) fn share_infos(&self, records: &[ShareRecord], reports: &Reports) -> Vec<ShareInfo> {
        let (mountable, port) = (Mountable::of(self), self.nfs.service.port.unwrap_or_default());
        let names: BTreeMap<_, _> = self.fabric().nodes().into_iter().map(|node| (node.id, node.name)).collect();
        let info = |record: &ShareRecord| {
            let usage = self.reported_usage(record, reports);
            let known = usage.as_ref().ok().copied();
            let reachable = mountable.best_first(self.fabric().holder(record.shard));
            ShareInfo {
                name: record.name.clone(),
                id: format!("{:016x}", record.id),
                problem: usage.err(),
                owner: self.fabric().holder(record.shard).and_then(|owner| names.get(&owner).cloned()),
                home: record.home.and_then(|home| names.get(&home).cloned()),
                settings: record.settings.clone(),
                copies: if let Copies::Exactly(count) = record.copies { Some(count) } else { None },
                copies_now: record.copies.within(self.fabric().places()),
                used_bytes: known.map(|usage| usage.used_bytes),
                free_bytes: known.map(|usage| usage.free_bytes),
                files: known.map(|usage| usage.files),
                distribution: None,
                nfs: NfsAccess::new(&record.name, &record.settings, &reachable, port),
            }
        };
        records.iter().filter(|record| !record.is_part()).map(info).collect()
    }

    pub(crate) fn reported_usage(&self, record: &ShareRecord, reports: &Reports) -> Result<Usage, String> {
        let fabric = self.fabric();
        let owner = fabric.holder(record.shard).unwrap_or(fabric.node());
        let Some(report) = reports.get(&owner) else {
            return Err(match (self.name_of(owner), fabric.address_of(owner)) {
                (Some(name), Some(_)) => format!("its owner, node {name}, does not answer"),
                _ => "its owner is down, and no other node has taken it yet".into(),
            });
        };
        report.shares.get(&record.id).cloned().unwrap_or_else(|| Err("it is moving to another node".into()))
    }
}
