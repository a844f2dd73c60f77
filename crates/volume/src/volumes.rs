//! The pool's volumes, as one node knows them.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use weft_runtime::World;
use weft_socket::Throttle;

use crate::forward::Cluster;
use crate::{Description, Listing};

pub struct Volumes {
    pub(crate) world: Arc<dyn World>,
    pub(crate) cluster: OnceLock<Cluster>,
    listings: RwLock<BTreeMap<u64, Arc<Listing>>>,
    changed: Notify,
    pub(crate) refusals: Throttle,
}

impl Volumes {
    pub fn new(world: Arc<dyn World>) -> Arc<Self> {
        let (cluster, listings, changed, refusals) = Default::default();
        Arc::new(Self { world, cluster, listings, changed, refusals })
    }

    /// Lists a volume, or brings its description up to date. Requests that wait for an owner try again.
    pub fn announce(&self, description: Description) -> Arc<Listing> {
        if let Some(listing) = self.by_id(description.id) {
            listing.describe(description);
            listing.moved.notify_waiters();
            return listing;
        }
        let listing = Arc::new(Listing::new(description));
        self.listings.write().insert(listing.id, listing.clone());
        self.changed.notify_waiters();
        listing
    }

    /// For a volume that is deleted. Its clients are cut off.
    pub fn remove(&self, id: u64) {
        let removed = self.listings.write().remove(&id);
        if let Some(listing) = removed {
            listing.delete();
            self.changed.notify_waiters();
        }
    }

    /// Ends when a volume is listed or removed after this call.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    pub fn by_id(&self, id: u64) -> Option<Arc<Listing>> {
        self.listings.read().get(&id).cloned()
    }

    /// In any letter case.
    pub fn by_name(&self, name: &str) -> Option<Arc<Listing>> {
        self.listings.read().values().find(|listing| listing.description().name.eq_ignore_ascii_case(name)).cloned()
    }

    /// In the order of their names.
    pub fn list(&self) -> Vec<Arc<Listing>> {
        let mut listings: Vec<_> = self.listings.read().values().cloned().collect();
        listings.sort_by_cached_key(|listing| listing.description().name.to_ascii_lowercase());
        listings
    }
}
