//! A front end that is wrong, slow or takes its memory away.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use weft_vhost::{QUEUES_MAX, REGIONS_MAX};

use crate::front::*;
use crate::guest::*;
use crate::{Node, eventually, noise, properties};

fn slot(address: u64, bytes: u64) -> Vec<u8> {
    [longs(&[0]), region(address, bytes)].concat()
}

#[test]
fn a_wrong_message_is_refused_and_ends_only_its_connection() {
    let node = Node::start();
    let (page, on_disk) = (memory_file(4096), File::open("/dev/zero").unwrap());
    let socket = File::from(OwnedFd::from(UnixStream::pair().unwrap().0));
    let elsewhere = |file_offset: u64, bytes| longs(&[0, 1 << 40, bytes, 0, file_offset]);
    let cases: [(u32, Vec<u8>, &[&File]); 17] = [
        (1000, vec![], &[]),
        (SET_FEATURES, vec![0; 7], &[]),
        (SET_FEATURES, longs(&[1 << 34]), &[]),
        (SET_VRING_NUM, words(&[QUEUES_MAX.into(), 128]), &[]),
        (SET_VRING_NUM, words(&[1, 100]), &[]),
        (SET_VRING_NUM, words(&[0, 64]), &[]),
        (SET_VRING_KICK, longs(&[1]), &[&event()]),
        (SET_VRING_KICK, longs(&[0x100]), &[]),
        (SET_VRING_CALL, longs(&[0]), &[&socket]),
        (SET_MEM_TABLE, [words(&[2, 0]), region(0, 4096)].concat(), &[&page]),
        (SET_MEM_TABLE, [words(&[1, 0]), region(0, 4096)].concat(), &[]),
        (ADD_MEM_REG, slot(0, 4096), &[&page]),
        (ADD_MEM_REG, elsewhere(0, 4097), &[&page]),
        (ADD_MEM_REG, elsewhere(u64::MAX, 2), &[&page]),
        (ADD_MEM_REG, elsewhere(0, 4096), &[&on_disk]),
        (ADD_MEM_REG, elsewhere(0, 9 << 40), &[&memory_file(9 << 40)]),
        (REM_MEM_REG, slot(0, 4096), &[]),
    ];
    for (request, payload, files) in cases {
        node.boot().front.assert_refuses(request, &payload, files);
    }
    let unanswered: [(_, &[&File]); 3] = [
        (message(GET_FEATURES, 2, &[]), &[]),
        (words(&[GET_FEATURES, VERSION, u32::MAX]), &[]),
        (message(GET_FEATURES, VERSION, &[]), &[&page; 20]),
    ];
    for (bytes, files) in unanswered {
        let front = node.connect();
        front.send(&bytes, files);
        front.assert_closed();
    }
    node.assert_serves_others();
    eventually(|| node.listing.attachments().is_empty());
}

#[test]
fn a_ring_must_be_aligned_and_in_memory() {
    let node = Node::start();
    for used in [0x2001, MEMORY_BYTES - 8, MEMORY_BYTES] {
        let mut guest = node.boot();
        guest.front.ask(GET_VRING_BASE, &words(&[0, 0]), &[]);
        guest.queues[0].used = used;
        guest.set_addresses(0, None);
        guest.front.assert_refuses(SET_VRING_KICK, &longs(&[0]), &[&event()]);
    }
}

#[test]
fn half_a_message_unread_replies_and_a_full_eventfd_hold_up_nobody() {
    let node = Node::start();
    let (slow, deaf, question) = (node.connect(), node.connect(), message(GET_FEATURES, VERSION, &[]));
    slow.send(&question[..5], &[]);
    deaf.socket.set_nonblocking(true).unwrap();
    // Far more than the socket holds of replies.
    let mut sent = 0;
    eventually(|| {
        sent += (&deaf.socket).write(&question.repeat(1000)).unwrap_or(0);
        sent > 100_000
    });
    let (guest, full) = (node.boot(), event());
    (&full).write_all(&(u64::MAX - 1).to_ne_bytes()).unwrap();
    guest.front.tell(SET_VRING_CALL, &longs(&[0]), &[&full]);
    node.assert_serves_others();
    slow.send(&question[5..], &[]);
    assert_eq!(slow.reply(GET_FEATURES).0.len(), 8);
}

#[test]
fn memory_that_shrinks_ends_the_connection_and_writes_nothing() {
    let node = Node::start();
    let data = noise(1, 65536);
    node.boot().write(0, &data);
    for (kind, flags) in [(OUT, 0), (IN, WRITE)] {
        let mut guest = node.boot();
        let (head, status) = (guest.place(&header(kind, 0), 0), guest.place(&[UNTOUCHED], WRITE));
        guest.memory.set_len(MEMORY_BYTES - 4096).unwrap();
        let head = guest.describe(&[head, (MEMORY_BYTES - 65536, 65536, flags), status]);
        guest.offer(head);
        guest.front.assert_closed();
        assert_eq!(guest.number(guest.queue().used + 2), 0);
    }
    let guest = node.boot();
    guest.memory.set_len(0).unwrap();
    guest.kick();
    guest.front.assert_closed();
    assert_eq!(node.boot().read(0, 65536), data);
}

#[test]
fn regions_come_and_go_while_requests_run() {
    let node = Node::start();
    let (mut guest, data, half) = (node.boot(), noise(2, 8192), MEMORY_BYTES / 2);
    guest.write(0, &data);
    let (head, status) = (guest.place(&header(IN, 0), 0), guest.place(&[UNTOUCHED], WRITE));
    let across = [head, (half - 100, 8192, WRITE), status];

    // As QEMU splits a region: for a moment not even the ring is in memory.
    let early = node.without_owner(|| {
        let early = guest.begin_read(0, 8192);
        eventually(|| guest.is_in_flight(early.head));
        guest.front.tell(REM_MEM_REG, &slot(0, MEMORY_BYTES), &[]);
        early
    });
    assert_eq!((guest.reap().0, guest.peek(early.data, 8192)), (early.head, data.clone()));
    let parts = [slot(half, half), slot(0, half)];
    parts.iter().for_each(|part| guest.front.tell(ADD_MEM_REG, part, &[&guest.memory]));
    guest.front.tell(REM_MEM_REG, &parts[0], &[]);
    let late = guest.describe(&across);
    guest.offer(late);
    guest.front.tell(ADD_MEM_REG, &parts[0], &[&guest.memory]);
    assert_eq!((guest.reap(), guest.peek(half - 100, 8192)), ((late, 8193), data));

    guest.front.tell(REM_MEM_REG, &parts[0], &[]);
    assert_eq!(guest.perform(&across), IOERR);
    guest.front.tell(SET_MEM_TABLE, &[words(&[1, 0]), region(0, MEMORY_BYTES)].concat(), &[&guest.memory]);
    assert_eq!(guest.perform(&across), OK);
}

#[test]
fn regions_need_no_alignment_and_their_number_is_limited() {
    let node = Node::start();
    let (mut guest, data) = (node.boot(), noise(3, 512));
    let unaligned = |number: usize| longs(&[0, (1 << 40) + number as u64 * 512, 512, 0, (1 << 20) + 7]);
    guest.place(&[&[0; 7], &data[..]].concat(), 0);
    (1..REGIONS_MAX).for_each(|number| guest.front.tell(ADD_MEM_REG, &unaligned(number), &[&guest.memory]));
    let buffers = [guest.place(&header(OUT, 0), 0), ((1 << 40) + 512, 2048, 0), guest.place(&[UNTOUCHED], WRITE)];
    assert_eq!((guest.perform(&buffers), guest.read(0, 2048)), (OK, data.repeat(4)));
    guest.front.assert_refuses(ADD_MEM_REG, &unaligned(0), &[&guest.memory]);
}

#[test]
fn random_messages_are_decoded_or_refused() {
    let mut random = StdRng::seed_from_u64(1);
    for seed in 0..20_000 {
        let payload = noise(seed, random.random_range(0..80));
        properties::decode_message(&message(random.random_range(0..45), random.random_range(0..10), &payload));
    }
}

#[test]
fn an_eventfd_that_is_later_made_blocking_and_filled_holds_up_nobody() {
    let node = Node::start();
    let (guest, call) = (node.boot(), event());
    rustix::io::ioctl_fionbio(&call, true).unwrap();
    guest.front.tell(SET_VRING_CALL, &longs(&[0]), &[&call]);
    await_event(&call);
    rustix::io::ioctl_fionbio(&call, false).unwrap();
    (&call).write_all(&(u64::MAX - 1).to_ne_bytes()).unwrap();
    // It is answered after the queue has repeated its interrupt.
    guest.set_enabled(true);
}
