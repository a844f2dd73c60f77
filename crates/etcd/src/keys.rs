//! Reads, transactions and compaction, with the prefix added on the way out and taken off on the way in.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use weft_coordinator::{Entry, Error, Revision, Snapshot, Transaction};

use crate::member::{Failure, within};
use crate::members::{CALL_PATIENCE, Members};
use crate::wire::{
    CompactionRequest, Compare, DeleteRangeRequest, KeyValue, PutRequest, RangeRequest, RequestOp, TARGET_MOD,
    TxnRequest,
};

/// About a megabyte of extents.
const PAGE_KEYS_MIN: u64 = 10_000;
/// For each page etcd walks all the rest of the range, whatever the limit, so pages of one size take quadratic time.
const PAGES_MAX: u64 = 8;
/// A proposal that a dying leader took is never answered.
const COMMIT_PATIENCE: Duration = Duration::from_secs(3);
/// So the history is at most a fifth longer than it was asked to be.
const COMPACTIONS_PER_HISTORY: u32 = 5;

pub struct Keys {
    pub members: Members,
    prefix: String,
}

impl Keys {
    pub fn new(members: Members, prefix: String) -> Self {
        Self { members, prefix }
    }

    fn stored(&self, key: &str) -> Vec<u8> {
        [self.prefix.as_bytes(), key.as_bytes()].concat()
    }

    /// The first key with `prefix`, and the first after all those.
    pub fn bounds(&self, prefix: &str) -> (Vec<u8>, Vec<u8>) {
        // No text contains this byte.
        (self.stored(prefix), [self.stored(prefix), vec![0xff]].concat())
    }

    pub fn entry(&self, KeyValue { key, mod_revision, value }: KeyValue) -> Result<Entry, Error> {
        let Some(key) = key.strip_prefix(self.prefix.as_bytes()).and_then(|key| str::from_utf8(key).ok()) else {
            return Err(Error::Damaged(format!("etcd has a key that Weft did not write: {}", key.escape_ascii())));
        };
        Ok(Entry { key: key.into(), value, revision: mod_revision })
    }

    pub async fn revision(&self) -> Result<Revision, Failure> {
        Ok(self.members.race(CALL_PATIENCE, |member| member.probe(0)).await?.revision)
    }

    pub async fn get(&self, key: &str) -> Result<Option<Entry>, Failure> {
        let request = RangeRequest { key: self.stored(key), ..Default::default() };
        let mut response = self.members.race(CALL_PATIENCE, |member| member.range(request.clone())).await?;
        Ok(response.kvs.pop().map(|found| self.entry(found)).transpose()?)
    }

    pub async fn list(&self, prefix: &str) -> Result<Snapshot, Failure> {
        let ((key, range_end), member) = (self.bounds(prefix), self.members.pick().await?);
        let (mut request, mut entries) = (RangeRequest { key, range_end, limit: PAGE_KEYS_MIN, revision: 0 }, vec![]);
        loop {
            let page = match member.while_alive(CALL_PATIENCE, member.range(request.clone())).await {
                Err(Failure::Final(Error::Compacted)) => Err(Failure::refusal("etcd was compacted during a listing")),
                page => page,
            }?;
            if request.revision == 0 {
                request.revision = page.header.revision;
                request.limit = request.limit.max(page.count / PAGES_MAX);
            }
            let next = page.kvs.last().filter(|_| page.more).map(|last| [&last.key[..], &[0]].concat());
            for found in page.kvs {
                entries.push(self.entry(found)?);
            }
            let Some(next) = next else { return Ok(Snapshot { revision: request.revision, entries }) };
            request.key = next;
        }
    }

    pub async fn commit(&self, transaction: Transaction) -> Result<Revision, Failure> {
        let transaction = transaction.admit()?;
        let (puts, request) = (transaction.puts(), self.encode(transaction));
        let response = within(COMMIT_PATIENCE, self.members.pick().await?.call(request)).await?;
        if !response.succeeded {
            return Err(Error::Conflict.into());
        }
        let mut deletes = response.responses.into_iter().filter_map(|response| response.response_delete_range);
        // Without a change, the header has the revision of somebody else's commit, maybe outside the prefix.
        Ok(if puts || deletes.any(|delete| delete.deleted > 0) { response.header.revision } else { 0 })
    }

    fn encode(&self, Transaction { expectations, changes, lease }: Transaction) -> TxnRequest {
        let lease = lease.map_or(0, |lease| lease.0);
        // To etcd, an absent key has revision 0. So `Some(0)`, which never holds, becomes one that no key has.
        let compare = expectations.into_iter().map(|(key, revision)| Compare {
            target: TARGET_MOD,
            key: self.stored(&key),
            mod_revision: Some(revision.map_or(0, |revision| if revision == 0 { u64::MAX } else { revision })),
        });
        let success = changes.into_iter().map(|(key, value)| {
            let key = self.stored(&key);
            match value {
                Some(value) => RequestOp { request_put: Some(PutRequest { key, value, lease }), ..Default::default() },
                None => RequestOp { request_delete_range: Some(DeleteRangeRequest { key }), ..Default::default() },
            }
        });
        TxnRequest { compare: compare.collect(), success: success.collect() }
    }

    /// Unless told to, etcd keeps every old value until it is full. Each node forgets only what it saw `history` ago,
    /// so it does not matter how many do this.
    pub async fn compact_forever(self: Arc<Self>, history: Duration) {
        let mut seen = VecDeque::new();
        loop {
            seen.extend(self.revision().await.ok());
            if seen.len() > COMPACTIONS_PER_HISTORY as usize
                && let Some(revision) = seen.pop_front()
            {
                let compact = async { self.members.pick().await?.call(CompactionRequest { revision }).await };
                match within(CALL_PATIENCE, compact).await {
                    Ok(()) | Err(Failure::Final(Error::Compacted) | Failure::Passing(_)) => {}
                    Err(failure) => tracing::warn!(
                        "cannot compact etcd's history ({}); start etcd with --auto-compaction-retention=5m",
                        failure.cause()
                    ),
                }
            }
            sleep(history / COMPACTIONS_PER_HISTORY).await;
        }
    }
}
