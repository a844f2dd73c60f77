//! Which files and volumes lost or damaged extents have hit. Finding out reads a store's whole index, so it is done in
//! the background, once at a time for each store, and the answer is kept.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use weft_fabric::Sequence;

use crate::limits::{AFFECTED_FILES_MAX, SEARCH_LIFETIME_MIN, SEARCH_PATIENCE, SEARCH_REST_FACTOR};
use crate::served::Served;
use crate::store::StoreRecord;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Affected {
    /// As `/SHARE/PATH`.
    pub files: Vec<String>,
    /// By name.
    pub volumes: Vec<String>,
    /// There may be more.
    pub is_partial: bool,
}

impl Affected {
    pub const UNKNOWN: Self = Self { files: Vec::new(), volumes: Vec::new(), is_partial: true };

    pub fn merge(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Self::default();
        for part in parts {
            all.files.extend(part.files);
            all.volumes.extend(part.volumes);
            all.is_partial |= part.is_partial;
        }
        all.files.sort();
        all.volumes.sort();
        all.is_partial |= all.files.len() > AFFECTED_FILES_MAX;
        all.files.truncate(AFFECTED_FILES_MAX);
        all
    }
}

/// By the store's id.
#[derive(Default)]
pub struct Searches(Mutex<BTreeMap<u64, watch::Receiver<Search>>>);

#[derive(Clone)]
struct Search {
    extents: BTreeSet<Sequence>,
    /// While it runs, what the one before it found.
    found: Affected,
    /// `None` while it runs.
    expires: Option<Instant>,
}

impl Searches {
    /// Waits only briefly for a search.
    pub async fn affected(&self, record: &StoreRecord, served: Served, extents: &BTreeSet<Sequence>) -> Affected {
        let mut search = {
            let mut searches = self.0.lock();
            let before = searches.get(&record.id).map(|search| search.borrow().clone());
            let is_stale = |it: &Search| it.expires.is_some_and(|at| at <= Instant::now() || it.extents != *extents);
            if before.as_ref().is_none_or(is_stale) {
                let found = Affected { is_partial: true, ..before.map(|before| before.found).unwrap_or_default() };
                let (sender, receiver) = watch::channel(Search { extents: extents.clone(), found, expires: None });
                tokio::task::spawn_local(search(record.name.to_string(), served, extents.clone(), sender));
                searches.insert(record.id, receiver);
            }
            searches[&record.id].clone()
        };
        let _ = tokio::time::timeout(SEARCH_PATIENCE, search.wait_for(|search| search.expires.is_some())).await;
        search.borrow().found.clone()
    }

    pub fn keep_only(&self, is_troubled: impl Fn(u64) -> bool) {
        self.0.lock().retain(|&store, search| is_troubled(store) || search.borrow().expires.is_none());
    }
}

async fn search(name: String, served: Served, extents: BTreeSet<Sequence>, outcome: watch::Sender<Search>) {
    let started = Instant::now();
    let named = |path: &Vec<u8>| format!("/{name}{}", String::from_utf8_lossy(path));
    let found = match served {
        Served::Share(fs) => fs.affected_files(&extents, AFFECTED_FILES_MAX).await.ok().map(|found| Affected {
            files: found.paths.iter().map(named).collect(),
            volumes: Vec::new(),
            is_partial: found.is_partial,
        }),
        Served::Volume(volume) => volume
            .is_damaged(&extents)
            .await
            .ok()
            .map(|is_damaged| Affected { volumes: Vec::from_iter(is_damaged.then_some(name)), ..Affected::default() }),
    };
    let found = found.unwrap_or(Affected::UNKNOWN);
    let expires = Some(Instant::now() + SEARCH_LIFETIME_MIN.max(SEARCH_REST_FACTOR * started.elapsed()));
    outcome.send_replace(Search { extents, found, expires });
}
