//! While owners change, freeze and lose messages, clients see no error, and a change runs once and never late.

use std::net::UdpSocket;
use std::time::Duration;

use bytes::Bytes;
use weft_nfs::Limits;
use weft_nfs::wire::nfs3::*;
use weft_nfs::wire::{Handle, MARKER_BYTES, Opaque, mount, rpc};

use crate::client::*;
use crate::mesh::*;
use crate::node::{PATIENCE, limits, wait_until};

/// So that nothing here can be the work of a timeout.
fn patient() -> Mesh {
    Mesh::with(Limits { reopen_timeout: 10 * PATIENCE, ..limits() })
}

fn overwrite(file: Handle, text: &'static str) -> Write {
    write(file, 0, Stability::FileSync, &text.into())
}

#[test]
fn a_call_leaves_a_frozen_owner_for_its_successor_even_if_that_is_the_front() {
    let mesh = patient();
    let client = mesh.nodes[1].client();
    let root = client.root();
    for (successor, name) in [(2, "a"), (1, "b")] {
        mesh.state().faults.extend([Fault::Freeze; 2]);
        let reader = mesh.nodes[1].client();
        reader.send(&reader.encode(&GetAttr { object: root }));
        client.send(&client.encode(&MkDir { place: place(root, name), attributes: mode(0o755) }));
        wait_until(|| mesh.state().faults.is_empty());
        mesh.hand_over(DEFAULT, successor);
        client.results::<MkDir>().unwrap().unwrap();
        reader.results::<GetAttr>().unwrap().unwrap();
    }
}

#[test]
fn calls_wait_while_a_share_has_no_owner_and_while_the_new_one_opens_it() {
    let mesh = patient();
    let [reader, mounter, bystander] = [(); 3].map(|()| mesh.nodes[1].client());
    let file = reader.file_with("file", &"data".into());
    mesh.close(DEFAULT);
    mesh.state().owners.remove(&DEFAULT);
    reader.send(&reader.encode(&Read { file, offset: 0, count: 9 }));
    mounter.send(&mounter.encode(&mount::Mount { path: Opaque("/default".into()) }));
    bystander.create(bystander.mount("/other").unwrap(), "file");

    mesh.state().calls.clear();
    mesh.state().owners.insert(DEFAULT, 2);
    wait_until(|| mesh.state().calls.len() > 2);
    mesh.hand_over(DEFAULT, 2);
    assert_eq!(reader.results::<Read>().unwrap().unwrap().data[0], "data");
    mounter.results::<mount::Mount>().unwrap().unwrap();
}

#[test]
fn a_mount_that_waits_holds_up_no_other_over_udp() {
    let mesh = patient();
    let (client, socket) = (mesh.nodes[1].client(), UdpSocket::bind("127.0.0.1:0").unwrap());
    socket.connect(mesh.nodes[1].nfs).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let roots = ["/default", "/other"].map(|path| client.mount(path).unwrap());
    let receive = || {
        let mut reply = vec![0; 512];
        let bytes = socket.recv(&mut reply).unwrap();
        rpc::decode_reply::<mount::Mount>(&Bytes::from(reply).slice(..bytes)).unwrap().unwrap().root
    };
    mesh.close(DEFAULT);
    for path in ["/default", "/other"] {
        socket.send(&client.encode(&mount::Mount { path: Opaque(path.into()) })[MARKER_BYTES..]).unwrap();
    }
    assert_eq!(receive(), roots[1]);
    mesh.hand_over(DEFAULT, 2);
    assert_eq!(receive(), roots[0]);
}

#[test]
fn a_node_that_is_not_the_owner_does_not_forward_further() {
    let mesh = patient();
    let client = mesh.nodes[1].client();
    client.attributes(client.root());
    let (_, request) = mesh.state().calls.pop().unwrap();
    mesh.state().calls.clear();
    assert!(!mesh.deliver(2, request.clone()) && mesh.deliver(0, request));
    assert!(mesh.state().calls.is_empty());
}

#[test]
fn a_change_runs_once_when_its_reply_is_lost_and_when_it_comes_again_through_any_node() {
    let mesh = patient();
    let client = mesh.nodes[1].client();
    let make = client.encode(&MkDir { place: place(client.root(), "a"), attributes: mode(0o755) });
    mesh.state().calls.clear();
    mesh.state().faults.push_back(Fault::LoseReply);
    let made = client.exchange::<MkDir>(&make).unwrap().unwrap().object;
    assert_eq!(mesh.state().calls.len(), 2);
    mesh.hand_over(DEFAULT, 2);
    for node in &mesh.nodes {
        assert_eq!(node.client().exchange::<MkDir>(&make).unwrap().unwrap().object, made);
    }
}

#[test]
fn a_change_that_its_front_gave_up_on_cannot_land_late() {
    let timeout = Duration::from_secs(2);
    let mesh = Mesh::with(Limits { reopen_timeout: timeout, owner_timeout: timeout, ..limits() });
    let file = mesh.nodes[0].client().file_with("file", &"one".into());
    let client = mesh.nodes[1].client();
    mesh.state().faults.push_back(Fault::Freeze);
    client.send(&client.encode(&overwrite(file, "old")));
    assert_eq!(client.receive(), None);

    let client = mesh.nodes[1].client();
    assert_eq!(client.read(file, 0, 9), b"one");
    assert!(!mesh.deliver(0, mesh.take_set_aside()));
    assert_eq!(client.read(file, 0, 9), b"one");

    mesh.state().faults.push_back(Fault::Delay);
    client.call(overwrite(file, "two")).unwrap();
    assert!(!mesh.deliver(0, mesh.take_set_aside()));
}

#[test]
fn a_change_that_was_stuck_in_an_owner_cannot_land_when_that_owns_the_share_again() {
    let mesh = patient();
    let client = mesh.nodes[1].client();
    let file = client.file_with("file", &"one".into());
    mesh.state().faults.push_back(Fault::Freeze);
    client.send(&client.encode(&overwrite(file, "old")));
    let late = mesh.take_set_aside();
    mesh.hand_over(DEFAULT, 2);
    assert!(client.receive().is_some());
    mesh.hand_over(DEFAULT, 0);
    mesh.state().epoch += 2;
    assert!(!mesh.deliver(0, late));
}

#[test]
fn a_change_whose_client_vanished_cannot_land_late_and_fences_no_other_share() {
    let mesh = patient();
    let [client, bystander] = [(); 2].map(|()| mesh.nodes[1].client());
    let (file, other) = (client.file_with("file", &"one".into()), client.mount("/other").unwrap());
    mesh.state().faults.extend([Fault::Freeze; 2]);
    client.send(&client.encode(&overwrite(file, "old")));
    let late = mesh.take_set_aside();
    bystander.send(&bystander.encode(&MkDir { place: place(other, "a"), attributes: mode(0o755) }));
    let slow = mesh.take_set_aside();
    rustix::net::sockopt::set_socket_linger(&client.socket, Some(Duration::ZERO)).unwrap();
    drop(client);
    wait_until(|| mesh.nodes[1].server.connections() == 1);

    let client = mesh.nodes[1].client();
    client.call(overwrite(file, "new")).unwrap();
    client.attributes(other);
    assert!(!mesh.deliver(0, late) && mesh.deliver(0, slow));
    assert_eq!(client.read(file, 0, 9), b"new");
}

#[test]
fn a_node_that_lost_its_lease_changes_nothing_for_the_connections_that_it_had() {
    let mesh = patient();
    let [idle, waiting] = [(); 2].map(|()| mesh.nodes[1].client());
    let file = idle.file_with("file", &"one".into());
    mesh.state().faults.push_back(Fault::Freeze);
    waiting.send(&waiting.encode(&overwrite(file, "old")));
    let late = mesh.take_set_aside();
    for session in [None, Some(2)] {
        mesh.state().sessions[1] = session;
        assert!(!mesh.deliver(0, late.clone()));
    }
    assert_eq!(waiting.receive(), None);
    mesh.hand_over(DEFAULT, 1);
    // The connection may be closed already.
    let _ = std::io::Write::write_all(&mut &idle.socket, &idle.encode(&overwrite(file, "old")));
    assert_eq!(idle.receive(), None);

    mesh.hand_over(DEFAULT, 0);
    let client = mesh.nodes[1].client();
    assert_eq!(client.read(file, 0, 9), b"one");
    client.call(overwrite(file, "new")).unwrap();
}

#[test]
fn service_goes_on_while_the_coordinator_is_away() {
    let mesh = patient();
    let client = mesh.nodes[1].client();
    let root = client.root();
    mesh.state().is_coordinator_away = true;
    client.create(root, "a");
    mesh.nodes[1].client().create(root, "b");
    mesh.state().is_coordinator_away = false;
    client.create(root, "c");
}
