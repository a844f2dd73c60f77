//! Peers that stall, trickle, never read or only take up a place, beside one that behaves.

use std::io::Write as _;
use std::time::Duration;

use weft_nfs::Limits;
use weft_nfs::wire::nfs3::*;

use crate::client::*;
use crate::node::{Node, limits, wait_until};

const CROWD: usize = 100;

/// Without a stall timeout, only eviction can make room.
fn patient_node() -> Node {
    Node::with(Limits { stall_timeout: Duration::MAX, ..limits() })
}

fn crowd(node: &Node, stream: &[u8]) -> Vec<Client> {
    (0..CROWD).map(|_| node.client()).inspect(|client| client.send(stream)).collect()
}

fn half_a_write(client: &Client, bytes: usize) -> Vec<u8> {
    client.encode(&write(client.root(), 0, Stability::Unstable, &noise(0, MIB)))[..bytes].to_vec()
}

fn is_served_in_full(client: &Client) {
    let data = noise(7, MIB);
    assert!(client.read(client.file_with("served", &data), 0, MIB) == data);
}

#[test]
fn announcing_a_large_record_reserves_nothing() {
    let node = patient_node();
    let client = node.client();
    let _crowd = crowd(&node, &half_a_write(&client, 200));
    is_served_in_full(&client);
    wait_until(|| node.server.shared_bytes_used() == 0);
    assert_eq!(node.server.connections(), CROWD + 1);
}

#[test]
fn half_sent_records_that_fill_the_memory_are_evicted_even_if_they_trickle() {
    let node = patient_node();
    let client = node.client();
    let crowd = crowd(&node, &half_a_write(&client, 200));
    let trickle = || crowd.iter().for_each(|peer| _ = (&peer.socket).write(&[0]));
    wait_until(|| {
        trickle();
        node.server.shared_bytes_used() == limits().shared_bytes
    });
    std::thread::scope(|scope| {
        let served = scope.spawn(|| is_served_in_full(&client));
        wait_until(|| {
            trickle();
            served.is_finished()
        });
    });
    assert!(node.server.connections() < CROWD / 2);
}

#[test]
fn peers_that_never_read_are_evicted_when_memory_is_scarce() {
    let node = patient_node();
    let client = node.client();
    let file = client.file_with("file", &noise(0, MIB));
    let _crowd = crowd(&node, &client.encode(&Read { file, offset: 0, count: MIB as u32 }).repeat(50));
    wait_until(|| node.server.shared_bytes_used() > limits().shared_bytes / 2);
    is_served_in_full(&node.client());
    wait_until(|| node.server.shared_bytes_used() <= limits().shared_bytes / 2);
    assert!(node.server.connections() < CROWD / 2);
}

#[test]
fn a_client_at_work_does_not_queue_behind_a_crowd_of_newcomers() {
    let node = patient_node();
    let (client, data) = (node.client(), noise(0, MIB));
    let file = client.file_with("file", &data);
    let _crowd = crowd(&node, &client.encode(&Read { file, offset: 0, count: MIB as u32 }).repeat(50));
    wait_until(|| node.server.shared_bytes_used() == limits().shared_bytes);
    assert!(client.read(file, 0, MIB) == data);
    assert!(node.server.connections() > CROWD / 2);
}

#[test]
fn small_requests_are_served_when_no_shared_memory_is_left() {
    let node = Node::with(Limits { shared_bytes: 0, ..limits() });
    let (client, data) = (node.client(), noise(0, 4096));
    assert_eq!(client.read(client.file_with("file", &data), 0, 4096), data);
}

#[test]
fn a_stalled_peer_is_closed_in_time_and_an_idle_or_slow_one_is_not() {
    let node = Node::with(Limits { stall_timeout: Duration::from_secs(1), ..Limits::for_memory(1 << 30) });
    let (idle, slow, deaf) = (node.client(), node.client(), node.client());
    let reads = idle.encode(&Read { file: idle.file_with("file", &noise(0, MIB)), offset: 0, count: 1 << 18 });
    [&slow, &deaf].iter().for_each(|client| client.send(&reads.repeat(200)));
    let stalled = [&reads[..2], &reads[..50], &[0; 4], &half_a_write(&idle, 300_000)].map(|stream| {
        let client = node.client();
        client.send(stream);
        client
    });
    for index in 0..200 {
        // A megabyte and a half a second, for twice the timeout.
        std::thread::sleep(Duration::from_millis(if index < 12 { 170 } else { 0 }));
        slow.results::<Read>().unwrap().unwrap();
    }
    assert!(stalled.iter().all(|client| client.receive().is_none()));
    wait_until(|| node.server.connections() == 2);
    idle.root();
}

#[test]
fn endless_empty_fragments_are_a_stall_and_do_not_hold_up_the_core() {
    let node = Node::with(Limits { stall_timeout: Duration::from_millis(500), ..limits() });
    let (client, flood, empty) = (node.client(), node.client(), vec![0; MIB]);
    flood.send(&[0, 0, 0, 1, 0]);
    std::thread::scope(|scope| {
        let flooding = scope.spawn(|| (0..100_000).any(|_| (&flood.socket).write_all(&empty).is_err()));
        is_served_in_full(&client);
        assert!(flooding.join().unwrap());
    });
}

#[test]
fn a_connection_with_too_many_requests_in_flight_is_not_read_until_one_ends() {
    let node = Node::start();
    let (client, share) = (node.client(), node.share("default"));
    let (root, null) = (client.root(), client.encode(&Null {}));
    let held = |index: usize| client.encode(&MkDir { place: place(root, &index.to_string()), attributes: mode(0) });
    node.shares.announce(share.id, share.name.clone(), share.settings());
    client.send(&(0..255).map(held).chain([null.clone(), held(255), null]).collect::<Vec<_>>().concat());
    client.results::<Null>().unwrap();
    node.client().call(Null {});
    assert!(node.server.shared_bytes_used() < 3 * MIB, "a request's future has grown large");
    node.shares.insert(share);
    assert_eq!(client.results::<MkDir>().map(status), Ok(None), "the second NULL had to wait");
}

#[test]
fn at_the_connection_limit_the_quietest_makes_way() {
    let node = Node::with(Limits { connections_max: 4, ..limits() });
    let busy = node.client();
    let quiet = [(); 10].map(|()| {
        busy.root();
        let client = node.client();
        client.root();
        client
    });
    assert!(quiet[..7].iter().all(|client| client.receive().is_none()));
    assert!(quiet[7..].iter().all(|client| client.root() == busy.root()));
}
