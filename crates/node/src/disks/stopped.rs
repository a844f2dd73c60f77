//! The disks of a node that does not run, found and locked without relying on its coordinator.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use weft_coordinator::record::Record;
use weft_coordinator::{Coordinator, Embedded, Transaction};
use weft_disk::IoMode;
use weft_fabric::{Access, Class, LABEL_NAME, NodeId, Stock};

use super::{DiskOption, KEY, Remembered, Search, resolve};
use crate::Error;
use crate::cluster::KEY_KEY;
use crate::membership::Membership;

/// The coordinator's keys that say nothing about the pool, and so are neither moved nor rebuilt.
pub const PRIVATE_KEYS: &[&str] = &[KEY, KEY_KEY];

pub struct Stopped {
    pub stock: Stock,
    /// Open for reading. `None` in a cluster, and if no sound file is left.
    pub embedded: Option<Arc<Embedded>>,
    pub membership: Option<Membership>,
    data: PathBuf,
    found: Remembered,
}

impl Stopped {
    pub async fn open(data: &Path, given: &[DiskOption], mode: IoMode) -> Result<Self, Error> {
        let (mut search, membership) = (Search::new(data, given, mode, Access::ReadOnly)?, Membership::load(data)?);
        let embedded = match &membership {
            Some(membership) => search.open_remembered(&membership.disks).map(|_| None)?,
            None => match search.open_all().await {
                Err(Error::Failed(_)) if search.has_no_coordinator() => None,
                opened => Some(opened?),
            },
        };
        search.open_given(false)?;
        if data.join(LABEL_NAME).exists() {
            search.open(&DiskOption { path: resolve(data)?, class: Class::Fast, size_bytes: None }, false)?;
        }
        let mut stock = Stock::take(search.configs()).await?;
        let mut found = Remembered::default();
        for candidate in &search.candidates {
            let DiskOption { path, .. } = &candidate.option;
            let option = DiskOption { path: path.strip_prefix(data).unwrap_or(path).to_owned(), ..candidate.option };
            found.0.extend(stock.ids().find(|&(_, name)| Path::new(name) == path).map(|(id, _)| (id, option)));
            stock.faults.extend(candidate.opened.as_ref().err().map(|why| format!("disk {path:?} is missing: {why}")));
        }
        Ok(Self { stock, embedded, membership, data: data.to_owned(), found })
    }

    /// Makes the data directory a cluster's node, with the disks that were found and those that it had.
    pub fn join(&self, node: NodeId) -> Result<(), Error> {
        let mut disks = self.found.0.clone();
        let earlier = self.membership.iter().flat_map(|membership| &membership.disks.0);
        disks.extend(earlier.filter(|(id, _)| self.found.0.iter().all(|(other, _)| other != id)).cloned());
        Membership { node, disks: Remembered(disks) }.store(&self.data)
    }

    /// From the data directory and every disk.
    pub fn remove_embedded(&mut self) -> Result<(), Error> {
        self.embedded = None;
        for directory in self.stock.ids().map(|(_, name)| Path::new(name)).chain([&*self.data]) {
            Embedded::remove(directory).map_err(Error::cannot(format!("remove the coordinator in {directory:?}")))?;
        }
        Ok(())
    }

    /// Replaces the embedded coordinator with one that knows only where the disks are.
    pub async fn renew_embedded(&mut self) -> Result<Embedded, Error> {
        self.remove_embedded()?;
        let embedded = Embedded::open(&self.data)?;
        embedded.commit(Transaction::default().put(KEY, self.found.encode())).await?;
        Ok(embedded)
    }
}

impl Search<'_> {
    fn has_no_coordinator(&self) -> bool {
        matches!(Embedded::find(self.data, self.locked(), true), Err(weft_coordinator::Error::Damaged(_)))
    }
}
