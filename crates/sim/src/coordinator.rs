//! A coordinator in memory. A commit takes effect between two steps, so one in flight at a crash may have happened.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use weft_coordinator::{Answer, Coordinator, Entry, Error, Revision, Transaction};
use weft_coordinator::{TRANSACTION_BYTES_MAX, TRANSACTION_OPERATIONS_MAX};

use crate::SimWorld;

#[derive(Default)]
pub(crate) struct State {
    entries: BTreeMap<String, Entry>,
    pub revision: Revision,
    /// One in so many commits reports a failure, whether or not it happened.
    pub errors: Option<u64>,
}

#[derive(Clone)]
pub(crate) struct SimCoordinator {
    pub world: SimWorld,
    pub state: Arc<Mutex<State>>,
}

impl SimCoordinator {
    fn read<'a, T>(&'a self, look: impl FnOnce(&State) -> T + 'a) -> Answer<'a, T> {
        Box::pin(async move {
            self.world.step(()).await;
            Ok(look(&self.state.lock()))
        })
    }

    async fn step(&self, transaction: &Transaction) -> Result<(), Error> {
        self.world.step(&transaction.changes).await;
        let fails = self.state.lock().errors.is_some_and(|count| self.world.one_in(count));
        if fails { Err(Error::Unavailable("simulated timeout".into())) } else { Ok(()) }
    }
}

impl State {
    fn apply(&mut self, Transaction { expectations, changes }: &Transaction) -> Result<Revision, Error> {
        let bytes: usize = changes.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Vec::len)).sum();
        if expectations.len().max(changes.len()) > TRANSACTION_OPERATIONS_MAX || bytes > TRANSACTION_BYTES_MAX {
            return Err(Error::TooLarge);
        }
        if expectations.iter().any(|(key, revision)| self.entries.get(key).map(|entry| entry.revision) != *revision) {
            return Err(Error::Conflict);
        }
        self.revision += 1;
        for (key, value) in changes.clone() {
            match value {
                Some(value) => self.entries.insert(key.clone(), Entry { key, value, revision: self.revision }),
                None => self.entries.remove(&key),
            };
        }
        Ok(self.revision)
    }
}

impl Coordinator for SimCoordinator {
    fn get<'a>(&'a self, key: &'a str) -> Answer<'a, Option<Entry>> {
        self.read(move |state| state.entries.get(key).cloned())
    }

    fn list<'a>(&'a self, prefix: &'a str) -> Answer<'a, Vec<Entry>> {
        self.read(move |state| state.entries.values().filter(|entry| entry.key.starts_with(prefix)).cloned().collect())
    }

    fn commit(&self, transaction: Transaction) -> Answer<'_, Revision> {
        let coordinator = self.clone();
        self.world.detach(async move {
            coordinator.step(&transaction).await?;
            let revision = coordinator.state.lock().apply(&transaction);
            coordinator.step(&transaction).await.and(revision)
        })
    }

    fn revision(&self) -> Answer<'_, Revision> {
        self.read(|state| state.revision)
    }
}
