//! The commands, used well and badly.

use std::collections::BTreeSet;
use std::net::Shutdown;
use std::time::{Duration, Instant};

use weft_nbd::wire::Request;
use weft_nbd::wire::command::{BLOCK_STATUS, CACHE, DISC, FLUSH, READ, TRIM, WRITE, WRITE_ZEROES};
use weft_nbd::wire::command_flag::{DF, FAST_ZERO, FUA, NO_HOLE, REQ_ONE};
use weft_nbd::wire::error::{EINVAL, ENOSPC, EOVERFLOW};
use weft_volume::REQUEST_BYTES_MAX;

use crate::client::request;
use crate::node::{DISK_BYTES, Node, wait_until};
use crate::rig::POOL_BYTES;
use crate::{MIB, noise};

#[test]
fn what_one_connection_wrote_another_reads_at_any_offset_and_after_a_crash() {
    let node = Node::start();
    let (structured, simple) = (node.client(), node.local_visitor().go("disk"));
    for (offset, bytes) in
        [(0, 0), (7, 1), (512, 512), (4095, 70_000), (1, MIB), (9, MIB + 1), (512, REQUEST_BYTES_MAX)]
    {
        for (seed, (writer, reader)) in [(&structured, &simple), (&simple, &structured)].into_iter().enumerate() {
            let data = noise(seed as u64 + u64::from(bytes), bytes);
            writer.write(offset, &data).unwrap();
            node.rig.open("disk", DISK_BYTES);
            assert!(reader.read(offset, bytes) == data, "{bytes} bytes at {offset}");
        }
    }
    for (command, flags, length) in [(FLUSH, FUA, 0), (READ, DF | FUA, 2 * MIB), (CACHE, 0, 3 * MIB + 1)] {
        structured.run(command, flags, 0, length).unwrap();
    }
    wait_until(|| node.budget.used_bytes() == 0);
}

#[test]
fn a_discard_inside_data_gives_zeros_and_a_hole_and_spares_its_neighbours() {
    let node = Node::start();
    let client = node.client();
    for (command, flags) in [(TRIM, FUA), (WRITE_ZEROES, 0), (WRITE_ZEROES, NO_HOLE | FAST_ZERO)] {
        let mut data = noise(flags.into(), MIB);
        client.write(8192, &data).unwrap();
        assert_eq!(client.map(0, 0, 2 * MIB), [(8192, true), (MIB, false), (MIB - 8192, true)]);
        client.run(command, flags, 8192 + 65_536, 4096).unwrap();
        data[65_536..][..4096].fill(0);
        assert!(client.read(8192, MIB) == data);
        assert_eq!(client.map(0, 8192, MIB), [(65_536, false), (4096, true), (MIB - 69_632, false)]);
        assert_eq!(client.map(REQ_ONE, 8192, MIB), [(65_536, false)]);
        assert_eq!(client.map(REQ_ONE, 8192, 512), [(512, false)]);
    }
}

#[test]
fn the_longest_ranges_are_zeroed_and_mapped_on_a_large_volume() {
    let node = Node::start();
    node.rig.open("large", 4 << 40);
    let (client, last) = (node.visitor().structured("large").go("large"), (4 << 40) - u64::from(u32::MAX));
    client.write((4 << 40) - 512, &[1; 512]).unwrap();
    assert_eq!(client.map(0, last, u32::MAX), [(u32::MAX - 512, true), (512, false)]);
    client.run(WRITE_ZEROES, 0, last, u32::MAX).unwrap();
    assert_eq!(client.map(0, last, u32::MAX), [(u32::MAX, true)]);
}

#[test]
fn a_bad_request_gets_an_error_and_changes_nothing() {
    let node = Node::start();
    let over_long = REQUEST_BYTES_MAX + 1;
    for (client, too_large) in [(node.client(), EOVERFLOW), (node.visitor().go("disk"), EINVAL)] {
        for (offset, length) in [(DISK_BYTES, 1), (DISK_BYTES - 512, 1024), (u64::MAX, 512), (DISK_BYTES - 9, 3 * MIB)]
        {
            for (command, error) in [(READ, EINVAL), (TRIM, EINVAL), (CACHE, EINVAL), (WRITE_ZEROES, ENOSPC)] {
                assert_eq!(client.run(command, 0, offset, length), Err(error), "{command} at {offset}");
            }
            assert_eq!(client.run(BLOCK_STATUS, 0, offset, length), Err(EINVAL));
            assert_eq!(client.write(offset, &vec![1; length as usize]), Err(ENOSPC));
        }
        assert_eq!(client.run(READ, 0, 0, over_long), Err(too_large));
        assert_eq!(client.write(0, &vec![1; over_long as usize]), Err(EINVAL));
        for (command, flags, length) in [(99, 0, 512), (READ, NO_HOLE, 512), (CACHE, 1 << 9, 512), (BLOCK_STATUS, 0, 0)]
        {
            assert_eq!(client.run(command, flags, 0, length), Err(EINVAL));
        }
        assert_eq!(client.call(Request { flags: DF, ..request(WRITE, 0, 512) }, &[1; 512]), Err(EINVAL));
    }
    assert_eq!(node.client().map(0, 0, DISK_BYTES as u32), [(DISK_BYTES as u32, true)]);
}

#[test]
fn a_malformed_request_closes_only_its_connection() {
    let node = Node::start();
    let (garbled, other) = (node.client(), node.client());
    garbled.send(&[&[0xff; Request::BYTES]]);
    assert!(garbled.is_closed());
    other.write(0, &[1; 512]).unwrap();
}

#[test]
fn a_full_pool_refuses_writes_and_still_reads_and_discards() {
    let node = Node::start();
    node.rig.open("large", 4 * POOL_BYTES);
    let (client, data) = (node.visitor().go("large"), noise(1, 4 * MIB));
    let refusal = (0..2 * POOL_BYTES).step_by(data.len()).find_map(|offset| client.write(offset, &data).err());
    assert_eq!(refusal, Some(ENOSPC));
    assert!(client.read(0, 4 * MIB) == data);
    client.run(TRIM, 0, 0, 2 * POOL_BYTES as u32).unwrap();
}

#[test]
fn requests_in_flight_at_a_disconnect_are_answered_even_if_the_client_has_closed_its_side() {
    let node = Node::start();
    for (seed, client) in [node.client(), node.local_visitor().go("disk")].into_iter().enumerate() {
        let data = noise(seed as u64, 16 * 512);
        let writes = Vec::from_iter((0..16).map(|index| request(WRITE, index * 512, 512)));
        // The core is held until all of it has arrived, the end too.
        let (release, released) = std::sync::mpsc::channel::<()>();
        let (hold, held) = std::sync::mpsc::channel();
        node.rig.core.spawn(move || async move { hold.send(()).map(|()| released.recv()).map(drop).unwrap() });
        held.recv().unwrap();
        let stream = writes.iter().zip(data.chunks(512)).flat_map(|(write, data)| [&write.encode()[..], data].concat());
        client.send(&[&Vec::from_iter(stream), &request(DISC, 0, 0).encode(), &request(TRIM, 0, MIB).encode()]);
        client.stream.shutdown(Shutdown::Write).unwrap();
        drop(release);
        let answered = BTreeSet::from_iter(writes.iter().map(|_| client.reply(0)));
        assert_eq!(answered, writes.iter().map(|write| (write.cookie, Ok(vec![]))).collect());
        assert!(client.is_closed());
        assert!(node.client().read(0, 16 * 512) == data);
    }
}

#[test]
fn a_write_waits_for_an_owner_and_never_lands_once_its_client_has_gone() {
    let node = Node::start();
    let (patient, gone, parted) = (node.client(), node.client(), node.local_visitor().go("disk"));
    node.disk.set_volume(None);
    for (client, offset) in [(&patient, 0), (&gone, 512), (&parted, 1024)] {
        client.send(&[&request(WRITE, offset, 512).encode(), &[1; 512]]);
    }
    parted.send(&[&request(DISC, 0, 0).encode()]);
    drop((gone, parted));
    node.rig.open("disk", DISK_BYTES);
    assert_eq!(patient.reply(0).1, Ok(vec![]));
    wait_until(|| node.disk.attachments().len() == 1);
    assert_eq!(patient.read(0, 1536), [[1; 512], [0; 512], [0; 512]].concat());
}

#[test]
fn connections_together_stay_under_a_rate_limit() {
    let node = Node::start();
    node.rig.change("disk", |volume| volume.settings.operations_per_second = 1000.try_into().ok());
    let (clients, start) = ([node.client(), node.client()], Instant::now());
    clients.iter().for_each(|client| client.send(&[&request(READ, 0, 512).encode().repeat(300)]));
    clients.iter().for_each(|client| (0..300).for_each(|_| drop(client.reply(512).1.unwrap())));
    assert!(start.elapsed() > Duration::from_millis(540));
}
