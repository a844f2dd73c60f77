//! RPC over TCP: errors, fragments, pipelines and the end of a connection.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::thread;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use weft_nfs::wire::nfs3::*;
use weft_nfs::wire::rpc::{self, AcceptStatus, AuthStatus, Call, Credentials, Denial, Direction, ReplyError, Versions};
use weft_nfs::{Limits, RECORD_BYTES_MAX};

use crate::client::*;
use crate::node::{Node, limits, wait_until};

fn fragment(last: bool, bytes: &[u8]) -> Vec<u8> {
    [&(u32::from(last) << 31 | bytes.len() as u32).to_be_bytes(), bytes].concat()
}

#[test]
fn a_call_that_cannot_run_gets_the_protocols_error_and_the_connection_goes_on() {
    let node = Node::start();
    let client = node.client();
    let (root, call) = (client.root(), client.header::<GetAttr>());
    let error = |call| client.exchange::<GetAttr>(&record(&call, &GetAttr { object: root })).unwrap_err();
    let (only, not_run) = (|version| Versions { low: version, high: version }, ReplyError::NotRun);
    assert_eq!(error(Call { rpc_version: 3, ..call.clone() }), ReplyError::Denied(Denial::RpcMismatch(only(2))));
    assert_eq!(error(Call { program: 100_227, ..call.clone() }), not_run(AcceptStatus::ProgramUnavailable));
    assert_eq!(
        error(Call { version: 5, ..call.clone() }),
        not_run(AcceptStatus::ProgramMismatch(Versions { low: 3, high: 4 }))
    );
    assert_eq!(error(Call { procedure: 22, ..call.clone() }), not_run(AcceptStatus::ProcedureUnavailable));
    for credentials in [Credentials::Unusable { flavor: 6 }, Credentials::Unusable { flavor: 1 }, user(1, &[1; 17])] {
        let denied = ReplyError::Denied(Denial::Authentication(AuthStatus::BadCredentials));
        assert_eq!(error(Call { credentials, ..call.clone() }), denied);
    }
    let garbage = |record: &[u8]| {
        assert_eq!(client.exchange::<Null>(record), Err(not_run(AcceptStatus::GarbageArguments)));
    };
    for procedure in 1..=21 {
        garbage(&record(&Call { procedure, ..call.clone() }, &()));
        garbage(&record(&Call { procedure, ..call.clone() }, &u32::MAX));
    }
    garbage(&record(&call, &noise(0, 65)));
    let read = client.encode(&Read { file: root, offset: 0, count: MIB as u32 });
    garbage(&fragment(true, &[&read[4..], &[0; 500_000]].concat()));
    assert_eq!(client.attributes(root).fileid, 1);
}

#[test]
fn what_is_not_a_call_or_is_too_large_closes_only_its_connection() {
    let node = Node::start();
    let bystander = node.client();
    let null = bystander.encode(&Null {});
    let streams = [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        u32::MAX.to_be_bytes().to_vec(),
        fragment(true, &[]),
        fragment(true, &null[4..20]),
        record(&Call { direction: Direction::Reply, ..bystander.header::<Null>() }, &()).to_vec(),
        [fragment(false, &vec![0; RECORD_BYTES_MAX]), fragment(true, &[0])].concat(),
    ];
    for (index, stream) in streams.iter().enumerate() {
        let client = node.client();
        client.send(stream);
        assert_eq!(client.receive(), None, "stream {index}");
        bystander.root();
    }
    wait_until(|| node.server.connections() == 1 && node.server.shared_bytes_used() == 0);
}

#[test]
fn any_damage_to_a_call_gets_a_reply_or_a_closed_connection() {
    let node = Node::start();
    let mut client = node.client();
    let (root, file) = (client.root(), client.file_with("file", &noise(0, 9000)));
    let time = SetTime::ClientTime(Time { seconds: 1, nanos: 1 });
    let attributes =
        NewAttributes { uid: Some(0), gid: Some(0), size: Some(5), atime: time, mtime: time, ..mode(0o777) };
    let calls = [
        client.encode(&Read { file, offset: 1, count: 9 }),
        client.encode(&write(file, 1, Stability::Unstable, &"data".into())),
        client.encode(&SetAttr { object: file, attributes, guard_ctime: None }),
        client.encode(&Create { place: place(root, "new"), how: CreateHow::Unchecked(attributes) }),
        client.encode(&Symlink { place: place(root, "soft"), attributes, target: "file".into() }),
        client.encode(&Link { file, place: place(root, "hard") }),
        client.encode(&Rename { from: place(root, "hard"), to: place(root, "new") }),
        client.encode(&ReadDirPlus { directory: root, cookie: 1, verifier: [0; 8], directory_count: 99, count: 999 }),
    ];
    for (call, value) in calls.iter().flat_map(|call| [0, 1, 0x7fff_ffff, u32::MAX].map(|value| (call, value))) {
        for at in (4..call.len()).step_by(4) {
            let mut damaged = call.to_vec();
            (&mut damaged[at..]).put_u32(value);
            client.send(&damaged);
            match client.receive() {
                Some(reply) => assert_eq!(reply[..4], damaged[4..8]),
                // The RPC header ends there.
                None if at < 64 => client = node.client(),
                None => panic!("damage to the arguments at {at} closed the connection"),
            }
        }
    }
    assert_eq!(weft_runtime::block_on(node.share("default").fs.check()).unwrap(), [""; 0]);
}

#[test]
fn a_call_may_come_in_any_fragments_and_a_byte_at_a_time() {
    let node = Node::start();
    let client = node.client();
    let file = client.create(client.root(), "file");
    for (bytes, fragment_bytes, send_bytes) in [(99, 1, 1), (5000, 3, 777), (MIB, 5, MIB), (MIB, 65_532, 100_000)] {
        let data = noise(fragment_bytes, bytes);
        let call = client.encode(&write(file, 0, Stability::FileSync, &data));
        let fragments =
            call[4..].chunks(fragment_bytes).flat_map(|bytes| [fragment(false, &[]), fragment(false, bytes)]);
        let stream: Vec<u8> = fragments.chain([fragment(true, &[])]).flatten().collect();
        stream.chunks(send_bytes).for_each(|bytes| client.send(bytes));
        assert_eq!(client.results::<Write>().unwrap().unwrap().count as usize, bytes);
        assert_eq!(client.read(file, 0, bytes), data);
    }
}

/// Sends the calls from another thread, and gives the replies in the order of the calls.
fn pipeline(client: &Client, calls: &[Bytes]) -> impl Iterator<Item = Bytes> + use<> {
    thread::scope(|scope| {
        scope.spawn(|| client.send(&calls.concat()));
        let replies = calls.iter().map(|_| client.receive().unwrap());
        let by_xid: BTreeMap<_, _> = replies.map(|reply| (rpc::xid(&reply).unwrap(), reply)).collect();
        assert_eq!(by_xid.len(), calls.len());
        by_xid.into_values()
    })
}

#[test]
fn deep_pipelines_that_want_more_than_all_memory_are_answered_in_full() {
    let node = Node::start();
    let work = |seed: usize| {
        let client = node.client();
        let file = client.create(client.root(), &seed.to_string());
        let sizes = [4096; 600].into_iter().chain([MIB, 512, MIB, 40_000, MIB, MIB, 20_000, 7].repeat(2));
        let place = |end: &mut usize, bytes| Some((std::mem::replace(end, *end + bytes), noise(*end + seed, bytes)));
        let blocks: Vec<_> = sizes.scan(0, place).collect();
        let writes = blocks.iter().map(|(at, data)| client.encode(&write(file, *at, Stability::FileSync, data)));
        for reply in pipeline(&client, &writes.collect::<Vec<_>>()) {
            rpc::decode_reply::<Write>(&reply).unwrap().unwrap();
        }
        let reads = blocks.iter().map(|(at, data)| Read { file, offset: *at as u64, count: data.len() as u32 });
        let reads: Vec<_> = reads.map(|read| client.encode(&read)).collect();
        for (reply, (_, data)) in pipeline(&client, &reads).zip(&blocks) {
            assert!(rpc::decode_reply::<Read>(&reply).unwrap().unwrap().data[0] == data);
        }
        client
    };
    let idle =
        thread::scope(|scope| [0, 1, 2, 3, 4, 5].map(|seed| scope.spawn(move || work(seed))).map(|it| it.join()));
    assert!(idle.iter().all(Result::is_ok));
    wait_until(|| node.server.shared_bytes_used() == 0);
}

#[test]
fn a_client_that_has_closed_its_half_gets_its_replies() {
    let node = Node::start();
    let client = node.client();
    let data = noise(0, MIB);
    let file = client.file_with("file", &data);
    client.send(&client.encode(&Read { file, offset: 0, count: MIB as u32 }).repeat(20));
    client.socket.shutdown(Shutdown::Write).unwrap();
    (0..20).for_each(|_| assert!(client.results::<Read>().unwrap().unwrap().data[0] == data));
    assert_eq!(client.receive(), None);
}

#[test]
fn a_stop_answers_what_is_in_flight_and_does_not_wait_for_a_peer_that_never_reads() {
    let node = Node::with(Limits { stop_timeout: Duration::from_secs(3), ..limits() });
    let (client, idle, deaf, share) = (node.client(), node.client(), node.client(), node.share("default"));
    let (root, file) = (idle.root(), deaf.file_with("file", &noise(0, MIB)));
    deaf.send(&deaf.encode(&Read { file, offset: 0, count: MIB as u32 }).repeat(100));
    wait_until(|| node.server.shared_bytes_used() > 4 * MIB);
    node.shares.announce(share.id, share.name.clone(), share.settings());
    client.send(&client.encode(&MkDir { place: place(root, "held"), attributes: mode(0o755) }));
    client.call(Null {});

    let server = node.server.clone();
    let stop = thread::spawn(move || weft_runtime::block_on(server.stop()).unwrap());
    assert_eq!(idle.receive(), None);
    node.shares.insert(share);
    assert_eq!(status(client.results::<MkDir>().unwrap()), None);
    assert_eq!(client.receive(), None);
    wait_until(|| stop.is_finished());
    assert_eq!((node.server.connections(), node.server.shared_bytes_used()), (0, 0));
    assert_eq!(node.client().receive(), None);
}
