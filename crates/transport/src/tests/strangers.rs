//! Other ends that are not `Peers`. Those that speak TLS use rustls's own record layer, which checks ours.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Once;

use bytes::BufMut;
use parking_lot::Mutex;
use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection, StreamOwned};

use super::*;
use crate::HEAD_BYTES_MAX;
use crate::handshake::identity::configure;
use crate::limits::{STRANGERS_MAX, WINDOW_REQUESTS};

type Client = StreamOwned<ClientConnection, TcpStream>;

const VERSION_1: [u8; 4] = [0, 1, 0, 1];
const REPLY: u8 = 0;
const FABRIC: u8 = 3;

fn connect(node: &Node) -> TcpStream {
    let socket = TcpStream::connect(node.address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn greet(node: &Node, config: ClientConfig, versions: &[u8]) -> io::Result<Client> {
    let tls = ClientConnection::new(config.into(), node.address.ip().into()).unwrap();
    let (mut client, mut theirs) = (StreamOwned::new(tls, connect(node)), [0; 4]);
    client.read_exact(&mut theirs)?;
    assert_eq!(theirs, VERSION_1);
    client.write_all(versions)?;
    Ok(client)
}

fn header(kind: u8, head_bytes: usize, body_bytes: usize) -> Vec<u8> {
    let mut header = vec![7; 8];
    header.put_u8(kind);
    header.put_u32(head_bytes as u32);
    header.put_u32(body_bytes as u32);
    header
}

#[track_caller]
fn assert_hangs_up(mut stream: impl Read) {
    let ending = stream.read_to_end(&mut Vec::new());
    assert!(!ending.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock));
}

/// Makes a call to a listener whose one connection goes to `serve`.
fn call_stranger(key: &ClusterKey, serve: impl FnOnce(TcpStream) + Send + 'static) -> Result<Message, Error> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, peers) = (listener.local_addr().unwrap(), Peers::new(key, None));
    let server = std::thread::spawn(move || serve(listener.accept().unwrap().0));
    let call = async { peers.call(address, Service::Fabric, Lane::Urgent, Message::default()).await };
    let result = weft_runtime::block_on(call).unwrap();
    server.join().unwrap();
    result
}

fn say(config: ServerConfig, records: Vec<Vec<u8>>) -> impl FnOnce(TcpStream) + Send {
    move |socket| {
        let mut server = StreamOwned::new(ServerConnection::new(config.into()).unwrap(), socket);
        let _ = records.iter().try_for_each(|record| server.write_all(record));
        assert_hangs_up(server);
    }
}

/// The warnings of all tests so far that hold `text`.
fn warnings(text: &str) -> Vec<String> {
    static LOG: Mutex<Vec<String>> = Mutex::new(Vec::new());
    static START: Once = Once::new();
    struct Log;
    impl Write for Log {
        fn write(&mut self, line: &[u8]) -> io::Result<usize> {
            LOG.lock().push(String::from_utf8_lossy(line).into());
            Ok(line.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    START.call_once(|| tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(|| Log).init());
    LOG.lock().iter().filter(|line| line.contains(text)).cloned().collect()
}

#[test]
fn a_wrong_key_is_refused_by_name_and_logged_once() {
    run(async {
        let node = Node::start(&ClusterKey::generate());
        let peers = Peers::new(&ClusterKey::generate(), Some([127, 0, 0, 77].into()));
        assert!(warnings("127.0.0.77").is_empty());
        for _ in 0..3 {
            let text = refused(node.call(&peers, Message::default()).await);
            assert!(text.contains(&node.address.to_string()) && text.contains("--cluster-key"), "{text}");
        }
        until(|| node.connections() == 0).await;
        let warnings = warnings("127.0.0.77");
        assert!(warnings.len() == 1 && warnings[0].contains("--cluster-key"), "{warnings:?}");
        assert_eq!(node.started(), 0);
    });
}

/// Another key, and the cluster's public key without its secret.
fn impostors(key: &ClusterKey) -> [Arc<CertifiedKey>; 2] {
    let other = ClusterKey::generate().identity();
    [other.clone(), CertifiedKey::new(key.identity().cert.clone(), other.key.clone()).into()]
}

#[test]
fn a_caller_must_prove_the_key() {
    let key = ClusterKey::generate();
    let node = Node::start(&key);
    for impostor in impostors(&key) {
        let mut config = configure(&key).0;
        config.client_auth_cert_resolver = Arc::new(AlwaysResolvesClientRawPublicKeys::new(impostor));
        let error = greet(&node, config, &VERSION_1).unwrap_err();
        assert!(error.to_string().contains("alert"), "{error}");
    }
}

#[test]
fn a_callee_must_prove_the_key() {
    let key = ClusterKey::generate();
    for impostor in impostors(&key) {
        let mut config = configure(&key).1;
        config.cert_resolver = Arc::new(AlwaysResolvesServerRawPublicKeys::new(impostor));
        assert!(refused(call_stranger(&key, say(config, vec![VERSION_1.into()]))).contains("--cluster-key"));
    }
}

#[test]
fn versions_without_overlap_are_refused_at_both_ends_with_both_ranges() {
    let key = ClusterKey::generate();
    let text = refused(call_stranger(&key, say(configure(&key).1, vec![vec![0, 7, 0, 9]])));
    assert!(text.contains("7 to 9") && text.contains("1 to 1"), "{text}");

    assert!(warnings("21 to 23").is_empty());
    let node = Node::start(&key);
    assert_hangs_up(greet(&node, configure(&key).0, &[0, 21, 0, 23]).unwrap());
    run(until(|| warnings("21 to 23").iter().any(|line| line.contains("1 to 1"))));
}

#[test]
fn a_newer_release_is_served_across_key_updates() {
    let key = ClusterKey::generate();
    let node = Node::start(&key);
    let mut client = greet(&node, configure(&key).0, &[0, 1, 0, 5, 99]).unwrap();
    for round in 1..5 {
        client.conn.refresh_traffic_keys().unwrap();
        let contents = vec![round; 40_000];
        client.write_all(&[header(FABRIC, 100, 39_900), contents.clone()].concat()).unwrap();
        let expected = [header(REPLY, 100, 39_900), contents].concat();
        let mut reply = vec![0; expected.len()];
        client.read_exact(&mut reply).unwrap();
        assert!(reply == expected);
    }
    let (sent_under_last_key, _) = client.conn.dangerous_extract_secrets().unwrap().rx;
    assert_eq!(sent_under_last_key, 3, "the node replaces its own key when asked");
}

#[test]
fn a_member_that_breaks_the_protocol_is_cut_off() {
    let key = ClusterKey::generate();
    let node = Node::start(&key);
    let too_many = [header(FABRIC, 4, 0), b"wait".into()].concat().repeat(WINDOW_REQUESTS + 1);
    let oversize = [header(FABRIC, HEAD_BYTES_MAX + 1, 0), header(FABRIC, 0, BODY_BYTES_MAX + 1)];
    for frames in oversize.into_iter().chain([header(200, 0, 0), header(REPLY, 0, 0), too_many]) {
        let mut client = greet(&node, configure(&key).0, &VERSION_1).unwrap();
        client.write_all(&frames).unwrap();
        assert_hangs_up(client);
    }
    run(until(|| node.started() == WINDOW_REQUESTS));

    let unasked = say(configure(&key).1, vec![VERSION_1.into(), header(REPLY, 0, 0)]);
    assert!(unreachable(call_stranger(&key, unasked)).contains("no request"));
}

#[test]
fn a_changed_or_repeated_record_is_not_served() {
    let key = ClusterKey::generate();
    let node = Node::start(&key);
    let changes: [fn(&mut Vec<u8>); 4] = [
        |record| record[6] ^= 1,
        |record| record[0] = 22,
        |record| record[3] = 255,
        |record| *record = record.repeat(2),
    ];
    for change in changes {
        let (mut client, mut record) = (greet(&node, configure(&key).0, &VERSION_1).unwrap(), Vec::new());
        client.conn.writer().write_all(&header(FABRIC, 0, 0)).unwrap();
        client.conn.write_tls(&mut record).unwrap();
        change(&mut record);
        client.sock.write_all(&record).unwrap();
        assert_hangs_up(client.sock);
    }
    run(node.core.run(tokio::task::yield_now));
    assert_eq!(node.started(), 1, "only the first of the two copies");
}

#[test]
fn garbage_and_stalled_handshakes_are_cut_off_at_both_ends() {
    let (node, peers) = pair();
    let endless = [[22, 3, 3, 0x30, 0, 1, 0, 0xff, 0].as_slice(), &[0; 0x2ffc], &[22, 3, 3, 0x30, 0], &[0; 0x3000]];
    let openings = [&b"GET / HTTP/1.1\r\n\r\n"[..], &[22, 3, 3, 0, 4, 1, 0, 0, 0], &endless.concat(), &[22, 3], &[]];
    let sockets = openings.map(|opening| {
        let mut socket = connect(&node);
        socket.write_all(opening).unwrap();
        socket
    });
    run(node.ping(&peers));
    sockets.into_iter().for_each(assert_hangs_up);

    let key = ClusterKey::generate();
    assert!(unreachable(call_stranger(&key, assert_hangs_up)).contains("in time"));
    let web_server = |mut socket: TcpStream| {
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
        assert_hangs_up(socket);
    };
    assert!(unreachable(call_stranger(&key, web_server)).contains("TLS failed"));
}

#[test]
fn strangers_are_limited_in_number_and_do_not_disturb_members() {
    let (node, peers) = pair();
    assert!(warnings("still in their handshakes").is_empty());
    run(async {
        node.ping(&peers).await;
        let mut strangers = Vec::new();
        while strangers.len() <= STRANGERS_MAX {
            strangers.push(connect(&node));
            // A full backlog would cost a second.
            while node.accepted.load(Ordering::SeqCst) <= strangers.len() {
                tokio::task::yield_now().await;
            }
        }
        until(|| !warnings("still in their handshakes").is_empty()).await;
        node.ping(&peers).await;
        until(|| node.connections() == 1).await;
        peers.call(node.address, Service::Fabric, Lane::Urgent, Message::default()).await.unwrap();
    });
}
