//! What the commands print about nodes, disks and damage.

use std::time::{Duration, UNIX_EPOCH};

use weft_node::{DiskInfo, NodeInfo, Status, word};

use crate::text::{printable, size, table};

/// Enough to tell ids apart, and what commands take.
const ID_DIGITS: usize = 8;

fn short(id: &str) -> String {
    id.chars().take(ID_DIGITS).collect()
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn nodes(nodes: &[NodeInfo]) -> String {
    let rows = nodes.iter().map(|node| {
        [
            node.name.clone(),
            word(node.state),
            or_dash(node.address),
            or_dash(node.rack.as_ref()),
            node.shares.to_string(),
            node.volumes.to_string(),
            size(node.used_bytes),
            or_dash((node.total_bytes > 0).then(|| size(node.total_bytes))),
            short(&node.id),
        ]
    });
    table(Some(["NODE", "STATE", "ADDRESS", "RACK", "SHARES", "VOLUMES", "USED", "SIZE", "ID"]), rows)
}

pub fn disks(disks: &[DiskInfo], is_clustered: bool) -> String {
    let rows = disks.iter().map(|disk| {
        let time = disk.scrubbed_unix_seconds.and_then(|seconds| u32::try_from(seconds).ok());
        let time =
            time.map(|seconds| humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds.into())));
        [
            printable(&disk.path),
            word(disk.state),
            or_dash(disk.problem.is_none().then(|| size(disk.used_bytes))),
            or_dash(disk.answers().then(|| size(disk.total_bytes))),
            disk.class.clone(),
            if is_clustered { disk.node.clone() } else { or_dash(disk.io_mode.as_ref()) },
            if disk.is_scrubbing && disk.answers() { "under way".into() } else { or_dash(time) },
            short(&disk.id),
        ]
    });
    let place = if is_clustered { "NODE" } else { "I/O" };
    table(Some(["DISK", "STATE", "USED", "SIZE", "CLASS", place, "SCRUB", "ID"]), rows)
}

/// Empty if there are none.
pub fn affected(status: &Status) -> String {
    let volumes = status.affected_volumes.iter().map(|name| format!("volume {name}"));
    let hit: String =
        volumes.chain(status.affected_files.clone()).map(|it| format!("\n- {}", printable(&it))).collect();
    let what = if status.affected_volumes.is_empty() { "These files" } else { "These" };
    match (hit.is_empty(), status.may_have_more_affected_files) {
        (true, false) => String::new(),
        (true, true) => "It is not known yet which files or volumes are affected.".into(),
        (false, false) => format!("{what} cannot be read in full:{hit}"),
        (false, true) => format!("{what}, and perhaps more, cannot be read in full:{hit}"),
    }
}
