//! One of three members fails, and it is the one that the client uses.

use std::cell::Cell;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::future::join;
use weft_coordinator::{Coordinator, Error, Leases, Transaction};

use crate::conformance::put;
use crate::rig::{LIFETIME, Rig, run, until};

/// `offset` counts from the leader.
fn lease_and_commits_survive(offset: usize, fail: impl FnOnce(&mut Rig, usize)) {
    let Some(mut rig) = Rig::start(3) else { return };
    run(async {
        let victim = (rig.leader() + offset) % 3;
        let etcd = rig.connect_through(victim).await;
        let (lease, _) = etcd.grant(LIFETIME).await.unwrap();
        let mut watch = etcd.watch(0);
        let mut seen = etcd.commit(Transaction { lease: Some(lease), ..put("node", "") }).await.unwrap();
        watch.next().await.unwrap().unwrap();
        fail(&mut rig, victim);
        let (failed, is_over) = (Instant::now(), Cell::new(false));
        let renew = until(async || {
            let renewal = etcd.renew(lease).await;
            // Only an election may keep a renewal or a watch from working.
            assert!(*renewal.as_ref().unwrap_or(&(offset == 0)), "{renewal:?}");
            is_over.set(renewal.is_ok() && failed.elapsed() > 2 * LIFETIME);
            is_over.get()
        });
        let commit = until(async || {
            let revision = etcd.commit(put("key", "")).await.unwrap();
            assert_eq!(revision, seen + 1);
            while seen < revision {
                match watch.next().await.unwrap() {
                    Err(Error::Unavailable(_)) if offset == 0 => watch = etcd.watch(seen),
                    commit => seen = commit.unwrap().revision,
                }
            }
            assert_eq!(seen, revision);
            is_over.get()
        });
        join(renew, commit).await;
        assert!(etcd.get("node").await.unwrap().is_some());
    });
}

#[test]
fn a_killed_leader_costs_no_lease_and_no_commit() {
    lease_and_commits_survive(0, |rig, member| rig.cluster.kill(member));
}

#[test]
fn a_frozen_leader_costs_no_lease_and_no_commit() {
    lease_and_commits_survive(0, |rig, member| rig.freeze(member));
}

#[test]
fn a_frozen_follower_fails_no_call_at_all() {
    lease_and_commits_survive(1, |rig, member| rig.freeze(member));
}
