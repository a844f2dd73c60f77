//! The simulated coordinator takes the liberties that etcd does, and no others.

#[path = "../../coordinator/tests/conformance/mod.rs"]
mod conformance;

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join;
use weft_coordinator::{Coordinator, Error, Leases, Transaction};
use weft_runtime::World;
use weft_sim::{Machine, Setup, SimCoordinator, SimWorld};

use self::conformance::put;

fn run<T>(seed: u64, test: impl AsyncFnOnce(&SimWorld, SimCoordinator) -> T) -> T {
    let world = SimWorld::new(seed);
    let mut machine = Machine::new(world.clone(), Setup::plain());
    machine.run(async { Ok(test(&world, SimCoordinator::etcd(world.clone())).await) }).unwrap()
}

fn outcomes(test: impl AsyncFn(&SimWorld, SimCoordinator) -> bool) -> BTreeSet<bool> {
    (0..30).map(|seed| run(seed, &test)).collect()
}

#[test]
fn it_conforms() {
    run(1, async |_, coordinator| conformance::conforms(&coordinator).await);
}

#[test]
fn a_node_that_is_cut_off_loses_its_watch_and_in_time_its_lease() {
    run(1, async |world, coordinator| {
        let node = coordinator.connect();
        let (lease, lifetime) = node.grant(Duration::from_millis(1)).await.unwrap();
        let revision = node.commit(Transaction { lease: Some(lease), ..put("node", "") }).await.unwrap();
        world.sleep(lifetime / 2).await;
        let renewed = world.monotonic();
        assert!(node.renew(lease).await.unwrap());
        node.set_cut_off(true);
        let (lost, seen) = join(node.watch(revision).next(), coordinator.watch(revision).next()).await;
        assert!(matches!(lost, Some(Err(Error::Unavailable(_)))));
        assert_eq!(seen.unwrap().unwrap().changes, [("node".into(), None)]);
        assert!((2000..2800).contains(&(world.monotonic() - renewed).as_millis()));
        node.set_cut_off(false);
        assert!(!node.renew(lease).await.unwrap());
    });
}

#[test]
fn a_lease_may_or_may_not_outlast_an_outage() {
    let outlasted = outcomes(async |world, coordinator| {
        let (lease, lifetime) = coordinator.grant(Duration::ZERO).await.unwrap();
        coordinator.set_down(true);
        assert!(coordinator.renew(lease).await.is_err());
        world.sleep(lifetime).await;
        coordinator.set_down(false);
        coordinator.renew(lease).await.unwrap()
    });
    assert_eq!(outlasted.len(), 2);
}

#[test]
fn a_failed_commit_may_land_after_a_read_has_missed_it() {
    let landed_late = outcomes(async |world, coordinator| {
        let node = coordinator.connect();
        let cut = async {
            world.sleep(Duration::from_micros(3)).await;
            node.set_cut_off(true);
        };
        assert!(join(node.commit(put("key", "")), cut).await.0.is_err());
        let was_absent = coordinator.get("key").await.unwrap().is_none();
        world.sleep(Duration::from_secs(10)).await;
        was_absent && coordinator.get("key").await.unwrap().is_some()
    });
    assert_eq!(landed_late.len(), 2);
}
