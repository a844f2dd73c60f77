//! What every coordinator does alike. The tests of etcd and of the simulation include this file too.

use futures_util::StreamExt;
use weft_coordinator::{
    Coordinator, Entry, Error, Lease, TRANSACTION_BYTES_MAX, TRANSACTION_OPERATIONS_MAX, Transaction,
};

pub fn put(key: &str, value: &str) -> Transaction {
    Transaction::default().put(key, value.into())
}

/// For a coordinator without keys.
pub async fn conforms(coordinator: &dyn Coordinator) {
    a_transaction_happens_whole_and_only_if_its_expectations_hold(coordinator).await;
    a_watch_goes_on_from_a_snapshot_with_whole_commits(coordinator).await;
    a_commit_that_changes_nothing_gives_a_revision_that_is_safe_to_wait_for(coordinator).await;
    transactions_past_the_limits_are_refused(coordinator).await;
}

async fn a_transaction_happens_whole_and_only_if_its_expectations_hold(coordinator: &dyn Coordinator) {
    let first = coordinator.commit(put("a/1", "x").put("b", vec![]).expect("a/1", None)).await.unwrap();
    for (key, stale) in [("a/1", None), ("a/1", Some(first + 1)), ("absent", Some(first)), ("absent", Some(0))] {
        let refused = coordinator.commit(put("a/2", "y").expect(key, stale)).await;
        assert!(matches!(refused, Err(Error::Conflict)), "{key} {stale:?}");
    }
    let unleased = coordinator.commit(Transaction { lease: Some(Lease(77)), ..put("a/2", "y") }).await;
    assert!(matches!(unleased, Err(Error::Conflict)));
    let repeated = put("a/é", "old").delete("a/é").put("a/é", "z".into()).put("b", vec![1]).delete("b");
    let second = coordinator.commit(repeated.expect("a/1", Some(first))).await.unwrap();
    let third = coordinator.commit(put("a0", "")).await.unwrap();
    assert!(0 < first && first < second && second < third && third <= coordinator.revision().await.unwrap());
    let entry = |key: &str, value: &str, revision| Entry { key: key.into(), value: value.into(), revision };
    assert_eq!(coordinator.get("b").await.unwrap(), None);
    assert_eq!(coordinator.get("a0").await.unwrap(), Some(entry("a0", "", third)));
    assert_eq!(coordinator.list("a/").await.unwrap(), [entry("a/1", "x", first), entry("a/é", "z", second)]);
}

async fn a_watch_goes_on_from_a_snapshot_with_whole_commits(coordinator: &dyn Coordinator) {
    let snapshot = coordinator.snapshot().await.unwrap();
    assert_eq!(snapshot.entries, coordinator.list("").await.unwrap());
    let before = coordinator.commit(put("c", "").delete("a0")).await.unwrap();
    let mut watch = coordinator.watch(snapshot.revision);
    let commit = watch.next().await.unwrap().unwrap();
    assert_eq!((commit.revision, commit.changes), (before, vec![("a0".into(), None), ("c".into(), Some(vec![]))]));
    let after = coordinator.commit(put("d", "")).await.unwrap();
    assert_eq!(watch.next().await.unwrap().unwrap().revision, after);

    let mut early = coordinator.watch(after + 1000);
    assert!(matches!(early.next().await, Some(Err(Error::Compacted))) && early.next().await.is_none());
}

async fn a_commit_that_changes_nothing_gives_a_revision_that_is_safe_to_wait_for(coordinator: &dyn Coordinator) {
    let mut watch = coordinator.watch(coordinator.revision().await.unwrap());
    let mut revisions = Vec::new();
    let nothing = Transaction::default;
    for transaction in [nothing(), nothing().delete("absent"), nothing().expect("absent", None), nothing().delete("d")]
    {
        revisions.push(coordinator.commit(transaction).await.unwrap());
    }
    assert_ne!(revisions[3], 0);
    for revision in revisions.into_iter().filter(|&revision| revision != 0) {
        assert_eq!(watch.next().await.unwrap().unwrap().revision, revision);
    }
}

async fn transactions_past_the_limits_are_refused(coordinator: &dyn Coordinator) {
    let sized = |count: usize, bytes: usize| {
        (0..count)
            .map(|key| format!("{key:03}"))
            .fold(Transaction::default(), |all, key| all.expect(&key, None).put(key, vec![0; bytes / count - 6]))
    };
    for refused in [sized(TRANSACTION_OPERATIONS_MAX + 1, 1000), sized(1, TRANSACTION_BYTES_MAX + 1)] {
        assert!(matches!(coordinator.commit(refused).await, Err(Error::TooLarge)));
    }
    coordinator.commit(sized(TRANSACTION_OPERATIONS_MAX, TRANSACTION_BYTES_MAX)).await.unwrap();
}
