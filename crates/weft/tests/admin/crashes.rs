//! `kill -9` in the middle of changes to a distributed share's top directory.

use std::cell::{Cell, RefCell};

use futures_util::future::{join, join_all};
use weft_bench::nfs::{Client, Error, Handle, Status};

use crate::cluster::{Cluster, wait_until_healthy};
use crate::rig::{Rig, run, wait_until};

/// For each node that is used. Two for each step, and they start at different ones.
const WORKERS: usize = 10;
/// A worker's directories before each of its steps.
const NAMES: [&[&str]; 5] = [&[], &["a"], &["a", "b"], &["b", "c"], &["b"]];

/// Goes round and round through the changes that a top directory can have.
struct Worker {
    number: usize,
    steps: Cell<usize>,
    is_cut_off: Cell<bool>,
    made: RefCell<Vec<Handle>>,
}

impl Worker {
    fn name(&self, letter: &str) -> String {
        format!("{}{letter}", self.number)
    }

    async fn step(&self, client: &Client) -> Result<(), Error> {
        let (top, [a, b, c]) = (client.root(), ["a", "b", "c"].map(|letter| self.name(letter)));
        match self.steps.get() % NAMES.len() {
            step @ (0 | 1) => {
                let made = client.mkdir(&top, if step == 0 { a } else { b }).await?;
                self.made.borrow_mut().push(made);
            }
            2 => client.rename(&top, a, &top, c).await?,
            3 => client.rename(&top, c, &top, b).await?,
            _ => client.rmdir(&top, b).await?,
        }
        self.steps.update(|steps| steps + 1);
        Ok(())
    }

    /// Its last change has happened wholly or not at all. Removes what there is.
    async fn verify(&self, client: &Client) {
        let (top, mut found) = (client.root(), Vec::new());
        let find = async |letter| match client.lookup(&top, self.name(letter)).await {
            Err(Error::Status(Status::NoEnt)) => None,
            directory => Some(directory.unwrap()),
        };
        // A removal that was cut off may still happen, until it has found the directory in use. Only `b` is removed.
        if let Some(directory) = find("b").await {
            match client.create(&directory, "pin").await {
                Ok(_) => {
                    assert!(matches!(client.rmdir(&top, self.name("b")).await, Err(Error::Status(Status::NotEmpty))))
                }
                Err(error) => assert!(matches!(error, Error::Status(Status::Stale)), "{error}"),
            }
        }
        for letter in ["b", "a", "c"] {
            if let Some(directory) = find(letter).await {
                client.create(&directory, "file").await.unwrap();
                found.push(letter);
            }
        }
        found.sort_unstable();
        let mut possible = self.steps.get()..=self.steps.get() + usize::from(self.is_cut_off.get());
        assert!(possible.any(|steps| NAMES[steps % NAMES.len()] == found), "{found:?} after {:?}", self.steps);
        for letter in found {
            client.remove_tree(&top, self.name(letter).as_bytes()).await.unwrap();
        }
        // A handle leads straight to the part, so it would find a directory that has lost its name.
        for directory in self.made.take() {
            assert!(matches!(client.getattr(&directory).await, Err(Error::Status(Status::Stale))));
        }
    }
}

/// Calls `kill` while every worker has a change under way. Those of a `survivor` must see no error.
fn work_through(victim: &Rig, survivor: Option<&Rig>, kill: impl FnOnce()) -> Vec<Worker> {
    let rigs = Vec::from_iter([victim].into_iter().chain(survivor));
    let new = |number| Worker { number, steps: 0.into(), is_cut_off: false.into(), made: RefCell::default() };
    let (workers, is_killed) = (Vec::from_iter((0..WORKERS * rigs.len()).map(new)), Cell::new(false));
    run(async {
        let clients = join_all(rigs.iter().map(async |rig| rig.try_mount("127.0.0.1", "wide").await.unwrap())).await;
        for worker in &workers {
            for _ in 0..worker.number % NAMES.len() {
                worker.step(&clients[worker.number / WORKERS]).await.unwrap();
            }
        }
        let work = async |worker: &Worker| {
            while !(if worker.number < WORKERS { &worker.is_cut_off } else { &is_killed }).get() {
                if let Err(error) = worker.step(&clients[worker.number / WORKERS]).await {
                    assert!(worker.number < WORKERS && matches!(error, Error::Connection(_)), "{error}");
                    worker.is_cut_off.set(true);
                }
            }
        };
        let strike = async {
            while workers.iter().any(|worker| worker.steps.get() < 2 * NAMES.len()) {
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            }
            kill();
            is_killed.set(true);
        };
        join(join_all(workers.iter().map(work)), strike).await;
    });
    workers
}

/// A part is charged for each directory that it holds, with or without a name.
fn used_bytes(rig: &Rig) -> u64 {
    let mut used_bytes = None;
    wait_until("the share is served", || {
        used_bytes = rig.json("share show wide")["used_bytes"].as_u64();
        used_bytes.is_some()
    });
    used_bytes.unwrap()
}

fn verify(rig: &Rig, workers: &[Worker], empty_bytes: u64) {
    used_bytes(rig);
    run(async {
        let client = rig.try_mount("127.0.0.1", "wide").await.unwrap();
        join_all(workers.iter().map(|worker| worker.verify(&client))).await;
        assert!(client.list(&client.root()).await.unwrap().is_empty());
    });
    assert_eq!(used_bytes(rig), empty_bytes);
}

#[test]
fn the_death_of_a_parts_owner_or_of_the_tops_leaves_no_change_half_done() {
    let mut cluster = Cluster::new(&[""; 3]);
    cluster.rigs[0].succeeds("share create wide --distributed --any-port");
    cluster.rigs[0].succeeds("share move wide n0");
    let empty_bytes = used_bytes(&cluster.rigs[1]);
    for victim in [2, 0] {
        assert_eq!(cluster.rigs[1].json("share show wide")["owner"], "n0");
        let process = cluster.processes[victim].take();
        let workers = work_through(&cluster.rigs[victim], Some(&cluster.rigs[1]), || drop(process));
        verify(&cluster.rigs[1], &workers, empty_bytes);
        cluster.rigs[victim].succeeds("check");
        if victim == 2 {
            cluster.restart(victim);
            cluster.rigs.iter().for_each(wait_until_healthy);
        }
    }
}

#[test]
fn the_checker_finds_nothing_after_a_single_nodes_death_in_the_middle_of_them() {
    let rig = Rig::new();
    let mut node = rig.serve("");
    rig.succeeds("share create wide --distributed --any-port");
    let empty_bytes = used_bytes(&rig);
    for _ in 0..3 {
        let workers = work_through(&rig, None, || drop(node));
        rig.says("check", "all is sound");
        node = rig.serve("");
        verify(&rig, &workers, empty_bytes);
    }
    node.stop();
    rig.says("check", "all is sound");
}
