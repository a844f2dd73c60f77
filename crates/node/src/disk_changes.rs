//! Disks that come and go while the node runs. The list for the next start and the embedded coordinator follow them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Instant;

use weft_coordinator::record::Record;
use weft_coordinator::{Coordinator, Transaction};
use weft_disk::Directory;
use weft_fabric::{DiskConfig, DiskId, DiskState, DiskStatus, Leaver};

use crate::directory::make_private;
use crate::disk_option::resolve;
use crate::disks::{KEY, Pool, Remembered};
use crate::limits::{DISK_RELEASE_PATIENCE, POLL_INTERVAL};
use crate::membership::Membership;
use crate::{DiskOption, Error};

impl Pool {
    /// An empty directory is a new disk, whatever had its path before.
    pub async fn add(&self, option: DiskOption) -> Result<DiskId, Error> {
        let mut remembered = self.remembered.lock().await;
        let option = DiskOption { path: resolve(&option.path)?, ..option };
        let directory = self.open(&option.path).await?;
        let config = DiskConfig { disk: directory.clone(), class: option.class, size_bytes: option.size_bytes };
        let id = self.fabric.add_disk(config).await?;
        self.access.lock().insert(id, Ok(directory.mode()));
        self.directories.lock().insert(option.path.clone(), Arc::downgrade(&directory));

        let option = option.within(&self.data);
        let others = remembered.0.iter().filter(|(other, known)| *other != id && known.path != option.path).cloned();
        let now = Remembered(others.chain([(id, option.clone())]).collect());
        self.remember(&now).await.map_err(|error| {
            Error::Failed(format!("the disk is in use, but the next start needs --disk to find it: {error}"))
        })?;
        *remembered = now;
        Ok(id)
    }

    /// Removes a missing disk once all its copies are made again, or its files would wait for ever to be deleted. One
    /// that `--disk` names is still expected back, unless another has taken its path.
    pub async fn remove_lost(&self) -> Result<(), Error> {
        let (_unchanging, disks) = (self.remembered.lock().await, self.disks());
        let is_replaced = |disk: &DiskStatus| disks.iter().any(|other| other.name == disk.name && other.is_up);
        for disk in disks.iter().filter(|disk| disk.state == DiskState::Missing && disk.is_needed) {
            let leaver = Leaver::Disk(disk.id);
            let is_expected = disk.is_draining || (self.is_given(disk) && !is_replaced(disk));
            if !is_expected && self.fabric.remaining_bytes(leaver).await == 0 {
                self.fabric.remove(leaver, true).await?;
            }
        }
        Ok(())
    }

    /// Forgets this node's disks that have left the pool, on the order of any node.
    pub async fn forget_removed(&self) -> Result<(), Error> {
        let (mut remembered, disks) = (self.remembered.lock().await, self.disks());
        let is_listed = |(id, _): &&(DiskId, DiskOption)| disks.iter().any(|disk| disk.id == *id);
        let now = Remembered(remembered.0.iter().filter(is_listed).cloned().collect());
        if now != *remembered {
            self.remember(&now).await?;
            *remembered = now;
        }
        Ok(())
    }

    async fn remember(&self, disks: &Remembered) -> Result<(), Error> {
        let Some(embedded) = &self.embedded else {
            let (membership, data) = (Membership { node: self.fabric.node(), disks: disks.clone() }, self.data.clone());
            return blocking(move || membership.store(&data)).await;
        };
        embedded.commit(Transaction::default().put(KEY, disks.encode())).await?;
        self.spread_coordinator().await
    }

    pub async fn spread_coordinator(&self) -> Result<(), Error> {
        let Some(embedded) = &self.embedded else { return Ok(()) };
        let healthy = self.disks().into_iter().filter(|disk| disk.state == DiskState::Healthy);
        Ok(embedded.spread(healthy.map(|disk| disk.name.into()).collect()).await?)
    }

    async fn open(&self, path: &Path) -> Result<Arc<Directory>, Error> {
        let held = self.directories.lock().get(path).cloned().unwrap_or_default();
        let is_listed = |disk: &DiskStatus| Path::new(&disk.name) == path;
        // A disk that was just removed is about to lose its label.
        let deadline = Instant::now() + DISK_RELEASE_PATIENCE;
        while Weak::strong_count(&held) > 0 && !self.disks().iter().any(is_listed) && Instant::now() < deadline {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let (path, mode) = (PathBuf::from(path), self.mode);
        blocking(move || {
            let private = if path.exists() { make_private(&path) } else { Ok(()) };
            match private.and_then(|()| Directory::open(&path, mode)) {
                Ok(directory) => Ok(Arc::new(directory)),
                // One that was emptied in place is still under this node's own lock.
                Err(error) if error.kind() == ErrorKind::WouldBlock => held.upgrade().ok_or_else(|| {
                    Error::Taken(format!("the disk {path:?} is in use by another weft process; give another directory"))
                }),
                Err(error) => {
                    let remedy = "give a directory that the node may write to, or a new name inside one";
                    Err(Error::Invalid(format!("cannot use the disk {path:?}: {error}; {remedy}")))
                }
            }
        })
        .await
    }
}

/// The calling core serves clients.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Failed(error.to_string()))?
}
