//! The lock manager of NFSv3. The locks are in the table of their share's owner. The client's node keeps only who
//! waits, and recent answers, and loses no lock by forgetting either.
//!
//! The requests of one process for one file take turns, so none overtakes a grant or its withdrawal.

mod client;
mod hosts;
mod recent;
mod waiting;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use weft_fs::{self as fs, Error, Handle, Range};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::limits::{LOCK_ANSWER_LIFETIME, LOCK_RECALL_PATIENCE, PATIENT_WAITERS_MAX};
use crate::reach::{Reach, steps};
use crate::transport::{Exchange, Unanswered};
use crate::wire::Opaque;
use crate::wire::nlm::*;
use crate::wire::rpc::Procedure;
use client::Client;
use recent::Recent;
use waiting::{Seat, Waiter};

pub struct Nlm {
    reach: Arc<Reach>,
    /// By host, process and file.
    desks: Mutex<HashMap<(u64, u32, u64), Weak<Desk>>>,
    /// By the hash of their call.
    answers: Mutex<Recent<(Status, Instant)>>,
    /// The state that each host named last.
    states: Mutex<Recent<u32>>,
    /// One for each waiter, by the cookie of its grant.
    seats: Mutex<BTreeMap<u64, Seat>>,
    patient: Semaphore,
}

/// The blocked requests of one process for one file. Whoever has it locked has the turn.
type Desk = tokio::sync::Mutex<Vec<Waiter>>;

/// A request in the file system's terms.
#[derive(Clone)]
struct Claim {
    holder: fs::Holder,
    file: Handle,
    lock: fs::Lock,
}

enum Verb {
    Lock { blocks: bool, state: u32 },
    Cancel,
    Unlock,
}

impl Claim {
    fn new(client: &Client, region: &Region, is_exclusive: bool) -> Result<Self, Error> {
        let &Region { process, offset, bytes, .. } = region;
        let range = Range { first: offset, last: offset.saturating_add(bytes.wrapping_sub(1)) };
        // The process alone is the owner: BSD and macOS give all of theirs the same handle.
        let lock = fs::Lock { owner: process.into(), range, is_exclusive, label: region.owner.0[..].into(), process };
        Ok(Self { holder: client.holder(hosts::LOCKS, &region.host), file: file(&region.file)?, lock })
    }
}

fn file(handle: &Object) -> Result<Handle, Error> {
    Handle::decode(&handle.0).ok_or(Error::Stale)
}

fn status(error: Error) -> Status {
    match error {
        Error::Stale => Status::Stale,
        Error::Reserved => Status::Denied,
        Error::TooManyHolds | Error::NoSpace => Status::NoLocks,
        Error::ReadOnly => Status::RoFs,
        // The client asks again after a few seconds.
        Error::Unavailable(_) | Error::Busy | Error::Delegated | Error::Grace | Error::Expired => Status::Grace,
        _ => Status::Failed,
    }
}

impl Nlm {
    pub fn new(reach: Arc<Reach>) -> Arc<Self> {
        let (desks, answers, states, seats) = Default::default();
        Arc::new(Self { reach, desks, answers, states, seats, patient: Semaphore::new(PATIENT_WAITERS_MAX) })
    }

    pub async fn answer(self: &Arc<Self>, exchange: &Exchange<'_>, reliable: bool) -> Result<(), Unanswered> {
        exchange.require_version(VERSION, VERSION)?;
        let (client, mut arguments) = (Client::of(exchange, reliable, &self.reach.limits), exchange.arguments());
        let (cookie, region, is_exclusive, verb) = match exchange.call.procedure {
            Lock::NUMBER | LockMessage::NUMBER | UnmonitoredLock::NUMBER => {
                let Lock { cookie, blocks, is_exclusive, region, state, .. } = arguments.read()?;
                let blocks = blocks && exchange.call.procedure != UnmonitoredLock::NUMBER;
                (cookie, region, is_exclusive, Verb::Lock { blocks, state })
            }
            Cancel::NUMBER | CancelMessage::NUMBER => {
                let Cancel { cookie, is_exclusive, region, .. } = arguments.read()?;
                (cookie, region, is_exclusive, Verb::Cancel)
            }
            Unlock::NUMBER | UnlockMessage::NUMBER => {
                let Unlock { cookie, region } = arguments.read()?;
                (cookie, region, false, Verb::Unlock)
            }
            _ => return self.answer_without_turn(exchange, &client).await,
        };
        let desk = self.desk(&client, &region);
        let waiters = &mut *desk.lock().await;
        let run = async {
            let claim = Claim::new(&client, &region, is_exclusive)?;
            match verb {
                Verb::Lock { blocks, state } => {
                    self.enter(&client, &region.host, &claim, state).await?;
                    match self.lock(&client, waiters, &claim, blocks).await? {
                        Status::Blocked => self.block(&client, (&desk, waiters), claim, &region, state),
                        status => Ok(status),
                    }
                }
                Verb::Cancel => self.cancel(&client, waiters, &claim).await,
                Verb::Unlock => self.unlock(&client, waiters, &claim).await,
            }
        };
        let answer = Answer { cookie, status: self.once(exchange, run).await };
        match exchange.call.procedure {
            LockMessage::NUMBER => self.tell(&client, answer.status, LockResult { answer }).await,
            CancelMessage::NUMBER => self.tell(&client, answer.status, CancelResult { answer }).await,
            UnlockMessage::NUMBER => self.tell(&client, answer.status, UnlockResult { answer }).await,
            _ => return exchange.reply(&answer),
        }
        exchange.reply(&())
    }

    async fn answer_without_turn(&self, exchange: &Exchange<'_>, client: &Client) -> Result<(), Unanswered> {
        let mut arguments = exchange.arguments();
        match exchange.call.procedure {
            Null::NUMBER => {}
            Test::NUMBER => return exchange.reply(&self.test(client, arguments.read()?).await),
            TestMessage::NUMBER => {
                let answer = self.test(client, arguments.read()?).await;
                self.tell(client, answer.answer.status, TestResult { answer }).await;
            }
            GrantedResult::NUMBER => self.note_result(client, &arguments.read()?),
            procedure @ (Share::NUMBER | Unshare::NUMBER) => {
                let Share { cookie, reservation, .. } = arguments.read()?;
                let status = self.once(exchange, self.reserve(client, &reservation, procedure == Share::NUMBER)).await;
                return exchange.reply(&ShareAnswer { answer: Answer { cookie, status }, sequence: 0 });
            }
            FreeAll::NUMBER => self.free_host(exchange, &arguments.read::<FreeAll>()?.host, None).await,
            _ => return Err(Unanswered::NO_PROCEDURE),
        }
        exchange.reply(&())
    }

    fn desk(&self, client: &Client, region: &Region) -> Arc<Desk> {
        let key = (client.holder(hosts::LOCKS, &region.host).id, region.process, xxh3_64(&region.file.0));
        let mut desks = self.desks.lock();
        if desks.len() == desks.capacity() {
            desks.retain(|_, desk| desk.strong_count() > 0);
        }
        let known = desks.entry(key).or_default();
        let desk = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&desk);
        desk
    }

    /// A call that comes again gets its first answer. Run anew, it could undo what its client has done since.
    async fn once(&self, exchange: &Exchange<'_>, run: impl Future<Output = Result<Status, Error>>) -> Status {
        let key = xxh3_64_with_seed(&exchange.record, crate::nfs3::hash_address(exchange.link.peer.ip()));
        if let Some((status, _)) = self.answers.lock().get(key).filter(|(_, at)| at.elapsed() < LOCK_ANSWER_LIFETIME) {
            return status;
        }
        run.await.inspect(|&status| self.answers.lock().insert(key, (status, Instant::now()))).unwrap_or_else(status)
    }

    /// Answers a message. Anyone can forge one, so a host that no share admits is never called.
    async fn tell(&self, client: &Client, status: Status, result: impl Procedure) {
        let is_admitted = matches!(status, Status::Granted | Status::Denied | Status::Blocked)
            || self.reach.shares.list_known().iter().any(|share| share.settings.allows(client.peer.ip()));
        if is_admitted && let Some(port) = client.find_lock_manager().await {
            client.send(port, &result).await;
        }
    }

    /// The file was opened without the server's knowledge, perhaps under another mode, so any right to it will do.
    async fn require_some_right(&self, client: &Client, file: Handle) -> Result<(), Error> {
        let visitor = client.visitor();
        // Its owner may always read it.
        match self.reach.run(&visitor, file, &steps::Read { offset: 0, count: 0 }).await {
            Err(Error::AccessDenied) if self.reach.run(&visitor, file, &steps::Access {}).await?.1.write => Ok(()),
            read => read.map(drop),
        }
    }

    async fn test(&self, client: &Client, Test { cookie, is_exclusive, region }: Test) -> TestAnswer {
        let tested = async {
            let Claim { holder, file, lock } = Claim::new(client, &region, is_exclusive)?;
            self.require_some_right(client, file).await?;
            self.reach.run(&client.visitor(), file, &steps::TestLock { holder, lock }).await
        };
        let (status, holder) = match tested.await {
            Ok(None) => (Status::Granted, None),
            Ok(Some(conflict)) => (Status::Denied, Some(holder_of(conflict.lock))),
            Err(error) => (status(error), None),
        };
        TestAnswer { answer: Answer { cookie, status }, holder }
    }

    async fn lock(
        &self,
        client: &Client,
        waiters: &mut Vec<Waiter>,
        claim: &Claim,
        blocks: bool,
    ) -> Result<Status, Error> {
        let mut outcome = self.attempt(client, claim, Duration::ZERO).await;
        if !blocks && outcome == Err(Error::Delegated) {
            let (patience, _permit) = self.reach.patience(LOCK_RECALL_PATIENCE);
            outcome = self.attempt(client, claim, patience).await;
        }
        let status = match outcome {
            Ok(true) => Status::Granted,
            Ok(false) | Err(Error::Delegated) if blocks => Status::Blocked,
            refused => return refused.map(|_| Status::Denied),
        };
        // A grant can be withdrawn only until its process goes on.
        waiters.retain(|waiter| !waiter.may_hold && !waiter.is_for(claim));
        Ok(status)
    }

    /// Says whether the lock is taken.
    async fn attempt(&self, client: &Client, claim: &Claim, patience: Duration) -> Result<bool, Error> {
        let step = steps::Lock { holder: claim.holder, lock: claim.lock.clone(), patience };
        Ok(self.reach.run(&client.visitor(), claim.file, &step).await?.is_none())
    }

    async fn unlock(&self, client: &Client, waiters: &mut Vec<Waiter>, claim: &Claim) -> Result<Status, Error> {
        self.release(client, claim).await?;
        waiters.retain(|waiter| !waiter.may_hold && waiter.range != claim.lock.range);
        Ok(Status::Granted)
    }

    async fn release(&self, client: &Client, Claim { holder, file, lock }: &Claim) -> Result<(), Error> {
        let step = steps::Unlock { holder: *holder, owner: lock.owner, range: lock.range };
        match self.reach.run(&client.visitor(), *file, &step).await {
            Ok(_) | Err(Error::Expired) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// After a refusal Linux unlocks the range, which covers a grant that a restart has made this node forget.
    async fn cancel(&self, client: &Client, waiters: &mut Vec<Waiter>, claim: &Claim) -> Result<Status, Error> {
        self.reach.run(&client.visitor(), claim.file, &steps::GetAttr {}).await?;
        let Some(index) = waiters.iter().position(|waiter| waiter.is_for(claim)) else { return Ok(Status::Denied) };
        if waiters[index].may_hold {
            self.release(client, claim).await?;
        }
        waiters.remove(index);
        Ok(Status::Granted)
    }
}

fn holder_of(fs::Lock { range, is_exclusive, label, process, .. }: fs::Lock) -> Holder {
    let bytes = if range.last == u64::MAX { 0 } else { range.last - range.first + 1 };
    Holder { is_exclusive, process, owner: Opaque(label.to_vec().into()), offset: range.first, bytes }
}
