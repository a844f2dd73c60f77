//! A killed node as an earlier build left it, so that no change to a stored format goes unnoticed.
//!
//! After a change that is meant, and only while no release has the old format, make it anew as root:
//! `WEFT_REPLACE_FIXTURE=1 cargo test -p weft --test node stored_format`

use std::fmt::Write;
use std::fs;

use bytes::Bytes;
use weft_bench::nfs::{Client, Handle, Stability};
use weft_nfs::wire::nfs3::{self, Device, DeviceNode, FileType, NewAttributes, Node, Place, Time};
use xxhash_rust::xxh3::xxh3_64;

use crate::files::{MIB, Sample, load, noise, store};
use crate::rig::{Rig, run};

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/node/fixture/format-1.tar.gz");
const CONTENTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/node/fixture/format-1.txt");

/// A line for each share and each name in it.
async fn contents(rig: &Rig) -> String {
    let mut text = String::new();
    for share in rig.json("share list").as_array().unwrap() {
        let fields = ["name", "id", "allow", "root_squash", "reserved_port", "quota_bytes", "copies", "used_bytes"];
        writeln!(text, "share {}", fields.map(|field| share[field].to_string()).join(" ")).unwrap();
        let client = rig.try_mount("127.0.0.1", share["name"].as_str().unwrap()).await.unwrap();
        describe(&client, client.root(), "", &mut text).await;
    }
    text
}

async fn describe(client: &Client, directory: Handle, path: &str, text: &mut String) {
    for listed in client.list(&directory).await.unwrap() {
        let (name, cookie) = (&listed.entry.name, listed.entry.cookie);
        let (path, handle) =
            (format!("{path}/{}", name.escape_ascii()), client.lookup(&directory, name).await.unwrap());
        let nfs3::Attributes { file_type, mode, links, uid, gid, size, used, device, fileid, mtime, ctime, .. } =
            client.getattr(&handle).await.unwrap();
        let content = match file_type {
            FileType::Regular => load(client, &handle).await.unwrap(),
            FileType::Symlink => client.call(nfs3::ReadLink { link: handle }).await.unwrap().unwrap().target.into(),
            _ => Vec::new(),
        };
        let times = [mtime, ctime].map(|Time { seconds, nanos }| format!("{seconds}.{nanos:09}")).join(" ");
        let numbers = format!("{mode:o} {links} {uid}:{gid} {size} {used} {}:{} {fileid}", device.major, device.minor);
        writeln!(text, "{path} {file_type:?} {numbers} {cookie} {times} {:016x}", xxh3_64(&content)).unwrap();
        if file_type == FileType::Directory {
            Box::pin(describe(client, handle, &path, text)).await;
        }
    }
}

/// One of each kind, with names that end in `tag`.
async fn populate(client: &Client, tag: &str) {
    let directory = client.mkdir(&client.root(), format!("directory-{tag}")).await.unwrap();
    let place = |name: &[u8]| Place { directory, name: Bytes::copy_from_slice(name) };
    let attributes = NewAttributes { mode: Some(0o2640), uid: Some(43210), gid: Some(43211), ..Default::default() };
    let device = DeviceNode { attributes, device: Device { major: 8, minor: 300 } };
    for (name, node) in [
        (&b"block"[..], Node::Block(device.clone())),
        (b"character", Node::Character(device)),
        (b"socket", Node::Socket(attributes)),
        (b"Fifo \xff\xc3\x84", Node::Fifo(attributes)),
    ] {
        client.call(nfs3::MkNod { place: place(name), node }).await.unwrap().unwrap();
    }
    let symlink = nfs3::Symlink { place: place(b"symlink"), attributes: Default::default(), target: "../plain".into() };
    client.call(symlink).await.unwrap().unwrap();

    let plain = store(client, &format!("plain-{tag}"), &noise(1, 4500)).await.unwrap();
    client.call(nfs3::Link { file: plain, place: place(b"link") }).await.unwrap().unwrap();
    let text = store(client, &format!("text-{tag}"), &"compressible ".repeat(100_000).into()).await.unwrap();
    client.write(&text, 70_001, "overwritten".into(), Stability::FileSync).await.unwrap();
    client.write(&text, 5 * MIB as u64, "after a hole".into(), Stability::FileSync).await.unwrap();
    store(client, "removed", &"gone".into()).await.unwrap();
    client.remove(&client.root(), "removed").await.unwrap();
}

fn replace_the_fixture() {
    let rig = Rig::new();
    let node = rig.serve("--disk data,size=256MiB");
    rig.succeeds("share set default --no-root-squash");
    rig.succeeds("share create empty --any-port --allow 127.0.0.0/8,fd00::/8 --quota 10G --copies 3");
    run(async { populate(&rig.mount("default").await, "checkpointed").await });
    node.stop();
    let node = rig.serve("");
    let text = run(async {
        populate(&rig.mount("default").await, "journalled").await;
        contents(&rig).await
    });
    drop(node);
    let excluded = "--exclude=token --exclude=lock --exclude=api.sock --exclude=*.free";
    let options = format!("--sparse --owner=0 --group=0 --numeric-owner {excluded} -I 'gzip -9' -cf '{ARCHIVE}' data");
    assert!(rig.command("tar", &options).status().unwrap().success());
    fs::write(CONTENTS, text).unwrap();
}

#[test]
fn the_stored_format_still_reads_the_same_and_takes_new_writes() {
    if std::env::var_os("WEFT_REPLACE_FIXTURE").is_some() {
        replace_the_fixture();
    }
    let rig = Rig::new();
    assert!(rig.command("tar", &format!("-xzf '{ARCHIVE}'")).status().unwrap().success());
    rig.says("check", "all is sound");
    let node = rig.serve("");
    run(async {
        assert_eq!(contents(&rig).await, fs::read_to_string(CONTENTS).unwrap());
        let client = rig.mount("default").await;
        Sample::store(&client, 1).await.verify(&client).await;
    });
    node.stop();
    rig.says("check", "all is sound");
}
