//! A killed node as an earlier build left it, so that no change to a stored format goes unnoticed.
//!
//! After a change that is meant, and only while no release has the old format, make it anew as root:
//! `WEFT_REPLACE_FIXTURE=1 cargo test -p weft --test node stored_format`

mod version4;

use std::fmt::Write;
use std::fs;

use bytes::Bytes;
use weft_bench::nfs::{Client, Handle, Stability};
use weft_nfs::wire::nfs3::{self, Device, DeviceNode, FileType, NewAttributes, Node, Place, Time};
use xxhash_rust::xxh3::xxh3_64;

use crate::blocks::{Disk, volumes};
use crate::files::{MIB, Sample, load, noise, store};
use crate::rig::{Rig, files_in, run};

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/node/fixture/format-1.tar.gz");
const CONTENTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/node/fixture/format-1.txt");
/// On a network that no machine has, so that a node outside the namespace finds no interface to put it on.
const FLOATING: &str = "fd6b:91c4:e27a::50";
const NETWORK: &str = "ip link set lo up; ip link add wire up type veth peer name far; ip link set far up; \
                       ip address add fd6b:91c4:e27a::5/64 dev wire nodad";
const TAGS: [&str; 2] = ["checkpointed", "journalled"];
const SHARE_FIELDS: [&str; 13] = [
    "name",
    "id",
    "allow",
    "read_only",
    "root_squash",
    "squash_all",
    "anonymous_uid",
    "anonymous_gid",
    "reserved_port",
    "quota_bytes",
    "copies",
    "distributed",
    "used_bytes",
];

/// A line for each floating address, each share and each name in it, each volume, and then what only version 4 shows.
async fn contents(rig: &Rig) -> String {
    let mut text = String::new();
    for address in rig.json("address list").as_array().unwrap() {
        writeln!(text, "address {} {}", address["address"], address["network"]).unwrap();
    }
    for share in rig.json("share list").as_array().unwrap() {
        writeln!(text, "share {}", SHARE_FIELDS.map(|field| share[field].to_string()).join(" ")).unwrap();
        let client = rig.try_mount("127.0.0.1", share["name"].as_str().unwrap()).await.unwrap();
        describe(&client, client.root(), "", &mut text).await;
    }
    let (disk, map) =
        (Disk(rig, "disk"), rig.command("nbdinfo", "--map").arg(Disk(rig, "disk").text("nbd_uri")).output());
    let map = String::from_utf8(map.unwrap().stdout).unwrap();
    let map = Vec::from_iter(map.split_whitespace()).join(" ");
    writeln!(text, "{}\n{map} {:016x}", volumes(rig).join("\n"), xxh3_64(&disk.read())).unwrap();
    text + &version4::describe(rig, &TAGS)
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
async fn populate(rig: &Rig, tag: &str) {
    let wide = rig.mount("wide").await;
    let part = wide.mkdir(&wide.root(), format!("part-{tag}")).await.unwrap();
    let file = wide.create(&part, "file").await.unwrap();
    wide.write(&file, 0, tag.to_owned().into(), Stability::FileSync).await.unwrap();

    let client = &rig.mount("default").await;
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
    // The node takes it for noise and gives it a data extent, but gzip sees the repeats.
    store(client, &format!("large-{tag}"), &noise(2, 701).repeat(200).into()).await.unwrap();
    store(client, "removed", &"gone".into()).await.unwrap();
    client.remove(&client.root(), "removed").await.unwrap();
    version4::annotate(rig, tag);

    // The first tag's half of the volume, or the second's.
    let (disk, start) = (Disk(rig, "disk"), if tag == TAGS[0] { 0 } else { 4 * MIB });
    disk.write(start, &noise(3, 701).repeat(200)[..128 << 10]);
    disk.write(start + 2 * MIB + 512, &tag.as_bytes().repeat(512)[..1024]);
    assert!(disk.qemu_io().args(["-c", &format!("discard {} 8192", start + 4096)]).output().unwrap().status.success());
}

fn replace_the_fixture() {
    let rig = Rig::new();
    let node = rig.serve_apart("-n", NETWORK, "serve --memory 192MiB --disk data,size=256MiB").unwrap();
    rig.succeeds(&format!("address add {FLOATING}"));
    node.stop();
    let node = rig.serve("");
    rig.succeeds("share set default --no-root-squash");
    rig.succeeds("share create empty --any-port --allow 127.0.0.0/8,fd00::/8 --quota 10G --copies 3");
    rig.succeeds("share set empty --read-only 10.1.0.0/16 --squash-all --anonymous-uid 43212 --anonymous-gid 43213");
    rig.succeeds("share create wide --distributed --no-root-squash");
    fs::write(rig.path("secret"), "the fixture's secret").unwrap();
    let settings =
        "--allow 10.2.0.0/16 --max-iops 90000 --max-rate 2G --copies 2 --chap-user guest --chap-secret-stdin";
    let mut create = rig.weft(&format!("volume create disk 8MiB {settings}"));
    assert!(create.stdin(fs::File::open(rig.path("secret")).unwrap()).output().unwrap().status.success());
    run(populate(&rig, TAGS[0]));
    node.stop();
    let node = rig.serve("");
    run(populate(&rig, TAGS[1]));
    let _holder = version4::hold(&rig);
    let text = run(contents(&rig));
    drop(node);
    // Even compressed, the zeros at the ends of the extents would be a third of the archive.
    for file in files_in(&rig.data).iter().filter(|file| file.extension().is_some_and(|kind| kind == "extent")) {
        assert!(rig.command("fallocate", "--dig-holes").arg(file).status().unwrap().success());
    }
    let excluded = "--exclude=token --exclude=lock --exclude=api.sock --exclude=sockets --exclude=*.free";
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
        version4::verify_holds(&rig);
        Disk(&rig, "disk").write(MIB, &noise(4, 4096));
        let wide = rig.mount("wide").await;
        wide.mkdir(&wide.root(), "part-new").await.unwrap();
        let client = rig.mount("default").await;
        Sample::store(&client, 1).await.verify(&client).await;
    });
    node.stop();
    rig.says("check", "all is sound");
}
