//! The ports and Unix sockets of the block protocols.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Instant;

use serde_json::Value;
use weft_api::Client;
use weft_node::VolumeChange;

use crate::blocks::Disk;
use crate::files::MIB;
use crate::rig::{Rig, SERVE, files_in, run, wait_until};

#[test]
fn a_usual_port_that_is_taken_is_done_without_but_one_that_was_asked_for_is_not() {
    const HOST: &str = "127.0.0.97";
    let (rig, _taken) = (Rig::new(), [10809, 3260].map(|port| TcpListener::bind((HOST, port))));
    for (option, port) in [("--nbd-port", 10809), ("--iscsi-port", 3260)] {
        rig.fails(&format!("{SERVE} --listen {HOST} {option} {port}"), &["in use", option]);
    }
    let _node = rig.serve(&format!("--listen {HOST} --iscsi-port off"));
    assert!(rig.banner().contains(&format!("off: cannot listen on {HOST}:10809")), "{}", rig.banner());
    let status = rig.json("status");
    assert!(status["healthy"] == true && status["nbd"]["port"].is_null() && status["iscsi"]["port"].is_null());
    rig.says("volume create disk 1MiB --allow loopback", "iSCSI is off: --iscsi-port is off");
    assert_eq!(Disk(&rig, "disk").shown()["iscsi_url"], Value::Null);
    assert!(Disk(&rig, "disk").read() == [0; MIB]);
}

#[test]
fn sockets_are_private_and_keep_their_working_paths_wherever_the_data_directory_is() {
    for (directory, name) in [("a b&c%?".into(), "disk".into()), ("long".repeat(40), "n".repeat(64))] {
        let mut rig = Rig::new();
        rig.data = rig.path(&directory);
        let (node, disk) = (rig.serve(""), Disk(&rig, &name));
        rig.succeeds(&format!("volume create {name} 1MiB"));
        let sockets = ["nbd_socket", "vhost_socket"].map(|field| disk.text(field));
        drop(node);
        let stale = std::path::Path::new(&sockets[1]).with_file_name("gone.vhost");
        drop(UnixListener::bind(&stale).unwrap());

        let node = rig.serve("");
        assert!(!stale.exists());
        for socket in &sockets {
            UnixStream::connect(socket).unwrap();
            assert_eq!(fs::metadata(socket).unwrap().permissions().mode() & 0o777, 0o600);
        }
        assert!(disk.read() == [0; MIB]);
        let _client = disk.hold();
        node.stop();
        assert!(files_in(&rig.data).iter().all(|file| file.is_file()));
        assert!(sockets.iter().all(|socket| fs::symlink_metadata(socket).is_err()));
    }
}

#[test]
fn a_floating_address_serves_volumes_and_closes_their_connections_when_it_goes() {
    let network = "ip link set lo up; ip link add wire up type veth peer name far; ip link set far up; \
                   ip address add 10.9.0.5/24 dev wire";
    let rig = Rig::new();
    let Some(node) = rig.serve_apart("-n", network, "serve --memory 192MiB") else { return };
    rig.succeeds("address add 10.9.0.50");
    rig.succeeds("volume create disk 1MiB --allow 10.9.0.0/24");
    let disk = Disk(&rig, "disk");
    assert_eq!(disk.text("nbd_uri"), "nbd://10.9.0.50:10809/disk");
    let enter = format!("--target {} --user --net --preserve-credentials", node.0.id());
    let mut client = rig.command("nsenter", &format!("{enter} qemu-io -f raw nbd://10.9.0.50/disk -c 'sleep 600000'"));
    let _client = client.spawn().map(crate::rig::Process).unwrap();
    wait_until("the client is listed", || disk.clients() == 1);
    rig.succeeds("address remove 10.9.0.50");
    wait_until("its connection is closed", || disk.clients() == 0);
}

#[test]
fn five_hundred_volumes_are_served_at_a_start_and_cost_little_while_idle() {
    const COUNT: usize = 500;
    let rig = Rig::new();
    let resident_bytes = |pid: u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        status.split_whitespace().skip_while(|&word| word != "VmRSS:").nth(1).unwrap().parse::<usize>().unwrap() * 1024
    };
    let node = rig.serve("--memory 1GiB");
    let empty_bytes = resident_bytes(node.0.id());
    let (client, change) =
        (Client::new(rig.data.clone()), VolumeChange { size_bytes: Some(1 << 40), ..Default::default() });
    let names = Vec::from_iter((0..COUNT).map(|number| format!("v{number}").parse().unwrap()));
    for names in names.chunks(25) {
        run(futures_util::future::try_join_all(names.iter().map(|name| client.create_volume(name, &change)))).unwrap();
    }
    node.stop();

    let started = Instant::now();
    let node = rig.serve("--memory 1GiB");
    let (took, each_bytes) = (started.elapsed(), resident_bytes(node.0.id()).saturating_sub(empty_bytes) / COUNT);
    println!("{COUNT} volumes are served after {took:?}, with {each_bytes} bytes for each");
    assert!(!rig.banner().contains("Warning"), "{}", rig.banner());
    assert_eq!(files_in(&rig.data.join("sockets")).len(), COUNT + 1);
    assert!(each_bytes < MIB, "{each_bytes}");
}
