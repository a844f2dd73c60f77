//! The coordinator's keys, as a pure calculation on the scans of the disks.
//!
//! Every file that can be told to be a replica is listed, so none is lost. What was waiting to be deleted comes back as
//! a dead extent or a spare copy, which owners and repair give up as they always do.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;

use crate::catalogue::*;
use crate::label::DiskLabel;
use crate::roster::Roster;
use crate::stock::Sighting;
use crate::{COPIES_MAX, Copies, DiskId, ExtentId, Keys, NodeId, ShardId};

/// A label is at most seconds behind, and an owner takes 250 ms or more for each further epoch.
const EPOCH_MARGIN: u32 = 1024;

/// A disk, without its replicas.
#[derive(Serialize, Deserialize)]
pub(crate) struct Scan {
    pub record: DiskRecord,
    pub label: DiskLabel,
    pub roster: Option<Roster>,
}

impl Record for Scan {
    const NAME: &'static str = "scan of a disk";
    const VERSION: u8 = 1;
}

/// Also gives each shard with the copies that it seems to have, which hold until its owner knows better.
pub(crate) fn reckon(scans: &[(Scan, Vec<Sighting>)]) -> (Keys, BTreeMap<ShardId, Copies>) {
    let roster = Roster::newest(scans.iter().filter_map(|(scan, _)| scan.roster.as_ref())).cloned().unwrap_or_default();
    let removed = roster.disks.iter().filter(|disk| disk.duty == Duty::Removed);
    let mut keys: BTreeMap<_, _> = removed.map(|disk| (disk_key(disk.id), disk.encode())).collect();
    keys.extend(roster.kept.clone());
    let (mut files, mut nodes) = (BTreeMap::<ExtentId, Vec<_>>::new(), BTreeMap::new());
    for (Scan { record, .. }, sightings) in scans {
        let duty = roster.disks.iter().find(|disk| disk.id == record.id).map_or(Duty::Serving, |disk| disk.duty);
        if duty != Duty::Removed {
            keys.insert(disk_key(record.id), DiskRecord { duty, ..record.clone() }.encode());
            keys.extend(roster.nodes.iter().find(|it| it.id == record.node).map(|it| (node_key(it.id), it.encode())));
            nodes.insert(record.id, record.node);
            sightings
                .iter()
                .for_each(|sighting| files.entry(sighting.extent).or_default().push((record.id, *sighting)));
        }
    }

    let mut epoch = scans.iter().map(|(scan, _)| scan.label.epoch).max().unwrap_or(0);
    let mut shards = BTreeMap::<ShardId, (NodeId, usize)>::new();
    for (id, files) in files {
        epoch = epoch.max((id.sequence.0 >> 32) as u32);
        let Some(record) = extent_record(&files) else {
            tracing::warn!("no file of extent {id} has a label; it is left as it is, and not used");
            continue;
        };
        let (holder, count) = shards.entry(id.shard).or_insert((NodeId(0), 0));
        (*holder, *count) = (nodes[&record.replicas[0]], (*count).max(record.replicas.len()));
        keys.insert(extent_key(id), record.encode());
    }
    let epoch = epoch.saturating_add(EPOCH_MARGIN);
    let shards = shards.into_iter().map(|(shard, (holder, count))| {
        let copies = if count == 2 { Copies::Auto } else { Copies::Exactly(count.min(COPIES_MAX.into()) as u8) };
        keys.insert(owner_key(shard), OwnerRecord { epoch, holder }.encode());
        keys.insert(copies_key(shard), copies.encode());
        keys.insert(checkpoint_key(shard), Vec::new());
        (shard, copies)
    });
    let shards = shards.collect();
    (keys, shards)
}

/// An owner that had been replaced may have marked a replica too early, so the longest seal counts.
fn extent_record(files: &[(DiskId, Sighting)]) -> Option<ExtentRecord> {
    let (_, best) = files.iter().max_by_key(|(_, it)| (it.label.is_some(), it.mark, it.file_bytes))?;
    let ((stream, salt), length) = (best.label?, |sighting: &Sighting| sighting.mark.map(|(length, _)| length));
    let files = files.iter().filter(|(_, it)| it.label.is_none() || it.label == best.label);
    Some(ExtentRecord {
        stream,
        salt,
        state: best.mark.map_or(State::Open, |(length, acknowledged)| State::Sealed { length, acknowledged }),
        file_bytes: best.file_bytes,
        replicas: files.clone().map(|&(disk, _)| disk).collect(),
        lagging: files.filter(|(_, it)| length(it) != length(best)).map(|&(disk, _)| disk).collect(),
        incoming: None,
        doomed: Vec::new(),
        is_damaged: false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Sequence, StreamKind};

    type Label = Option<(StreamKind, u64)>;

    const LABEL: Label = Some((StreamKind::Journal, 7));

    fn record(files: &[(Label, Option<u32>)]) -> Option<ExtentRecord> {
        let extent = ExtentId { shard: ShardId(1), sequence: Sequence(1) };
        let sight = |&(label, length): &(_, Option<u32>)| Sighting {
            extent,
            file_bytes: length.map_or(1 << 20, |length| length + 4096),
            label,
            mark: length.map(|length| (length, length)),
        };
        extent_record(&Vec::from_iter((0..).map(DiskId).zip(files.iter().map(sight))))
    }

    #[test]
    fn the_longest_seal_counts_and_every_other_file_lags() {
        let record = record(&[(LABEL, None), (LABEL, Some(8192)), (LABEL, Some(16384)), (None, None)]).unwrap();
        assert_eq!((record.state, record.file_bytes), (State::Sealed { length: 16384, acknowledged: 16384 }, 20480));
        assert_eq!((record.replicas.len(), record.lagging), (4, [0, 1, 3].map(DiskId).to_vec()));
    }

    #[test]
    fn an_extent_is_open_without_a_mark_and_unknown_without_a_label() {
        assert_eq!(record(&[(LABEL, None), (None, None)]).unwrap().state, State::Open);
        assert!(record(&[(None, None)]).is_none());
    }
}
