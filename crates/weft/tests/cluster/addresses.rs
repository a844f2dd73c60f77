//! Floating addresses. Their clients wait for a reply without end, so only a reset makes them connect again.

use std::fs;
use std::net::{IpAddr, TcpStream, UdpSocket};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::time::sleep;
use weft_bench::nfs::{Client, Error, Handle, Stability, Status, Target};
use weft_etcd::{LocalEtcd, LocalOptions};

use crate::cluster::{Cluster, NODES, OWNER, Setup};
use crate::files::noise;
use crate::load::{SHARE, mount};
use crate::network::{Network, SUBNET, address, etcd_addresses, inside};
use crate::rig::{Rig, WEFT, coordinator_files, run, wait_until};
use crate::sandbox::{apart, execute};

/// One of each family for each node.
const ADDRESSES: [&str; 8] =
    ["10.9.0.50", "10.9.0.51", "10.9.0.52", "10.9.0.53", "fd09::50", "fd09::51", "fd09::52", "fd09::53"];
const SUBNET_V6: &str = "fd09::/64";
const PACE: Duration = Duration::from_millis(20);
/// A second or more. A connection must be known to the other nodes before its own fails, or nobody will reset it.
const SETTLED_ROUNDS: u64 = 50;
const BLOCK_BYTES: usize = 4096;

/// A cluster with a client on each floating address, beside those on the nodes' own.
struct Scene {
    cluster: Cluster,
    clients: Arc<[Tally; ADDRESSES.len()]>,
    is_stopped: Arc<AtomicBool>,
    thread: thread::JoinHandle<()>,
}

#[derive(Default)]
struct Tally {
    rounds: AtomicU64,
    mounts: AtomicU64,
    longest_round_millis: AtomicU64,
}

impl Scene {
    fn start(directory: &Path) -> Self {
        let cluster = Cluster::start(directory, Setup::default());
        add_ipv6(&NODES);
        cluster.rig(1).succeeds(&format!("share set {SHARE} --allow {SUBNET} --allow {SUBNET_V6}"));
        cluster.rig(1).succeeds(&format!("address add {}", ADDRESSES.join(" ")));
        let files = run(async {
            let client = mount(OWNER).await.unwrap();
            let create = async |address: &str| client.create(&client.root(), address).await.unwrap();
            join_all(ADDRESSES.map(create)).await
        });
        let (clients, is_stopped) = <(Arc<[Tally; ADDRESSES.len()]>, Arc<AtomicBool>)>::default();
        let (tallies, is_over) = (clients.clone(), is_stopped.clone());
        let thread = thread::spawn(move || {
            let work = |index: usize| tallies[index].work(ADDRESSES[index], files[index], &is_over);
            weft_runtime::block_on(join_all((0..ADDRESSES.len()).map(work))).unwrap();
        });
        let scene = Self { cluster, clients, is_stopped, thread };
        scene.settles_on(&NODES, "the start");
        scene
    }

    /// Waits until these nodes share the addresses evenly, no other has any, and every client is served.
    #[track_caller]
    fn settles_on(&self, nodes: &[usize], cause: &str) {
        let until = |what: &str, holds: &dyn Fn() -> bool| {
            self.cluster.load.until(&format!("{what} after {cause}"), || {
                assert!(!self.thread.is_finished(), "a client failed after {cause}");
                holds()
            });
        };
        until("each address is on one node, as listed, and they are even", &|| {
            let (listed, found) = (self.cluster.rig(nodes[0]).json("address list"), NODES.map(on_interface));
            let is_listed = |node: usize, address: &&str| {
                let mut rows = listed.as_array().unwrap().iter();
                rows.any(|row| row["address"] == *address && row["node"] == format!("node-{node}"))
            };
            let even = ADDRESSES.len() / nodes.len()..=ADDRESSES.len().div_ceil(nodes.len());
            found.iter().map(Vec::len).sum::<usize>() == ADDRESSES.len()
                && nodes.iter().map(|&node| found[node].len()).sum::<usize>() == ADDRESSES.len()
                && nodes.iter().all(|&it| even.contains(&found[it].len()) && found[it].iter().all(|a| is_listed(it, a)))
        });
        for (client, before) in Vec::from_iter(self.clients.iter().map(|it| (it, it.rounds.load(SeqCst)))) {
            until("the clients go on", &|| client.rounds.load(SeqCst) >= before + SETTLED_ROUNDS);
        }
        let pauses = self.clients.each_ref().map(|client| client.longest_round_millis.swap(0, SeqCst));
        eprintln!("The longest pause on each floating address after {cause}: {pauses:?} ms");
    }

    fn mounts(&self) -> [u64; ADDRESSES.len()] {
        self.clients.each_ref().map(|client| client.mounts.load(SeqCst))
    }

    fn finish(self) {
        self.is_stopped.store(true, SeqCst);
        self.thread.join().expect("a client failed");
        self.cluster.finish();
    }
}

impl Tally {
    /// Each round finds what the last one wrote, and overwrites it.
    async fn work(&self, address: &str, file: Handle, is_stopped: &AtomicBool) {
        let (mut client, mut start) = (None, Instant::now());
        while !is_stopped.load(SeqCst) {
            let round = self.rounds.load(SeqCst);
            let attempt = async {
                let mounted = match client.take() {
                    Some(mounted) => mounted,
                    None => {
                        self.mounts.fetch_add(1, SeqCst);
                        mount_at(address, SHARE, Some(2049)).await?
                    }
                };
                let (found, next) = (mounted.read(&file, 0, BLOCK_BYTES as u32).await?, noise(round + 1, BLOCK_BYTES));
                assert!(round == 0 || found == noise(round, BLOCK_BYTES) || found == next, "{address} read old data");
                mounted.write(&file, 0, next, Stability::FileSync).await.map(|_| mounted)
            };
            match attempt.await {
                Ok(mounted) => {
                    self.longest_round_millis.fetch_max(start.elapsed().as_millis() as u64, SeqCst);
                    self.rounds.fetch_add(1, SeqCst);
                    (client, start) = (Some(mounted), Instant::now());
                }
                Err(Error::Connection(_) | Error::Mount(_) | Error::Status(Status::Jukebox)) => {}
                Err(error) => panic!("a call to {address} failed: {error}"),
            }
            sleep(PACE).await;
        }
    }
}

/// Without a port it asks the portmapper.
async fn mount_at(address: &str, share: &str, port: Option<u16>) -> Result<Client, Error> {
    let target = Target { host: address.into(), nfs_port: port, mount_port: port, path: format!("/{share}").into() };
    Client::mount(&target, 1).await
}

fn add_ipv6(nodes: &[usize]) {
    execute("ip address add fd09::100/64 dev wire nodad");
    for &node in nodes {
        execute(&format!("{} ip address add fd09::1{node}/64 dev wire nodad", inside(node)));
    }
}

fn on_interface(node: usize) -> Vec<&'static str> {
    let shown = execute(&format!("{} ip -brief address show wire", inside(node)));
    ADDRESSES.into_iter().filter(|address| shown.contains(&format!(" {address}/"))).collect()
}

#[test]
fn they_leave_a_node_that_freezes_is_killed_or_loses_power() {
    apart(|directory| {
        let mut scene = Scene::start(directory);
        let mount = scene.cluster.rig(1).json(&format!("share show {SHARE}"))["nfs"]["mount"]["source"].clone();
        assert_eq!(mount, format!("{}:/{SHARE}", on_interface(OWNER)[0]));

        scene.cluster.signal(OWNER, Signal::STOP);
        scene.settles_on(&[1, 2, 3], "the owner froze");
        scene.cluster.signal(OWNER, Signal::CONT);
        scene.cluster.await_return(OWNER);
        scene.settles_on(&NODES, "it woke");

        let owner = scene.cluster.owner();
        let others = Vec::from_iter(NODES.into_iter().filter(|&node| node != owner));
        scene.cluster.kill(&[others[0]]);
        scene.settles_on(&[owner, others[1], others[2]], "a process was killed");
        scene.cluster.boot(&[others[0]]);
        scene.cluster.await_protection(1);
        scene.settles_on(&NODES, "it came back");

        scene.cluster.load.excuse(owner);
        execute(&format!("ip link set port-{owner} down"));
        scene.cluster.kill(&[owner]);
        scene.settles_on(&others, "the owner lost power");
        scene.finish();
    });
}

#[test]
fn they_outlast_etcd_and_leave_a_node_that_is_cut_from_it_drains_or_stops() {
    apart(|directory| {
        let mut scene = Scene::start(directory);
        let (held, mounts) = (NODES.map(on_interface), scene.mounts());
        (0..3).for_each(|member| scene.cluster.etcd.kill(member));
        // Longer than a lease and an address's lifetime together.
        scene.cluster.load.reads_go_on_for(Duration::from_secs(6));
        assert_eq!((NODES.map(on_interface), scene.mounts()), (held.clone(), mounts));
        (0..3).for_each(|member| scene.cluster.etcd.restart(member).unwrap());
        scene.cluster.await_status("all is healthy", |status| status["healthy"] == true);
        scene.settles_on(&NODES, "etcd was away");
        assert_eq!(NODES.map(on_interface), held);

        scene.cluster.load.excuse(3);
        scene.cluster.network.cut_from_etcd(3);
        scene.settles_on(&[0, 1, 2], "a node was cut from etcd");
        scene.cluster.network.mend();
        scene.cluster.await_return(3);
        scene.settles_on(&NODES, "it was joined again");

        scene.cluster.rig(OWNER).succeeds("node drain node-1 --no-wait");
        scene.settles_on(&[0, 2, 3], "a drain");
        scene.cluster.stop(2);
        assert!(on_interface(2).is_empty());
        scene.settles_on(&[0, 3], "a stop");
        scene.finish();
    });
}

#[test]
fn a_single_node_holds_them_all_also_after_a_recovery_and_a_migration() {
    apart(|directory| {
        let (_network, rig, both) = (Network::build(), Rig::new(), [ADDRESSES[0], ADDRESSES[4]]);
        let serve = |options: &str| {
            rig.start(rig.command("env", &format!("{} {WEFT:?} serve --memory 192MiB {options}", inside(0))))
        };
        let serves_both = || {
            wait_until("both are held", || on_interface(0) == both);
            for address in both {
                wait_until("it can be mounted", || run(mount_at(address, "default", None)).is_ok());
                assert!(portmapper_answers_over_udp(address.parse().unwrap()));
            }
        };
        add_ipv6(&[0]);
        let node = serve("");
        rig.succeeds(&format!("share set default --allow {SUBNET} --allow {SUBNET_V6}"));
        rig.says("address add 10.9.0.50 fd09::50/64 10.9.0.51", "10.9.0.0/24");
        rig.says("status", "10.9.0.50:2049, 10.9.0.51:2049, [fd09::50]:2049, 127.0.0.1:2049");
        let connection = TcpStream::connect("10.9.0.51:2049").unwrap();
        rig.says("address remove 10.9.0.51", "Removed");
        wait_until("its connection is reset", || connection.take_error().unwrap().is_some());
        serves_both();
        node.stop();
        assert!(on_interface(0).is_empty() && rig.log().is_empty(), "{}", rig.log());

        coordinator_files(&rig.data).iter().for_each(|file| fs::remove_file(file).unwrap());
        rig.succeeds("recover");
        let node = serve("--listen ::");
        assert!(rig.banner().contains(" 10.9.0.50:/default "), "{}", rig.banner());
        serves_both();
        drop(node);

        let etcd = LocalOptions { addresses: etcd_addresses()[..1].into(), ..LocalOptions::default() };
        let etcd = LocalEtcd::start(directory, &etcd).unwrap();
        let access = format!("--etcd {} --cluster-key key", etcd.endpoints()[0]);
        rig.succeeds("cluster keygen key");
        rig.succeeds(&format!("cluster migrate {access}"));
        let _node = serve(&format!("--listen 0.0.0.0 {access}"));
        assert_eq!(rig.json("status")["peers"]["addresses"][0], address(0));
        serves_both();
    });
}

#[test]
fn one_is_given_up_while_a_node_has_it_as_its_own_or_its_holder_reaches_neither_etcd_nor_most_nodes() {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup::default());
        cluster.load.finish();
        cluster.rig(OWNER).succeeds(&format!("address add {}", ADDRESSES[..NODES.len()].join(" ")));
        let is_even = || NODES.into_iter().all(|node| on_interface(node).len() == 1);
        wait_until("each node holds one", is_even);

        let own = |verb: &str, address| execute(&format!("{} ip address {verb} {address}/32 dev lo", inside(1)));
        let contested = on_interface(2)[0];
        own("add", contested);
        wait_until("no node holds it", || NODES.into_iter().all(|node| !on_interface(node).contains(&contested)));
        own("delete", contested);
        wait_until("it is held again", is_even);

        let held = NODES.map(on_interface);
        (0..3).for_each(|member| cluster.etcd.kill(member));
        // It still reaches one other node, which makes half and no majority.
        (0..2).for_each(|node| cluster.network.cut_calls(3, node));
        wait_until("it has given its address up", || on_interface(3).is_empty());
        wait_until("the others keep theirs", || NODES.map(on_interface)[..3] == held[..3]);
        cluster.network.mend();
        wait_until("it has taken it again", || NODES.map(on_interface) == held);
    });
}

#[test]
fn none_stays_primary_after_a_restart_of_the_network_or_takes_the_nodes_own_address_along() {
    apart(|_| {
        let (_network, rig) = (Network::build(), Rig::new());
        let _node = rig.start(rig.command("env", &format!("{} {WEFT:?} serve --memory 192MiB", inside(0))));
        let shell = |script: &str| execute(&format!("{} sh -ec '{script}'", inside(0)));
        let (own, setting) = (format!("{}/24", address(0)), "/proc/sys/net/ipv4/conf/wire/promote_secondaries");
        let own_is_primary = || shell("ip -4 -brief address show wire primary").contains(&own);
        shell("echo 0 >/proc/sys/net/ipv4/conf/all/promote_secondaries");
        // Either the kernel promotes one, or it drops them all, and a renewal comes before the own address is back.
        let renewal = format!("ip address replace {}/24 dev wire valid_lft 2 preferred_lft 0", ADDRESSES[0]);
        for (promotes, meanwhile) in [("1", "true"), ("0", renewal.as_str())] {
            rig.succeeds(&format!("address add {} {}", ADDRESSES[0], ADDRESSES[1]));
            shell(&format!("echo {promotes} >{setting}"));
            shell(&format!("ip address delete {own} dev wire; {meanwhile}; ip address add {own} dev wire"));
            wait_until("all is as before", || own_is_primary() && on_interface(0) == ADDRESSES[..2]);
            rig.succeeds(&format!("address remove {} {}", ADDRESSES[0], ADDRESSES[1]));
            assert!(own_is_primary() && shell(&format!("cat {setting}")).trim() == promotes);
        }
    });
}

fn portmapper_answers_over_udp(address: IpAddr) -> bool {
    let socket = UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).unwrap();
    let null_call = [7, 0, 2, 100_000, 2, 0, 0, 0, 0, 0].map(u32::to_be_bytes);
    socket.connect((address, 111)).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    socket.send(null_call.as_flattened()).unwrap();
    socket.recv(&mut [0; 64]).is_ok()
}
