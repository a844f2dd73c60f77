//! A watch of the whole prefix. It moves to another member without a gap, and fails if none can be heard.

use std::time::Duration;

use tokio::sync::mpsc::Sender;
use tokio::time::sleep;
use tonic::Streaming;
use weft_coordinator::{Commit, Error, Revision};

use crate::keys::Keys;
use crate::member::{Failure, Member, next};
use crate::wire::{EVENT_PUT, WatchCreateRequest, WatchRequest, WatchResponse};

/// With the heartbeat's interval, these two make two seconds until a watch fails.
const SILENCE_PATIENCE: Duration = Duration::from_millis(750);
const MOVE_PATIENCE: Duration = Duration::from_secs(1);
/// In case a member accepts watches and drops them at once.
const RESUME_PAUSE: Duration = Duration::from_millis(10);

/// Succeeds when nobody listens any more.
pub async fn follow(keys: &Keys, mut revision: Revision, commits: Sender<Commit>) -> Result<(), Failure> {
    loop {
        // It stays with the member that takes this node's commits, which is the first to have them.
        let mut moves = keys.members.moves();
        let (member, responses) = keys.members.race(MOVE_PATIENCE, |member| start(keys, member, revision)).await?;
        let forward = member.while_alive(SILENCE_PATIENCE, forward(keys, responses, &mut revision, &commits));
        tokio::select! {
            outcome = forward => match outcome {
                Err(Failure::Passing(_)) => sleep(RESUME_PAUSE).await,
                outcome => return outcome,
            },
            _ = moves.changed() => {}
            () = commits.closed() => return Ok(()),
        }
    }
}

async fn start<'a>(
    keys: &Keys,
    member: &'a Member,
    revision: Revision,
) -> Result<(&'a Member, Streaming<WatchResponse>), Failure> {
    // A watch by itself would wait for a future revision, and would miss the deletes of the very revision at which
    // history was compacted. A read refuses both. An empty etcd is at revision 1.
    member.probe(revision.clamp(1, i64::MAX.cast_unsigned())).await?;
    let (key, range_end) = keys.bounds("");
    let create_request = WatchCreateRequest { key, range_end, start_revision: revision + 1 };
    let mut responses = member.open(WatchRequest { create_request }).await?;
    // The first only says that the watch was created.
    receive(&mut responses).await?;
    Ok((member, responses))
}

async fn receive(responses: &mut Streaming<WatchResponse>) -> Result<WatchResponse, Failure> {
    match next(responses).await? {
        WatchResponse { compact_revision: 1.., .. } => Err(Error::Compacted.into()),
        WatchResponse { canceled: true, cancel_reason, .. } => Err(Failure::Passing(cancel_reason)),
        response => Ok(response),
    }
}

/// May be dropped at any point: `revision` is always that of the last commit passed on.
async fn forward(
    keys: &Keys,
    mut responses: Streaming<WatchResponse>,
    revision: &mut Revision,
    commits: &Sender<Commit>,
) -> Result<(), Failure> {
    loop {
        let mut events = receive(&mut responses).await?.events.into_iter().peekable();
        while let Some(first) = events.peek() {
            let (next, mut changes) = (first.kv.mod_revision, Vec::new());
            while let Some(event) = events.next_if(|event| event.kv.mod_revision == next) {
                let entry = keys.entry(event.kv)?;
                changes.push((entry.key, (event.r#type == EVENT_PUT).then_some(entry.value)));
            }
            if next > *revision {
                let Ok(()) = commits.send(Commit { revision: next, changes }).await else { return Ok(()) };
                *revision = next;
            }
        }
    }
}
