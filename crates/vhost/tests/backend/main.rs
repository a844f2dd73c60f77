//! The back end on real volumes, driven by a front end and a guest of our own.

mod chains;
mod front;
mod guest;
mod messages;
mod migration;
mod properties;
mod recipe;
mod requests;
mod restarts;
#[path = "../../../volume/tests/volume/rig.rs"]
mod rig;
mod ring_properties;

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use weft_runtime::Core;
use weft_socket::Budget;
use weft_vhost::Server;
use weft_volume::Listing;

use crate::front::Front;
use crate::guest::Guest;
use crate::rig::Rig;

const VOLUME_BYTES: u64 = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

/// Two cores, and the volume `disk`.
struct Node {
    rig: Rig,
    listing: Arc<Listing>,
    budget: Arc<Budget>,
    server: Arc<Server>,
}

impl Node {
    fn start() -> Self {
        Self::with_memory(32 << 20)
    }

    fn with_memory(bytes: usize) -> Self {
        let (rig, budget) = (Rig::start(), Arc::new(Budget::new(bytes)));
        let cores = vec![rig.core.clone(), Core::start("second".into()).unwrap()];
        let server = Server::new(rig.volumes.clone(), budget.clone(), cores);
        Self { listing: rig.open("disk", VOLUME_BYTES), rig, budget, server }
    }

    fn connect(&self) -> Front {
        self.connect_to(self.listing.clone())
    }

    fn connect_to(&self, listing: Arc<Listing>) -> Front {
        let ((ours, theirs), server) = (UnixStream::pair().unwrap(), self.server.clone());
        self.rig.core.spawn(move || server.serve(theirs, listing));
        Front::new(ours)
    }

    fn boot(&self) -> Guest {
        Guest::boot(self.connect(), guest::USUAL_FEATURES, 1)
    }

    /// Leaves the volume without an owner during `work`, so that its requests stay in flight.
    fn without_owner<T>(&self, work: impl FnOnce() -> T) -> T {
        let volume = self.listing.volume();
        self.listing.set_volume(None);
        let result = work();
        self.listing.set_volume(volume);
        result
    }

    fn assert_serves_others(&self) {
        let (mut guest, data) = (self.boot(), noise(99, 4096));
        guest.write(VOLUME_BYTES - 4096, &data);
        assert_eq!(guest.read(VOLUME_BYTES - 4096, 4096), data);
    }
}

fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    StdRng::seed_from_u64(seed).fill_bytes(&mut data);
    data
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting");
        std::thread::park_timeout(Duration::from_millis(1));
    }
}
