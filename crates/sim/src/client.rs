//! A client that works in a directory of its own, one call at a time, and knows what it has been promised.
//!
//! After a crash its tree must be as it was after one of its calls: not before the last that was durable or that a
//! reader saw, and not after the one in flight. That one is then sent again, and must have run exactly once.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::{join, try_join_all};
use weft_fs::{Error, Fs, Kind, NewAttributes, ROOT, Request};
use weft_runtime::World;

use crate::call::{Call, observe, resolve, root};
use crate::model::{Action, Path, Tree, name};
use crate::{SimWorld, Tally, workload};

pub(crate) struct Client {
    world: SimWorld,
    number: u16,
    /// Its directory, once it has been made.
    top: Option<u64>,
    pub tree: Tree,
    /// The tree before each unstable write since the last durable call.
    earlier: Vec<Tree>,
    unanswered: Option<Unanswered>,
    pub tally: Tally,
    /// Most of a file lies below this.
    pub near_bytes: u64,
    /// Others may take even the room that is kept for deleting.
    pub may_lose_reserve: bool,
}

struct Unanswered {
    call: Call,
    /// Whether the tree already includes it. `None` if that makes no visible difference.
    has_run: Option<bool>,
    is_seen: Cell<bool>,
}

impl Client {
    pub fn new(world: SimWorld, number: u16) -> Self {
        Self {
            world,
            number,
            top: None,
            tree: Tree::default(),
            earlier: Vec::new(),
            unanswered: None,
            tally: Tally::default(),
            near_bytes: workload::NEAR_BYTES,
            may_lose_reserve: false,
        }
    }

    async fn top(&mut self, fs: &Fs) -> Result<u64> {
        if self.top.is_none() {
            self.top = Some(match resolve(fs, ROOT, &[self.number]).await {
                Err(Error::NotFound) => {
                    fs.mkdir(&root(), None, ROOT, &name(self.number), &NewAttributes::default()).await?.inode
                }
                found => found?,
            });
        }
        self.top.context("it was just set")
    }

    /// Makes random calls and reads, with pauses.
    pub async fn work(&mut self, fs: &Fs, calls: u64, budget_bytes: u64) -> Result<()> {
        self.finish_call(fs).await?;
        for _ in 0..calls {
            let (path, action) = workload::choose(&self.world, &self.tree, budget_bytes, self.near_bytes);
            let (offset, count) = action.range().unwrap_or((0, 0));
            let is_read_too = self.tree.kind(&path) == Some(Kind::File) && self.world.one_in(3);
            if is_read_too {
                // Leads up to the change, so that the change meets read-ahead that is under way.
                let step = self.world.scaled(1..self.near_bytes / 4);
                self.read(fs, &path, offset.saturating_sub(step * self.world.within(0..10)), step).await?;
            }
            self.perform(fs, path.clone(), action).await?;
            if is_read_too && self.tree.kind(&path) == Some(Kind::File) {
                self.read(fs, &path, offset.saturating_sub(count / 2), count / 2 + 1).await?;
            }
            if self.world.one_in(10) {
                self.world.sleep(Duration::from_micros(self.world.scaled(10..3_000_000))).await;
            }
        }
        Ok(())
    }

    /// A few times `count` bytes, in sequence.
    async fn read(&mut self, fs: &Fs, path: &Path, start: u64, count: u64) -> Result<()> {
        let inode = resolve(fs, self.top(fs).await?, path).await?;
        for offset in (0..self.world.within(1..9)).map(|index| start + index * count) {
            let found = fs.read(&root(), inode, offset, count as u32).await?.chunks.concat();
            let is_right = self.tree.node(path).is_some_and(|node| node.read(offset, count) == found);
            ensure!(is_right, "{path:?} has wrong bytes in the {count} from {offset}");
        }
        Ok(())
    }

    /// Gives false if the pool had no room for it.
    pub async fn perform(&mut self, fs: &Fs, path: Path, action: Action) -> Result<bool> {
        let request = Request { client: self.number.into(), hash: self.world.random() };
        let call = Call::new(fs, self.top(fs).await?, path, action, request).await?;
        self.unanswered = Some(Unanswered { call, has_run: Some(false), is_seen: false.into() });
        self.finish_call(fs).await
    }

    /// Sends the unanswered call, if there is one. After an error from the file system it stays unanswered.
    pub async fn finish_call(&mut self, fs: &Fs) -> Result<bool> {
        let Some(unanswered) = &self.unanswered else { return Ok(true) };
        let (call, has_run) = (unanswered.call.clone(), unanswered.has_run);
        let is_allowed = self.tree.allows(&call.path, &call.action);
        let (answer, watched) = if self.world.one_in(3) {
            let change = fs.getattr(call.inode).await?.change;
            let watchers = (0..self.world.within(1..4)).map(|_| self.watch(fs, unanswered, change));
            let (answer, watched) = join(call.send(fs), try_join_all(watchers)).await;
            (answer, watched.map(drop))
        } else {
            (call.send(fs).await, Ok(()))
        };
        let may_lack_room = matches!(call.action, Action::Make(..) | Action::Link(_) | Action::Write(..));
        match answer {
            Err(error @ (Error::Io(_) | Error::Unavailable(_))) => {
                return watched.and(Err(error).context(format!("{call:?}")));
            }
            Ok(true) if has_run != Some(false) => self.tally.add("retries answered from memory", 1),
            _ if has_run == Some(true) => bail!("{call:?} had run, but its retry gave {answer:?}"),
            Ok(false) if is_allowed => {
                if call.action.is_unstable() {
                    self.earlier.push(self.tree.clone());
                } else {
                    self.earlier.clear();
                }
                self.tree.apply(&call.path, &call.action);
            }
            Err(Error::NoSpace) if may_lack_room || self.may_lose_reserve => {
                self.tally.add("calls refused for space", 1)
            }
            Err(_) if !is_allowed => {}
            _ => bail!("{call:?} gave {answer:?}, though the model says allowed: {is_allowed}, has run: {has_run:?}"),
        }
        self.unanswered = None;
        self.tally.add("calls", 1);
        // Only now, since the call was answered even if a reader met damage.
        watched?;
        if answer.is_ok() && !matches!(call.action, Action::Commit) && self.world.one_in(16) {
            ensure!(call.send(fs).await?, "{call:?} ran a second time");
        }
        Ok(answer != Err(Error::NoSpace))
    }

    /// Plays another client, which looks at the inode while the call is under way.
    async fn watch(&self, fs: &Fs, unanswered: &Unanswered, change_before: u64) -> Result<()> {
        let Call { path, action, inode, .. } = &unanswered.call;
        self.world.sleep(Duration::from_micros(self.world.scaled(1..500))).await;
        let was_seen = unanswered.is_seen.get();
        let (change, read) = match action.range() {
            Some((offset, count)) => {
                let offset =
                    (offset + self.world.within(0..count)).saturating_sub(self.world.scaled(1..self.near_bytes));
                let count = self.world.scaled(1..2 * self.near_bytes);
                let read = fs.read(&root(), *inode, offset, count as u32).await?;
                (read.attributes.change, Some((offset, count, read.chunks.concat())))
            }
            None => (fs.getattr(*inode).await?.change, None),
        };
        let is_seen = change != change_before;
        ensure!(is_seen || !was_seen, "{:?} was visible, and then it was not", unanswered.call);
        unanswered.is_seen.set(unanswered.is_seen.get() || (is_seen && !action.is_unstable()));
        if let Some((offset, count, found)) = read {
            let mut tree = self.tree.clone();
            if is_seen {
                tree.apply(path, action);
            }
            let is_right = tree.node(path).is_some_and(|node| node.read(offset, count) == found);
            ensure!(is_right, "the {count} bytes from {offset} were wrong during {:?}", unanswered.call);
        }
        Ok(())
    }

    /// For when all that was answered is known to be durable.
    pub fn expect_no_loss(&mut self) {
        self.earlier.clear();
    }

    /// Compares the file system with the model after a restart, and takes what it finds as durable from now on.
    pub async fn verify(&mut self, fs: &Fs, on_damage: impl FnMut(Error) -> Result<(), Error>) -> Result<()> {
        let Some(top) = self.top else { return Ok(()) };
        let pending = self.unanswered.as_ref().filter(|unanswered| unanswered.has_run != Some(true));
        let with_call =
            pending.filter(|pending| self.tree.allows(&pending.call.path, &pending.call.action)).map(|pending| {
                let mut tree = self.tree.clone();
                tree.apply(&pending.call.path, &pending.call.action);
                tree
            });
        let without_call: Vec<_> = [&self.tree].into_iter().chain(self.earlier.iter().rev()).collect();
        let candidates: Vec<_> = without_call.iter().copied().chain(&with_call).collect();
        let found = observe(fs, top, self.near_bytes, &candidates, on_damage).await?;
        let is_with = with_call.as_ref().is_some_and(|tree| tree.difference(&found).is_none());
        let is_seen = pending.is_some_and(|pending| pending.is_seen.take());
        let lost_writes = without_call.iter().position(|tree| tree.difference(&found).is_none()).filter(|_| !is_seen);
        if !is_with && lost_writes.is_none() {
            let differences: Vec<_> = candidates.iter().map(|tree| tree.difference(&found)).collect();
            let call = self.unanswered.as_ref().map(|unanswered| &unanswered.call);
            bail!(
                "client {} fits no allowed state: {differences:?}; in flight: {call:?}; seen: {is_seen}",
                self.number
            );
        }
        self.tally.add("unstable writes lost", lost_writes.filter(|_| !is_with).unwrap_or(0) as u64);
        if let Some(unanswered) = self.unanswered.as_mut().filter(|_| is_with) {
            unanswered.has_run = lost_writes.is_none().then_some(true);
        }
        (self.tree, self.earlier) = (found, Vec::new());
        Ok(())
    }
}
