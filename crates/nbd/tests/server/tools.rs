//! Outside clients: libnbd's tools, QEMU's and fio.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::node::{DISK_BYTES, Node};
use crate::{MIB, noise};

/// No argument has a space. It runs in the node's directory.
fn run(node: &Node, command: &str) -> String {
    let mut words = command.split_whitespace();
    let output = Command::new(words.next().unwrap()).args(words).current_dir(&node.directory).output();
    let output = output.unwrap_or_else(|error| panic!("{command}: {error}; install fio, libnbd-bin and qemu-utils"));
    assert!(output.status.success(), "{command}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A relay that passes on each direction in parts that fit no message, from 1 byte to 64 KiB.
fn splitting_relay(server: SocketAddr) -> SocketAddr {
    let relay = |mut from: TcpStream, mut to: TcpStream| {
        to.set_nodelay(true).unwrap();
        let mut buffer = vec![0; 65_521];
        for size in [1, 11, 3, 509, 7, 4099, 13, buffer.len()].into_iter().cycle() {
            let Ok(bytes @ 1..) = from.read(&mut buffer[..size]) else { break };
            if to.write_all(&buffer[..bytes]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Write);
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(server).unwrap();
            for (from, to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                thread::spawn(move || relay(from, to));
            }
        }
    });
    address
}

#[test]
fn nbdinfo_sees_every_feature() {
    let node = Node::start();
    for uri in [node.uri(), node.local_uri()] {
        let listed: Value = serde_json::from_str(&run(&node, &format!("nbdinfo --list --json {uri}"))).unwrap();
        let export = &listed["exports"][0];
        for feature in ["cache", "df", "fast_zero", "flush", "fua", "multi_conn", "trim", "zero"] {
            assert_eq!(export[format!("can_{feature}")], true, "{feature}");
        }
        let fields = ["export-name", "export-size", "contexts", "block_size_minimum", "block_size_maximum"];
        let expected = json!(["disk", DISK_BYTES, ["base:allocation"], 512, 32 * MIB]);
        assert_eq!(Value::from_iter(fields.map(|field| export[field].clone())), expected);
    }
}

#[test]
fn nbdcopy_and_qemu_carry_an_image_there_and_back_with_its_holes() {
    let node = Node::start();
    let (uri, local, path) = (node.uri(), node.local_uri(), node.directory.path());
    let mut image = vec![0; DISK_BYTES as usize];
    image[4 << 20..7 << 20].copy_from_slice(&noise(1, 3 * MIB));
    fs::write(path.join("in"), &image).unwrap();
    node.client().write(0, &noise(2, 8 * MIB)).unwrap();

    run(&node, &format!("nbdcopy --connections 4 --threads 4 --flush in {uri}"));
    let map: Vec<Value> = serde_json::from_str(&run(&node, &format!("nbdinfo --map --json {local}"))).unwrap();
    let data = map.iter().filter(|extent| extent["type"] == 0).map(|it| json!([it["offset"], it["length"]]));
    assert_eq!(Value::from_iter(data), json!([[4 * MIB, 3 * MIB]]));
    run(&node, &format!("qemu-img compare -f raw -F raw in {uri}"));
    run(&node, &format!("nbdcopy {local} out"));
    assert!(fs::read(path.join("out")).unwrap() == image);
}

#[test]
fn fio_verifies_writes_of_512_bytes_to_1_mib_over_a_link_that_splits_every_message() {
    let node = Node::start();
    let jobs = "--name=sectors --bs=512 --size=512k --name=mixed --bsrange=512-1m --offset=1m --size=48m";
    let common = "--ioengine=nbd --rw=randwrite --iodepth=16 --verify=crc32c --verify_fatal=1 --randseed=1";
    run(&node, &format!("fio {common} --uri=nbd://{}/disk {jobs}", splitting_relay(node.address)));
}
