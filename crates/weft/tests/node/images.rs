//! `weft volume import` and `export`, with the real qemu-img.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::process::Stdio;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rustix::process::Signal;
use serde_json::json;

use crate::rig::{Process, Rig, files_in, wait_until};

/// No multiple of a sector.
const IMAGE_BYTES: u64 = (64 << 20) + 100;

fn tool(rig: &Rig, program: &str, line: &str) {
    let output = rig.command(program, line).output().unwrap();
    assert!(output.status.success(), "{program} {line}: {output:?}");
}

/// A hole with 1 MiB of data at each end.
fn write_image(rig: &Rig, name: &str) {
    let (file, mut data) = (File::create(rig.path(name)).unwrap(), vec![0; 1 << 20]);
    SmallRng::seed_from_u64(1).fill_bytes(&mut data);
    [0, IMAGE_BYTES - (1 << 20)].into_iter().for_each(|offset| file.write_all_at(&data, offset).unwrap());
}

fn has_clients(rig: &Rig, volume: &str) -> bool {
    rig.json(&format!("volume show {volume}"))["clients"] != json!([])
}

fn has_partial_file(rig: &Rig) -> bool {
    files_in(rig.root.path()).iter().any(|file| file.to_string_lossy().contains(".weft-export"))
}

#[test]
fn an_image_with_an_odd_name_and_size_goes_in_and_out_with_its_holes() {
    let rig = Rig::new();
    let _node = rig.serve("");
    write_image(&rig, "-nbd:a,b=c \"é\"");
    let volume = rig.json("volume import raw './-nbd:a,b=c \"é\"' --allow loopback --max-iops 9000");
    assert_eq!((&volume["size_bytes"], &volume["max_iops"]), (&json!(IMAGE_BYTES + 412), &json!(9000)));
    assert!(volume["allow"] != json!([]) && volume["stored_bytes"].as_u64().unwrap() < 3 << 20, "{volume}");

    rig.says("volume export raw json:{,}.QCOW2", "as qcow2");
    assert!(fs::read(rig.path("json:{,}.QCOW2")).unwrap().starts_with(b"QFI"));
    rig.succeeds("volume import copy json:{,}.QCOW2");
    rig.says("volume export copy out.qcow2 --format raw", "as raw");
    let expected = [fs::read(rig.path("-nbd:a,b=c \"é\"")).unwrap(), vec![0; 412]].concat();
    assert!(fs::read(rig.path("out.qcow2")).unwrap() == expected);
    assert!(rig.path("out.qcow2").metadata().unwrap().blocks() * 512 < 3 << 20);

    rig.fails("volume import raw out.qcow2", &["raw", "exists"]);
    rig.fails("volume export raw json:{,}.QCOW2 --format raw", &["--overwrite"]);
    rig.fails("volume export raw . --overwrite", &["not a plain file"]);
    rig.fails("volume export raw absent/out", &["cannot write"]);
    rig.fails("volume export raw out.vmdk", &["--format"]);
    rig.succeeds("volume export raw json:{,}.QCOW2 --format raw --overwrite");
    assert!(fs::read(rig.path("json:{,}.QCOW2")).unwrap() == expected);
}

#[test]
fn an_image_that_names_other_files_or_is_unusable_leaves_no_volume() {
    let rig = Rig::new();
    let _node = rig.serve("");
    write_image(&rig, "private");
    tool(&rig, "qemu-img", "create -f qcow2 -F raw -b private backed");
    tool(&rig, "qemu-img", "create -f qcow2 -o compat=0.10 -F raw -b private old");
    tool(&rig, "qemu-img", "create -f qcow2 -o data_file=outside split 1M");
    tool(&rig, "qemu-img", "create -f vmdk -o subformat=monolithicFlat described 1M");
    tool(&rig, "qemu-img", "convert -O qcow2 private cut");
    tool(&rig, "truncate", "-s -500K cut");
    tool(&rig, "mkfifo", "pipe");
    File::create(rig.path("empty")).unwrap();
    fs::write(rig.path("packed"), b"BZh91AY&SY").unwrap();
    for (file, words) in [
        ("backed", "backing file"),
        ("old", "backing file"),
        ("split", "data file"),
        ("described", "VMDK"),
        ("packed", "bzip2"),
        ("cut", "end of the file"),
        ("private --format qcow2", "not a qcow2 image"),
        ("pipe", "neither a file"),
        ("empty", "is empty"),
        ("absent", "No such file"),
    ] {
        rig.fails(&format!("volume import disk {file}"), &[words]);
    }
    let without_tool = rig.weft("volume import disk private").env("PATH", rig.root.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&without_tool.stderr).contains("install the package qemu-utils"));
    assert_eq!(rig.json("volume list"), json!([]));

    rig.succeeds("volume import disk backed --format raw");
    rig.succeeds("volume export disk out");
    assert!(fs::read(rig.path("out")).unwrap().starts_with(&fs::read(rig.path("backed")).unwrap()));
}

#[test]
fn an_interrupt_leaves_neither_a_volume_nor_a_file() {
    let rig = Rig::new();
    let _node = rig.serve("");
    write_image(&rig, "image");
    rig.succeeds("volume import whole image");
    // The real one, at a pace at which it does not end.
    fs::create_dir(rig.path("slow")).unwrap();
    let script = "#!/bin/sh\nshift\nPATH=${PATH#*:} exec qemu-img convert -r 1k \"$@\"\n";
    fs::write(rig.path("slow/qemu-img"), script).unwrap();
    fs::set_permissions(rig.path("slow/qemu-img"), fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", rig.path("slow").display(), std::env::var("PATH").unwrap());
    for (line, signal) in [("volume import part image", Signal::INT), ("volume export whole out", Signal::TERM)] {
        let mut copy = rig.weft(line).env("PATH", &path).stderr(Stdio::null()).spawn().map(Process).unwrap();
        wait_until("it copies", || {
            rig.json("volume list").as_array().unwrap().iter().any(|it| it["clients"] != json!([]))
        });
        copy.signal(signal);
        assert_eq!(copy.wait().code(), Some(1));
    }
    assert_eq!(rig.json("volume list").as_array().unwrap().len(), 1);
    assert!(!rig.path("out").exists() && !has_partial_file(&rig));
}

#[test]
fn a_volume_with_a_client_is_exported_only_on_request_and_with_a_warning() {
    let rig = Rig::new();
    let _node = rig.serve("");
    let uri = rig.json("volume create disk 1MiB")["nbd_uri"].clone();
    let mut client = rig.command("qemu-io", &format!("-f raw {uri}"));
    let _client = client.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().map(Process).unwrap();
    wait_until("it has connected", || has_clients(&rig, "disk"));
    rig.fails("volume export disk out", &["in use", "NBD", "--in-use"]);
    assert!(!rig.path("out").exists());
    let output = rig.weft("volume export disk out --in-use").output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains("mixture"), "{output:?}");
}
