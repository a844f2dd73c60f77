//! Fixed seeds of every scenario, and proof that they reach the hard cases and would notice a fault.

use weft_sim::{Operation, Sabotage, Scenario, Tally};

fn assert_passes(scenario: Scenario, seeds: impl IntoIterator<Item = u64>, events: &[&str]) {
    let mut tally = Tally::default();
    for seed in seeds {
        match scenario.run(seed, None) {
            Ok(outcome) => tally.merge(&outcome.tally),
            Err(error) => panic!("{scenario:?} with seed {seed}: {error:#}"),
        }
    }
    for event in events {
        assert!(tally.count(event) > 0, "there were no {event}, only\n{tally}");
    }
}

#[test]
fn power_loss_at_any_moment_loses_nothing_that_was_promised() {
    let events = [
        "crashes in recovery",
        "crashes in the first start",
        "crashes in a checkpoint",
        "crashes in cleaning",
        "crashes in a merge",
        "kills",
        "takeovers",
        "reconnections",
        "index pages missed",
        "runs with trees of three levels or more",
        "files recycled",
        "offline checks",
        "retries answered from memory",
        "unstable writes lost",
    ];
    assert_passes(Scenario::PowerLoss, 0..40, &events);
}

#[test]
fn io_errors_lose_nothing_that_was_promised() {
    assert_passes(Scenario::IoErrors, 0..12, &["clients stopped by an I/O error"]);
}

#[test]
fn flipped_bits_never_give_wrong_bytes() {
    assert_passes(Scenario::BitRot, 0..24, &["reads healed from another copy", "reads refused for damage"]);
}

#[test]
fn a_lost_disk_takes_only_itself() {
    assert_passes(
        Scenario::DiskLoss,
        0..10,
        &["disks that died at work", "disks that came back stale", "pools repaired"],
    );
}

#[test]
fn a_full_pool_still_deletes_and_gets_its_space_back() {
    assert_passes(Scenario::FullPool, 0..6, &["calls refused for space", "hosts filled by others"]);
}

#[test]
fn a_deletion_that_was_cut_short_can_be_finished() {
    assert_passes(Scenario::Deletion, 0..20, &["crashes in a deletion"]);
}

#[test]
fn writers_are_answered_when_cleaning_gains_nothing() {
    assert_passes(Scenario::FullPool, [0, 4], &[]);
}

#[test]
fn writers_are_answered_when_every_disk_has_failed() {
    assert_passes(Scenario::IoErrors, [13, 30, 68], &[]);
}

#[test]
fn a_disk_that_comes_back_is_not_retired() {
    assert_passes(Scenario::DiskLoss, [118], &[]);
}

#[test]
fn a_seed_decides_every_step() {
    let run = |seed| Scenario::PowerLoss.run(seed, None).unwrap();
    let first = run(1);
    assert_eq!(run(1), first);
    assert_ne!(run(2).trace, first.trace);
}

#[test]
fn leaving_out_any_kind_of_flush_is_noticed() {
    for flush in [Operation::FlushWrite, Operation::FlushFile, Operation::FlushDirectory] {
        assert!((0..40).any(|seed| Scenario::PowerLoss.run(seed, Some(Sabotage::IgnoredFlush(flush))).is_err()), "{flush:?}");
    }
}
