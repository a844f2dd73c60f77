//! What a guest with a sound driver sees.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use weft_vhost::QUEUES_MAX;

use crate::front::*;
use crate::guest::*;
use crate::{Node, VOLUME_BYTES, eventually, noise};

const FLUSH: u32 = 4;
const GET_ID: u32 = 8;
const DISCARD: u32 = 11;
const WRITE_ZEROES: u32 = 13;

fn range(sector: u64, sectors: u32, flags: u32) -> Vec<u8> {
    [&sector.to_le_bytes()[..], &sectors.to_le_bytes(), &flags.to_le_bytes()].concat()
}

fn configuration(front: &Front) -> Vec<u8> {
    front.ask(GET_CONFIG, &[words(&[0, 60, 0]), vec![0; 60]].concat(), &[]).split_off(12)
}

#[test]
fn what_is_written_is_read_back_at_every_size() {
    let node = Node::start();
    let mut guest = node.boot();
    for bytes in [0, 512, 4096, 65536, 1 << 20, (5 << 20) + 512] {
        let data = noise(bytes as u64, bytes);
        guest.write(1536, &data);
        assert!(guest.read(1024, bytes + 1024) == [&[0; 512], &data[..], &[0; 512]].concat(), "{bytes}");
    }
    assert_eq!(guest.request(FLUSH, 0, &[], 0).0, OK);
    eventually(|| node.budget.used_bytes() == 0);
}

#[test]
fn buffers_may_be_cut_anywhere_and_listed_in_an_indirect_table() {
    let node = Node::start();
    let (mut guest, data) = (node.boot(), noise(1, 8192));
    let mut buffers: Vec<_> = [header(OUT, 8), data.clone()].concat().chunks(11).map(|it| guest.place(it, 0)).collect();
    buffers.push(guest.place(&[UNTOUCHED], WRITE));
    let (first, table) = (buffers[0], guest.place(&linked(0, &buffers[1..]), INDIRECT));
    let head = guest.describe(&[first, table]);
    guest.offer(head);
    assert_eq!(guest.reap(), (head, 1));

    let buffers = [guest.place(&header(IN, 8), 0), guest.place(&[1; 5000], WRITE), guest.place(&[1; 3193], WRITE)];
    assert_eq!(guest.perform(&buffers), OK);
    assert_eq!([guest.peek(buffers[1].0, 5000), guest.peek(buffers[2].0, 3192)].concat(), data);
}

#[test]
fn every_queue_carries_deep_batches_with_and_without_an_event_index() {
    let node = Node::start();
    for (features, queues, rounds) in [(USUAL_FEATURES, QUEUES_MAX, 1), (USUAL_FEATURES & !EVENT_IDX, 2, 10)] {
        let mut guest = Guest::boot(node.connect(), features, queues);
        for round in 0..rounds {
            let offset = |queue: usize, number: u64| (queue as u64 * 40 + number) * 512;
            for queue in 0..guest.queues.len() {
                guest.current = queue;
                (0..40).map(|it| offset(queue, it)).for_each(|at| _ = guest.begin_write(at, &noise(at + round, 512)));
            }
            for queue in 0..guest.queues.len() {
                guest.current = queue;
                (0..40).for_each(|_| assert_eq!(guest.reap().1, 1));
                let expected: Vec<_> = (0..40).flat_map(|it| noise(offset(queue, it) + round, 512)).collect();
                assert!(guest.read(offset(queue, 0), 40 * 512) == expected);
            }
        }
    }
}

#[test]
fn the_rings_indices_wrap_around() {
    let node = Node::start();
    let mut guest = node.boot();
    let flush = guest.prepare(FLUSH, 0, &[], 0);
    for _ in 0..66_000 {
        guest.offer(flush.head);
        assert_eq!(guest.reap(), (flush.head, 1));
    }
}

#[test]
fn discarding_and_zeroing_leave_the_neighbours() {
    let node = Node::start();
    let mut guest = node.boot();
    for (kind, flags) in [(DISCARD, 0), (WRITE_ZEROES, 0), (WRITE_ZEROES, 1)] {
        let mut data = noise(2, 16384);
        guest.write(0, &data);
        assert_eq!(guest.request(kind, 0, &range(7, 9, flags), 0).0, OK);
        data[7 * 512..16 * 512].fill(0);
        assert_eq!(guest.read(0, 16384), data);
    }
    assert_eq!(guest.request(DISCARD, 0, &range(0, 8, 1), 0).0, UNSUPP);
    assert_eq!(guest.request(WRITE_ZEROES, 0, &range(0, 8, 2), 0).0, UNSUPP);
}

#[test]
fn the_device_tells_its_size_sectors_and_serial_and_has_no_cache() {
    let node = Node::start();
    let mut guest = node.boot();
    let space = configuration(&guest.front);
    assert_eq!(space[..8], (VOLUME_BYTES / 512).to_le_bytes());
    assert_eq!((&space[20..24], space[24], space[32]), (&512u32.to_le_bytes()[..], 3, 0));
    assert_eq!(guest.front.ask(GET_CONFIG, &words(&[250, 60, 0]), &[]), []);
    let serial = format!("{:032x}", node.listing.description().serial);
    assert_eq!(guest.request(GET_ID, 0, &[0; 20], WRITE), (OK, serial.as_bytes()[..20].to_vec()));
}

#[test]
fn growth_is_announced_also_to_a_front_end_that_was_away() {
    let node = Node::start();
    let mut guest = node.boot();
    let listen = |guest: &Guest| {
        let (ours, theirs) = UnixStream::pair().unwrap();
        guest.front.tell(SET_BACKEND_REQ_FD, &[], &[&OwnedFd::from(theirs).into()]);
        Front::new(ours).socket
    };
    let hear = |mut socket: UnixStream| {
        let mut heard = [0; 12];
        socket.read_exact(&mut heard).unwrap();
        assert_eq!(heard[..], message(2, VERSION, &[]));
    };
    configuration(&guest.front);
    let socket = listen(&guest);
    node.rig.change("disk", |volume| volume.size_bytes *= 2);
    hear(socket);
    assert_eq!(configuration(&guest.front)[..8], (2 * VOLUME_BYTES / 512).to_le_bytes());
    guest.write(VOLUME_BYTES, &[1; 512]);

    guest.reconnect(&node);
    hear(listen(&guest));
}

#[test]
fn a_disk_that_waits_with_large_requests_on_many_queues_leaves_memory_for_others() {
    let node = Node::with_memory(12 << 20);
    let (mut guest, data) = (Guest::boot(node.connect(), USUAL_FEATURES, 10), noise(3, 3 << 20));
    let mut other = Guest::boot(node.connect_to(node.rig.open("other", VOLUME_BYTES)), USUAL_FEATURES, 1);
    node.without_owner(|| {
        for queue in 0..10 {
            guest.current = queue;
            guest.begin_write((queue * data.len()) as u64, &data);
        }
        eventually(|| node.budget.used_bytes() > 3 << 20);
        other.write(0, &data[..1 << 20]);
        eventually(|| node.budget.used_bytes() < 5 << 20);
    });
    for queue in 0..10 {
        guest.current = queue;
        guest.reap();
    }
    assert!(guest.read(0, 30 << 20) == data.repeat(10));
}

#[test]
fn deleting_the_volume_closes_the_connection() {
    let node = Node::start();
    let guest = node.boot();
    node.rig.volumes.remove(node.listing.description().id);
    guest.front.assert_closed();
}

#[test]
fn each_read_of_a_batch_gets_its_own_data() {
    let node = Node::start();
    let (mut guest, data) = (node.boot(), noise(1, 21 * 8192));
    guest.write(0, &data);
    guest.set_enabled(false);
    let reads: Vec<_> = (0..21).map(|index| guest.begin_read(index * 8192, 8192)).collect();
    guest.set_enabled(true);
    for _ in &reads {
        let head = guest.reap().0;
        let (read, expected) = reads.iter().zip(data.chunks(8192)).find(|(read, _)| read.head == head).unwrap();
        assert!(guest.status(*read) == OK && guest.peek(read.data, 8192) == expected);
    }
}
