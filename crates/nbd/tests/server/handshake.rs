//! Options, and who may reach which volume.

use std::net::TcpStream;

use weft_nbd::wire::option_reply::{ERR_INVALID, ERR_TOO_BIG, ERR_UNKNOWN, ERR_UNSUP};
use weft_nbd::wire::{
    BASE_ALLOCATION, ClientFlags, ContextRequest, EXPORT_PADDING, Export, InfoRequest, command, counted, error,
    export_flag, info, option,
};
use weft_volume::Chap;

use crate::client::{Client, Replies};
use crate::node::{DISK_BYTES, Node};

fn kind(replies: Replies) -> u32 {
    replies.unwrap_err().0
}

#[test]
fn an_old_client_names_its_export_and_gets_padding_unless_it_declines() {
    let node = Node::start();
    for (flags, padding) in [(0, EXPORT_PADDING.len()), (1, EXPORT_PADDING.len()), (3, 0)] {
        let client = Client::unannounced(TcpStream::connect(node.address).unwrap().into());
        client.send(&[&ClientFlags { flags }.encode()]);
        client.send_option(option::EXPORT_NAME, b"disk");
        let export = Export::decode(&mut &client.take(Export::BYTES + padding)[..]).unwrap();
        assert_eq!((export.size, export.flags & export_flag::SEND_DF), (DISK_BYTES, 0));
        assert_eq!(client.read(0, 512), [0; 512]);
    }
    let lost = node.visitor();
    lost.send_option(option::EXPORT_NAME, b"other");
    assert!(lost.is_closed());
}

#[test]
fn info_gives_the_true_name_and_abort_ends_the_handshake() {
    let node = Node::start();
    let client = node.visitor();
    let request = InfoRequest { name: b"DISK", wanted: vec![info::NAME, 999] };
    assert!(client.option(option::INFO, &request.encode()).unwrap().contains(&b"\0\x01disk".to_vec()));
    assert!(node.disk.attachments().is_empty());
    assert_eq!(client.option(option::ABORT, b"ignored"), Ok(vec![]));
    assert!(client.is_closed());
}

#[test]
fn a_volume_that_does_not_admit_a_client_looks_absent_except_on_the_unix_socket() {
    let node = Node::start();
    let names = ["closed", "disk", "elsewhere", "secret"];
    names.iter().for_each(|name| drop(node.rig.open(name, DISK_BYTES)));
    node.rig.change("closed", |volume| volume.settings.allow.clear());
    node.rig.change("elsewhere", |volume| volume.settings.allow = vec!["127.0.0.2/32".parse().unwrap()]);
    node.rig.change("secret", |volume| volume.settings.chap = Some(Chap { user: "u".into(), secret: "s".into() }));

    let (client, local) = (node.visitor(), node.local_visitor());
    assert_eq!(client.option(option::LIST, &[]), Ok(vec![counted(b"disk")]));
    assert_eq!(local.option(option::LIST, &[]).unwrap(), names.map(|name| counted(name.as_bytes())));
    let absent = client.ask(option::GO, "absent");
    assert_eq!(kind(absent.clone()), ERR_UNKNOWN);
    for name in ["closed", "elsewhere", "secret"] {
        assert_eq!(client.ask(option::GO, name), absent);
        local.ask(option::INFO, name).unwrap();
    }
    assert!(client.is_closed(), "four refusals end a handshake");
}

#[test]
fn a_client_is_cut_off_when_its_volume_no_longer_admits_it_or_is_deleted() {
    let node = Node::start();
    let (client, local) = (node.client(), node.local_visitor().go("disk"));
    node.rig.change("disk", |volume| volume.settings.allow.clear());
    assert!(client.is_closed());
    local.write(0, &[1; 512]).unwrap();
    node.rig.volumes.remove(node.disk.description().id);
    assert!(local.is_closed());
}

#[test]
fn a_bad_option_is_refused_and_the_handshake_goes_on() {
    let node = Node::start();
    let client = node.visitor();
    let context = ContextRequest { name: b"disk", queries: vec![BASE_ALLOCATION] }.encode();
    for (option, data, expected) in [
        (option::STARTTLS, &[][..], ERR_UNSUP),
        (77, b"unknown", ERR_UNSUP),
        (option::LIST, b"x", ERR_INVALID),
        (option::STRUCTURED_REPLY, b"x", ERR_INVALID),
        (option::GO, &[], ERR_INVALID),
        (option::GO, &[255; 8], ERR_INVALID),
        (option::GO, b"\0\0\0\x04disk\0\x02\0\0", ERR_INVALID),
        (option::GO, b"\0\0\0\x04disk\0\0x", ERR_INVALID),
        (option::GO, b"\0\0\0\x01\xff\0\0", ERR_UNKNOWN),
        (option::GO, &[0; 6], ERR_UNKNOWN),
        (option::GO, &[0; 100_000], ERR_TOO_BIG),
        (option::LIST_META_CONTEXT, b"\0\0\0\0\xff\xff\xff\xff", ERR_INVALID),
        (option::SET_META_CONTEXT, &context, ERR_INVALID),
    ] {
        assert_eq!(kind(client.option(option, data)), expected, "option {option} with {} bytes", data.len());
    }
    client.go("disk").write(0, &[1; 512]).unwrap();
}

#[test]
fn what_is_not_nbd_closes_the_connection() {
    let node = Node::start();
    let (flagged, garbled) = (Client::unannounced(TcpStream::connect(node.address).unwrap().into()), node.visitor());
    flagged.send(&[&ClientFlags { flags: 7 }.encode()]);
    garbled.send(&[b"GET / HTTP/1.1\r\n"]);
    assert!(flagged.is_closed() && garbled.is_closed());
}

#[test]
fn the_allocation_context_is_listed_by_wildcard_and_holds_only_as_last_selected() {
    let node = Node::start();
    let count = |client: &Client, option, queries: &[&[u8]]| {
        client.option(option, &ContextRequest { name: b"disk", queries: queries.into() }.encode()).unwrap().len()
    };
    let unselected = node.visitor().structured("disk");
    for (queries, listed) in [(&[][..], 1), (&[&b"base:"[..], BASE_ALLOCATION], 1), (&[b"base:x", b"qemu:"], 0)] {
        assert_eq!(count(&unselected, option::LIST_META_CONTEXT, queries), listed);
    }
    assert_eq!(count(&unselected, option::SET_META_CONTEXT, &[b"base:"]), 0);
    for client in [unselected, node.visitor().structured("other"), node.visitor()] {
        assert_eq!(client.go("disk").run(command::BLOCK_STATUS, 0, 0, 512), Err(error::EINVAL));
    }
}
