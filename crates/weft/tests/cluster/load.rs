//! Clients that write and verify through every node, all the time.
//!
//! Like a hard mount, one whose own node is hit asks again until it has an answer. Any other may see no error at all.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;
use weft_bench::nfs::{Client, Error, Stability, Status, Target};

use crate::ledger::Ledger;
use crate::network::{NODES_MAX, address};
use crate::rig::{run, wait_until};

pub const SHARE: &str = "files";
/// Between a client's rounds, so that two clusters fit on two cores.
const PACE: Duration = Duration::from_millis(100);
const COLD_READ_BYTES: usize = 64 << 10;

pub struct Load {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    ledger: Ledger,
    fronts: [Front; NODES_MAX],
    is_stopped: AtomicBool,
}

/// What is known of the clients of one node.
#[derive(Default)]
struct Front {
    /// Grows when the node is hit and when it is well again, so it is even while the node must answer.
    spell: AtomicU64,
    hot_rounds: AtomicU64,
    cold_reads: AtomicU64,
    longest_wait_millis: AtomicU64,
}

pub async fn mount(node: usize) -> Result<Client, Error> {
    let (host, path) = (address(node), format!("/{SHARE}").into());
    Client::mount(&Target { host, nfs_port: Some(2049), mount_port: Some(2049), path }, 1).await
}

impl Load {
    /// Stores the first files through `node`. Every node counts as hit until it is said to be well.
    pub fn start(node: usize) -> Self {
        let ledger = run(async { Ledger::open(&mount(node).await?).await }).unwrap();
        let fronts = std::array::from_fn(|_| Front { spell: 1.into(), ..Front::default() });
        let shared = Arc::new(Shared { ledger, fronts, is_stopped: false.into() });
        let theirs = shared.clone();
        let thread = thread::spawn(move || weft_runtime::block_on(theirs.work()).unwrap());
        Self { shared, thread: Some(thread) }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.shared.ledger
    }

    pub fn excuse(&self, node: usize) {
        self.shared.fronts[node].spell.fetch_or(1, SeqCst);
    }

    pub fn rely_on(&self, node: usize) {
        let spell = &self.shared.fronts[node].spell;
        spell.store(spell.load(SeqCst).next_multiple_of(2), SeqCst);
    }

    /// Those that are not hit.
    pub fn nodes(&self) -> Vec<usize> {
        (0..NODES_MAX).filter(|&node| self.shared.fronts[node].spell.load(SeqCst).is_multiple_of(2)).collect()
    }

    pub fn rounds(&self, node: usize) -> u64 {
        self.ledger().writers[node].round.load(SeqCst)
    }

    /// Fails as soon as a client does.
    #[track_caller]
    pub fn until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        wait_until(what, || {
            assert!(!self.thread.as_ref().unwrap().is_finished(), "a client failed before {what}");
            condition()
        });
    }

    /// Waits for whole rounds of writes and reads, begun after this call, through every node that is not hit.
    #[track_caller]
    pub fn goes_on(&self) {
        self.advances("writes go on", |node| self.rounds(node));
        self.advances("new data is read", |node| self.shared.fronts[node].hot_rounds.load(SeqCst));
        self.reads_go_on();
    }

    /// Of the cold file, since a read of one that is being written may wait for that write.
    #[track_caller]
    pub fn reads_go_on(&self) {
        self.advances("reads go on", |node| self.shared.fronts[node].cold_reads.load(SeqCst));
    }

    /// For a fault that must outlast the timeouts of the nodes.
    #[track_caller]
    pub fn reads_go_on_for(&self, duration: Duration) {
        let start = Instant::now();
        while start.elapsed() < duration {
            self.reads_go_on();
        }
    }

    /// Stops the clients, and compares everything through each node that is not hit.
    pub fn finish(&mut self) {
        self.goes_on();
        self.shared.is_stopped.store(true, SeqCst);
        self.thread.take().unwrap().join().expect("a client failed");
        for node in self.nodes() {
            run(async { self.ledger().check_all(&mount(node).await?).await }).unwrap();
        }
        let waits = self.shared.fronts.each_ref().map(|front| front.longest_wait_millis.load(SeqCst));
        eprintln!("The longest wait at each node while it was not hit: {waits:?} ms");
    }

    #[track_caller]
    fn advances(&self, what: &str, count: impl Fn(usize) -> u64) {
        for (node, before) in Vec::from_iter(self.nodes().into_iter().map(|node| (node, count(node)))) {
            self.until(&format!("{what} through node {node}"), || count(node) >= before + 2);
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, SeqCst);
    }
}

impl Shared {
    async fn work(&self) {
        let clients = (0..NODES_MAX).map(async |node| {
            let mount = || Mount { node, front: &self.fronts[node], client: None };
            tokio::join!(self.write(mount()), self.read_hot(mount()), self.read_cold(mount()))
        });
        let stopped = async {
            while !self.is_stopped.load(SeqCst) {
                sleep(PACE).await;
            }
        };
        tokio::select! { biased; () = stopped => {}, _ = join_all(clients) => {} }
    }

    async fn write(&self, mut mount: Mount<'_>) {
        let writer = &self.ledger.writers[mount.node];
        for round in 1.. {
            for slot in &writer.slots {
                slot.sent.store(round, SeqCst);
                let write = async |client: &Client, _| {
                    let verifier = client.write(&slot.file, 0, slot.content(round), slot.stability).await?;
                    Ok(slot.stability == Stability::FileSync || client.commit(&slot.file).await? == verifier)
                };
                while !mount.ask("a write", &write).await {}
                slot.durable.store(round, SeqCst);
            }
            // This client resends under a new id, so the node cannot know that it has done the work.
            let (directory, new, done) = (&writer.directory, format!("new-{round}"), format!("done-{round}"));
            let create = async |client: &Client, is_resent| match client.create(directory, &new).await {
                Err(Error::Status(Status::Exist)) if is_resent => client.lookup(directory, &new).await,
                created => created,
            };
            let file = mount.ask("a create", create).await;
            let fill =
                async |client: &Client, _| client.write(&file, 0, writer.content(round), Stability::FileSync).await;
            mount.ask("a first write", fill).await;
            let rename = async |client: &Client, is_resent| match client.rename(directory, &new, directory, &done).await
            {
                Err(Error::Status(Status::NoEnt)) if is_resent => Ok(()),
                renamed => renamed,
            };
            mount.ask("a rename", rename).await;
            writer.round.store(round, SeqCst);
            sleep(PACE).await;
        }
    }

    /// What all writers have just written.
    async fn read_hot(&self, mut mount: Mount<'_>) {
        loop {
            for writer in &self.ledger.writers {
                for slot in &writer.slots {
                    mount.ask("a read", async |client, _| slot.check(client).await).await;
                }
                if let round @ 1.. = writer.round.load(SeqCst) {
                    mount.ask("a look-up", async |client, _| writer.check_file(client, round).await).await;
                }
            }
            mount.front.hot_rounds.fetch_add(1, SeqCst);
            sleep(PACE).await;
        }
    }

    async fn read_cold(&self, mut mount: Mount<'_>) {
        let (file, content) = &self.ledger.cold;
        loop {
            let offset = rand::random_range(0..content.len() - COLD_READ_BYTES);
            let read = async |client: &Client, _| client.read(file, offset as u64, COLD_READ_BYTES as u32).await;
            let read = mount.ask("a cold read", read).await;
            assert!(read == content[offset..][..COLD_READ_BYTES], "the cold file differs at {offset}");
            mount.front.cold_reads.fetch_add(1, SeqCst);
            sleep(PACE).await;
        }
    }
}

struct Mount<'a> {
    node: usize,
    front: &'a Front,
    /// With the spell in which it connected.
    client: Option<(Client, u64)>,
}

impl Mount<'_> {
    /// `call` is told whether it may have been carried out before.
    async fn ask<T>(&mut self, what: &str, call: impl AsyncFn(&Client, bool) -> Result<T, Error>) -> T {
        let mut is_resent = false;
        loop {
            let (spell, start) = (self.front.spell.load(SeqCst), Instant::now());
            let attempt = async {
                // One from an earlier spell may be broken, but serves to catch a stale answer while the node is hit.
                let client = match self.client.take().filter(|(_, since)| *since == spell || spell % 2 == 1) {
                    Some(client) => client,
                    None => (mount(self.node).await?, spell),
                };
                let answer = call(&client.0, is_resent).await?;
                self.client = Some(client);
                Ok(answer)
            };
            let outcome = attempt.await;
            let is_excused = spell % 2 == 1 || self.front.spell.load(SeqCst) != spell;
            match outcome {
                Ok(answer) if is_excused => return answer,
                Ok(answer) => {
                    self.front.longest_wait_millis.fetch_max(start.elapsed().as_millis() as u64, SeqCst);
                    return answer;
                }
                Err(Error::Connection(_) | Error::Mount(_) | Error::Status(Status::Jukebox)) if is_excused => {}
                Err(error) => panic!("{what} through node {} failed after {:?}: {error}", self.node, start.elapsed()),
            }
            is_resent = true;
            sleep(PACE).await;
        }
    }
}
