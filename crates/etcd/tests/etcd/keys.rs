//! Reads, transactions, watches and compaction on one member.

use std::time::Duration;

use futures_util::future::{join, try_join_all};
use futures_util::{StreamExt, TryStreamExt};
use weft_coordinator::{Coordinator, Error, Transaction};
use weft_etcd::{Etcd, Options};

use crate::conformance::{conforms, put};
use crate::rig::{Rig, run, until};

#[test]
fn it_conforms_under_the_longest_prefix_and_sees_no_other() {
    let Some(rig) = Rig::start(1) else { return };
    run(async {
        let connect = async |prefix: String| Etcd::connect(Options { prefix, ..rig.cluster.options() }).await.unwrap();
        let (short, long) = (connect("p".repeat(127)).await, connect("p".repeat(128)).await);
        let mut watch = short.watch(0);
        conforms(&long).await;
        assert_eq!(short.snapshot().await.unwrap().entries, []);
        let revision = short.commit(put("own", "")).await.unwrap();
        assert_eq!(watch.next().await.unwrap().unwrap().revision, revision);
        drop(short);
        assert!(matches!(watch.next().await, Some(Err(Error::Unavailable(_)))));
        rig.connect().await.commit(put("key", "value")).await.unwrap();
        assert_eq!(rig.etcdctl("get --prefix /"), "/weft/key\nvalue\n");
    });
}

#[test]
fn a_snapshot_of_several_pages_is_of_one_revision_and_a_late_watch_gets_whole_commits() {
    let Some(rig) = Rig::start(1) else { return };
    run(async {
        let etcd = rig.connect().await;
        // Both a page and the watch's backlog exceed gRPC's usual 4 MiB.
        let batch = |batch| (0..100).fold(put("a", ""), |all, key| all.put(format!("k{batch}/{key}"), vec![7; 500]));
        for batches in Vec::from_iter(0..210).chunks(30) {
            try_join_all(batches.iter().map(|&number| etcd.commit(batch(number)))).await.unwrap();
        }
        let commits: Vec<_> = etcd.watch(0).take(210).try_collect().await.unwrap();
        assert!(commits.iter().zip(2..).all(|(commit, at)| commit.revision == at && commit.changes.len() == 101));

        let touch_both_ends = async || etcd.commit(put("a", "").put("z", vec![])).await.unwrap();
        touch_both_ends().await;
        let (snapshot, ()) = join(etcd.snapshot(), async {
            for _ in 0..100 {
                touch_both_ends().await;
            }
        })
        .await;
        let snapshot = snapshot.unwrap();
        assert!(snapshot.entries.is_sorted_by(|left, right| left.key < right.key));
        assert_eq!(snapshot.entries.len(), 21_002);
        assert_eq!([0, 21_001].map(|index| snapshot.entries[index].revision), [snapshot.revision; 2]);
    });
}

#[test]
fn nodes_compact_old_history_while_a_running_watch_goes_on() {
    let Some(rig) = Rig::start(1) else { return };
    run(async {
        let options = Options { history: Duration::from_secs(1), ..rig.cluster.options() };
        let nodes = try_join_all([(); 2].map(|()| Etcd::connect(options.clone()))).await.unwrap();
        let etcd = &nodes[0];
        let old = etcd.commit(put("key", "")).await.unwrap();
        let mut running = etcd.watch(old);
        // Compacting at this very revision removes the trace of the delete.
        let deleted = etcd.commit(Transaction::default().delete("key")).await.unwrap();
        until(async || matches!(etcd.watch(old).next().await, Some(Err(Error::Compacted)))).await;
        let new = etcd.commit(put("key", "")).await.unwrap();
        assert_eq!(etcd.watch(deleted).next().await.unwrap().unwrap().revision, new);
        for revision in [deleted, new] {
            assert_eq!(running.next().await.unwrap().unwrap().revision, revision);
        }
    });
}

#[test]
fn a_full_etcd_says_how_to_make_room_and_can_still_be_read() {
    let Some(rig) = Rig::with_arguments("--quota-backend-bytes=500000") else { return };
    run(async {
        let etcd = rig.connect().await;
        etcd.commit(put("small", "")).await.unwrap();
        let error = etcd.commit(Transaction::default().put("large", vec![0; 1 << 20])).await.unwrap_err();
        assert!(error.to_string().contains("etcdctl alarm disarm"), "{error}");
        assert!(rig.connect().await.get("small").await.unwrap().is_some());
    });
}
