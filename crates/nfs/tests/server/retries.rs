//! A request that is sent again does not run again, and an outage never looks like a deletion.

use std::time::Duration;

use weft_nfs::Limits;
use weft_nfs::wire::nfs3::*;
use weft_nfs::wire::rpc::{self, Procedure};
use weft_nfs::wire::{Decoder, mount, nfs3};

use crate::client::*;
use crate::node::{Node, limits, open_settings};

#[test]
fn every_change_is_answered_again_on_a_new_connection_and_after_a_crash() {
    let node = Node::start();
    let client = node.client();
    let root = client.root();
    let (file, at, attributes) = (client.create(root, "file"), |name| place(root, name), mode(0o700));
    let truncate = NewAttributes { size: Some(0), ..attributes };
    let changes = [
        client.encode(&SetAttr { object: file, attributes: truncate, guard_ctime: None }),
        client.encode(&write(file, 0, Stability::FileSync, &noise(1, 200_000))),
        client.encode(&write(file, 0, Stability::FileSync, &"old".into())),
        client.encode(&write(file, 1, Stability::Unstable, &"ld".into())),
        client.encode(&Create { place: at("a"), how: CreateHow::Guarded(attributes) }),
        client.encode(&Remove { place: at("a") }),
        client.encode(&MkDir { place: at("b"), attributes }),
        client.encode(&Rename { from: at("b"), to: at("c") }),
        client.encode(&RmDir { place: at("c") }),
        client.encode(&Symlink { place: at("d"), attributes, target: "file".into() }),
        client.encode(&MkNod { place: at("e"), node: nfs3::Node::Socket(attributes) }),
        client.encode(&Link { file, place: at("f") }),
    ];
    let all_succeed = |client: &Client| {
        for (index, change) in changes.iter().enumerate() {
            client.send(change);
            let reply = client.receive().unwrap();
            let mut reply = Decoder::new(&reply);
            assert_eq!(reply.read::<rpc::Reply>().unwrap().outcome, rpc::AcceptStatus::Success.into());
            assert_eq!(reply.read::<Result<(), Status>>(), Ok(Ok(())), "change {index}");
        }
    };
    all_succeed(&client);
    let verifier = client.call(write(file, 0, Stability::FileSync, &"newer".into())).unwrap().verifier;
    let state = |client: &Client| (client.attributes(root), client.attributes(file), client.read(file, 0, 9));
    let before = state(&client);

    all_succeed(&node.client());
    assert_eq!(state(&client), before);
    let node = node.crash_and_restart();
    let client = node.client();
    all_succeed(&client);
    assert_eq!(state(&client), before);
    assert_ne!(client.call(Commit { file, offset: 0, count: 0 }).unwrap().verifier, verifier);
}

#[test]
fn a_request_that_only_shares_its_xid_with_another_runs() {
    let node = Node::start();
    let client = node.client();
    let root = client.root();
    let (header, make) = (client.header::<MkDir>(), |name| MkDir { place: place(root, name), attributes: mode(0o755) });
    let run = |client: &Client, header: &rpc::Call, name| {
        status(client.exchange::<MkDir>(&record(header, &make(name))).unwrap())
    };
    client.send(&record(&header, &make("a")).repeat(2));
    assert_eq!(
        [(); 2].map(|()| status(client.results::<MkDir>().unwrap())),
        [None; 2],
        "a retry while it is in flight"
    );

    assert_eq!(run(&Client::connect_from("127.0.0.2:0", node.nfs).unwrap(), &header, "a"), Some(Status::Exist));
    assert_eq!(run(&client, &rpc::Call { credentials: user(1, &[]), ..header.clone() }, "a"), Some(Status::Exist));
    assert_eq!(run(&client, &client.header::<MkDir>(), "a"), Some(Status::Exist));
    assert_eq!(run(&client, &header, "b"), None);
    assert_eq!(client.attributes(root).links, 4);

    let (file, header) = (client.create(root, "file"), rpc::Call { procedure: Write::NUMBER, ..header });
    for (position, byte) in [(0, 1), (0, 2), (8191, 1), (8191, 2), (5000, 2), (8191, 0)] {
        let mut data = vec![0; 8192];
        data[position] = byte;
        let data = data.into();
        client.exchange::<Write>(&record(&header, &write(file, 0, Stability::Unstable, &data))).unwrap().unwrap();
        assert_eq!(client.read(file, 0, 8192), data);
    }
}

#[test]
fn an_unavailable_share_delays_its_clients_and_only_a_deleted_one_is_stale() {
    let node = Node::start();
    let (client, share) = (node.client(), node.share("default"));
    let root = client.root();
    let make = client.encode(&MkDir { place: place(root, "a"), attributes: mode(0o755) });
    let made = client.exchange::<MkDir>(&make).unwrap().unwrap().object;

    node.shares.announce(share.id, share.name.clone(), open_settings());
    let reader = node.client();
    for (client, call) in [(&client, &make), (&reader, &reader.encode(&GetAttr { object: root }))] {
        client.send(call);
        // Its answer shows that the call before it is being held.
        client.call(Null {});
    }
    node.shares.insert(share.clone());
    reader.results::<GetAttr>().unwrap().unwrap();
    assert_eq!(client.results::<MkDir>().unwrap().unwrap().object, made);

    node.shares.remove(share.id);
    assert_eq!(status(client.call(GetAttr { object: root })), Some(Status::Stale));
}

#[test]
fn a_call_that_outwaits_its_share_is_told_to_try_later_or_if_it_is_a_change_gets_no_answer() {
    let node = Node::with(Limits { reopen_timeout: Duration::from_millis(100), ..limits() });
    let client = node.client();
    let remove = client.encode(&Remove { place: place(client.root(), "a") });
    let write = client.encode(&write(client.create(client.root(), "a"), 0, Stability::FileSync, &"data".into()));
    let root = client.root();
    node.shares.announce(node.share("default").id, "default".into(), open_settings());
    assert_eq!(status(client.call(GetAttr { object: root })), Some(Status::Jukebox));
    assert_eq!(client.mount("/Default"), Err(mount::Status::ServerFault));
    for change in [remove, write] {
        let client = node.client();
        client.send(&change);
        assert_eq!(client.receive(), None);
    }
}
