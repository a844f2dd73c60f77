//! Who may reach a share, and as whom.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};

use weft_fs::{NOBODY, Settings};
use weft_nfs::wire::mount;
use weft_nfs::wire::nfs3::*;
use weft_nfs::wire::rpc::Credentials;

use crate::client::*;
use crate::node::{Node, limits, open_settings};

fn allowing(network: &str) -> Settings {
    Settings { allow: vec![network.parse().unwrap()], ..open_settings() }
}

#[test]
fn the_allow_list_binds_every_request_also_of_a_client_that_has_mounted() {
    // The listener is an IPv6 socket, so its IPv4 peers have mapped addresses.
    let node = Node::on(Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(), limits());
    let server = SocketAddr::from((Ipv4Addr::LOCALHOST, node.nfs.port()));
    let [inside, outside] = ["127.0.1.5:0", "127.0.2.5:0"].map(|source| Client::connect_from(source, server).unwrap());
    let root = outside.root();
    node.share("default").set_settings(allowing("127.0.1.0/24"));

    assert_eq!(inside.root(), root);
    inside.create(root, "file");
    assert_eq!(outside.mount("/default"), Err(mount::Status::Access));
    assert_eq!(outside.call(GetAttr { object: root }), Err(Status::Access.into()));
    assert_eq!(outside.call(Lookup { place: place(root, "file") }), Err(Status::Access.into()));
    assert_eq!(outside.call(Remove { place: place(root, "file") }), Err(Status::Access.into()));
    let own = outside.mount("/other").unwrap();
    outside.create(own, "own");
    assert_eq!(status(outside.call(Rename { from: place(own, "own"), to: place(root, "file") })), Some(Status::XDev));

    let exports = |client: &Client| client.call(mount::Export {}).0;
    assert_eq!(exports(&inside)[0].groups.0[0].0, "127.0.1.0/24");
    assert!(exports(&outside).iter().map(|export| &export.path.0).eq(["/other"]));
    assert!(outside.call(mount::Dump {}).0.iter().map(|mounted| &mounted.host.0).eq(["127.0.2.5"]));
}

#[test]
fn by_default_only_reserved_ports_are_served() {
    let node = Node::start();
    let client = node.client();
    let root = client.root();
    node.share("default").set_settings(Settings::default());
    assert_eq!(client.mount("/default"), Err(mount::Status::Access));
    assert_eq!(status(client.call(GetAttr { object: root })), Some(Status::Access));
    let mut attempts = (665..1024).map(|port| Client::connect_from(&format!("127.0.0.1:{port}"), node.nfs));
    match attempts.find(|attempt| !attempt.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse)).unwrap() {
        Ok(privileged) => assert_eq!(privileged.attributes(privileged.root()).mode, 0o1777),
        Err(error) => assert_eq!(error.kind(), ErrorKind::PermissionDenied, "only root may bind such a port"),
    }
}

#[test]
fn squashed_root_and_anonymous_callers_are_nobody() {
    let node = Node::start();
    let mut client = node.client();
    let root = client.root();
    node.share("default").set_settings(Settings { root_squash: true, ..open_settings() });
    for (name, credentials, id) in
        [("a", user(0, &[]), NOBODY), ("b", Credentials::None, NOBODY), ("c", user(7, &[]), 7)]
    {
        client.credentials = credentials;
        let made = client.attributes(client.create(root, name));
        assert_eq!((made.uid, made.gid), (id, id));
    }
}

#[test]
fn the_sixteenth_group_counts_and_a_directory_that_cannot_be_searched_gives_no_handles() {
    let node = Node::start();
    let mut client = node.client();
    client.credentials = user(16, &[]);
    let directory = client.mkdir(client.root(), "directory", 0o774);
    client.create(directory, "file");
    let list = ReadDirPlus { directory, cookie: 2, verifier: [0; 8], directory_count: 4096, count: 4096 };
    let mut rights = |groups: Vec<u32>| {
        client.credentials = user(99, &groups);
        let handles = client.call(list.clone()).unwrap().entries.0[0].object.is_some();
        (client.call(Access { object: directory, access: u32::MAX }).unwrap().access, handles)
    };
    assert_eq!(rights((1..=16).collect()), (0x1f, true));
    assert_eq!(rights((1..=15).collect()), (ACCESS_READ, false));
}
