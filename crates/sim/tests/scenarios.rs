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
    assert_passes(
        Scenario::BitRot,
        (0..24).chain([76]),
        &["reads healed from another copy", "reads refused for damage"],
    );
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
fn a_cluster_fails_over_without_a_wrong_answer() {
    let events = [
        "kills",
        "power losses",
        "power losses of all nodes",
        "freezes",
        "graceful stops",
        "partitions",
        "nodes cut off from the coordinator",
        "outages of the coordinator",
        "spells of late commits",
        "nodes done without",
        "ties",
        "changes of owner",
        "direct reads",
        "calls while two nodes had the share open",
        "requests that ran after their callers gave up",
        "retries answered from memory",
    ];
    assert_passes(Scenario::Failover, 0..40, &events);
}

#[test]
fn a_cluster_heals_from_every_fault_while_it_is_administered() {
    let events = [
        "disks that failed, hung, were slow or filled up",
        "copies mended",
        "disks wiped",
        "nodes wiped",
        "disks moved",
        "pools filled",
        "disks added",
        "nodes added",
        "nodes and disks drained and removed",
        "changes of copies",
        "shares made and deleted",
        "direct reads",
        "direct reads given up",
        "replicas that outlasted a reboot",
    ];
    assert_passes(Scenario::Cluster, 0..120, &events);
}

#[test]
fn a_volume_outlives_every_fault_and_no_write_lands_late() {
    let events = ["volume requests given up", "held-up writes that were refused", "volumes grown", "changes of owner"];
    assert_passes(Scenario::Volumes, (0..40).chain([11299]), &events);
}

#[test]
fn data_owners_and_repair_spread_evenly() {
    assert_passes(Scenario::SmallScale, [0], &[]);
}

#[test]
fn a_volume_and_its_data_follow_the_client() {
    assert_passes(
        Scenario::Locality,
        0..4,
        &["handovers with a short pause", "extents that one pass left on other nodes"],
    );
}

#[test]
fn a_flood_does_not_starve_a_neighbour() {
    assert_passes(Scenario::Fairness, [0], &[]);
}

#[test]
fn room_on_absent_nodes_is_waited_for_and_not_refused() {
    assert_passes(Scenario::Cluster, [45, 199, 304, 353, 439, 505], &[]);
}

#[test]
fn a_delete_is_answered_when_more_copies_have_overfilled_the_pool() {
    assert_passes(Scenario::Cluster, [25, 78, 276], &["pools filled", "changes of copies"]);
}

#[test]
fn a_command_outlasts_a_watch_that_breaks_and_a_new_disk_may_be_full() {
    assert_passes(Scenario::Cluster, [20461, 20718], &[]);
}

#[test]
fn a_scrub_marks_a_seal_after_a_reboot_without_copying() {
    assert_passes(Scenario::Cluster, [104180], &[]);
}

#[test]
fn a_seed_decides_every_step() {
    for (scenario, seeds) in [(Scenario::PowerLoss, 1..2), (Scenario::Cluster, 0..20)] {
        let run = |seed| scenario.run(seed, None).unwrap();
        seeds.for_each(|seed| assert_eq!(run(seed), run(seed), "{scenario:?} with seed {seed}"));
        assert_ne!(run(1).trace, run(2).trace);
    }
}

/// Some seed must fail for this reason, and pass without the sabotage.
fn assert_noticed(scenario: Scenario, sabotage: Sabotage, reason: &str) {
    let fails =
        |&seed: &u64| scenario.run(seed, Some(sabotage)).is_err_and(|error| format!("{error:#}").contains(reason));
    let seed = (0..300).find(fails).unwrap_or_else(|| panic!("no seed fails with {reason:?}"));
    assert_passes(scenario, [seed], &[]);
}

#[test]
fn an_owner_that_ignores_fences_is_noticed() {
    assert_noticed(Scenario::Failover, Sabotage::IgnoredFences, "not linearizable");
}

#[test]
fn an_owner_that_outlives_its_lease_is_noticed() {
    assert_noticed(Scenario::Failover, Sabotage::ShortLeases, "not linearizable");
}

#[test]
fn an_answer_before_every_replica_has_the_append_is_noticed() {
    assert_noticed(Scenario::Failover, Sabotage::EarlyAnswers, "not linearizable");
    assert_noticed(Scenario::Failover, Sabotage::EarlyAnswers, "fits no allowed state");
}

#[test]
fn a_write_that_outlives_its_connection_is_noticed() {
    assert_noticed(Scenario::Volumes, Sabotage::UnheardCloses, "a volume differs");
}

#[test]
fn leaving_out_any_kind_of_flush_is_noticed() {
    for flush in [Operation::FlushWrite, Operation::FlushFile, Operation::FlushDirectory] {
        assert!(
            (0..40).any(|seed| Scenario::PowerLoss.run(seed, Some(Sabotage::IgnoredFlush(flush))).is_err()),
            "{flush:?}"
        );
    }
}
