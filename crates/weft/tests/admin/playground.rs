//! `weft playground`, used by the commands that it prints.

use std::fs::{self, File};
use std::path::PathBuf;

use rustix::process::Signal;

use crate::blocks::Disk;
use crate::cluster::{listed, wait_until_healthy, wait_until_status_says};
use crate::rig::{Process, Rig, files_in, wait_until};

/// The rig then talks to its first node.
fn start(rig: &mut Rig, options: &str) -> Process {
    fs::create_dir(rig.path("tmp, here")).unwrap();
    let [stdout, stderr] = ["stdout", "stderr"].map(|name| File::create(rig.path(name)).unwrap());
    let mut command = rig.weft(&format!("playground {options}"));
    let mut process =
        command.env("TMPDIR", rig.path("tmp, here")).stdout(stdout).stderr(stderr).spawn().map(Process).unwrap();
    wait_until("it is ready", || {
        assert!(process.0.try_wait().unwrap().is_none(), "{}", rig.log());
        rig.banner().contains("Ctrl-C")
    });
    let export = shlex::split(&printed(rig, "export")).unwrap();
    rig.data = export[1].strip_prefix("WEFT_DATA=").unwrap().into();
    process
}

/// The first command with these words.
fn printed(rig: &Rig, words: &str) -> String {
    rig.banner().lines().filter_map(|line| line.strip_prefix("    ")).find(|line| line.contains(words)).unwrap().into()
}

fn paste(rig: &Rig, words: &str) {
    assert!(rig.command("sh", "-c").arg(printed(rig, words)).status().unwrap().success());
}

/// Those whose command line names the playground's directory.
fn processes(rig: &Rig) -> Vec<PathBuf> {
    let directory = rig.path("tmp, here").canonicalize().unwrap().display().to_string();
    let is_inside = |process: &PathBuf| {
        fs::read(process.join("cmdline")).is_ok_and(|line| String::from_utf8_lossy(&line).contains(&directory))
    };
    files_in("/proc".as_ref()).into_iter().filter(is_inside).collect()
}

fn kill_and_start_again(rig: &Rig, name: &str) {
    paste(rig, "kill -9");
    wait_until_status_says(rig, &format!("node {name} has been down"));
    wait_until("it says so", || rig.banner().contains(&format!("{name} has ended")));
    paste(rig, &format!("start-{name}"));
    wait_until_healthy(rig);
}

#[test]
fn it_survives_a_killed_node_and_leaves_nothing_beside_another_that_is_killed_itself() {
    let (mut rig, mut other) = (Rig::new(), Rig::new());
    let (mut playground, killed) = (start(&mut rig, ""), start(&mut other, "--nodes 2"));
    assert_eq!([listed(&rig, "node").len(), listed(&other, "node").len()], [3, 2]);
    assert_ne!(rig.port("nfs"), other.port("nfs"));
    assert!(printed(&rig, "mount -t nfs").contains(" 127.0.0.11:/default "));

    kill_and_start_again(&other, "node2");
    assert_eq!(processes(&other).len(), 3);
    drop(killed);
    wait_until("its processes are gone", || processes(&other).is_empty());

    paste(&rig, "volume create");
    assert!(Disk(&rig, "disk").text("nbd_uri").starts_with("nbd://127.0.0.11:"));
    paste(&rig, "share move");
    kill_and_start_again(&rig, "node3");
    playground.signal(Signal::INT);
    assert!(playground.wait().success(), "{}", rig.log());
    assert!(processes(&rig).is_empty() && files_in(&rig.path("tmp, here")).is_empty());
}

#[test]
fn it_says_what_it_lacks() {
    let rig = Rig::new();
    for count in ["0", "10", "many"] {
        rig.fails(&format!("playground --nodes {count}"), &["--nodes"]);
    }
    for (temporary, words) in [(rig.root.path().to_owned(), "etcd-server"), (rig.path("nowhere"), "TMPDIR")] {
        let output = rig.weft("playground").env("PATH", rig.root.path()).env("TMPDIR", temporary).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
    assert!(files_in(rig.root.path()).is_empty());
}
