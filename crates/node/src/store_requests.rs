//! What requests about shares and about volumes have in common.

use std::collections::BTreeMap;
use std::time::Instant;

use weft_fabric::Copies;

use crate::calls::{Reports, Scope, Usage};
use crate::limits::{POLL_INTERVAL, SHARE_CHANGE_PATIENCE};
use crate::store::{Kind, StoreRecord};
use crate::{Error, Node, Placement, StoreName};

impl Node {
    /// Also one that was made through another node a moment ago. Without etcd, what is known must do.
    pub(crate) async fn find(&self, kind: Kind, name: &StoreName) -> Result<StoreRecord, Error> {
        if self.catalogue.find(kind, name).is_err() && self.fabric().has_lease() {
            let _ = self.fabric().catch_up().await;
        }
        self.catalogue.find(kind, name)
    }

    /// Of shares, their parts and volumes, in the order of their names.
    pub(crate) fn records(&self) -> Vec<StoreRecord> {
        self.catalogue.list().into_iter().map(|slot| slot.record).collect()
    }

    /// Ties a store to the node with this id, or unties it, and waits until it is served.
    pub(crate) async fn move_store(&self, kind: Kind, name: &StoreName, home: Option<String>) -> Result<(), Error> {
        let home = home.map(|id| self.known_node(&id)).transpose()?;
        if let Some(home) = home.as_ref().filter(|home| !home.is_reached || home.is_draining) {
            let fault = if home.is_reached { "is being drained" } else { "does not answer" };
            return Err(Error::Invalid(format!("node {} {fault}; choose another from weft node list", home.name)));
        }
        let record = self.catalogue.latest(kind, name).await?;
        self.catalogue.set_home(&record, home.map(|home| home.id)).await?;
        let deadline = Instant::now() + SHARE_CHANGE_PATIENCE;
        loop {
            let reports = self.ask_owners(std::slice::from_ref(&record), Scope::One(record.id)).await;
            if self.reported_usage(&record, &reports).is_ok() || Instant::now() > deadline {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    pub(crate) async fn ask_owners(&self, records: &[StoreRecord], scope: Scope) -> Reports {
        let fabric = self.fabric();
        let owners = records.iter().map(|record| fabric.holder(record.shard).unwrap_or(fabric.node()));
        self.reports(owners.collect(), scope).await
    }

    /// For many records, as the pool is now.
    pub(crate) fn placer(&self) -> impl Fn(&StoreRecord) -> Placement {
        let (fabric, places) = (self.fabric(), self.fabric().places());
        let names: BTreeMap<_, _> = fabric.nodes().into_iter().map(|node| (node.id, node.name)).collect();
        move |record| Placement {
            owner: fabric.holder(record.shard).and_then(|owner| names.get(&owner).cloned()),
            home: record.home.and_then(|home| names.get(&home).cloned()),
            copies: if let Copies::Exactly(count) = record.copies { Some(count) } else { None },
            copies_now: record.copies.within(places),
        }
    }

    pub(crate) fn reported_usage(&self, record: &StoreRecord, reports: &Reports) -> Result<Usage, String> {
        let fabric = self.fabric();
        let owner = fabric.holder(record.shard).unwrap_or(fabric.node());
        let Some(report) = reports.get(&owner) else {
            return Err(match (self.name_of(owner), fabric.address_of(owner)) {
                (Some(name), Some(_)) => format!("its owner, node {name}, does not answer"),
                _ => "its owner is down, and no other node has taken it yet".into(),
            });
        };
        report.stores.get(&record.id).cloned().unwrap_or_else(|| Err("it is moving to another node".into()))
    }
}
