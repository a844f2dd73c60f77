//! Requests in flight when a connection or the process ends.

use std::net::Shutdown;
use std::os::unix::fs::FileExt;

use crate::front::*;
use crate::guest::*;
use crate::{Node, eventually, noise};

impl Guest {
    /// The back end drops what it was doing, and tidies nothing.
    pub fn disconnect(&self) {
        self.front.socket.shutdown(Shutdown::Write).unwrap();
        self.front.assert_closed();
    }

    pub fn reconnect(&mut self, node: &Node) {
        self.disconnect();
        self.front = node.connect();
        self.start();
    }

    /// Stops the queue, and checks that these requests and no others have been answered since the last look.
    #[track_caller]
    pub fn assert_answers(&mut self, expected: &[u16]) {
        assert_eq!(Vec::from_iter(expected.iter().map(|_| self.reap().0)), expected);
        let offered = self.queue().offered;
        assert_eq!(self.front.ask(GET_VRING_BASE, &words(&[0, 0]), &[]), words(&[0, offered.into()]));
        assert_eq!(self.number(self.queue().used + 2), offered);
        assert!(!(0..RING_SIZE).any(|head| self.is_in_flight(head)));
    }
}

#[test]
fn requests_that_others_overtook_are_taken_up_again_in_order() {
    let node = Node::start();
    let mut guest = node.boot();
    let writes = node.without_owner(|| {
        let mut writes: Vec<_> = (0..10).map(|seed| guest.prepare(OUT, 0, &noise(seed, 512), 0)).collect();
        let flush = guest.prepare(4, 0, &[], 0);
        writes.reverse();
        for write in &writes {
            guest.offer(write.head);
            // So many that the ring no longer holds the first writes.
            for _ in 0..20 {
                guest.offer(flush.head);
                assert_eq!(guest.reap().0, flush.head);
            }
            if write.head % 2 == 0 {
                guest.reconnect(&node);
            }
        }
        guest.disconnect();
        writes
    });
    node.rig.open("disk", crate::VOLUME_BYTES);
    guest.front = node.connect();
    guest.start();
    let mut answered: Vec<_> = writes.iter().map(|_| guest.reap().0).collect();
    answered.sort_by_key(|&head| std::cmp::Reverse(head));
    assert!(answered.iter().eq(writes.iter().map(|write| &write.head)));
    assert_eq!(guest.read(0, 512), noise(0, 512));
    guest.assert_answers(&[]);
}

/// The test plays the process that died: it makes each write that the specification lists, and stops after any of them.
#[test]
fn each_request_is_answered_once_wherever_the_process_died() {
    let node = Node::start();
    for steps_made in 0.. {
        let mut guest = node.boot();
        guest.disconnect();
        let heads = [(); 4].map(|()| guest.prepare(4, 0, &[], 0).head);
        let [first, second, third, fourth] = [heads[2], heads[0], heads[3], heads[1]];
        [first, second, third, fourth].into_iter().for_each(|head| guest.offer(head));

        let (record, memory, used) = (&guest.record.0, &guest.memory, guest.queue().used);
        let entry = |head: u16| 16 + u64::from(head) * 16;
        let mut steps = Vec::new();
        for (order, head) in (7..).zip([first, second, third]) {
            steps.extend([(record, entry(head) + 8, order), (record, entry(head), 1)]);
        }
        for (at, head, before) in [(4, third, 0), (12, first, third)] {
            steps.extend([(memory, used + at, head), (record, entry(head) + 6, before), (record, 12, head)]);
        }
        steps.extend([(memory, used + 2, 2), (record, entry(first), 0), (record, entry(third), 0), (record, 14, 2)]);
        let Some(made) = steps.get(..steps_made) else { break };
        made.iter().for_each(|(file, at, value)| file.write_all_at(&value.to_le_bytes(), *at).unwrap());

        let was_shown = guest.number(used + 2) == 2;
        guest.front = node.connect();
        guest.start();
        guest.assert_answers(&if was_shown { [third, first, second, fourth] } else { [first, second, third, fourth] });
    }
}

#[test]
fn a_new_connection_repeats_the_interrupt_that_may_have_been_lost() {
    let node = Node::start();
    let mut guest = node.boot();
    guest.queues[0].call = event();
    guest.reconnect(&node);
    await_event(&guest.queue().call);
}

#[test]
fn a_front_end_that_leaves_during_a_drain_is_let_go() {
    let node = Node::start();
    let mut guest = node.boot();
    node.without_owner(|| {
        let write = guest.begin_write(0, &[1; 65536]);
        eventually(|| guest.is_in_flight(write.head));
        guest.front.send(&message(GET_VRING_BASE, VERSION, &words(&[0, 0])), &[]);
        guest.disconnect();
        eventually(|| node.listing.attachments().is_empty() && node.budget.used_bytes() == 0);
    });
}

#[test]
fn a_record_of_noise_harms_nobody() {
    let node = Node::start();
    let mut guest = node.boot();
    guest.disconnect();
    guest.record.0.write_all_at(&noise(1, 2048), 12).unwrap();
    guest.front = node.connect();
    guest.start();
    await_event(&guest.queue().error);
    node.assert_serves_others();
}
