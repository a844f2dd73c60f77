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
