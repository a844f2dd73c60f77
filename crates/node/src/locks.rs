//! Listing and freeing the locks of a share, whichever nodes own it and its parts.

use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_fs::{Fs, Holders, ListedLock, LockKind, Locker};

use crate::distributed::Call;
use crate::store::{Kind, StoreRecord};
use crate::{Error, Node, StoreName};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Locks {
    /// By address, then by inode.
    pub locks: Vec<LockInfo>,
    /// Some client has more than are listed.
    pub is_partial: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LockInfo {
    /// The id, which tells apart clients with one address.
    pub client: String,
    pub address: IpAddr,
    pub name: String,
    /// Otherwise it stays when its client dies.
    pub expires: bool,
    pub inode: u64,
    pub kind: LockKind,
    pub first_byte: u64,
    /// `None` if it reaches to the end, however the file grows.
    pub last_byte: Option<u64>,
}

/// A client's address or id.
#[derive(Clone, Copy)]
pub struct LockClient(Holders);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Question {
    List,
    Free(Holders),
}

#[derive(Default, Serialize, Deserialize)]
struct Answer {
    lockers: Vec<Locker>,
    freed: usize,
}

impl Record for Answer {
    const NAME: &'static str = "reply about locks";
    const VERSION: u8 = 1;
}

impl std::str::FromStr for LockClient {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let id = u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16);
        let bad = || Error::Invalid(format!("{text:?} is not a client; give an address or an id from weft lock list"));
        text.parse().ok().map(Holders::At).or(id.map(Holders::Id)).map(Self).ok_or_else(bad)
    }
}

impl std::fmt::Display for LockClient {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.0 {
            Holders::Id(id) => write!(formatter, "{id:016x}"),
            Holders::At(address) => address.fmt(formatter),
        }
    }
}

impl Question {
    /// Runs at the owner.
    pub async fn answer(self, fs: &Fs) -> Result<Vec<u8>, weft_fs::Error> {
        let answer = match self {
            Self::List => Answer { lockers: fs.lockers().await?, ..Answer::default() },
            Self::Free(holders) => Answer { freed: fs.free_locks(holders).await?, ..Answer::default() },
        };
        Ok(answer.encode())
    }
}

impl Node {
    pub async fn locks(self: &Arc<Self>, share: StoreName) -> Result<Locks, Error> {
        self.run(async move |node| {
            let Answer { lockers, .. } = node.ask_about_locks(&share, Question::List).await?;
            let mut locks = Vec::from_iter(lockers.iter().flat_map(|it| it.locks.iter().map(|lock| info(it, lock))));
            locks.sort_by_key(|lock| (lock.address, lock.inode, lock.first_byte));
            Ok(Locks { locks, is_partial: lockers.iter().any(|locker| locker.has_more) })
        })
        .await
    }

    /// Gives how many there were.
    pub async fn free_locks(self: &Arc<Self>, share: StoreName, client: LockClient) -> Result<usize, Error> {
        self.run(async move |node| match node.ask_about_locks(&share, Question::Free(client.0)).await?.freed {
            0 => Err(Error::NotFound(format!("{client} has no locks in {share}; see weft lock list {share}"))),
            freed => Ok(freed),
        })
        .await
    }

    /// Every part is asked, even if another fails.
    async fn ask_about_locks(&self, share: &StoreName, question: Question) -> Result<Answer, Error> {
        let record = self.find(Kind::Share, share).await?;
        let ask = async |StoreRecord { id: member, .. }| {
            let answer = self.catalogue.call_owner(member, Call::Locks { member, question }).await;
            let away = || Error::Failed(format!("an owner of {share} does not answer; see weft status, and try again"));
            let explain = |error| if matches!(error, weft_fs::Error::Unavailable(_)) { away() } else { error.into() };
            Ok::<_, Error>(Answer::decode(&answer.map_err(explain)?)?)
        };
        let mut all = Answer::default();
        for answer in join_all(record.parts().chain([record.clone()]).map(ask)).await {
            let Answer { lockers, freed } = answer?;
            all.lockers.extend(lockers);
            all.freed += freed;
        }
        Ok(all)
    }
}

fn info(locker: &Locker, &ListedLock { inode, kind, range }: &ListedLock) -> LockInfo {
    LockInfo {
        client: LockClient(Holders::Id(locker.id)).to_string(),
        address: locker.identity.address.to_canonical(),
        name: String::from_utf8_lossy(&locker.identity.name).into_owned(),
        expires: locker.has_lease,
        inode,
        kind,
        first_byte: range.first,
        last_byte: (range.last != u64::MAX).then_some(range.last),
    }
}
