//! Clients that stall, never read or never finish their handshake, beside one that behaves.

use weft_nbd::wire::command::{CACHE, READ, WRITE};
use weft_socket::HANDSHAKES_MAX;
use weft_volume::REQUEST_BYTES_MAX;

use crate::client::request;
use crate::node::{DISK_BYTES, Node, wait_until};
use crate::{MIB, noise};

#[test]
fn clients_that_stop_midway_or_never_read_give_way() {
    let node = Node::start();
    let (client, data) = (node.client(), noise(1, 4 * MIB));
    let stalled = Vec::from_iter((0..16).map(|_| node.client()));
    for pair in stalled.chunks(2) {
        pair[0].send(&[&request(WRITE, 0, MIB).encode(), &[1; 100]]);
        pair[1].send(&[&request(READ, 0, REQUEST_BYTES_MAX).encode().repeat(100)]);
    }
    wait_until(|| node.budget.used_bytes() > 2 << 20);
    client.write(0, &data).unwrap();
    assert!(client.read(0, 4 * MIB) == data);
    drop(stalled);
    wait_until(|| node.budget.used_bytes() == 0 && node.disk.attachments().len() == 1);
}

#[test]
fn a_crowd_in_its_handshake_displaces_only_its_own_oldest() {
    let node = Node::start();
    let client = node.client();
    let crowd = Vec::from_iter((0..=HANDSHAKES_MAX).map(|_| node.visitor()));
    assert!(crowd[0].is_closed());
    client.write(0, &[1; 512]).unwrap();
    assert_eq!(node.client().read(0, 512), [1; 512]);
}

#[test]
fn volumes_that_wait_for_a_limit_or_an_owner_leave_memory_for_others() {
    let node = Node::start();
    node.rig.open("other", DISK_BYTES);
    node.rig.open("ownerless", DISK_BYTES).set_volume(None);
    node.rig.change("disk", |volume| volume.settings.bytes_per_second = 1.try_into().ok());
    let waiting = ["disk", "ownerless"].map(|name| [(); 6].map(|()| node.visitor().go(name)));
    waiting.iter().flatten().for_each(|client| client.send(&[&request(READ, 0, REQUEST_BYTES_MAX).encode()]));
    wait_until(|| node.budget.used_bytes() > 5 << 20);
    let (client, data) = (node.visitor().go("other"), noise(1, 8 * MIB));
    client.write(0, &data).unwrap();
    assert!(client.read(0, 8 * MIB) == data);
    wait_until(|| node.budget.used_bytes() < 7 << 20);
}

#[test]
fn a_long_read_is_sent_as_it_is_read_with_no_other_reply_inside() {
    let node = Node::start();
    let data = noise(1, 9 * MIB + 512);
    node.client().write(0, &data).unwrap();
    for client in [node.client(), node.visitor().go("disk")] {
        let (long, cache) = (request(READ, 0, data.len() as u32), request(CACHE, 512, 512));
        client.send(&[&long.encode(), &cache.encode(), &request(99, 1024, 0).encode()]);
        assert!(client.reply(long.length) == (long.cookie, Ok(data.clone())));
        assert_ne!(client.reply(0).1.is_ok(), client.reply(0).1.is_ok());
    }
    // Only the first pieces are ever read, and they arrive all the same.
    node.rig.change("disk", |volume| volume.settings.bytes_per_second = 1.try_into().ok());
    let client = node.visitor().go("disk");
    client.send(&[&request(READ, 0, REQUEST_BYTES_MAX).encode()]);
    assert!(client.reply(MIB).1.unwrap() == data[..MIB as usize]);
}

#[test]
fn a_long_read_that_fails_midway_is_never_taken_for_a_success() {
    let node = Node::start();
    let (structured, simple) = (node.client(), node.visitor().go("disk"));
    // The owner's size counts, and this node has been told a larger one.
    let description = weft_volume::Description::clone(&node.disk.description());
    node.rig.volumes.announce(weft_volume::Description { size_bytes: 2 * DISK_BYTES, ..description });
    let read = request(READ, DISK_BYTES - u64::from(2 * MIB), 8 * MIB);
    assert!(structured.call(read, &[]).is_err());
    assert_eq!(structured.read(0, 512), [0; 512]);
    simple.send(&[&read.encode()]);
    assert!(std::io::copy(&mut &simple.stream, &mut std::io::sink()).unwrap() < read.length.into());
}
