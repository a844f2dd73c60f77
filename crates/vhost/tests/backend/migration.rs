//! What a live migration needs: the log of dirty pages, a clean stop, and two front ends at once.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::front::*;
use crate::guest::*;
use crate::{Node, eventually, noise};

/// Where the used ring is logged, which need not be where it lies.
const LOGGED_RING: u64 = MEMORY_BYTES;
const LOG_BYTES: u64 = MEMORY_BYTES / 4096 / 8 + 1;

fn start_logging(guest: &Guest, bytes: u64) -> File {
    let log = memory_file(bytes);
    guest.front.tell(SET_LOG_BASE, &longs(&[bytes, 0]), &[&log]);
    guest.front.tell(SET_FEATURES, &longs(&[guest.features | LOG_ALL]), &[]);
    log
}

/// Takes the pages out of the log.
fn take_dirty(log: &File) -> BTreeSet<u64> {
    let mut bits = vec![0; LOG_BYTES as usize];
    log.read_exact_at(&mut bits, 0).unwrap();
    log.write_all_at(&vec![0; bits.len()], 0).unwrap();
    (0..LOG_BYTES * 8).filter(|page| bits[*page as usize / 8] >> (page % 8) & 1 == 1).collect()
}

fn stop(guest: &Guest) -> Vec<u8> {
    guest.front.ask(GET_VRING_BASE, &words(&[0, 0]), &[])
}

#[test]
fn exactly_the_written_pages_are_logged_also_for_a_request_from_before() {
    let node = Node::start();
    let mut guest = node.boot();
    let (read, log) = node.without_owner(|| {
        let read = guest.begin_read(0, 3 * 4096 + 512);
        eventually(|| guest.is_in_flight(read.head));
        let log = start_logging(&guest, LOG_BYTES);
        guest.set_addresses(0, Some(LOGGED_RING));
        take_dirty(&log);
        (read, log)
    });
    guest.reap();
    let write = guest.begin_write(0, &[1; 4096]);
    guest.reap();
    stop(&guest);
    let written = [read.data, read.data + 4096, read.data + 8192, read.data + 12288, read.status, write.status];
    assert_eq!(take_dirty(&log), written.into_iter().chain([LOGGED_RING]).map(|it| it / 4096).collect());

    guest.start();
    guest.read(0, 4096);
    assert_eq!(take_dirty(&log), BTreeSet::new());
}

#[test]
fn a_log_that_is_too_short_ends_the_connection() {
    let node = Node::start();
    let mut guest = node.boot();
    start_logging(&guest, 8);
    guest.begin_read(0, 4096);
    guest.front.assert_closed();
    assert_eq!(guest.number(guest.queue().used + 2), 0);
}

#[test]
fn a_stop_waits_for_what_was_taken_and_the_destination_does_the_rest() {
    let node = Node::start();
    let (mut guest, destination, data) = (node.boot(), node.connect(), noise(1, 4096));
    destination.ask(GET_FEATURES, &[], &[]);
    let (taken, left) = node.without_owner(|| {
        let taken = guest.begin_write(0, &data);
        eventually(|| guest.is_in_flight(taken.head));
        guest.set_enabled(false);
        let left = guest.begin_read(0, 4096);
        guest.front.send(&message(GET_VRING_BASE, VERSION, &words(&[0, 0])), &[]);
        (taken, left)
    });
    assert_eq!(guest.front.reply(GET_VRING_BASE).0, words(&[0, 1]));
    assert_eq!((guest.number(guest.queue().used + 2), guest.status(taken), guest.status(left)), (1, OK, UNTOUCHED));

    // The record does not migrate.
    let _source = std::mem::replace(&mut guest.front, destination);
    guest.record = node.boot().record;
    guest.start();
    assert_eq!([guest.reap().0, guest.reap().0], [taken.head, left.head]);
    assert_eq!(guest.peek(left.data, 4096), data);
}

/// It needs no owner, so it would overtake what does. Returns once it is finished.
fn flush(guest: &mut Guest) -> u16 {
    let flush = guest.prepare(4, 0, &[], 0);
    guest.offer(flush.head);
    eventually(|| guest.status(flush) == OK);
    // This is answered between two turns.
    guest.set_enabled(true);
    flush.head
}

#[test]
fn the_destination_answers_each_request_once_if_the_source_dies_while_logging() {
    let node = Node::start();
    let mut guest = node.boot();
    let heads = node.without_owner(|| {
        let read = guest.begin_read(0, 512);
        eventually(|| guest.is_in_flight(read.head));
        start_logging(&guest, LOG_BYTES);
        let heads = [read.head, flush(&mut guest)];
        guest.disconnect();
        heads
    });
    assert_eq!(guest.number(guest.queue().used + 2), 0);
    (guest.front, guest.record) = (node.connect(), node.boot().record);
    guest.start();
    start_logging(&guest, LOG_BYTES);
    assert_eq!(BTreeSet::from([guest.reap().0, guest.reap().0]), heads.into());
    guest.assert_answers(&[]);
}

#[test]
fn a_request_that_was_overtaken_before_logging_is_the_next_to_be_answered() {
    let node = Node::start();
    let mut guest = node.boot();
    let heads = node.without_owner(|| {
        let (read, early) = (guest.begin_read(0, 512), flush(&mut guest));
        start_logging(&guest, LOG_BYTES);
        [early, read.head, flush(&mut guest), flush(&mut guest)]
    });
    guest.assert_answers(&heads);
}

#[test]
fn answers_that_waited_for_older_ones_are_shown_when_a_migration_is_cancelled() {
    let node = Node::start();
    let mut guest = node.boot();
    start_logging(&guest, LOG_BYTES);
    let read = node.without_owner(|| {
        let (read, held) = (guest.begin_read(0, 512), flush(&mut guest));
        guest.front.tell(SET_FEATURES, &longs(&[guest.features]), &[]);
        assert_eq!(guest.reap().0, held);
        read
    });
    guest.assert_answers(&[read.head]);
}
