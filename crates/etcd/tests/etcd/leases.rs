//! How leases end, and when a renewal can be believed.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use weft_coordinator::{Coordinator, Error, Leases, Transaction};

use crate::conformance::put;
use crate::rig::{LIFETIME, Rig, run, until};

#[test]
fn a_lease_takes_its_keys_along_when_it_is_revoked_or_no_longer_renewed() {
    let Some(rig) = Rig::start(1) else { return };
    run(async {
        let etcd = rig.connect().await;
        assert_eq!(etcd.grant(Duration::from_millis(2001)).await.unwrap().1, Duration::from_secs(3));
        for is_revoked in [true, false] {
            let (lease, lifetime) = etcd.grant(Duration::ZERO).await.unwrap();
            assert_eq!(lifetime, LIFETIME);
            let leased = Transaction { lease: Some(lease), ..put("a", "").put("b", vec![]) };
            let mut watch = etcd.watch(etcd.commit(leased.clone()).await.unwrap());
            let (granted, mut renewed) = (Instant::now(), Instant::now());
            if is_revoked {
                etcd.revoke(lease).await.unwrap();
            } else {
                until(async || {
                    renewed = Instant::now();
                    etcd.renew(lease).await.is_ok_and(|lasts| {
                        assert!(lasts);
                        granted.elapsed() > lifetime / 2
                    })
                })
                .await;
            }
            assert_eq!(watch.next().await.unwrap().unwrap().changes, [("a".into(), None), ("b".into(), None)]);
            assert!(is_revoked || renewed.elapsed() >= lifetime);
            assert!(!etcd.renew(lease).await.unwrap());
            assert!(matches!(etcd.commit(leased).await, Err(Error::Conflict)));
            etcd.revoke(lease).await.unwrap();
        }
    });
}

#[test]
fn a_leader_without_a_majority_renews_nothing_and_its_watches_fail() {
    let Some(rig) = Rig::start(3) else { return };
    run(async {
        let leader = rig.leader();
        let etcd = rig.connect_through(leader).await;
        let (lease, _) = etcd.grant(LIFETIME).await.unwrap();
        let mut watch = etcd.watch(0);
        etcd.commit(put("key", "")).await.unwrap();
        watch.next().await.unwrap().unwrap();
        [1, 2].into_iter().for_each(|offset| rig.freeze((leader + offset) % 3));
        assert!(matches!(etcd.renew(lease).await, Err(Error::Unavailable(_))));
        assert!(matches!(watch.next().await, Some(Err(Error::Unavailable(_)))));
    });
}
