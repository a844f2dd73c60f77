//! The edges of NFSv3's procedures. `independent` has their ordinary use.

use std::collections::BTreeSet;

use bytes::Bytes;
use weft_nfs::wire::nfs3::*;
use weft_nfs::wire::{Handle, Xdr, nfs3};

use crate::client::*;
use crate::node::Node;

#[test]
fn changes_tell_the_attributes_before_and_after() {
    let node = Node::start();
    let client = node.client();
    let root = client.root();
    let changes = |object, change: &dyn Fn() -> Wcc| {
        let Attributes { size, mtime, ctime, .. } = client.attributes(object);
        let (wcc, after) = (change(), client.attributes(object));
        assert_eq!(wcc, Wcc { before: Some(WccAttributes { size, mtime, ctime }), after: Some(after) });
        assert!(after.ctime > ctime);
    };
    let (file, directory) = (client.create(root, "file"), client.mkdir(root, "directory", 0o755));
    let (at, attributes) = (|name| place(root, name), mode(0o600));
    changes(file, &|| client.call(write(file, 5, Stability::Unstable, &noise(1, 9))).unwrap().wcc);
    changes(file, &|| client.call(SetAttr { object: file, attributes, guard_ctime: None }).unwrap());
    changes(root, &|| client.call(Create { place: at("a"), how: CreateHow::Exclusive([1; 8]) }).unwrap().directory);
    changes(root, &|| client.call(MkDir { place: at("b"), attributes }).unwrap().directory);
    changes(root, &|| client.call(Symlink { place: at("c"), attributes, target: "a".into() }).unwrap().directory);
    changes(root, &|| client.call(MkNod { place: at("d"), node: nfs3::Node::Fifo(attributes) }).unwrap().directory);
    changes(root, &|| client.call(Link { file, place: at("e") }).unwrap().directory);
    changes(root, &|| client.call(Remove { place: at("a") }).unwrap());
    changes(root, &|| client.call(RmDir { place: at("b") }).unwrap());
    changes(root, &|| client.call(Rename { from: at("c"), to: place(directory, "c") }).unwrap().from);
    changes(directory, &|| client.call(Rename { from: at("d"), to: place(directory, "d") }).unwrap().to);
}

#[test]
fn failures_have_their_status_and_the_present_attributes() {
    let node = Node::start();
    let client = node.client();
    let (root, other) = (client.root(), client.mount("/other").unwrap());
    let (file, directory) = (client.create(root, "file"), client.mkdir(root, "directory", 0o755));
    let gone = client.create(directory, "gone");
    let now = Some(client.attributes(root));
    assert_eq!(
        client.call(Lookup { place: place(root, "x") }),
        Err(Failure { status: Status::NoEnt, attributes: now })
    );
    let failure = Failure { status: Status::NotEmpty, attributes: Wcc { before: None, after: now } };
    assert_eq!(client.call(RmDir { place: place(root, "directory") }), Err(failure));
    client.call(Remove { place: place(directory, "gone") }).unwrap();

    let set = |attributes, guard_ctime| status(client.call(SetAttr { object: file, attributes, guard_ctime }));
    let bad_time = NewAttributes { mtime: SetTime::ClientTime(Time { seconds: 1, nanos: 1 << 30 }), ..mode(0) };
    let short = Write { count: 4, ..write(file, 0, Stability::FileSync, &"abc".into()) };
    let far = Write { offset: u64::MAX - 1, count: 3, ..short.clone() };
    let cases = [
        (Status::Stale, status(client.call(GetAttr { object: gone }))),
        (Status::BadHandle, status(client.call(GetAttr { object: Handle::new(b"made up").unwrap() }))),
        (Status::NotDir, status(client.call(Lookup { place: place(file, "x") }))),
        (Status::NameTooLong, status(client.call(Lookup { place: place(root, &"x".repeat(9000)) }))),
        (Status::IsDir, status(client.call(Read { file: root, offset: 0, count: 1 }))),
        (Status::Inval, status(client.call(ReadLink { link: file }))),
        (Status::Inval, status(client.call(short))),
        (Status::FBig, status(client.call(far))),
        (Status::Inval, set(bad_time, None)),
        (Status::NotSync, set(mode(0), Some(Time::default()))),
        (Status::Exist, status(client.call(MkDir { place: place(root, "file"), attributes: mode(0) }))),
        (Status::BadType, status(client.call(MkNod { place: place(root, "x"), node: nfs3::Node::Regular }))),
        (Status::XDev, status(client.call(Link { file, place: place(other, "x") }))),
        (Status::XDev, status(client.call(Rename { from: place(root, "file"), to: place(other, "x") }))),
    ];
    for (index, (expected, got)) in cases.into_iter().enumerate() {
        assert_eq!(got, Some(expected), "case {index}");
    }
    assert_eq!(set(mode(0), Some(client.attributes(file).ctime)), None);
    assert_ne!(client.attributes(root).fsid, client.attributes(other).fsid);
}

#[test]
fn data_of_any_size_comes_back_and_transfers_stop_at_a_megabyte() {
    let node = Node::start();
    let client = node.client();
    let (file, mut offset) = (client.create(client.root(), "file"), 0);
    for bytes in [0, 1, 4096, 16_385, 32_768, MIB, MIB, 3, 65_536, MIB - 1, 130_000, 5] {
        let data = noise(offset, bytes);
        assert_eq!(client.call(write(file, offset, Stability::Unstable, &data)).unwrap().count as usize, bytes);
        let read = client.call(Read { file, offset: offset as u64, count: u32::MAX }).unwrap();
        assert!(read.eof && read.count as usize == bytes && read.data[0] == data);
        offset += bytes;
    }
    let read = client.call(Read { file, offset: 0, count: u32::MAX }).unwrap();
    assert_eq!((read.count as usize, read.eof), (MIB, false));
    assert!(client.call(Read { file, offset: u64::MAX, count: 1 }).unwrap().eof);
    assert_eq!(client.call(write(file, 0, Stability::DataSync, &noise(0, MIB + 100))).unwrap().count as usize, MIB);
}

#[test]
fn a_listing_fills_its_limits_exactly_and_shows_each_name_once() {
    let node = Node::start();
    let client = node.client();
    let (directory, verifier) = (client.root(), [0; 8]);
    let mut names: BTreeSet<Bytes> = (1..=60).map(|length| "n".repeat(length * 3).into()).collect();
    names.iter().for_each(|name| _ = client.create(directory, str::from_utf8(name).unwrap()));
    names.extend([".".into(), "..".into()]);
    let plain = |cookie, count| client.call(ReadDir { directory, cookie, verifier, count });
    let plus = |cookie, directory_count, count| {
        client.call(ReadDirPlus { directory, cookie, verifier, directory_count, count })
    };

    let (mut cookie, mut seen) = (0, Vec::new());
    while seen.len() < names.len() {
        let (page, full) = (plain(cookie, 1000).unwrap(), plus(cookie, u32::MAX, 1500).unwrap());
        let (bytes, full_bytes) = (page.encoded_bytes() as u32, full.encoded_bytes() as u32);
        assert!(bytes <= 1000 && full_bytes <= 1500);
        assert_eq!(plain(cookie, bytes).unwrap(), page);
        assert_eq!(plus(cookie, u32::MAX, full_bytes).unwrap(), full);
        assert_eq!(plain(cookie, bytes - 1).map_or(0, |page| page.entries.0.len()) + 1, page.entries.0.len());
        let count =
            |directory_bytes, bytes| plus(cookie, directory_bytes, bytes).map_or(0, |page| page.entries.0.len());
        let directory_bytes: u32 = full.entries.0.iter().map(|plus| plus.entry.encoded_bytes() as u32).sum();
        let fitting = full.entries.0.len();
        assert_eq!(count(u32::MAX, full_bytes - 1), fitting - 1);
        assert_eq!((count(directory_bytes, 9000), count(directory_bytes - 1, 9000)), (fitting, (fitting - 1).max(1)));
        cookie = page.entries.0.last().unwrap().cookie;
        seen.extend(page.entries.0.into_iter().map(|entry| entry.name));
        assert_eq!(page.eof, seen.len() == names.len());
    }
    assert_eq!(seen.into_iter().collect::<BTreeSet<_>>(), names);
    assert!(!plus(0, 100, u32::MAX).unwrap().eof && plus(0, u32::MAX, u32::MAX).unwrap().eof);
    assert_eq!([status(plain(0, 0)), status(plain(0, 120)), status(plus(0, 9000, 200))], [Some(Status::TooSmall); 3]);
}
