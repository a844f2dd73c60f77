//! Seeing a node or a disk out. The cluster does the work, so a command that is interrupted can just be run again.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use weft_api::Client;
use weft_node::Part;

use crate::pool_arguments::{Force, Manner};
use crate::print;
use crate::terminal::{Progress, confirm};
use crate::text::{size, stores};

/// When one obstacle has kept a drain from any progress for this long, the command names it.
const EXPLANATION_DELAY: Duration = Duration::from_secs(2);
/// And after this it gives up, if somebody must act. It outlasts an election in etcd.
const OBSTACLE_PATIENCE: Duration = Duration::from_secs(5);
/// For a stall with no known cause. A share that is idle keeps its extents open for 20 s.
const STALL_PATIENCE: Duration = Duration::from_secs(60);

pub struct Leaver<'a> {
    pub client: &'a Client,
    pub part: Part,
    /// Like `node a`.
    pub name: String,
    pub answers: bool,
}

impl Leaver<'_> {
    pub async fn drain(&self, manner: Manner) -> Result<()> {
        if self.empty(manner).await? {
            print(&format!("Drained {}: it holds no data and no share or volume.", self.name))
        } else {
            Ok(())
        }
    }

    pub async fn remove(&self, manner: Manner, Force { force, yes }: Force) -> Result<()> {
        let name = &self.name;
        ensure!(!(force && manner.cancel), "give --force or --cancel, not both");
        if force && !yes {
            let question = format!("Remove {name}? If it is down, data that has no other copy is lost for good.");
            confirm(&question, &format!("{name} was not removed"))?;
        }
        let is_given_up = force && !self.answers;
        match if is_given_up { Ok(true) } else { self.empty(manner).await } {
            Ok(true) => {}
            Ok(false) => return Ok(()),
            // Which the node allows only if all that is left is damaged.
            Err(_) if force && self.client.remove(&self.part, true).await.is_ok() => {
                return print(&format!("Removed {name}."));
            }
            Err(error) => return Err(error),
        }
        self.client.remove(&self.part, is_given_up).await.with_context(|| format!("cannot remove {name}"))?;
        print(&format!("Removed {name}."))
    }

    /// Says whether the drain is done. If not, it has told the user.
    async fn empty(&self, Manner { no_wait, cancel }: Manner) -> Result<bool> {
        let Self { client, part, name, .. } = self;
        if cancel {
            client.cancel_drain(part).await?;
            return print(&format!("The {name} takes data again.")).map(|()| false);
        }
        let mut progress = Progress::of_bytes()?;
        let mut drain = client.start_drain(part).await.with_context(|| format!("cannot drain {name}"))?;
        if no_wait && !drain.is_done {
            let stores = stores(drain.remaining_shares, drain.remaining_volumes);
            let left = format!("{} and {stores}", size(drain.remaining_bytes));
            return print(&format!("Draining {name}: {left} to move. To see it through, leave out --no-wait."))
                .map(|()| false);
        }
        let (mut seen, mut since, mut told) = (None, Instant::now(), None);
        while !drain.is_done {
            ensure!(drain.is_ordered, "the drain of {name} was called off");
            let state =
                Some((drain.remaining_bytes, drain.remaining_shares + drain.remaining_volumes, drain.obstacle.clone()));
            if state != seen {
                (seen, since) = (state, Instant::now());
            }
            let unexplained =
                (since.elapsed() > STALL_PATIENCE).then(|| "nothing has moved for a minute; see weft status".into());
            match drain.obstacle.or(unexplained) {
                Some(obstacle) if drain.needs_help && since.elapsed() > OBSTACLE_PATIENCE => {
                    bail!("the drain of {name} cannot go on: {obstacle}. It stays ordered, and resumes when it can")
                }
                Some(obstacle) if since.elapsed() > EXPLANATION_DELAY && told.as_ref() != Some(&obstacle) => {
                    progress.note(&format!("The drain waits: {obstacle}."));
                    told = Some(obstacle);
                }
                _ => {}
            }
            progress.show(drain.remaining_bytes, "the drain goes on; run this again to wait for it").await?;
            drain = client.drain(part).await?;
        }
        Ok(true)
    }
}
