use std::time::{Duration, Instant};

use weft_iscsi::Sense;
use weft_iscsi::wire::{Command, TaskRequest};
use weft_volume::reservation::{Access, Action, Change, Denial, Nexus, Reservations};
use weft_volume::{Client, Protocol, REGISTRANTS_MAX, RESERVE_LIFETIME};

use crate::MIB;
use crate::initiator::{CONFLICT, GOOD, Initiator, Outcome, TEST_UNIT_READY, WRITE, fails, on_range};
use crate::nodes::Nodes;
use crate::rig::run;

const RESERVE_6: &[u8] = &[0x16];
const REGISTER: u8 = 0;
const RESERVE: u8 = 1;
const RELEASE: u8 = 2;
const CLEAR: u8 = 3;
const PREEMPT: u8 = 4;
const PREEMPT_AND_ABORT: u8 = 5;
const WRITE_EXCLUSIVE: u8 = 1;
const EXCLUSIVE_ACCESS: u8 = 3;
const WRITE_EXCLUSIVE_REGISTRANTS_ONLY: u8 = 5;
const WRITE_EXCLUSIVE_ALL_REGISTRANTS: u8 = 7;

impl Initiator {
    fn reserve_out(&mut self, action: u8, kind: u8, key: u64, other_key: u64) -> Outcome {
        self.tell(&[0x5f, action, kind, 0, 0, 0, 0, 0, 24], [key, other_key, 0].map(u64::to_be_bytes).as_flattened())
    }

    /// Without the generation and the length.
    fn reserve_in(&mut self, action: u8) -> Vec<u8> {
        self.ask(&[0x5e, action, 0, 0, 0, 0, 0, 4, 0], 1024).unwrap().split_off(8)
    }

    fn try_write(&mut self) -> Outcome {
        self.write(0, &[1; 512])
    }

    fn try_write_until_good(&mut self) {
        let deadline = Instant::now() + 6 * RESERVE_LIFETIME;
        while self.try_write() != GOOD {
            assert!(Instant::now() < deadline);
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

/// Through alternate nodes, with the keys 1, 2 and 3. The first has reserved.
fn registrants(nodes: &Nodes, kind: u8) -> [Initiator; 3] {
    let mut all = [1, 2, 3].map(|key| {
        let mut initiator = nodes.session((key as usize + 1) % 2, &format!("host-{key}"), "");
        assert_eq!(initiator.reserve_out(REGISTER, 0, 0, key), GOOD);
        initiator
    });
    assert_eq!(all[0].reserve_out(RESERVE, kind, 1, 0), GOOD);
    all
}

#[test]
fn a_persistent_reservation_holds_through_another_node_and_after_a_restart() {
    let nodes = Nodes::start(MIB);
    registrants(&nodes, WRITE_EXCLUSIVE).into_iter().for_each(Initiator::log_out);
    nodes.open("disk", MIB);
    let [mut holder, mut other, mut other_path] =
        [(0, "host-1"), (1, "host-2"), (1, "host-1")].map(|(node, name)| nodes.session(node, name, ""));
    assert_eq!([holder.try_write(), other.try_write(), other_path.try_write()], [GOOD, CONFLICT, CONFLICT]);
    assert_eq!((other.read(0, 512), other.ask(TEST_UNIT_READY, 0)), (Ok(vec![1; 512]), GOOD));
    assert_eq!(other.ask(RESERVE_6, 0), CONFLICT);
    assert_eq!(other.reserve_in(0), [1, 2, 3].map(u64::to_be_bytes).concat());
    assert_eq!(other.reserve_in(1), [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, WRITE_EXCLUSIVE, 0, 0]);
    let status = other.reserve_in(3);
    assert_eq!(status[7..28], [1, 0, 0, 0, 0, 1, WRITE_EXCLUSIVE, 0, 0, 0, 0, 0, 1, 0, 0, 0, 28, 0x45, 0, 0, 24]);
    assert_eq!((&status[28..52], status.len()), (&b"host-1,i,0x000000000000\0"[..], 3 * 52));
}

#[test]
fn a_preempted_host_is_told_once_and_fenced_for_good() {
    let nodes = Nodes::start(MIB);
    let [mut victim, mut taker, mut witness] = registrants(&nodes, WRITE_EXCLUSIVE_REGISTRANTS_ONLY);
    assert_eq!(taker.reserve_out(PREEMPT, EXCLUSIVE_ACCESS, 2, 9), CONFLICT);
    assert_eq!(taker.reserve_out(PREEMPT, EXCLUSIVE_ACCESS, 3, 1), CONFLICT);
    assert_eq!(taker.reserve_out(PREEMPT, EXCLUSIVE_ACCESS, 2, 0), fails(Sense::INVALID_FIELD_IN_PARAMETERS));
    assert_eq!(taker.reserve_out(PREEMPT_AND_ABORT, EXCLUSIVE_ACCESS, 2, 1), GOOD);
    nodes.open("disk", MIB);
    assert_eq!([victim.try_write(), victim.read(0, 512)], [fails(Sense::REGISTRATIONS_PREEMPTED), CONFLICT]);
    assert_eq!(witness.ask(&[0x03, 0, 0, 0, 18], 18), Ok(Sense::RESERVATIONS_RELEASED.encode().into()));
    assert_eq!([witness.try_write(), taker.try_write()], [CONFLICT, GOOD]);

    assert_eq!(taker.reserve_out(RELEASE, WRITE_EXCLUSIVE, 2, 0), fails(Sense::INVALID_RELEASE));
    assert_eq!(witness.reserve_out(CLEAR, 0, 3, 0), GOOD);
    assert_eq!([taker.try_write(), taker.try_write()], [fails(Sense::RESERVATIONS_PREEMPTED), GOOD]);
    assert_eq!((victim.try_write(), witness.reserve_in(0)), (GOOD, Vec::new()));
}

#[test]
fn a_preemption_or_a_reset_fails_the_writes_that_another_host_has_under_way() {
    for (sense, asks_for_sense) in
        [(Sense::REGISTRATIONS_PREEMPTED, false), (Sense::REGISTRATIONS_PREEMPTED, true), (Sense::RESET, false)]
    {
        let nodes = Nodes::start(MIB);
        let [mut taker, mut victim, _] = registrants(&nodes, WRITE_EXCLUSIVE);
        assert_eq!([taker.reserve_out(RELEASE, WRITE_EXCLUSIVE, 1, 0), victim.try_write()], [GOOD, GOOD]);
        // One waits for its data, and one is held up between the nodes.
        let (_, request) = victim.begin_write(512);
        let (trapped, command) = (nodes.trap(), victim.command(&on_range(WRITE, 0, 512), true, 512));
        victim.send(command, &[2; 512]);
        let write = trapped.recv().unwrap();
        if sense == Sense::RESET {
            taker.manage(TaskRequest::LOGICAL_UNIT_RESET, &Command::default());
            assert_eq!(taker.ask(TEST_UNIT_READY, 0), fails(sense));
        } else {
            assert_eq!(taker.reserve_out(PREEMPT_AND_ABORT, WRITE_EXCLUSIVE, 1, 2), GOOD);
        }
        let (first, told) = match asks_for_sense {
            true => (victim.ask(&[0x03, 0, 0, 0, 18], 18), Ok(sense.encode().into())),
            false => (victim.read(0, 512), fails(sense)),
        };
        let outcomes = [first, victim.finish(&[])];
        assert!(outcomes.contains(&told) && outcomes.contains(&fails(Sense::CLEARED_BY_ANOTHER)), "{outcomes:?}");
        nodes.deliver(write);
        victim.supply(&request, &[3; 512]);
        assert_eq!([victim.finish(&[]), taker.read(0, 512)], [fails(Sense::CLEARED_BY_ANOTHER), Ok(vec![1; 512])]);
        assert_eq!(victim.try_write(), GOOD);
    }
}

#[test]
fn a_reservation_of_all_registrants_lasts_until_the_last_has_gone() {
    let nodes = Nodes::start(MIB);
    let [mut first, mut second, mut third] = registrants(&nodes, WRITE_EXCLUSIVE_ALL_REGISTRANTS);
    assert_eq!([first.reserve_out(REGISTER, 0, 1, 0), first.try_write()], [GOOD, CONFLICT]);
    assert_eq!(second.reserve_out(PREEMPT, WRITE_EXCLUSIVE_ALL_REGISTRANTS, 2, 0), GOOD);
    assert_eq!([third.try_write(), third.try_write()], [fails(Sense::REGISTRATIONS_PREEMPTED), CONFLICT]);
    assert_eq!([second.reserve_out(REGISTER, 0, 2, 0), third.try_write()], [GOOD, GOOD]);
}

#[test]
fn a_reserve_ends_with_its_session_or_a_reset_and_its_holder_is_told() {
    let nodes = Nodes::start(MIB);
    let [mut holder, mut other] = [0, 1].map(|node| nodes.session(node, "a", ""));
    assert_eq!([holder.ask(RESERVE_6, 0), other.ask(TEST_UNIT_READY, 0)], [GOOD, CONFLICT]);
    assert_eq!([other.try_write(), other.reserve_out(REGISTER, 0, 0, 1)], [CONFLICT, CONFLICT]);
    let mut holder = nodes.session(0, "a", "");
    assert_eq!([other.try_write(), holder.try_write(), holder.ask(RESERVE_6, 0)], [GOOD, fails(Sense::RESET), GOOD]);

    other.manage(TaskRequest::LOGICAL_UNIT_RESET, &Command::default());
    for initiator in [&mut holder, &mut other] {
        assert_eq!([initiator.try_write(), initiator.ask(TEST_UNIT_READY, 0)], [fails(Sense::RESET), GOOD]);
    }
    assert_eq!(other.ask(RESERVE_6, 0), GOOD);
    other.log_out();
    assert_eq!(holder.try_write(), GOOD);
}

#[test]
fn a_reserve_lapses_only_if_no_session_keeps_it() {
    let (kept, orphaned) = (Nodes::start(MIB), Nodes::start(MIB));
    let mut holder = kept.session(1, "a", "");
    assert_eq!(holder.ask(RESERVE_6, 0), GOOD);
    // As that of a node which has died.
    let nexus = Some(Nexus("gone".into()));
    let client = Client { protocol: Protocol::Iscsi, address: None, nexus, is_connected: Box::new(|| true) };
    let attachment = orphaned.rig.volumes.attach(orphaned.rig.volumes.by_name("disk").unwrap(), client).unwrap();
    run(&orphaned.rig.core, async move || attachment.reserve(Action::Reserve).await).unwrap().unwrap();
    let mut other = orphaned.session(1, "b", "");
    assert_eq!(other.try_write(), CONFLICT);
    other.try_write_until_good();
    assert_eq!([kept.session(0, "b", "").try_write(), holder.try_write()], [CONFLICT, GOOD]);
}

#[test]
fn registrants_and_attentions_are_bounded() {
    let (mut state, nexus) = (Reservations::default(), |index: usize| Nexus(index.to_string().into()));
    let register = Action::Register { key: None, new_key: 1 };
    for first in [0, REGISTRANTS_MAX] {
        (first..first + REGISTRANTS_MAX).for_each(|index| state.apply(Some(&nexus(index)), &register).unwrap());
        assert_eq!(state.apply(Some(&nexus(usize::MAX)), &register), Err(Denial::Full));
        state.apply(Some(&nexus(first)), &Action::Persistent { key: 1, change: Change::Clear }).unwrap();
    }
    let is_waiting = |index: &usize| state.permits(Some(&nexus(*index)), Access::Read).is_err();
    assert_eq!((0..2 * REGISTRANTS_MAX).filter(is_waiting).count(), REGISTRANTS_MAX);
}
