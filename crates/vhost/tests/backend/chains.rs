//! A guest whose driver is wrong.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use weft_vhost::CHAIN_DESCRIPTORS_MAX;

use crate::front::*;
use crate::guest::*;
use crate::{Node, VOLUME_BYTES, noise, ring_properties};

#[test]
fn a_request_that_makes_no_sense_fails_alone_and_changes_nothing() {
    let node = Node::start();
    let (mut guest, end, data) = (node.boot(), VOLUME_BYTES / 512, noise(1, 2 << 20));
    for (kind, flags) in [(IN, WRITE), (OUT, 0)] {
        for (sector, bytes) in
            [(end, 512), (end - 1, 1024), (end - 2048, 2 << 20), (u64::MAX, 512), (1 << 55, 512), (0, 100)]
        {
            assert_eq!(guest.request(kind, sector, &data[..bytes], flags).0, IOERR, "{kind} {sector} {bytes}");
        }
        assert_eq!(guest.request(kind, 0, &data[..512], flags ^ WRITE), (IOERR, data[..512].to_vec()));
        let (head, status) = (guest.place(&header(kind, 0), 0), guest.place(&[UNTOUCHED], WRITE));
        for (address, bytes) in [(MEMORY_BYTES - 512, 1024), (u64::MAX - 511, 1024), (1 << 20, 33 << 20), (0, u32::MAX)]
        {
            guest.poke(status.0, &[UNTOUCHED]);
            assert_eq!(guest.perform(&[head, (address, bytes, flags), status]), IOERR, "{kind} {address} {bytes}");
        }
        guest.poke(status.0, &[UNTOUCHED]);
        assert_eq!(guest.perform(&[(head.0, 15, 0), status]), IOERR);
    }
    assert_eq!(guest.request(11, 0, &[end.to_le_bytes(), 1u64.to_le_bytes()].concat(), 0).0, IOERR);
    assert_eq!(guest.request(2, 0, &[], 0).0, UNSUPP);
    assert!([0, VOLUME_BYTES - (1 << 20)].iter().all(|&offset| guest.read(offset, 1 << 20) == [0; 1 << 20]));
}

#[test]
fn a_chain_without_a_place_for_an_answer_stops_only_its_queue() {
    let node = Node::start();
    let mut guest = Guest::boot(node.connect(), USUAL_FEATURES, 16);
    let (head, status) = (guest.place(&header(OUT, 0), 0), guest.place(&[UNTOUCHED], WRITE));
    let table = guest.place(&linked(0, &[head, status]), INDIRECT);
    let long = [vec![head; CHAIN_DESCRIPTORS_MAX], vec![status]].concat();
    let tables = [
        descriptor((head.0, 16, NEXT), 0),
        descriptor((head.0, 16, NEXT), RING_SIZE),
        linked(0, &[head]),
        linked(0, &[head, (status.0, 0, WRITE)]),
        linked(0, &[status, head]),
        linked(0, &[head, (MEMORY_BYTES, 1, WRITE)]),
        linked(0, &[guest.place(&linked(0, &long), INDIRECT)]),
        linked(0, &[guest.place(&linked(0, &[table]), INDIRECT)]),
        linked(0, &[table, status]),
        linked(0, &[(table.0, 16, INDIRECT)]),
        linked(0, &[(table.0, 33, INDIRECT)]),
        linked(0, &[(u64::MAX - 7, 32, INDIRECT)]),
    ];
    for table in &tables {
        guest.poke(guest.queue().table, table);
        guest.offer(0);
        guest.current += 1;
    }
    guest.offer(RING_SIZE);
    guest.current += 1;
    guest.poke(guest.queue().available + 2, &(RING_SIZE + 1).to_le_bytes());
    guest.kick();
    for (index, queue) in (0..).zip(&guest.queues[..=guest.current]) {
        await_event(&queue.error);
        assert_eq!(guest.front.ask(GET_VRING_BASE, &words(&[index, 0]), &[]), words(&[index, 0]));
    }
    assert_eq!(guest.peek(status.0, 1), [UNTOUCHED]);
    guest.current += 1;
    guest.write(0, &[1; 512]);
}

#[test]
fn random_descriptors_harm_nobody() {
    let node = Node::start();
    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..200 {
        let mut guest = node.boot();
        let start = guest.place(&header(random.random_range(0..14), random.random_range(0..8)), 0).0;
        for number in 0..8 {
            let address = [start, start + 4096, 0, 0x2000, MEMORY_BYTES - 8, u64::MAX][random.random_range(0..6)];
            let bytes = [0, 1, 16, 32, 513, u32::MAX][random.random_range(0..6)];
            let flags = [NEXT, NEXT, WRITE, WRITE, WRITE | NEXT, INDIRECT][random.random_range(0..6)];
            guest.poke(number * 16, &descriptor((address, bytes, flags), random.random_range(0..8)));
        }
        (0..8).for_each(|head| guest.offer(head));
        guest.kick();
        guest.set_enabled(true);
        guest.front.ask(GET_VRING_BASE, &words(&[0, 0]), &[]);
    }
    node.assert_serves_others();
}

#[test]
fn random_rings_are_served_or_given_up() {
    use ring_properties::{ADDRESSES, REGION_BYTES, REGIONS, RING_SIZE, serve_ring};
    let mut random = StdRng::seed_from_u64(1);
    let mut served = 0;
    for _ in 0..3000 {
        let available = (0..2 + RING_SIZE).flat_map(|_| random.random_range(0..=RING_SIZE).to_le_bytes());
        let mut memory: Vec<_> = available.collect();
        memory.resize(ADDRESSES.descriptors as usize, 0);
        while memory.len() < ring_properties::MEMORY_BYTES {
            let address = REGIONS[random.random_range(0..3)] + random.random_range(0..=REGION_BYTES / 16) * 16;
            let bytes = [0, 1, 16, 32, 64, 513, u32::MAX][random.random_range(0..7)];
            let flags = [NEXT, NEXT, WRITE, WRITE, WRITE | NEXT, INDIRECT][random.random_range(0..6)];
            memory.extend(descriptor((address, bytes, flags), random.random_range(0..=RING_SIZE)));
        }
        memory.insert(0, random.random_range(0..8));
        served += serve_ring(&memory);
    }
    assert!(served > 300, "{served}");
}
