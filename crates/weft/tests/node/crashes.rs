//! `kill -9` at random moments. Nothing acknowledged may be lost, and nothing else may appear.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join, join_all};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rustix::process::Signal;
use weft_bench::nfs::{Client, Error, Handle, Stability};

use crate::files::{MIB, load, noise};
use crate::rig::{Rig, run, skip, wait_until};
use crate::shares::names;

const FILE_BYTES: usize = 3 * MIB;
const WORKERS: u64 = 8;
const ROUNDS: u64 = 6;

/// Owns a file and a directory, and knows what each may hold.
struct Worker {
    random: SmallRng,
    file: Handle,
    directory: Handle,
    content: Vec<u8>,
    unacknowledged: Vec<(usize, Bytes)>,
    /// As acknowledged, and as they are if the request in flight has happened.
    names: [BTreeSet<String>; 2],
    acknowledged: u64,
}

impl Worker {
    async fn new(client: &Client, seed: u64) -> Self {
        let file = client.create(&client.root(), format!("file-{seed}")).await.unwrap();
        let directory = client.mkdir(&client.root(), format!("directory-{seed}")).await.unwrap();
        let (random, content) = (SmallRng::seed_from_u64(seed), vec![0; FILE_BYTES]);
        Self {
            random,
            file,
            directory,
            content,
            unacknowledged: Vec::new(),
            names: Default::default(),
            acknowledged: 0,
        }
    }

    async fn step(&mut self, client: &Client) -> Result<(), Error> {
        match self.random.random_range(0..8) {
            0..3 => self.write(client, Stability::FileSync).await?,
            3 => {
                for _ in 0..3 {
                    self.write(client, Stability::Unstable).await?;
                }
                client.commit(&self.file).await?;
            }
            4 => {
                let offset = self.random.random_range(0..FILE_BYTES);
                let found = client.read(&self.file, offset as u64, 100_000).await?;
                assert!(self.content[offset..].starts_with(&found), "a read at {offset} is wrong");
            }
            _ => self.change_name(client).await?,
        }
        for (offset, data) in self.unacknowledged.drain(..) {
            self.content[offset..][..data.len()].copy_from_slice(&data);
        }
        self.names[0] = self.names[1].clone();
        self.acknowledged += 1;
        Ok(())
    }

    async fn write(&mut self, client: &Client, stability: Stability) -> Result<(), Error> {
        let bytes = 1 << self.random.random_range(6..=20);
        let data = match self.random.random_range(0..4) {
            0 => vec![self.random.random_range(0..3); bytes].into(),
            _ => noise(self.random.random(), bytes),
        };
        let offset = self.random.random_range(0..=FILE_BYTES - bytes) & if self.random.random() { !0 } else { !4095 };
        self.unacknowledged.push((offset, data.clone()));
        client.write(&self.file, offset as u64, data, stability).await.map(drop)
    }

    async fn change_name(&mut self, client: &Client) -> Result<(), Error> {
        let [name, other] = [(); 2].map(|()| format!("name-{}", self.random.random_range(0..40)));
        if self.names[1].insert(name.clone()) {
            return client.create(&self.directory, name).await.map(drop);
        }
        self.names[1].remove(&name);
        if self.random.random() {
            return client.remove(&self.directory, name).await;
        }
        self.names[1].insert(other.clone());
        client.rename(&self.directory, name, &self.directory, other).await
    }

    /// Takes what it finds, if allowed, as the truth from now on.
    async fn verify(&mut self, client: &Client) {
        let mut found = load(client, &self.file).await.unwrap();
        found.resize(FILE_BYTES, 0);
        for at in (0..FILE_BYTES).filter(|&at| found[at] != self.content[at]) {
            let explains = |(offset, data): &(usize, Bytes)| data.get(at.wrapping_sub(*offset)) == Some(&found[at]);
            assert!(self.unacknowledged.iter().any(explains), "byte {at} is wrong");
        }
        (self.content, self.unacknowledged) = (found, Vec::new());
        let listed = client.list(&self.directory).await.unwrap();
        let names = listed.iter().map(|listed| String::from_utf8_lossy(&listed.entry.name).into()).collect();
        assert!(self.names.contains(&names), "found {names:?}, expected one of {:?}", self.names);
        self.names = [names.clone(), names];
    }
}

fn survive_kills(options: &str, io_mode: &str) {
    let (rig, mut workers, mut random) = (Rig::new(), Vec::new(), SmallRng::seed_from_u64(7));
    for round in 0..=ROUNDS {
        let mut node = rig.serve(options);
        if rig.json("status")["disks"][0]["io_mode"] != io_mode {
            return skip(&format!("the node cannot use the I/O mode {io_mode} here"));
        }
        run(async {
            let client = rig.mount("default").await;
            if round == 0 {
                workers = join_all((0..WORKERS).map(|seed| Worker::new(&client, seed))).await;
            }
            let work = async |worker: &mut Worker| {
                worker.verify(&client).await;
                worker.step(&client).await.unwrap();
            };
            join_all(workers.iter_mut().map(work)).await;
            let load = join_all(workers.iter_mut().map(async |worker| {
                loop {
                    match worker.step(&client).await {
                        Err(Error::Connection(_)) => break,
                        stepped => stepped.unwrap(),
                    }
                }
            }));
            let kill = async {
                tokio::time::sleep(Duration::from_millis(random.random_range(20..900))).await;
                // One round shows that a clean stop under load loses nothing either.
                node.signal(if round == ROUNDS / 2 { Signal::TERM } else { Signal::KILL });
            };
            join(load, kill).await;
        });
        assert_eq!(node.wait().success(), round == ROUNDS / 2);
        rig.says(&format!("check {options}"), "all is sound");
    }
    rig.serve(options).stop();
    rig.says("check", "all is sound");
    assert!(workers.iter().all(|worker| worker.acknowledged > 2 * ROUNDS));
}

#[test]
fn nothing_acknowledged_is_lost_with_io_uring() {
    survive_kills("--io-mode ring", "ring");
}

#[test]
fn nothing_acknowledged_is_lost_with_threads_and_two_disks() {
    let second = tempfile::tempdir_in("/dev/shm").unwrap();
    survive_kills(&format!("--io-mode threads --disk first,size=1GiB --disk {:?},size=1GiB", second.path()), "threads");
}

#[test]
fn a_share_is_made_or_deleted_whole_or_not_at_all() {
    let (rig, mut random) = (Rig::new(), SmallRng::seed_from_u64(7));
    for round in 0..12 {
        let node = rig.serve("");
        wait_until("no share is half made", || rig.json("status")["healthy"] == true);
        assert_eq!(names(&rig).iter().filter(|name| name.starts_with("kept")).count(), round);
        rig.succeeds(&format!("share create kept-{round}"));
        let (pause, works) =
            (random.random_range(0..40), |line: &str| rig.weft(line).output().unwrap().status.success());
        std::thread::scope(|scope| {
            for name in 0..3 {
                let name = format!("brief-{round}-{name}");
                scope.spawn(move || {
                    while works(&format!("share create {name}")) && works(&format!("share delete {name} --yes")) {}
                });
            }
            std::thread::sleep(Duration::from_millis(10 + pause));
            drop(node);
        });
        rig.says("check", "all is sound");
    }
    let _node = rig.serve("");
    wait_until("no share is half made", || rig.json("status")["healthy"] == true);
    for name in names(&rig) {
        rig.succeeds(&format!("share delete {name} --yes"));
    }
    assert_eq!(rig.json("status")["extents"], 0);
}
