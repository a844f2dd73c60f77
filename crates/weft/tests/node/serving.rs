//! Starting and stopping: options, directories, ports and what is printed.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::process::Signal;
use serde_json::json;
use weft_bench::nfs::Stability;

use crate::files::{MIB, Sample, noise};
use crate::rig::{Rig, SERVE, WEFT, files_in, run, wait_until};

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o7777
}

#[test]
fn a_new_node_says_how_to_mount_logs_nothing_and_stops_cleanly() {
    let rig = Rig::new();
    for signal in [Signal::TERM, Signal::INT] {
        let mut node = rig.serve("");
        let (banner, port) = (rig.banner(), rig.port("nfs"));
        let lines: Vec<_> = banner.lines().collect();
        assert!(lines[0].starts_with("Weft is ready") && lines[1].starts_with("    "), "{banner}");
        let options = format!("vers=4.2,port={port}");
        assert!(
            lines[1].ends_with(&format!("mount -t nfs -o {options} 127.0.0.1:/default /mnt/weft/default")),
            "{banner}"
        );
        let status = rig.succeeds("status");
        for words in ["is healthy", "but not the failure of a disk", "off: --portmap-port", "default"] {
            assert!(status.contains(words), "{status}");
        }
        node.signal(signal);
        assert!(node.wait().success());
        assert_eq!(rig.log(), "");
        rig.fails("status", &["no node is running", rig.data.to_str().unwrap()]);
        rig.says("check", "all is sound");
    }
}

#[test]
fn the_data_directory_and_all_in_it_are_private() {
    let rig = Rig::new();
    fs::create_dir(&rig.data).unwrap();
    fs::set_permissions(&rig.data, fs::Permissions::from_mode(0o755)).unwrap();
    let _node = rig.start(rig.command("sh", &format!("-c 'umask 0; exec \"$0\" {SERVE}' '{WEFT}'")));
    assert_eq!(mode(&rig.data), 0o700);
    for file in [rig.data.clone(), rig.data.join("sockets")].iter().flat_map(|directory| files_in(directory)) {
        assert_eq!(mode(&file), if file.is_dir() { 0o700 } else { 0o600 }, "{file:?}");
    }
}

#[test]
fn the_directory_is_named_before_or_after_the_command_or_by_default_and_may_be_long() {
    let mut rig = Rig::new();
    let home = rig.path(&"a home with a long name ".repeat(8));
    let mut serve = rig.weft(SERVE);
    serve.env_remove("WEFT_DATA").env_remove("XDG_DATA_HOME").env("HOME", &home);
    let _node = rig.start(serve);
    let data = home.join(".local/share/weft");
    rig.succeeds(&format!("--data {data:?} share list"));
    rig.succeeds(&format!("share list --data {data:?}"));
    rig.fails("share list --data elsewhere", &["elsewhere", "--data"]);
    rig.data = data;
    assert_eq!(rig.json("status")["data_directory"], json!(rig.data.canonicalize().unwrap()));
}

#[test]
fn a_directory_or_disk_in_use_is_refused_and_its_node_goes_on() {
    let rig = Rig::new();
    let node = rig.serve("--disk disk");
    for line in [SERVE, "check"] {
        rig.fails(line, &["is in use", rig.data.to_str().unwrap(), &format!("pid {}", node.0.id())]);
    }
    rig.fails(&format!("{SERVE} --data other --disk disk"), &["disk", "is in use"]);
    assert_eq!(rig.json("status")["healthy"], true);
    node.stop();
    rig.fails(&format!("{SERVE} --data other --disk disk"), &["holds a pool's data", "is lost, give --disk"]);
    rig.fails("check --data other", &["other", "not a node's data directory"]);
}

#[test]
fn a_users_files_are_not_overwritten_and_a_token_that_others_can_read_is_refused() {
    let rig = Rig::new();
    fs::create_dir(&rig.data).unwrap();
    for name in ["lock", "token", "api.sock"] {
        fs::write(rig.data.join(name), "1234\n").unwrap();
        rig.fails(SERVE, &[name, "would overwrite", "move that file away"]);
        assert_eq!(fs::read(rig.data.join(name)).unwrap(), b"1234\n");
        fs::remove_file(rig.data.join(name)).unwrap();
    }
    assert!(files_in(&rig.data).is_empty());
    rig.serve("").stop();
    fs::set_permissions(rig.data.join("token"), fs::Permissions::from_mode(0o640)).unwrap();
    rig.fails(SERVE, &["token", "only this user", "delete it"]);
}

#[test]
fn check_refuses_a_directory_that_is_not_a_nodes_and_leaves_it_alone() {
    let rig = Rig::new();
    rig.fails("check --data nowhere", &["nowhere", "not a node's data directory"]);
    rig.fails("check --data .", &["not a node's data directory"]);
    assert!(files_in(rig.root.path()).is_empty());
}

#[test]
fn a_wrong_option_is_told_its_remedy() {
    let rig = Rig::new();
    fs::write(rig.path("file"), "").unwrap();
    for (options, words) in [
        ("--memory 10M", "at least 128"),
        ("--memory lots", "10GiB"),
        ("--listen example", "IP address"),
        ("--listen 127.0.0.1:2049", "without a port"),
        ("--io-mode aio", "threads"),
        ("--disk a,siz=1G", "size=SIZE"),
        ("--disk a,class=slow", "fast|capacity"),
        ("--disk a,size=1M", "at least 64"),
        ("--disk a,size=1G,size=2G", "twice"),
        ("--disk ,size=1G", "no directory"),
        ("--disk a --disk ./a/", "twice"),
        ("--disk no/such/parent", "no/such/parent"),
        ("--disk file", "Not a directory"),
        ("--data file", "as the data directory"),
    ] {
        rig.fails(&format!("{SERVE} {options}"), &[words]);
    }
    rig.fails("serve --api-port 70000", &["65535"]);
}

#[test]
fn a_busy_port_is_named_with_the_option_that_changes_it() {
    let (rig, holder) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = holder.local_addr().unwrap().port();
    for option in ["--nfs-port", "--api-port", "--portmap-port"] {
        let line = SERVE.replace("off", "0").replace(&format!("{option} 0"), &format!("{option} {port}"));
        rig.fails(&line, &[&format!("127.0.0.1:{port}"), "in use", option]);
    }
}

#[test]
fn nodes_share_a_port_on_different_addresses_and_restart_on_it_at_once() {
    let (first, second) = (Rig::new(), Rig::new());
    let _other = first.serve("--listen 127.0.0.11");
    let (nfs, api) = (first.port("nfs"), first.port("api"));
    let serve =
        || second.weft(&format!("serve --listen 127.0.0.12 --nfs-port {nfs} --api-port {api} --portmap-port off"));
    let mut node = second.start(serve());
    assert!(second.banner().contains(" 127.0.0.12:/default "));
    for _ in 0..3 {
        let _client = TcpStream::connect(("127.0.0.12", nfs)).unwrap();
        node.signal(Signal::KILL);
        node = second.start(serve());
    }
}

#[test]
fn by_default_it_takes_the_usual_ports_on_loopback_only() {
    let rig = Rig::new();
    let Some(_node) = rig.serve_apart("-n", "ip link set lo up", "serve") else { return };
    let status = rig.json("status");
    for (service, port) in [("nfs", 2049), ("portmap", 111), ("api", 9440)] {
        assert_eq!(status[service]["port"], port);
        let addresses = &status[service]["addresses"];
        assert!([json!(["127.0.0.1", "::1"]), json!(["127.0.0.1"])].contains(addresses), "{addresses}");
    }
}

#[test]
fn without_privilege_it_serves_and_says_why_the_portmapper_is_off() {
    let rig = Rig::new();
    // The private /run hides the machine's rpcbind, and the second user namespace has no say over the ports.
    let setup = "ip link set lo up; mount -t tmpfs none /run; exec unshare --map-user=1000 \"$0\" serve";
    let Some(_node) = rig.serve_apart("-nm", setup, "") else { return };
    assert!(rig.banner().contains("only root may use that port"), "{}", rig.banner());
    assert!(rig.banner().contains("sudo mount") || rig.banner().contains("as root:"), "{}", rig.banner());
    assert_eq!(rig.json("status")["portmap"]["port"], json!(null));
}

#[test]
fn on_a_wildcard_it_prints_the_commands_that_let_other_machines_in() {
    let rig = Rig::new();
    let setup = "ip link set lo up; ip address add 10.9.0.5/24 dev lo";
    let Some(_node) = rig.serve_apart("-n", setup, "serve --listen 0.0.0.0 --listen 127.0.0.1") else { return };
    let banner = rig.banner();
    let commands: Vec<_> = banner.lines().filter_map(|line| line.strip_prefix("    ")).collect();
    assert!(commands[0].contains(" 127.0.0.1:/default ") && commands[2].contains(" 10.9.0.5:/default "), "{banner}");
    let admitted = rig.command("sh", "-c").arg(commands[1]).env_remove("WEFT_DATA").output().unwrap();
    assert!(String::from_utf8_lossy(&admitted.stdout).contains(" 10.9.0.5:/default "), "{admitted:?}");
    assert_eq!(rig.json("status")["api"]["addresses"], json!(["127.0.0.1"]));
}

#[test]
fn the_ipv6_wildcard_takes_in_every_other_address() {
    let rig = Rig::new();
    let line = "serve --listen 0.0.0.0 --listen [::] --listen ::1";
    let Some(_node) = rig.serve_apart("-n", "ip link set lo up", line) else { return };
    assert_eq!(rig.json("status")["nfs"]["addresses"], json!(["::"]));
    let shown = rig.succeeds("share set default --allow ::1");
    assert!(shown.contains("proto=tcp6") && shown.contains(" '[::1]:/default' "), "{shown}");
}

#[test]
fn one_core_is_enough_and_running_out_of_descriptors_does_not_end_the_listener() {
    let rig = Rig::new();
    let affinity = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..rustix::thread::CpuSet::MAX_CPU).find(|&cpu| affinity.is_set(cpu)).unwrap();
    let _node = rig.start(rig.command("taskset", &format!("-c {cpu} prlimit --nofile=64 '{WEFT}' {SERVE}")));
    assert_eq!(rig.json("status")["cores"], 1);
    let port = rig.port("api");
    let flood: Vec<_> = (0..64).map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap()).collect();
    wait_until("it runs out", || rig.log().contains("Too many open files"));
    drop(flood);
    run(async {
        let client = rig.mount("default").await;
        Sample::store(&client, 1).await.verify(&client).await;
    });
}

#[test]
fn a_closed_output_is_no_failure() {
    let rig = Rig::new();
    let _node = rig.serve("");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = rig.weft("status --json").stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn bench_runs_against_a_node_and_splits_what_is_too_large_for_it() {
    let rig = Rig::new();
    let _node = rig.serve("--listen localhost");
    run(async {
        let (client, content) = (rig.mount("default").await, noise(1, 5 * MIB / 2));
        let file = client.create(&client.root(), "file").await.unwrap();
        client.write(&file, 1, content.clone(), Stability::FileSync).await.unwrap();
        assert!(client.read(&file, 1, 3 * MIB as u32).await.unwrap() == content);
    });
    let target = format!("nfs://127.0.0.1:{0}/default?mountport={0}", rig.port("nfs"));
    rig.says(&format!("bench mixed-8k {target} --operations 200 --size 1M"), "mixed-8k");
}
