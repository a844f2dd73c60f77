//! Clients that stall, never read or never finish their handshake, beside one that behaves.

use weft_nbd::wire::command::{READ, WRITE};
use weft_socket::HANDSHAKES_MAX;
use weft_volume::REQUEST_BYTES_MAX;

use crate::client::request;
use crate::node::{Node, wait_until};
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
    wait_until(|| node.budget.used_bytes() > 8 << 20);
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
