//! Turning a stopped single node into a cluster's first node.
//!
//! The `membership` file is the point of no return. Before it, the node can still serve alone, and the next run copies
//! anew. After it, the next run only finishes.

use weft_disk::IoMode;

use crate::disks::stopped::{PRIVATE_KEYS, Stopped};
use crate::{ClusterAccess, DataDirectory, DiskOption, Error};

pub async fn migrate(
    directory: DataDirectory,
    disks: &[DiskOption],
    mode: IoMode,
    access: ClusterAccess,
) -> Result<(), Error> {
    let mut node = Stopped::open(directory.path(), disks, mode).await?;
    let (id, (etcd, _)) = (node.stock.lone_node()?, access.connect(false).await?);
    if node.membership.is_none() {
        let lost = || Error::Invalid("the node's coordinator is lost or damaged; run weft recover first".into());
        node.stock.copy_coordinator(&**node.embedded.as_ref().ok_or_else(lost)?, &*etcd, PRIVATE_KEYS).await?;
        node.join(id)?;
    }
    if let Some(migration) = node.stock.leave_coordinator(&*etcd).await? {
        node.remove_embedded()?;
        migration.finish(&*etcd).await?;
    }
    Ok(())
}
