//! The trials that only volumes have.

use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::sample::Sample;
use super::server::{Endpoint, Node};
use super::trial::{Labelled, STEADY_SECONDS_MIN, Trial};

/// The name of a trial's volume.
pub const VOLUME: &str = "disk";
/// Volumes are thin, so one size serves every case.
pub const VOLUME_GIB: u64 = 1024;
/// At 25 bytes for each 4 KiB its index has 400 MiB, and a node with 128 MiB can cache less than 40.
pub const LARGE_INDEX_GIB: u64 = 64;
const VOLUMES: usize = 500;
const BUSY_VOLUMES: usize = 50;
/// The allocator takes a second or so to give freed memory back.
const MEMORY_SETTLING_TIME: Duration = Duration::from_secs(3);

impl Trial {
    /// One sector in each 4 KiB makes the index of a volume that was filled at random, from an eighth of the bytes.
    pub fn large_index(&self) -> Result<Labelled> {
        let steady = |size_gib: u64| {
            let (node, size) = (self.node(None)?, format!("--size {}MiB", size_gib << 10));
            let (endpoint, seconds) = (self.endpoint(&node)?, self.settings.seconds.max(STEADY_SECONDS_MIN));
            self.bench(&endpoint, &format!("fill-first-sectors {size}"))?;
            let sample = self.bench(&endpoint, &format!("sync-write-4k {size} --seconds {seconds}"))?.sample()?;
            node.discard()?;
            anyhow::Ok(Sample { note: format!("{size_gib} GiB"), ..sample })
        };
        Ok(vec![("small index".to_owned(), steady(1)?), (self.case.clone(), steady(self.settings.index_gib)?)])
    }

    /// The same clients load one volume together, and then one each.
    pub fn many_volumes(&self) -> Result<Labelled> {
        let mut samples = Vec::new();
        let mut load = |label: &str, endpoint: &Endpoint| {
            self.prepare(endpoint)?;
            for profile in ["read-4k", "sync-write-4k"] {
                samples.push((format!("{label} {profile}"), self.timed(endpoint, profile)?));
            }
            anyhow::Ok(())
        };
        let node = self.node(None)?;
        let targets = vec![node.target(self.interface, VOLUME)?; BUSY_VOLUMES];
        load("one volume:", &node.endpoint(&targets))?;
        node.discard()?;

        let mut node = self.node(None)?;
        let (targets, idle) = self.add_idle_volumes(&node)?;
        let busy = targets.into_iter().step_by(VOLUMES / BUSY_VOLUMES).collect::<Vec<_>>();
        load(&self.case, &node.endpoint(&busy))?;
        samples.push((format!("{} idle memory", self.case), idle));
        samples.push((format!("{} restart", self.case), self.kill_and_start(&mut node, &busy, "sync-write-4k")?));
        Ok(samples)
    }

    /// Each is written to once. Gives their addresses, and what one of them adds to the node's memory.
    fn add_idle_volumes(&self, node: &Node) -> Result<(Vec<String>, Sample)> {
        let settled_bytes = || {
            thread::sleep(MEMORY_SETTLING_TIME);
            node.resident_bytes()
        };
        let before_bytes = settled_bytes()?;
        let create = |number| {
            let name = format!("{VOLUME}-{number}");
            node.create_volume(&name, 1)?;
            node.target(self.interface, &name)
        };
        let targets = (0..VOLUMES).map(create).collect::<Result<Vec<_>>>()?;
        for some in targets.chunks(BUSY_VOLUMES) {
            self.bench(&node.endpoint(some), "sync-write-4k-q1 --operations 1")?;
        }
        let size_bytes = settled_bytes()?.saturating_sub(before_bytes) / VOLUMES as u64;
        Ok((targets, Sample { size_bytes, seconds: 1.0, ..Sample::default() }))
    }
}

impl Node {
    /// With an allow list, so that it is served over TCP as the peers are.
    pub fn create_volume(&self, name: &str, copies: u8) -> Result<()> {
        self.ask(&format!("volume create {name} {VOLUME_GIB}GiB --copies {copies} --allow 127.0.0.0/8")).map(drop)
    }
}
