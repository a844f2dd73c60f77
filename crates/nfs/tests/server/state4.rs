//! What NFSv4 clients hold outlives restarts and failovers, ends when it should, and is bounded.

use std::time::Duration;

use weft_nfs::Limits;
use weft_nfs::wire::nfs4::{Node as Node4, *};
use weft_nfs::wire::{Array, nfs3};

use crate::client::{self, Client, MIB, noise};
use crate::client4::*;
use crate::mesh::*;
use crate::node::{Node, limits, wait_until};

fn make_directory(top: &Handle, name: &'static str) -> [Operation; 2] {
    let create = Create { what: Node4::Directory, name: name.into(), attributes: Attributes::default() };
    [Operation::PutHandle(top.clone()), Operation::Create(create)]
}

fn files(node: &Node) -> u64 {
    weft_runtime::block_on(node.share("default").fs.statfs()).unwrap().unwrap().files
}

#[test]
fn a_retry_gets_its_first_reply_and_a_request_out_of_turn_is_refused() {
    let node = Node::start();
    let a = Client4::start(&node, "a");
    let record = a.encode(make_directory(&a.top(), "once"));
    let [first, second] = [(); 2].map(|()| {
        a.rpc.send(&record);
        a.receive()
    });
    assert_eq!((first.status, &first), (Ok(()), &second));
    a.encode([]);
    assert_eq!(a.run([]).status, Err(Status::SeqMisordered));
}

#[test]
fn a_change_in_a_session_that_a_crash_has_ended_gets_its_result_only_if_it_ran() {
    let node = Node::start();
    let mut a = Client4::start(&node, "a");
    let top = a.top();
    let (sent, unsent) = (a.encode(make_directory(&top, "sent")), a.encode(make_directory(&top, "unsent")));
    a.rpc.send(&sent);
    a.receive().status.unwrap();
    let node = node.crash_and_restart();
    a.rpc = node.client();
    for (record, status) in [(sent, Ok(())), (unsent, Err(Status::BadSession))] {
        a.rpc.send(&record);
        assert_eq!(a.receive().status, status);
    }
    assert_eq!(files(&node), 2);
}

#[test]
fn a_lock_binds_others_through_a_crash_and_is_reclaimed_without_a_wait() {
    let node = Node::start();
    let a = Client4::start(&node, "a");
    let [kept, dropped] = ["kept", "dropped"].map(|name| a.open(name, BOTH));
    a.lock(&kept, false).and(a.lock(&dropped, false)).unwrap();
    let node = node.crash_and_restart();

    let b = Client4::start(&node, "b");
    let wanted = ["kept", "dropped"].map(|name| b.open(name, BOTH));
    assert_eq!(wanted.each_ref().map(|file| b.lock(file, false).err()), [Some(Status::Denied); 2]);
    b.lock(&b.open("unrelated", BOTH), false).unwrap();

    let a = Client4::reclaiming(node.client(), "a", 1);
    a.lock(&a.open_as(&kept.handle, Claim::Previous(0), BOTH, 0).unwrap(), true).unwrap();
    a.complete_reclaim();
    wait_until(|| b.lock(&wanted[1], false).is_ok());
    assert_eq!(b.lock(&wanted[0], false), Err(Status::Denied));
}

#[test]
fn a_client_cannot_reclaim_what_it_never_had_or_had_before_it_rebooted() {
    let node = Node::start();
    let a = Client4::start(&node, "a");
    let file = a.open("file", BOTH);
    a.lock(&file, false).unwrap();
    for (name, boot) in [("stranger", 1), ("a", 2)] {
        let claimant = Client4::reclaiming(node.client(), name, boot);
        assert_eq!(claimant.open_as(&file.handle, Claim::Previous(0), BOTH, 0).err(), Some(Status::ReclaimBad));
    }
    let b = Client4::start(&node, "b");
    b.lock(&b.open("file", BOTH), false).unwrap();
}

#[test]
fn machines_with_one_name_keep_their_own_locks() {
    let node = Node::start();
    let [a, b] = [("127.0.0.1:0", 1), ("127.0.0.2:0", 2)].map(|(source, boot)| {
        let clone = Client4::reclaiming(Client::connect_from(source, node.nfs).unwrap(), "clone", boot);
        clone.complete_reclaim();
        clone
    });
    a.lock(&a.open("file", BOTH), false).unwrap();
    assert_eq!(b.lock(&b.open("file", BOTH), false), Err(Status::Denied));
}

#[test]
fn a_silent_client_loses_a_lock_only_to_one_who_wants_it_and_can_then_not_write() {
    let node = Node::with(Limits { lease: Duration::from_secs(1), ..limits() });
    let [a, b] = ["a", "b"].map(|name| Client4::start(&node, name));
    let (held, wanted) = (a.open("file", BOTH), b.open("file", BOTH));
    let locked = File { stateid: a.lock(&held, false).unwrap(), ..held };
    assert_eq!(b.lock(&wanted, false), Err(Status::Denied));
    wait_until(|| b.lock(&wanted, false).is_ok());
    assert!(matches!(a.write(&locked, "late"), Err(Status::Expired | Status::BadSession)));
    assert_eq!(b.read(&wanted).unwrap(), b"");
}

#[test]
fn a_removed_file_is_readable_until_it_is_closed_also_after_a_crash() {
    let node = Node::start();
    let a = Client4::start(&node, "a");
    let file = a.open("file", BOTH);
    a.write(&file, "kept").unwrap();
    let node = node.crash_and_restart();
    let remover = node.client();
    remover.call(nfs3::Remove { place: client::place(remover.root(), "file") }).unwrap();

    let a = Client4::reclaiming(node.client(), "a", 1);
    let file = a.open_as(&file.handle, Claim::Previous(0), BOTH, 0).unwrap();
    a.complete_reclaim();
    assert_eq!((a.read(&file).unwrap(), files(&node)), (b"kept".into(), 2));
    assert_eq!(a.open_as(&file.handle, Claim::Handle, READ, 0).err(), Some(Status::Stale));
    a.close(&file);
    wait_until(|| files(&node) == 1);
}

#[test]
fn opens_that_were_asserted_to_one_owner_do_not_count_with_the_next() {
    let mesh = Mesh::start();
    let a = Client4::start(&mesh.nodes[1], "a");
    let [open, closed] = ["open", "closed"].map(|name| a.open(name, BOTH));
    a.write(&open, "kept").unwrap();
    a.close(&closed);
    mesh.state().withheld = Some(SETTLE);
    let mesh = mesh.crash_and_restart_first();
    mesh.take_set_aside();
    let mesh = mesh.crash_and_restart_first();
    let remover = mesh.nodes[0].client();
    for name in ["open", "closed"] {
        remover.call(nfs3::Remove { place: client::place(remover.root(), name) }).unwrap();
    }
    mesh.state().withheld = None;
    wait_until(|| files(&mesh.nodes[0]) < 3);
    assert_eq!((a.read(&open), files(&mesh.nodes[0])), (Ok(b"kept".into()), 2));
}

#[test]
fn a_reservation_binds_clients_of_other_nodes_and_reads_without_an_open() {
    let mesh = Mesh::start();
    let [a, b] = [(1, "a"), (2, "b")].map(|(node, name)| Client4::start(&mesh.nodes[node], name));
    let file = a.open_as(&a.top(), Claim::Name("file".into()), BOTH, READ).unwrap();
    assert_eq!(b.open_as(&file.handle, Claim::Handle, READ, 0).err(), Some(Status::ShareDenied));
    assert_eq!(b.read(&File { stateid: Stateid::ANONYMOUS, ..file.clone() }), Err(Status::Locked));
    b.open("file", WRITE);
    a.close(&file);
    b.open("file", READ);
}

#[test]
fn data_and_changes_pass_through_another_node_once_although_replies_are_lost() {
    let mesh = Mesh::start();
    let a = Client4::start(&mesh.nodes[1], "a");
    let (top, file) = (a.top(), a.open("file", BOTH));
    for bytes in [1, 300, 20_000, MIB] {
        a.write(&file, noise(bytes, bytes)).unwrap();
        assert!(a.read(&file).unwrap() == noise(bytes, bytes));
    }
    mesh.state().faults.extend([Fault::LoseReply; 3]);
    a.run(make_directory(&top, "once")).status.unwrap();
    mesh.hand_over(DEFAULT, 2);
    assert_eq!(a.run(make_directory(&top, "once")).status, Err(Status::Exist));
    a.lock(&file, false).unwrap();
}

#[test]
fn a_write_through_another_node_and_version_waits_for_a_delegation_to_come_back() {
    let mesh = Mesh::start();
    let (reader, writer) = (Client4::start(&mesh.nodes[1], "reader"), mesh.nodes[2].client());
    let written = writer.file_with("file", &"old".into());
    assert_eq!(reader.open("file", READ).delegation, None);
    let file = reader.open("file", READ);

    writer.send(&writer.encode(&client::write(written, 0, nfs3::Stability::FileSync, &"new".into())));
    assert_eq!(Some(reader.take_recall()), file.delegation);
    assert_eq!(reader.read(&file).unwrap(), b"old");
    reader.on::<()>(&file.handle, Operation::ReturnDelegation(file.delegation.unwrap())).unwrap();
    if let Err(failure) = writer.results::<nfs3::Write>().unwrap() {
        assert_eq!(failure.status, nfs3::Status::Jukebox);
        writer.call(client::write(written, 0, nfs3::Stability::FileSync, &"new".into())).unwrap();
    }
    assert_eq!(reader.read(&file).unwrap(), b"new");
    assert_eq!(reader.open("file", READ).delegation, None);
}

#[test]
fn compounds_and_sessions_have_limits() {
    let node = Node::start();
    let a = Client4::start(&node, "a");
    let roots = |count| vec![Operation::PutRootHandle; count];
    a.run(roots(127)).status.unwrap();
    assert_eq!(a.run(roots(128)).status, Err(Status::TooManyOps));
    a.rpc.send(&a.rpc.encode(&compound(0, roots(129))));
    assert_eq!(Answer::of(a.rpc.receive().unwrap()).status, Err(Status::Resource));
    assert_eq!(alone::<()>(&a.rpc, 2, Operation::TestStateids(Array(Vec::new()))), Err(Status::OpNotInSession));

    let made = (2..).map_while(|sequence| create_session(&a.rpc, a.created.session.client, sequence).ok()).count();
    assert_eq!(made, 15);
}

#[test]
fn clients_and_opens_are_refused_when_their_memory_is_used_up_and_closing_gives_it_back() {
    let node = Node::with(Limits { state_bytes: 32 << 10, ..limits() });
    let a = Client4::start(&node, "a");
    let top = a.top();
    let open = |number: usize| a.open_as(&top, Claim::Name(number.to_string().into()), WRITE, 0);
    let opened: Vec<_> = (0..1000).map_while(|number| open(number).ok()).collect();
    assert!((32..100).contains(&opened.len()), "{}", opened.len());
    assert_eq!((open(1000).err(), introduce(&a.rpc, "b", 1).err()), (Some(Status::NoSpc), Some(Status::NoSpc)));
    opened.iter().for_each(|file| a.close(file));
    introduce(&a.rpc, "b", 1).unwrap();
}

#[test]
fn a_host_that_no_share_admits_is_not_remembered() {
    let node = Node::start();
    let elsewhere = weft_fs::Settings { allow: vec!["192.0.2.0/24".parse().unwrap()], ..Default::default() };
    ["default", "other"].into_iter().for_each(|name| node.share(name).set_settings(elsewhere.clone()));
    assert_eq!(introduce(&node.client(), "a", 1), Err(Status::Access));
}

#[test]
fn a_reclaim_gives_a_delegation_back_only_to_a_client_that_had_it() {
    let node = Node::start();
    let a = Client4::start(&node, "a");
    let [_, delegated, plain] = ["delegated", "delegated", "plain"].map(|name| a.open(name, READ));
    let node = node.crash_and_restart();
    let a = Client4::reclaiming(node.client(), "a", 1);
    assert!(a.open_as(&delegated.handle, Claim::Previous(1), READ, 0).unwrap().delegation.is_some());
    assert_eq!(a.open_as(&plain.handle, Claim::Previous(1), READ, 0).err(), Some(Status::ReclaimBad));
}

#[test]
fn a_client_whose_address_comes_back_reclaims_and_leaves_nothing_with_an_owner_elsewhere() {
    let mesh = Mesh::start();
    let [a, b] = [(1, "a"), (2, "b")].map(|(node, name)| Client4::start(&mesh.nodes[node], name));
    a.lock(&a.open("file", BOTH), false).unwrap();
    weft_runtime::block_on(mesh.nodes[1].server.give_up(mesh.nodes[1].nfs.ip())).unwrap();
    assert_eq!(a.run([]).status, Err(Status::BadSession));
    let wanted = b.open("file", BOTH);
    assert_eq!(b.lock(&wanted, false), Err(Status::Denied));
    Client4::start(&mesh.nodes[1], "a");
    wait_until(|| b.lock(&wanted, false).is_ok());
}

#[test]
fn a_change_that_was_left_behind_with_an_address_never_lands() {
    let mesh = Mesh::start();
    let client = mesh.nodes[1].client();
    let root = client.root();
    mesh.state().faults.push_back(Fault::Freeze);
    client.send(&client.encode(&nfs3::MkDir { place: client::place(root, "late"), attributes: client::mode(0o755) }));
    let late = mesh.take_set_aside();
    socket2::SockRef::from(&client.socket).set_linger(Some(Duration::ZERO)).unwrap();
    drop(client);
    wait_until(|| mesh.nodes[1].server.connections() == 0);
    weft_runtime::block_on(mesh.nodes[1].server.give_up(mesh.nodes[1].nfs.ip())).unwrap();
    assert!(!mesh.deliver(0, late));
}

#[test]
fn a_clients_id_is_of_no_use_to_another_host() {
    let node = Node::start();
    let a = Client4::start(&node, "a");
    let other = Client::connect_from("127.0.0.2:0", node.nfs).unwrap();
    assert_eq!(create_session(&other, a.created.session.client, 2), Err(Status::StaleClientId));
}

#[test]
fn an_open_that_is_sent_again_does_not_truncate_again() {
    let mesh = Mesh::start();
    let [a, b] = [(1, "a"), (0, "b")].map(|(node, name)| Client4::start(&mesh.nodes[node], name));
    let (top, file) = (a.top(), b.open("file", BOTH));
    a.open("file", BOTH);
    let empty = Attributes { present: Bitmap::of(&[attribute::SIZE]), values: vec![0; 8].into() };
    let (create, claim) = (Some(CreateHow::Unchecked(empty)), Claim::Name("file".into()));
    let open = Open { seqid: 0, access: BOTH, deny: 0, owner: owner("opener"), create, claim };
    a.run([Operation::PutHandle(top), Operation::Open(open)]).status.unwrap();
    let is_the_open = |(_, call): &&(usize, weft_transport::Message)| call.head.windows(4).any(|it| it == b"file");
    let sent = mesh.state().calls.iter().rfind(is_the_open).unwrap().1.clone();
    b.write(&file, "new").unwrap();
    assert!(mesh.deliver(0, sent));
    assert_eq!(b.read(&file).unwrap(), b"new");
}

#[test]
fn a_read_only_client_cannot_keep_writers_out() {
    let node = Node::start();
    let a = Client4::start(&node, "a");
    let file = a.open("file", READ);
    let read_only = vec!["127.0.0.0/8".parse().unwrap()];
    node.share("default").set_settings(weft_fs::Settings { read_only, ..crate::node::open_settings() });
    a.open_as(&file.handle, Claim::Handle, READ, 0).unwrap();
    for (access, deny) in [(WRITE, 0), (READ, WRITE)] {
        assert_eq!(a.open_as(&file.handle, Claim::Handle, access, deny).err(), Some(Status::RoFs));
    }
}
