//! The admin API on an address of its own, with curl and openssl as its clients.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::cluster::{listed, text};
use crate::rig::{Rig, SERVE};

const SETUP: &str = "ip link set lo up; ip address add 10.9.0.5/24 dev lo";

#[test]
fn beyond_loopback_it_speaks_only_tls_under_a_certificate_that_lasts() {
    let rig = Rig::new();
    let line = format!("{SERVE} --api-listen 10.9.0.5,127.0.0.1");
    let Some(node) = rig.serve_apart("-n", SETUP, &line) else { return };
    let (port, token) = (rig.port("api"), fs::read_to_string(rig.data.join("token")).unwrap());
    let ask = |origin: &str, token: &str| {
        let enter = format!("--target {} --user --net --preserve-credentials", node.0.id());
        let options = "--noproxy * -s -o body -w %{http_code} --max-time 30 --cacert data/api-certificate.pem";
        let line =
            format!("{enter} curl {options} -H 'Authorization: Bearer {}' {origin}:{port}/api/v1/nodes", token.trim());
        String::from_utf8(rig.command("nsenter", &line).output().unwrap().stdout).unwrap()
    };
    assert_eq!([ask("https://10.9.0.5", &token), ask("http://127.0.0.1", &token)], ["200", "200"]);
    assert_eq!([ask("https://10.9.0.5", "wrong"), ask("http://10.9.0.5", &token)], ["401", "000"]);
    assert_eq!(fs::metadata(rig.data.join("api-key.pem")).unwrap().permissions().mode() & 0o777, 0o600);
    node.stop();

    let printed = rig.command("openssl", "x509 -in data/api-certificate.pem -noout -fingerprint -sha256").output();
    let printed = String::from_utf8(printed.unwrap().stdout).unwrap();
    let node = rig.serve_apart("-n", SETUP, &line).unwrap();
    assert!(rig.banner().contains(printed.trim().split_once('=').unwrap().1), "{}", rig.banner());
    node.stop();

    fs::write(rig.data.join("api-key.pem"), "not a key").unwrap();
    for (address, words) in [("10.9.0.5", "delete both"), ("10.8.0.6", "give --api-listen an address")] {
        let script =
            format!("PATH=$PATH:/usr/sbin:/sbin; {SETUP}; exec timeout 30 \"$0\" {SERVE} --api-listen {address}");
        let output = rig.command("unshare", "-rn sh -ec").args([&script, crate::rig::WEFT]).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
}

#[test]
fn a_bad_request_about_nodes_or_disks_changes_nothing() {
    let rig = Rig::new();
    let _node = rig.serve("");
    let (node, disk) = (listed(&rig, "node")[0]["id"].clone(), listed(&rig, "disk")[0]["id"].clone());
    let (add, disk) = (format!("POST nodes/{}/disks", text(&node)), text(&disk));
    let small = format!(r#"{{"path": {:?}, "size_bytes": 1}}"#, rig.path("small"));
    for (request, body, expected) in [
        (&*add, r#"{"path": "relative"}"#, "400"),
        (&add, &small, "400"),
        (&add, "{", "400"),
        ("POST nodes/0123/disks", &small.replace(": 1}", ": null}"), "404"),
        ("PUT disks/0123/drain", "", "404"),
        ("DELETE disks/%ff", "", "404"),
        (&format!("DELETE disks/{disk}"), "", "400"),
        (&format!("DELETE disks/{disk}?force"), "", "400"),
        (&format!("DELETE disks/{disk}?force=no"), "", "400"),
        ("PUT shares/default/home", r#"{"node": "0123"}"#, "404"),
        ("GET scrub", "", "405"),
    ] {
        let (method, path) = request.split_once(' ').unwrap();
        let line = format!("-s --unix-socket data/api.sock -w %{{http_code}} -X {method} http://weft/api/v1/{path} -d");
        let answer = String::from_utf8(rig.command("curl", &line).arg(body).output().unwrap().stdout).unwrap();
        assert!(answer.starts_with(r#"{"error":"#) && answer.ends_with(expected), "{request}: {answer}");
    }
    assert_eq!(listed(&rig, "disk").len(), 1);
}
