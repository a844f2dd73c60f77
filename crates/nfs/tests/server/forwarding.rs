//! Any node serves any share, as its owner would.

use std::time::Duration;

use weft_disk::SECTOR_BYTES;
use weft_fs::Settings;
use weft_nfs::Limits;
use weft_nfs::wire::nfs3::*;
use weft_nfs::wire::rpc::{self, AcceptStatus, Procedure, ReplyError};
use weft_nfs::wire::{Handle, mount, nfs3};
use weft_transport::Message;

use crate::client::*;
use crate::mesh::*;
use crate::node::{limits, open_settings, wait_until};

#[test]
fn every_procedure_gives_through_another_node_what_it_gives_at_the_owner() {
    let mesh = Mesh::start();
    let [direct, front, _] = mesh.nodes.each_ref().map(|node| node.client());
    let root = front.root();
    let (file, at, attributes) = (front.create(root, "file"), |name| place(root, name), mode(0o700));
    front.call(SetAttr { object: file, attributes, guard_ctime: None }).unwrap();
    front.call(write(file, 0, Stability::Unstable, &noise(1, 50_000))).unwrap();
    front.mkdir(root, "a", 0o755);
    front.call(Rename { from: at("a"), to: at("b") }).unwrap();
    front.call(RmDir { place: at("b") }).unwrap();
    let link = front.call(Symlink { place: at("c"), attributes, target: "file".into() }).unwrap().object.unwrap();
    front.call(MkNod { place: at("d"), node: nfs3::Node::Socket(attributes) }).unwrap();
    front.call(Link { file, place: at("e") }).unwrap();
    front.call(Remove { place: at("d") }).unwrap();
    let (now, listed) =
        (direct.attributes(file), ReadDir { directory: root, cookie: 0, verifier: [0; 8], count: 4096 });
    assert_eq!((now.mode, now.size, now.links), (0o700, 50_000, 2));
    assert_eq!(direct.call(listed.clone()).unwrap().entries.0.len(), 5);

    let calls = [
        front.encode(&Commit { file, offset: 0, count: 0 }),
        front.encode(&GetAttr { object: file }),
        front.encode(&Lookup { place: at("e") }),
        front.encode(&Lookup { place: at("d") }),
        front.encode(&Access { object: file, access: u32::MAX }),
        front.encode(&ReadLink { link }),
        front.encode(&Read { file, offset: 1, count: 60_000 }),
        front.encode(&listed),
        front.encode(&ReadDirPlus { directory: root, cookie: 0, verifier: [0; 8], directory_count: 4096, count: 4096 }),
        front.encode(&FsInfo { root }),
        front.encode(&PathConf { object: file }),
    ];
    let calls_before = mesh.state().calls.len();
    for (index, call) in calls.iter().enumerate() {
        let [through, at_owner] = [&front, &direct].map(|client| {
            client.send(call);
            client.receive().unwrap()
        });
        assert_eq!(through, at_owner, "call {index}");
    }
    assert_eq!(mesh.state().calls.len() - calls_before, calls.len());
    let files = |usage: FsStatOk| usage.total_files - usage.free_files;
    assert_eq!(front.call(FsStat { root }).map(files), Ok(3));
}

#[test]
fn data_of_any_size_passes_and_a_large_payload_arrives_aligned() {
    let mesh = Mesh::start();
    let client = mesh.nodes[1].client();
    let (file, mut offset) = (client.create(client.root(), "file"), 0);
    for bytes in [0, 1, 4096, 16_385, 32_768, MIB, 3, 131_072, MIB - 1] {
        let data = noise(offset, bytes);
        client.call(write(file, offset, Stability::Unstable, &data)).unwrap();
        if bytes >= 32_768 && bytes % SECTOR_BYTES == 0 {
            let body = mesh.state().calls.last().unwrap().1.body[0].clone();
            let payload = &body[body.len() - bytes..];
            assert!(payload == data && payload.as_ptr().addr().is_multiple_of(SECTOR_BYTES));
        }
        assert!(client.read(file, offset, MIB) == data);
        offset += bytes;
    }
    assert!(client.read(file, 0, MIB) == mesh.nodes[0].client().read(file, 0, MIB));
}

#[test]
fn a_node_exports_and_mounts_the_shares_of_others_and_lists_its_own_clients() {
    let mesh = Mesh::start();
    mesh.hand_over(OTHER, 1);
    let [owner, front, _] = mesh.nodes.each_ref().map(|node| node.client());
    assert!(front.call(mount::Export {}).0.iter().map(|export| &export.path.0).eq(["/default", "/other"]));
    let directory = front.mkdir(front.root(), "a", 0o755);
    front.call(mount::UnmountAll {});
    assert_eq!(front.mount("/Default//a/"), Ok(directory));
    assert_eq!([front.mount("/default/b"), front.mount("/none")], [Err(mount::Status::NoEnt); 2]);
    assert!(front.call(mount::Dump {}).0.iter().map(|mounted| &mounted.path.0).eq(["/Default/a"]));
    assert_eq!(owner.call(mount::Dump {}).0, []);
}

#[test]
fn the_owner_judges_the_address_and_port_of_the_client_itself() {
    let mesh = Mesh::start();
    let connect = |source| Client::connect_from(source, mesh.nodes[1].nfs).unwrap();
    let [inside, outside] = ["127.0.1.5:0", "127.0.2.5:0"].map(connect);
    let (root, allow) = (outside.root(), vec!["127.0.1.0/24".parse().unwrap()]);
    mesh.share(DEFAULT).set_settings(Settings { allow: allow.clone(), ..open_settings() });
    inside.create(inside.root(), "file");
    assert_eq!(outside.mount("/default"), Err(mount::Status::Access));
    assert_eq!(outside.call(Remove { place: place(root, "file") }), Err(Status::Access.into()));

    mesh.share(DEFAULT).set_settings(Settings { allow, reserved_port: true, ..open_settings() });
    assert_eq!(status(inside.call(GetAttr { object: root })), Some(Status::Access));
    mesh.hand_over(DEFAULT, 0);
    assert!(outside.call(mount::Export {}).0.iter().map(|export| &export.path.0).eq(["/other"]));
}

#[test]
fn a_share_that_a_node_has_not_heard_of_is_gone_only_if_the_coordinator_says_so() {
    let mesh = Mesh::with(Limits { reopen_timeout: Duration::from_secs(2), ..limits() });
    let (front, root) = (&mesh.nodes[1], mesh.nodes[0].client().root());
    let client = front.client();
    let forget = || {
        mesh.state().unheard = front.shares.list_known()[..1].into();
        front.shares.remove(DEFAULT);
    };
    forget();
    assert_eq!(client.root(), root);
    forget();
    client.attributes(root);

    forget();
    mesh.state().is_coordinator_away = true;
    assert_eq!(status(client.call(GetAttr { object: root })), Some(Status::Jukebox));
    mesh.state().unheard.clear();
    mesh.state().is_coordinator_away = false;
    mesh.state().catch_ups = 0;
    client.send(&client.encode(&GetAttr { object: root }).repeat(30));
    (0..30).for_each(|_| assert_eq!(client.results::<GetAttr>(), Ok(Err(Status::Stale.into()))));
    assert!(mesh.state().catch_ups < 10, "calls that wait together ask together");
}

#[test]
fn each_procedure_says_in_its_own_shape_that_a_share_is_gone() {
    fn assert_stale<P: Procedure<Reply = Reply<T, A>>, T, A>(client: &Client, call: P) {
        client.send(&client.encode(&call));
        let reply = client.receive().unwrap();
        assert_eq!(status(rpc::decode_reply::<P>(&reply).unwrap()), Some(Status::Stale));
        assert!(rpc::decode_reply::<P>(&reply.slice(..reply.len() - 4)).is_err(), "nothing follows the results");
    }
    let node = crate::node::Node::start();
    let client = node.client();
    let (file, attributes) = (client.root(), mode(0));
    let at = || place(file, "a");
    node.shares.remove(DEFAULT);
    assert_stale(&client, GetAttr { object: file });
    assert_stale(&client, SetAttr { object: file, attributes, guard_ctime: None });
    assert_stale(&client, Lookup { place: at() });
    assert_stale(&client, Read { file, offset: 0, count: 1 });
    assert_stale(&client, write(file, 0, Stability::Unstable, &"a".into()));
    assert_stale(&client, RmDir { place: at() });
    assert_stale(&client, Rename { from: at(), to: at() });
    assert_stale(&client, Link { file, place: at() });
    assert_stale(&client, ReadDir { directory: file, cookie: 0, verifier: [0; 8], count: 4096 });
    assert_stale(&client, Commit { file, offset: 0, count: 0 });
}

#[test]
fn malformed_calls_stop_at_the_front_and_malformed_messages_get_no_reply() {
    let mesh = Mesh::start();
    let client = mesh.nodes[1].client();
    let root = client.root();
    let cut_short = record(&client.header::<Lookup>(), &root);
    assert_eq!(client.exchange::<Lookup>(&cut_short), Err(ReplyError::NotRun(AcceptStatus::GarbageArguments)));
    assert_eq!(status(client.call(GetAttr { object: Handle::new(b"made up").unwrap() })), Some(Status::BadHandle));
    assert_eq!(mesh.state().calls.len(), 1);

    client.attributes(root);
    let head = mesh.state().calls[1].1.head.clone();
    let deliver = |head: &[u8]| mesh.deliver(0, Message { head: head.to_vec().into(), body: Vec::new() });
    assert!(deliver(&head));
    assert!(!deliver(&[&[0, 0, 0, 2], &head[4..]].concat()), "another version");
    assert!((0..head.len()).step_by(7).all(|bytes| !deliver(&head[..bytes])));
}

#[test]
fn two_nodes_whose_memory_is_full_of_calls_for_each_other_go_on() {
    let mesh = Mesh::with(Limits { reopen_timeout: Duration::from_secs(600), ..limits() });
    let (client, data) = (mesh.nodes[0].client(), noise(1, MIB));
    let files = ["/other", "/default"].map(|path| client.create(client.mount(path).unwrap(), "file"));
    files.iter().for_each(|&file| _ = client.call(write(file, 0, Stability::FileSync, &data)).unwrap());
    mesh.hand_over(OTHER, 1);
    let owners = std::mem::take(&mut mesh.state().owners);
    let mut readers = Vec::new();
    for (node, file) in mesh.nodes.iter().zip(files) {
        for reader in (0..12).map(|_| node.client()) {
            reader.send(&reader.encode(&Read { file, offset: 0, count: MIB as u32 }));
            readers.push(reader);
        }
        wait_until(|| node.server.shared_bytes_used() > limits().shared_bytes - MIB);
    }
    mesh.state().owners = owners;
    std::thread::scope(|scope| {
        for reader in &readers {
            scope.spawn(|| assert!(reader.results::<Read>().unwrap().unwrap().data[0] == data));
        }
    });
}
