//! The cases and their targets.

use serde::{Deserialize, Serialize};

use super::server::Kind;
use super::table::Row;
use super::trial::Scenario;

/// A case: its name, which starts with its interface, what it runs, and what its samples are held against.
pub struct Case(pub &'static str, pub Scenario, pub &'static [Row]);

/// How the client reaches the server.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Interface {
    Nfs,
    /// With fio as the client, which reaches Ceph through its own library instead.
    Nbd,
    Vhost,
    Iscsi,
}

impl Interface {
    /// Of the names of its cases, and of the labels of their samples.
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Nfs => "",
            Self::Nbd => "nbd-",
            Self::Vhost => "vhost-",
            Self::Iscsi => "iscsi-",
        }
    }
}

impl Case {
    pub fn interface(&self) -> Interface {
        let mut others = [Interface::Nbd, Interface::Vhost, Interface::Iscsi].into_iter();
        others.find(|interface| self.0.starts_with(interface.prefix())).unwrap_or(Interface::Nfs)
    }

    /// Ceph takes longer to start than a case takes to run.
    pub fn shares_servers_with(&self, next: &Self) -> bool {
        self.1 == Scenario::Replicated && (next.1, next.interface()) == (self.1, self.interface())
    }

    /// Weft, and those that its rows name.
    pub fn servers(&self) -> impl Iterator<Item = Kind> {
        self.2[0].rivals().iter().copied().filter(|&kind| kind != Kind::Weft).chain([Kind::Weft])
    }
}

const GANESHA: &[Kind] = &[Kind::Ganesha];
const NFS_CLUSTERS: &[Kind] = &[Kind::Gluster, Kind::Cephfs];
const NBD_SERVERS: &[Kind] = &[Kind::Nbdkit, Kind::Qsd, Kind::QsdDirect];
const QSD: &[Kind] = &[Kind::Qsd, Kind::QsdDirect];

macro_rules! cached {
    ($name:literal, $peers:expr, $ratio:literal) => {
        Case($name, Scenario::Cached, &[Row::against_peers($name, $peers, $ratio)])
    };
}

/// Through another node, a case keeps a third of its rate.
macro_rules! replicated {
    ($name:literal, $peers:expr, $ratio:literal) => {
        Case(
            $name,
            Scenario::Replicated,
            &[Row::against_peers($name, $peers, $ratio), Row::against(concat!($name, ", forwarded"), $name, 1.0 / 3.0)],
        )
    };
}

macro_rules! cold_read {
    ($prefix:literal) => {{
        const LIMIT: &str = concat!($prefix, "lower of disk and cache");
        Case(
            concat!($prefix, "cold-read"),
            Scenario::ColdRead,
            &[
                Row::against(concat!($prefix, "cold, written in order"), LIMIT, 0.8),
                Row::against(concat!($prefix, "cold, written at random"), LIMIT, 0.5),
                Row::against(concat!($prefix, "cold, after the cleaner"), LIMIT, 0.8),
            ],
        )
    }};
}

/// Over NFSv4.1, a case has its target against Ganesha, and stays within 15% of NFSv3.
macro_rules! v41 {
    ($profile:literal, $ratio:literal) => {
        Case(
            concat!("v41-", $profile),
            Scenario::V41,
            &[
                Row::against_peers(concat!("v41-", $profile), GANESHA, $ratio),
                Row::against(concat!("v41-", $profile), concat!("NFSv3 ", $profile), 0.85),
            ],
        )
    };
}

const CASES: &[Case] = &[
    cached!("write-1m", GANESHA, 1.3),
    cached!("read-1m", GANESHA, 1.0),
    cached!("read-4k-q1", GANESHA, 1.0),
    cached!("read-4k", GANESHA, 2.5),
    cached!("getattr", GANESHA, 2.5),
    cached!("sync-write-4k-q1", GANESHA, 1.3),
    cached!("sync-write-4k", GANESHA, 6.0),
    cached!("mixed-8k", GANESHA, 4.0),
    cached!("small-files", GANESHA, 4.0),
    v41!("write-1m", 1.3),
    v41!("read-1m", 1.0),
    v41!("read-4k-q1", 1.0),
    v41!("read-4k", 2.5),
    v41!("getattr", 2.5),
    v41!("sync-write-4k-q1", 1.3),
    v41!("sync-write-4k", 6.0),
    v41!("mixed-8k", 4.0),
    v41!("small-files", 4.0),
    v41!("open-read-close", 4.0),
    Case("uncached-read", Scenario::Uncached, &[Row::against_peers("uncached-read", GANESHA, 2.0)]),
    cold_read!(""),
    Case("full-pool", Scenario::FullPool, &[Row::against("full-pool", "fresh pool", 1.0 / 3.0).with_p99_under(20.0)]),
    Case(
        "many-files",
        Scenario::ManyFiles,
        &[
            Row::against("many-files populate", "a tenth: populate", 1.0 / 3.0),
            Row::against("many-files lookup", "a tenth: lookup", 1.0 / 3.0),
            Row::against("many-files create", "a tenth: create", 1.0 / 3.0),
            Row::against("many-files list", "a tenth: list", 1.0 / 3.0),
            Row::within_seconds("many-files restart", 2.0),
        ],
    ),
    Case(
        "restart",
        Scenario::Restart,
        &[Row::within_seconds("restart, small writes", 2.0), Row::within_seconds("restart, large writes", 2.0)],
    ),
    replicated!("cluster-write-1m", NFS_CLUSTERS, 2.0),
    replicated!("cluster-read-1m", NFS_CLUSTERS, 3.0),
    replicated!("cluster-read-4k-q1", NFS_CLUSTERS, 2.0),
    replicated!("cluster-read-4k", NFS_CLUSTERS, 10.0),
    replicated!("cluster-getattr", NFS_CLUSTERS, 2.5),
    replicated!("cluster-sync-write-4k-q1", NFS_CLUSTERS, 2.0),
    replicated!("cluster-sync-write-4k", NFS_CLUSTERS, 15.0),
    replicated!("cluster-mixed-8k", NFS_CLUSTERS, 12.0),
    replicated!("cluster-small-files", NFS_CLUSTERS, 10.0),
    Case("first-pass", Scenario::FirstPass, &[Row::against("first-pass", "read-1m at the owner", 1.0 / 3.0)]),
    Case("two-copies", Scenario::TwoCopies, &[Row::seconds("two-copies")]),
    Case("dead-replica", Scenario::Failover, &[Row::within_seconds("dead-replica", 1.0)]),
    Case("frozen-replica", Scenario::Failover, &[Row::within_seconds("frozen-replica", 1.0)]),
    Case("dead-owner", Scenario::Failover, &[Row::within_seconds("dead-owner", 3.0)]),
    Case("frozen-owner", Scenario::Failover, &[Row::within_seconds("frozen-owner", 3.0)]),
    Case("handover", Scenario::Failover, &[Row::seconds("handover")]),
    Case("saturated", Scenario::Saturated, &[Row::seconds("saturated")]),
    cached!("nbd-write-1m", NBD_SERVERS, 1.0),
    cached!("nbd-read-1m", NBD_SERVERS, 1.0),
    cached!("nbd-read-4k-q1", NBD_SERVERS, 1.0),
    cached!("nbd-read-4k", NBD_SERVERS, 1.0),
    cached!("nbd-sync-write-4k-q1", NBD_SERVERS, 1.1),
    cached!("nbd-sync-write-4k", NBD_SERVERS, 2.5),
    cached!("nbd-mixed-8k", NBD_SERVERS, 2.0),
    replicated!("nbd-cluster-write-1m", &[Kind::Rbd], 2.0),
    replicated!("nbd-cluster-read-1m", &[Kind::Rbd], 4.0),
    replicated!("nbd-cluster-read-4k-q1", &[Kind::Rbd], 3.0),
    replicated!("nbd-cluster-read-4k", &[Kind::Rbd], 4.0),
    replicated!("nbd-cluster-sync-write-4k-q1", &[Kind::Rbd], 4.0),
    replicated!("nbd-cluster-sync-write-4k", &[Kind::Rbd], 15.0),
    replicated!("nbd-cluster-mixed-8k", &[Kind::Rbd], 12.0),
    cached!("vhost-read-8k", QSD, 4.0),
    Case("vhost-sync-write-4k", Scenario::Cached, &[Row::beside_peers("vhost-sync-write-4k", QSD)]),
    cached!("iscsi-read-4k", &[Kind::Tgt], 2.0),
    cached!("iscsi-sync-write-4k", &[Kind::Tgt], 2.0),
    cached!("iscsi-mixed-8k", &[Kind::Tgt], 2.0),
    Case("nbd-uncached-read", Scenario::Uncached, &[Row::against_peers("nbd-uncached-read", &[Kind::QsdDirect], 2.0)]),
    cold_read!("nbd-"),
    Case("nbd-large-index", Scenario::LargeIndex, &[Row::against("nbd-large-index", "nbd-small index", 0.5)]),
    Case(
        "nbd-many-volumes",
        Scenario::ManyVolumes,
        &[
            Row::against("nbd-many-volumes read-4k", "nbd-one volume: read-4k", 0.7),
            Row::against("nbd-many-volumes sync-write-4k", "nbd-one volume: sync-write-4k", 0.7),
            Row::within_bytes("nbd-many-volumes idle memory", 1 << 20),
            Row::within_seconds("nbd-many-volumes restart", 2.0),
        ],
    ),
    Case("nbd-handover", Scenario::Failover, &[Row::within_seconds("nbd-handover", 0.1)]),
];

/// Names for several cases at once.
const GROUPS: [(&str, Interface, Scenario); 8] = [
    ("cached", Interface::Nfs, Scenario::Cached),
    ("v41", Interface::Nfs, Scenario::V41),
    ("cluster", Interface::Nfs, Scenario::Replicated),
    ("failover", Interface::Nfs, Scenario::Failover),
    ("nbd", Interface::Nbd, Scenario::Cached),
    ("nbd-cluster", Interface::Nbd, Scenario::Replicated),
    ("vhost", Interface::Vhost, Scenario::Cached),
    ("iscsi", Interface::Iscsi, Scenario::Cached),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    CASES.iter().map(|case| case.0).chain(GROUPS.map(|group| group.0)).chain(["volumes", "all"])
}

pub fn choose(names: &[String]) -> Vec<&'static Case> {
    let named = |name: &str| names.iter().any(|given| given == name) || (names.is_empty() && name == "cached");
    let is_in_group = |case: &Case| {
        GROUPS
            .iter()
            .any(|&(name, interface, scenario)| named(name) && (interface, scenario) == (case.interface(), case.1))
            || (named("volumes") && case.interface() != Interface::Nfs)
    };
    CASES.iter().filter(|case| named("all") || named(case.0) || is_in_group(case)).collect()
}
