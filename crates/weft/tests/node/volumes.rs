//! `weft volume` on a single node.

use std::fs;
use std::io::Write;
use std::process::{Output, Stdio};

use serde_json::{Value, json};

use crate::blocks::{Disk, volumes};
use crate::files::{MIB, noise};
use crate::rig::{Rig, files_in, wait_until};

const SECRET: &str = "open sesame 42";

fn with_input(rig: &Rig, line: &str, input: &[u8]) -> Output {
    let mut command = rig.weft(line);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // It may have refused before reading.
    let _ = child.stdin.take().unwrap().write_all(input);
    child.wait_with_output().unwrap()
}

#[test]
fn a_volume_keeps_its_data_and_identity_through_a_crash_and_gives_its_space_back() {
    let (rig, content) = (Rig::new(), noise(1, 6 * MIB));
    let (node, disk) = (rig.serve(""), Disk(&rig, "Disk_1.img"));
    rig.says("volume list", "weft volume create");
    rig.says("volume create Disk_1.img 8MiB --max-iops 50000 --max-rate 1G/s", "nbd+unix:///Disk_1.img?socket=");
    disk.write(MIB, &content);
    assert!(disk.shown()["stored_bytes"].as_u64().unwrap() >= 6 * MIB as u64);
    let before = volumes(&rig);
    drop(node);
    rig.says("check", "in 1 share and 1 volume: all is sound");

    let _node = rig.serve("");
    assert_eq!(volumes(&rig), before);
    assert!(disk.read() == [&[0; MIB][..], &content, &[0; MIB]].concat());
    rig.says("status", "Disk_1.img  served");
    assert_eq!(rig.json("node list")[0]["volumes"], 1);

    let socket = disk.text("vhost_socket");
    rig.fails("volume delete disk_1.IMG", &["--yes"]);
    rig.says("volume delete disk_1.IMG --yes", "Deleted");
    assert!(!fs::exists(socket).unwrap());
    wait_until("its space is free", || rig.json("status")["used_bytes"].as_u64().unwrap() < 2 * MIB as u64);
    rig.succeeds("volume create Disk_1.img 8MiB");
    assert!(disk.read() == [0; 8 * MIB]);
    assert_eq!(rig.log(), "");
}

#[test]
fn sizes_are_taken_as_people_type_them_and_bad_requests_make_nothing() {
    let rig = Rig::new();
    let _node = rig.serve("");
    let sizes = [("10G", 10_u64.pow(10)), ("10 GiB", 10 << 30), ("'1.5 tb'", 15 * 10_u64.pow(11)), ("64TiB", 64 << 40)];
    for (index, (size, bytes)) in sizes.into_iter().enumerate() {
        assert_eq!(rig.json(&format!("volume create v{index} {size}"))["size_bytes"], bytes);
    }
    let rounded = rig.weft("volume create odd 1k").output().unwrap();
    assert!(String::from_utf8_lossy(&rounded.stderr).contains("1000 bytes are rounded up to 1024"), "{rounded:?}");

    let before = volumes(&rig);
    for (line, words) in [
        ("volume create new", "SIZE"),
        ("volume create new 0", "more than 0"),
        ("volume create new -5", "not a size"),
        ("volume create new 10 20", "not a size"),
        ("volume create new big", "not a size"),
        ("volume create new 65TiB", "at most 64 TiB"),
        ("volume create a/b 1G", "letter or digit"),
        ("volume create new 1G --copies 4", "1 to 3 copies"),
        ("volume create new 1G --max-iops 0", "above 0"),
        ("volume create new 1G --allow everybody", "give a network"),
        ("volume create new 1G --chap-user me", "--chap-secret-stdin"),
        ("volume create ODD 1G", "a volume named odd exists"),
        ("volume create default 1G", "a share named default exists"),
        ("share create odd", "weft volume set"),
        ("volume set odd", "nothing to change"),
        ("volume resize odd 65TiB", "at most 64 TiB"),
        ("volume resize absent 1G", "no volume named absent"),
        ("volume show default", "weft share show default"),
        ("volume resize default 1G", "is a share"),
        ("volume delete default --yes", "is a share"),
        ("share delete odd --yes", "weft volume show odd"),
        ("share set odd --any-port", "is a volume"),
        ("share move odd any", "is a volume"),
        ("lock list odd", "is a volume"),
    ] {
        rig.fails(line, &[words]);
    }
    for (request, body, expected) in [
        ("POST new", "", "400"),
        ("POST new", r#"{"size_bytes": 0}"#, "400"),
        ("POST new", r#"{"size_bytes": 18446744073709551615}"#, "400"),
        ("POST odd", r#"{"size_bytes": 1}"#, "409"),
        ("PATCH odd", r#"{"size_bytes": 512}"#, "400"),
        ("PATCH odd", r#"{"max_iops": 0}"#, "400"),
        ("PUT odd/size", r#"{"size_bytes": 512}"#, "400"),
        ("DELETE default", "", "404"),
    ] {
        let (method, path) = request.split_once(' ').unwrap();
        let line = format!(
            "-s --unix-socket data/api.sock -w %{{http_code}} -X {method} http://weft/api/v1/volumes/{path} -d"
        );
        let answer = String::from_utf8(rig.command("curl", &line).arg(body).output().unwrap().stdout).unwrap();
        assert!(answer.starts_with(r#"{"error":"#) && answer.ends_with(expected), "{request}: {answer}");
    }
    assert_eq!(volumes(&rig), before);
    assert_eq!(rig.json("share list").as_array().unwrap().len(), 1);
}

#[test]
fn a_volume_in_use_only_grows_and_what_a_shrink_cuts_off_stays_gone() {
    let (rig, content) = (Rig::new(), noise(1, 2 * MIB));
    let (node, disk) = (rig.serve(""), Disk(&rig, "disk"));
    rig.succeeds("volume create disk 2MiB");
    disk.write(0, &content);
    let client = disk.hold();
    rig.says("volume show disk", "NBD on a Unix socket");
    rig.fails("volume delete disk --yes", &["in use", "NBD on a Unix socket"]);
    rig.fails("volume resize disk 1MiB --shrink", &["in use", "NBD on a Unix socket"]);
    rig.says("volume resize disk 3MiB --shrink", "3145728 bytes");
    assert!(disk.read() == [&content[..], &[0; MIB]].concat());

    drop(client);
    rig.fails("volume resize disk 1MiB", &["destroys", "--shrink"]);
    rig.succeeds("volume resize disk 1MiB --shrink");
    drop(node);
    let _node = rig.serve("");
    assert!(disk.read() == content[..MIB]);
    rig.succeeds("volume resize disk 2MiB");
    assert!(disk.read() == [&content[..MIB], &[0; MIB]].concat());
}

#[test]
fn settings_hold_at_once_and_show_says_what_keeps_a_client_out() {
    let rig = Rig::new();
    let (_node, disk) = (rig.serve("--nbd-port 0 --iscsi-port 0"), Disk(&rig, "disk"));
    rig.says("volume create disk 1MiB", "volume set disk --allow loopback");
    assert_eq!(disk.shown()["iscsi_url"], Value::Null);
    let uri = format!("nbd://127.0.0.1:{}/disk", rig.port("nbd"));
    let is_admitted = || rig.command("nbdinfo", &uri).output().unwrap().status.success();
    assert!(!is_admitted());

    rig.says("volume set disk --allow loopback", "iscsiadm");
    assert_eq!(disk.text("nbd_uri"), uri);
    assert!(disk.text("iscsi_url").starts_with(&format!("iscsi://127.0.0.1:{}/iqn.", rig.port("iscsi"))));
    let _client = disk.hold();
    rig.says("volume show disk", "NBD from 127.0.0.1");
    rig.says("volume set disk --allow 10.0.0.7/8", "--listen 0.0.0.0");
    wait_until("the client is cut off", || disk.clients() == 0);
    assert!(!is_admitted());

    let shown = rig.json("volume set disk --max-iops 100 --max-rate 1MiB --copies 1");
    let fields = |shown: &Value| json!(["allow", "max_iops", "max_bytes_per_second", "copies"].map(|it| &shown[it]));
    assert_eq!(fields(&shown), json!([["10.0.0.0/8"], 100, MIB, 1]));
    let shown = rig.json("volume set disk --allow none --max-iops none --max-rate none --copies auto");
    assert_eq!(fields(&shown), json!([[], null, null, null]));
}

#[test]
fn a_chap_secret_comes_from_standard_input_and_is_never_shown() {
    let rig = Rig::new();
    let (node, disk) = (rig.serve("--nbd-port 0 --iscsi-port 0 --log debug"), Disk(&rig, "disk"));
    rig.succeeds("volume create disk 1MiB --allow loopback");
    let (set, mut said) = ("volume set disk --chap-user me --chap-secret-stdin", String::new());
    for bad in [&b""[..], b"eleven long\n", b"open sesame 42\nand more", &[b'x'; 5000], b"open sesame \xff42"] {
        let output = with_input(&rig, set, bad);
        assert!(!output.status.success() && disk.shown()["chap_user"].is_null());
        said += &String::from_utf8_lossy(&output.stderr);
    }
    assert!(said.contains("12 to 255 bytes"), "{said}");
    for end in ["", "\n", "\r\n"] {
        rig.succeeds("volume set disk --no-chap");
        let output = with_input(&rig, set, format!("{SECRET}{end}").as_bytes());
        assert!(output.status.success(), "{output:?}");
        said += &String::from_utf8_lossy(&output.stdout);
    }
    assert_eq!(disk.text("chap_user"), "me");
    assert!(disk.text("nbd_uri").starts_with("nbd+unix:") && said.contains("NBD cannot prove"), "{said}");
    said.extend(["status --json", "volume list --json", "volume show disk --json"].map(|line| rig.succeeds(line)));
    node.stop();
    assert!(!(said + &rig.log()).contains("sesame"));
}

#[test]
fn status_and_check_name_a_volume_whose_data_is_damaged() {
    let (rig, content) = (Rig::new(), noise(1, 2 * MIB));
    let node = rig.serve("");
    for (name, content) in [("hit", &content), ("spared", &noise(2, 2 * MIB))] {
        rig.succeeds(&format!("volume create {name} 2MiB"));
        Disk(&rig, name).write(0, content);
    }
    node.stop();
    for file in files_in(&rig.data) {
        let mut bytes = fs::read(&file).unwrap();
        if let Some(offset) = bytes.windows(32).position(|window| window == &content[MIB + 100..][..32]) {
            bytes[offset] ^= 1;
            fs::write(file, bytes).unwrap();
        }
    }
    let report = String::from_utf8(rig.weft("check").output().unwrap().stdout).unwrap();
    assert!(report.contains("Problem: volume hit: ") && !report.contains("spared"), "{report}");

    let _node = rig.serve("");
    rig.fails("scrub", &["no good copy"]);
    wait_until("it is named", || rig.json("status")["affected_volumes"] == json!(["hit"]));
    rig.says("status", "Warning: volume hit has data that no disk gives");
    Disk(&rig, "hit").write(0, &content);
    wait_until("it is no longer named", || rig.json("status")["affected_volumes"] == json!([]));
}
