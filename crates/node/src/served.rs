//! What differs between shares and volumes while they are supervised: how each is opened, and listed for clients.

use std::sync::Arc;

use weft_fs::{Fs, Share};
use weft_shard::Shard;
use weft_volume::{OpenError, Volume};

use crate::store::{Contents, Stage, StoreRecord};
use crate::{Catalogue, Error};

/// What a shard that is open on this node holds.
#[derive(Clone)]
pub enum Served {
    Share(Arc<Fs>),
    Volume(Arc<Volume>),
}

impl Served {
    pub fn shard(&self) -> &Arc<Shard> {
        match self {
            Self::Share(fs) => fs.shard(),
            Self::Volume(volume) => volume.shard(),
        }
    }

    /// `None` also if it is damaged.
    pub async fn description(&self) -> Result<Option<Vec<u8>>, Error> {
        let stored = match self {
            Self::Share(fs) => fs.description().await,
            Self::Volume(volume) => volume.description().await.map_err(Into::into),
        };
        if matches!(stored, Err(weft_fs::Error::Io(_))) { Ok(None) } else { Ok(stored?) }
    }

    pub async fn set_description(&self, description: &[u8]) -> Result<(), Error> {
        match self {
            Self::Share(fs) => Ok(fs.set_description(description).await?),
            Self::Volume(volume) => Ok(volume.set_description(description).await?),
        }
    }
}

impl Catalogue {
    /// If it is open on this node and offered to clients.
    pub(crate) fn served(&self, record: &StoreRecord) -> Option<Served> {
        match record.contents {
            Contents::Share(_) => Some(Served::Share(self.shares.by_id(record.id)?.fs.clone())),
            Contents::Volume(_) => Some(Served::Volume(self.volumes.by_id(record.id)?.volume()?)),
        }
    }

    /// Only an empty shard is ever formatted. A recovered one is listed as a share, and says here what it is.
    pub(crate) async fn load(&self, record: &StoreRecord, shard: Arc<Shard>) -> Result<Served, Error> {
        let volume = match (record.volume(), record.stage) {
            (Some(device), Stage::Creating) => Some(Volume::create(shard.clone(), device.size_bytes).await?),
            (Some(_), _) => Some(Volume::open(shard.clone()).await?),
            (None, Stage::Recovering) => recovered_volume(&shard).await?,
            (None, _) => None,
        };
        Ok(match volume {
            Some(volume) => Served::Volume(volume),
            None if record.is_part() && record.stage == Stage::Live => {
                Served::Share(Fs::reopen_part(shard, self.retry_memory.clone()).await?)
            }
            None => Served::Share(Fs::open_within(shard, self.retry_memory.clone()).await?),
        })
    }

    /// Lets clients at what this node has opened.
    pub(crate) fn offer(self: &Arc<Self>, record: &StoreRecord, served: Served) {
        match (served, record.share(), self.volumes.by_id(record.id)) {
            (Served::Share(fs), Some(settings), _) => {
                // Only now, since a recovered top that has lost all its parts was listed as a standard share.
                if settings.distributed {
                    fs.join(record.id, self.courier());
                }
                self.shares.insert(Arc::new(Share::new(record.id, record.name.to_string(), settings.clone(), fs)));
            }
            (Served::Volume(volume), _, Some(listing)) => listing.set_volume(Some(volume)),
            _ => {}
        }
    }

    /// For a store that this node no longer owns.
    pub(crate) fn withdraw(&self, record: &StoreRecord) {
        match &record.contents {
            Contents::Share(settings) => self.shares.announce(record.id, record.name.to_string(), settings.clone()),
            Contents::Volume(_) => self.volumes.by_id(record.id).iter().for_each(|listing| listing.set_volume(None)),
        }
    }

    /// For a record that is new or has changed.
    pub(crate) fn announce(&self, record: &StoreRecord) {
        match (record.share(), self.shares.by_id(record.id)) {
            _ if record.stage == Stage::Deleting => self.forget(record.id),
            (Some(settings), Some(share)) => share.set_settings(settings.clone()),
            (Some(_), None) => self.withdraw(record),
            (None, _) => {
                // A recovery has listed it as a share.
                self.shares.remove(record.id);
                self.announce_volume(record);
            }
        }
    }

    /// Does nothing for a share, or for a volume that is still being made.
    pub(crate) fn announce_volume(&self, record: &StoreRecord) {
        if let Some(description) = record.volume_description().filter(|_| record.stage == Stage::Live) {
            self.volumes.announce(description);
        }
    }

    pub(crate) fn forget(&self, id: u64) {
        self.shares.remove(id);
        self.volumes.remove(id);
    }
}

/// `None` for a shard that may hold a share. Where the index is damaged, a share gets its chance to open.
pub async fn recovered_volume(shard: &Arc<Shard>) -> Result<Option<Arc<Volume>>, Error> {
    match Volume::open(shard.clone()).await {
        Err(OpenError::Missing | OpenError::Shard(weft_shard::Error::Damaged(_))) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}
