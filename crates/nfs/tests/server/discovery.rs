//! How a client finds a share: the portmapper, rpcbind and MOUNT.

use std::io::{Read as _, Write as _};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use weft_nfs::wire::portmap::*;
use weft_nfs::wire::rpc::{self, AcceptStatus, Call, Credentials, Procedure, ReplyError};
use weft_nfs::wire::{Decoder, List, Opaque, Xdr, mount, nfs3, nlm, nsm};
use weft_nfs::{RegistrationError, Rpcbind};

use crate::client::*;
use crate::node::{Node, PATIENCE, limits};

/// Two versions of NFS, and MOUNT, NLM and NSM on two transports.
const ENTRIES: usize = 8;

pub fn over_udp<P: Procedure>(server: SocketAddr, arguments: P) -> Result<P::Reply, ReplyError> {
    let socket = UdpSocket::bind((server.ip(), 0)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.connect(server).unwrap();
    let call = record(&Call::of::<P>(1, Credentials::None), &arguments).slice(4..);
    // Neither of the first two gets a reply.
    for datagram in [&call[..9], &[&call[..], &[0; 5000]].concat(), &call] {
        socket.send(datagram).unwrap();
    }
    let mut reply = vec![0; 9000];
    let bytes = socket.recv(&mut reply).unwrap();
    assert!(bytes <= 2 * call.len());
    rpc::decode_reply::<P>(&Bytes::from(reply).slice(..bytes))
}

fn binding(program: u32, version: u32, netid: &'static str) -> Binding {
    Binding { program, version, netid: Opaque(netid.into()), address: Text::default(), owner: Text::default() }
}

fn path(path: &'static str) -> mount::Path {
    Opaque(path.into())
}

#[test]
fn the_portmapper_points_to_every_program_in_both_address_families() {
    for ip in [Ipv4Addr::new(127, 0, 0, 9).into(), Ipv6Addr::LOCALHOST.into()] {
        let node = Node::on(ip, limits());
        let (client, port, address) =
            (Client::connect(node.portmap), node.nfs.port().into(), universal_address(node.nfs));
        let port_of = |program, protocol| GetPort { mapping: Mapping { program, version: 3, protocol, port: 0 } };
        assert_eq!(client.call(port_of(nfs3::PROGRAM, TCP)), port);
        assert_eq!(over_udp(node.portmap, port_of(mount::PROGRAM, UDP)), Ok(port));
        assert_eq!([client.call(port_of(nfs3::PROGRAM, UDP)), client.call(port_of(100_011, TCP))], [0, 0]);
        assert_eq!([client.call(port_of(nlm::PROGRAM, TCP)), client.call(port_of(nsm::PROGRAM, UDP))], [port; 2]);
        assert_eq!(
            over_udp(node.portmap, GetAddress { binding: binding(nfs3::PROGRAM, 4, "tcp6") }),
            Ok(address.clone())
        );
        assert_eq!(client.call(GetVersionAddress { binding: binding(nfs3::PROGRAM, 3, "") }), address);
        assert_eq!(client.call(GetVersionAddress { binding: binding(nfs3::PROGRAM, 4, "") }), address);
        assert_eq!(client.call(GetVersionAddress { binding: binding(nfs3::PROGRAM, 2, "") }), Text::default());
        let endpoints = client.call(GetAddressList { binding: binding(mount::PROGRAM, 3, "") }).0;
        assert!(endpoints.iter().map(|endpoint| &endpoint.protocol.0).eq(["tcp", "udp"]));
        assert!(client.call(DumpPorts {}).0.contains(&Mapping {
            program: nfs3::PROGRAM,
            version: 3,
            protocol: TCP,
            port
        }));
        assert_eq!(client.call(Dump {}).0.iter().filter(|listed| listed.address == address).count(), ENTRIES);
        assert_eq!(
            over_udp(node.nfs, mount::Mount { path: path("/default") }).unwrap().unwrap().root,
            node.client().root()
        );
    }
}

#[test]
fn nobody_can_register_relay_or_amplify() {
    let node = Node::start();
    let client = Client::connect(node.portmap);
    assert!(!client.call(Set { binding: binding(7, 1, "tcp") }));
    assert!(!client.call(Unset { binding: binding(nfs3::PROGRAM, 3, "tcp") }));
    for (version, procedure) in [(2, 5), (3, 5), (4, 5), (4, 10)] {
        let relay = record(&Call { version, procedure, ..client.header::<Null>() }, &[0; 16]);
        assert_eq!(client.exchange::<Null>(&relay), Err(ReplyError::NotRun(AcceptStatus::ProcedureUnavailable)));
    }
    let too_long = Some(ReplyError::NotRun(AcceptStatus::SystemError));
    assert_eq!([over_udp(node.portmap, Dump {}).err(), over_udp(node.nfs, mount::Export {}).err()], [too_long; 2]);
    assert_eq!(over_udp(node.nfs, nfs3::Null {}), Err(ReplyError::NotRun(AcceptStatus::ProgramUnavailable)));
}

#[test]
fn a_mount_takes_subdirectories_and_sloppy_paths() {
    let node = Node::start();
    let client = node.client();
    let inner = client.mkdir(client.mkdir(client.root(), "private", 0), "inner", 0o755);
    client.create(inner, "file");
    for sloppy in ["default/private/inner", "//Default/./private//inner/", "/default/../../private/inner"] {
        assert_eq!(client.mount(sloppy), Ok(inner), "{sloppy}");
    }
    for missing in ["", "/", "/nothing", "/default/nothing", "/default/../other"] {
        assert_eq!(client.mount(missing), Err(mount::Status::NoEnt), "{missing}");
    }
    assert_eq!(client.mount("/default/private/inner/file"), Err(mount::Status::NotDir));
    assert_eq!(client.mount(&format!("/default/{}", "x".repeat(256))), Err(mount::Status::NameTooLong));
}

#[test]
fn the_list_of_mounts_follows_mounts_and_unmounts_and_is_bounded() {
    let node = Node::start();
    let (client, other) = (node.client(), Client::connect_from("127.0.0.2:0", node.nfs).unwrap());
    let listed = || -> Vec<_> {
        let text = |mounted: mount::Mounted| String::from_utf8([mounted.host.0, mounted.path.0].concat()).unwrap();
        client.call(mount::Dump {}).0.into_iter().map(text).collect()
    };
    for (client, path) in [(&client, "/default"), (&client, "default/"), (&client, "/other"), (&other, "/default")] {
        client.mount(path).unwrap();
    }
    assert_eq!(listed(), ["127.0.0.1/default", "127.0.0.1/other", "127.0.0.2/default"]);
    client.call(mount::Unmount { path: path("//default") });
    assert_eq!(listed(), ["127.0.0.1/other", "127.0.0.2/default"]);
    other.call(mount::UnmountAll {});
    assert_eq!(listed(), ["127.0.0.1/other"]);
    for host in 0..600 {
        Client::connect_from(&format!("127.1.{}.{}:0", host / 200, host % 200 + 1), node.nfs).unwrap().root();
    }
    assert_eq!(listed().len(), 512);
}

/// Keeps a table as rpcbind does: SET fails on an entry that exists, and UNSET ignores the address.
fn mock_rpcbind(listener: UnixListener, table: Arc<Mutex<Vec<Binding>>>) {
    for mut stream in listener.incoming().map(Result::unwrap) {
        let mut marker = [0; 4];
        stream.read_exact(&mut marker).unwrap();
        let mut call = vec![0; u16::from_be_bytes([marker[2], marker[3]]).into()];
        stream.read_exact(&mut call).unwrap();
        let (call, mut table, mut reply) = (Bytes::from(call), table.lock(), Vec::new());
        let mut input = Decoder::new(&call);
        let (header, new) = (input.read::<Call>().unwrap(), input.read::<Binding>());
        let key = |binding: &Binding| (binding.program, binding.version, binding.netid.clone());
        let position = table.iter().position(|old| Ok(key(old)) == new.as_ref().map(key));
        rpc::Reply::new(header.xid, AcceptStatus::Success).encode(&mut reply);
        match (header.procedure, position) {
            (Dump::NUMBER, _) => List(table.clone()).encode(&mut reply),
            (Set::NUMBER, None) => table.push(Binding { owner: Opaque("0".into()), ..new.unwrap() }),
            (Unset::NUMBER, Some(position)) => drop(table.remove(position)),
            _ => false.encode(&mut reply),
        }
        // Bytes after a reply's end are ignored, so this counts only where there is no result yet.
        true.encode(&mut reply);
        stream.write_all(&[&(1 << 31 | reply.len() as u32).to_be_bytes()[..], &reply].concat()).unwrap();
    }
}

#[tokio::test]
async fn registering_replaces_a_dead_servers_entries_but_not_a_live_ones() {
    let (directory, table) = (tempfile::tempdir().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let [silent, first, second] = [(); 3].map(|()| TcpListener::bind("127.0.0.77:0").unwrap());
    let [address, first_address, second_address] = [&silent, &first, &second].map(|one| one.local_addr().unwrap());
    let rpcbind = Rpcbind { socket: directory.path().join("rpcbind.sock"), address };
    assert!(matches!(rpcbind.clone().register(first_address).await, Err(RegistrationError::Unreachable(_))));
    let (listener, shared) = (UnixListener::bind(&rpcbind.socket).unwrap(), table.clone());
    std::thread::spawn(move || mock_rpcbind(listener, shared));
    let listed = || -> Vec<_> { table.lock().iter().map(|entry| socket_address(&entry.address).unwrap()).collect() };

    rpcbind.clone().register(first_address).await.unwrap();
    let restarted = rpcbind.clone().register(first_address).await.unwrap();
    let taken = rpcbind.clone().register(second_address).await;
    assert!(matches!(taken, Err(RegistrationError::Taken(rival)) if rival == first_address));
    assert_eq!(listed(), [first_address; ENTRIES]);
    drop(first);
    let successor = rpcbind.clone().register(second_address).await.unwrap();
    restarted.withdraw().await.unwrap();
    assert_eq!(listed(), [second_address; ENTRIES]);
    let v6 = TcpListener::bind("[::1]:0").unwrap();
    let also_v6 = rpcbind.register(v6.local_addr().unwrap()).await.unwrap();
    successor.withdraw().await.unwrap();
    assert_eq!(listed(), [v6.local_addr().unwrap(); ENTRIES]);
    also_v6.withdraw().await.unwrap();
    assert_eq!(listed(), []);
}

#[tokio::test]
async fn the_machines_own_lockd_keeps_its_entries_and_a_dead_statd_does_not() {
    let [lockd, statd, own] = [(); 3].map(|()| TcpListener::bind("127.0.0.78:0").unwrap());
    let [lockd_address, statd_address, address] = [&lockd, &statd, &own].map(|one| one.local_addr().unwrap());
    let entries = |program, version, at| {
        ["tcp", "udp"].map(|netid| Binding { address: universal_address(at), ..binding(program, version, netid) })
    };
    let of_lockd = entries(nlm::PROGRAM, 4, lockd_address);
    let table = Arc::new(Mutex::new([of_lockd.clone(), entries(nsm::PROGRAM, 1, statd_address)].concat()));
    drop(statd);
    let directory = tempfile::tempdir().unwrap();
    let rpcbind = Rpcbind { socket: directory.path().join("rpcbind.sock"), address };
    let (listener, shared) = (UnixListener::bind(&rpcbind.socket).unwrap(), table.clone());
    std::thread::spawn(move || mock_rpcbind(listener, shared));

    let registration = rpcbind.register(address).await.unwrap();
    assert_eq!(table.lock().iter().filter(|entry| entry.address == universal_address(address)).count(), ENTRIES - 2);
    registration.withdraw().await.unwrap();
    assert_eq!(*table.lock(), of_lockd);
}
