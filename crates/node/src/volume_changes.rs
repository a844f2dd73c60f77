//! Making, changing and deleting volumes, whether or not they have clients.
//!
//! A volume's true size is in its shard, and the record only announces it. So its owner resizes it, and corrects the
//! record then and whenever the two differ.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use weft_coordinator::Revision;
use weft_coordinator::record::Record;
use weft_fabric::NodeId;
use weft_volume::Volume;

use crate::catalogue::Slot;
use crate::distributed::Call;
use crate::limits::{POLL_INTERVAL, SHARE_CHANGE_PATIENCE};
use crate::served::Served;
use crate::store::{Contents, Kind, StoreRecord};
use crate::volume::{Device, whole_sectors};
use crate::{Catalogue, Error, Resize, StoreName, VolumeChange};

/// The owner's answer.
#[derive(Serialize, Deserialize)]
struct Resized(Result<(), Error>);

impl Record for Resized {
    const NAME: &'static str = "reply about a volume's size";
    const VERSION: u8 = 1;
}

impl Catalogue {
    /// The volume starts on this node.
    pub async fn create_volume(&self, name: StoreName, mut change: VolumeChange) -> Result<(), Error> {
        let asked = change.size_bytes.take().ok_or_else(|| Error::Invalid("a new volume needs size_bytes".into()))?;
        let contents = Contents::Volume(Device::new(&*self.world, whole_sectors(asked)?));
        self.add(change.apply(self.new_record(name, contents))?).await
    }

    pub async fn set_volume(&self, name: &StoreName, change: VolumeChange) -> Result<(), Error> {
        self.alter(&self.latest(Kind::Volume, name).await?, |record| change.clone().apply(record)).await
    }

    /// Ties the volume to a node, which owns it whenever it is up, or unties it.
    pub async fn tie_volume(&self, name: &StoreName, home: Option<NodeId>) -> Result<(), Error> {
        self.set_home(&self.latest(Kind::Volume, name).await?, home).await
    }

    pub async fn delete_volume(&self, name: &StoreName) -> Result<(), Error> {
        self.remove(&self.latest(Kind::Volume, name).await?).await
    }

    /// It outwaits a change of the owner. When it returns, this node's clients see the new size.
    pub async fn resize_volume(&self, name: &StoreName, resize: Resize) -> Result<(), Error> {
        let resize = Resize { size_bytes: whole_sectors(resize.size_bytes)?, ..resize };
        let volume = self.latest(Kind::Volume, name).await?.id;
        let revision = self.slots.lock().get(&volume).map(|slot| slot.revision).unwrap_or_default();
        let deadline = self.world.monotonic() + SHARE_CHANGE_PATIENCE;
        while self.world.monotonic() < deadline {
            if let Ok(answer) = self.call_owner(volume, Call::Resize { volume, resize, revision }).await {
                Resized::decode(&answer)?.0?;
                return self.latest(Kind::Volume, name).await.map(drop);
            }
            self.world.sleep(POLL_INTERVAL).await;
        }
        Err(Error::Failed(format!("the owner of {name} does not answer; see weft status, and try again")))
    }

    /// For [`Call::Resize`]. An error asks for another attempt.
    pub(crate) async fn resize_here(&self, id: u64, resize: Resize, seen: Revision) -> Result<Vec<u8>, weft_fs::Error> {
        let slot = self.slots.lock().get(&id).filter(|slot| slot.revision >= seen).cloned();
        let Some((Served::Volume(volume), Slot { record, revision, .. })) =
            slot.and_then(|it| Some((self.served(&it.record)?, it)))
        else {
            return Err(weft_fs::Error::Busy);
        };
        let Resize { size_bytes, shrink } = resize;
        // A copy of this call that was held up must not cut what has been written since.
        if shrink && revision != seen && size_bytes < volume.size_bytes() {
            let reason = format!("the {record} was not shrunk, as it was changed meanwhile; look at it, and try again");
            return Ok(Resized(Err(Error::Failed(reason))).encode());
        }
        let resized = if shrink { volume.resize(size_bytes).await } else { volume.grow(size_bytes).await };
        let outcome = match resized {
            Err(weft_shard::Error::Closed | weft_shard::Error::Unavailable(_)) => return Err(weft_fs::Error::Busy),
            Err(error) => Err(error.into()),
            Ok(()) if volume.size_bytes() > size_bytes => Err(Error::Invalid(format!(
                "the {record} has {} ({} bytes), and a smaller size destroys what lies beyond it; \
                 if that is meant, add --shrink",
                ByteSize(volume.size_bytes()),
                volume.size_bytes()
            ))),
            Ok(()) => self.announce_size(&record, &volume).await,
        };
        Ok(Resized(outcome).encode())
    }

    /// If an older size overtakes a newer one here, the changed record brings the supervisor to do this again.
    pub(crate) async fn announce_size(&self, record: &StoreRecord, volume: &Volume) -> Result<(), Error> {
        let size_bytes = volume.size_bytes();
        if record.volume().is_some_and(|device| device.size_bytes == size_bytes) {
            return Ok(());
        }
        volume.shard().flush().await?;
        self.update(record, |record| Ok(record.with_size(size_bytes))).await
    }
}
