//! `weft share`

use std::fs::File;
use std::io::Write;

use rustix::pty::{self, OpenptFlags};
use serde_json::{Value, json};
use weft_bench::nfs::{Error, Status};

use crate::files::{MIB, load, noise, store};
use crate::rig::{Rig, run};

pub fn names(rig: &Rig) -> Vec<String> {
    rig.json("share list").as_array().unwrap().iter().map(|share| share["name"].as_str().unwrap().into()).collect()
}

fn settings(share: &Value) -> Value {
    ["allow", "root_squash", "reserved_port", "quota_bytes", "copies"].map(|field| share[field].clone()).into()
}

#[test]
fn settings_are_taken_as_people_type_them_and_outlive_a_crash() {
    let rig = Rig::new();
    let node = rig.serve("");
    assert_eq!(settings(&rig.json("share show default")), json!([[], true, true, null, null]));
    let options = "--allow ' 10.1.2.3 / 8' --allow '192.168.0.7, FD00::1/64' --allow ::ffff:10.0.0.0/104";
    let shown = rig
        .succeeds(&format!("share create Projects {options} --no-root-squash --any-port --quota '1.5 tb' --copies 3"));
    assert!(shown.contains(":/Projects /mnt/weft/Projects") && shown.contains("--listen"), "{shown}");
    drop(node);

    let _node = rig.serve("");
    let allow = ["10.0.0.0/8", "192.168.0.7/32", "fd00::/64"];
    assert_eq!(settings(&rig.json("share show /projects/")), json!([allow, false, false, 1_500_000_000_000u64, 3]));
    for (size, bytes) in [("10G", 10_000_000_000u64), ("10GiB", 10 << 30), ("' 512 mib '", 512 << 20)] {
        assert_eq!(
            settings(&rig.json(&format!("share set Projects --quota {size}"))),
            json!([allow, false, false, bytes, 3])
        );
    }
    let reset =
        rig.json("share set Projects --allow LocalHost --root-squash --reserved-port --quota None --copies auto");
    assert_eq!(settings(&reset), json!([[], true, true, null, null]));
    assert_eq!(names(&rig), ["default", "Projects"]);
}

#[test]
fn a_wrong_request_is_told_its_remedy_and_changes_nothing() {
    let rig = Rig::new();
    let _node = rig.serve("");
    let networks: Vec<_> = (0..=128).map(|host| format!("10.0.0.{host}")).collect();
    for (line, words) in [
        ("create default", "exists"),
        ("create DEFAULT", "default exists"),
        ("create ''", "1 to 64"),
        ("create ../up", "starts with"),
        ("create 'two words'", "A-Z"),
        (&format!("create {}", "n".repeat(65)), "1 to 64"),
        ("create s --quota 0", "more than 0"),
        ("create s --quota -1G", "not a size"),
        ("create s --quota 99999999999999999999T", "out of range"),
        ("create s --quota 10X", "not a size"),
        ("create s --copies 0", "1 to 3"),
        ("create s --copies 4", "1 to 3"),
        ("create s --allow 10.0.0.0/33", "192.168.1.0/24"),
        ("create s --allow example", "192.168.1.0/24"),
        (&format!("create s --allow {}", networks.join(",")), "at most 128"),
        (&format!("create s --allow 10.1.0.0/16 --read-only {}", networks[1..].join(",")), "at most 128"),
        ("create s --read-only example", "192.168.1.0/24"),
        ("create s --anonymous-uid nobody", "give a number"),
        ("create s --anonymous-gid -2", "give a number"),
        ("create s --anonymous-uid 4294967295", "0 to 4294967294"),
        ("set default --squash-all --no-squash-all", "cannot be used with"),
        ("set default", "nothing to change"),
        ("set default --any-port --reserved-port", "cannot be used with"),
        ("set absent --any-port", "no share named absent"),
        ("show absent", "weft share list"),
        ("delete absent --yes", "no share named absent"),
        ("delete default", "--yes"),
    ] {
        rig.fails(&format!("share {line}"), &[words]);
    }
    assert_eq!(names(&rig), ["default"]);
}

#[test]
fn delete_asks_and_default_does_not_come_back() {
    let rig = Rig::new();
    let node = rig.serve("");
    // The third is Ctrl-D.
    for (answer, is_deleted) in [("\n", false), ("no\n", false), ("\x04", false), (" Yes \n", true)] {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let mut keyboard = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&keyboard).unwrap();
        let terminal = pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        keyboard.write_all(answer.as_bytes()).unwrap();
        let output = rig.weft("share delete default").stdin(terminal).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("[y/N]"));
        assert_eq!((output.status.success(), names(&rig).is_empty()), (is_deleted, is_deleted));
    }
    node.stop();
    let _node = rig.serve("");
    assert!(names(&rig).is_empty() && rig.banner().contains("share create NAME"));
}

#[test]
fn settings_hold_at_once_and_a_deleted_shares_handles_stay_stale() {
    let rig = Rig::new();
    let _node = rig.serve("");
    rig.succeeds("share create work --quota 3MiB");
    run(async {
        let client = rig.mount("work").await;
        let content = noise(1, 4 * MIB);
        assert!(matches!(store(&client, "first", &content).await, Err(Error::Status(Status::DQuot))));
        rig.succeeds("share set work --quota none");
        let file = store(&client, "second", &content).await.unwrap();
        assert!(rig.json("share show work")["used_bytes"].as_u64().unwrap() >= 4 * MIB as u64);

        rig.succeeds("share set work --allow 10.0.0.0/8");
        assert!(load(&client, &file).await.is_err());
        assert!(matches!(rig.try_mount("127.0.0.1", "work").await, Err(Error::Mount(_))));
        rig.succeeds("share set work --allow 10.0.0.0/8,loopback");
        assert!(load(&client, &file).await.unwrap() == content);

        rig.succeeds("share delete work --yes");
        rig.succeeds("share create work");
        let successor = rig.mount("work").await;
        assert!(successor.list(&successor.root()).await.unwrap().is_empty());
        assert!(matches!(client.getattr(&client.root()).await, Err(Error::Status(Status::Stale))));
    });
}

#[test]
fn read_only_networks_and_squashing_hold_at_once_and_outlive_a_crash() {
    let rig = Rig::new();
    let node = rig.serve("");
    let options = |share: &Value| -> Value {
        ["read_only", "squash_all", "anonymous_uid", "anonymous_gid"].map(|field| share[field].clone()).into()
    };
    assert_eq!(options(&rig.json("share show default")), json!([[], false, 65_534, 65_534]));
    run(async {
        let (client, content) = (rig.mount("default").await, noise(1, 100));
        rig.succeeds("share set default --squash-all --anonymous-uid 4321 --anonymous-gid ' 99'");
        let file = store(&client, "first", &content).await.unwrap();
        assert_eq!(client.getattr(&file).await.map(|file| (file.uid, file.gid)).unwrap(), (4321, 99));

        let shown = rig.succeeds("share set default --allow 10.0.0.0/8 --read-only '10.1.2.3/16, Loopback'");
        assert!(shown.contains("read-only: 10.1.0.0/16") && shown.contains("all act as user 4321"), "{shown}");
        assert!(load(&client, &file).await.unwrap() == content);
        assert!(matches!(store(&client, "second", &content).await, Err(Error::Status(Status::RoFs))));
        assert!(matches!(client.remove(&client.root(), "first").await, Err(Error::Status(Status::RoFs))));
        rig.succeeds("share set default --allow 127.0.0.1");
        client.remove(&client.root(), "first").await.unwrap();
    });
    drop(node);

    let _node = rig.serve("");
    let readers = ["10.1.0.0/16", "127.0.0.0/8", "::1/128"];
    assert_eq!(options(&rig.json("share show default")), json!([readers, true, 4321, 99]));
    assert_eq!(options(&rig.json("share set default --read-only None --no-squash-all")), json!([[], false, 4321, 99]));
}
