//! What concerns a client machine as a whole: its boots, and the share reservations of DOS and Windows.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use weft_fs::{Error, Handle, Holder, Identity, Sharing, Tenure};
use xxhash_rust::xxh3::xxh3_64;

use super::client::Client;
use super::{Claim, Nlm, file, waiting};
use crate::limits::DISMISSALS_AT_ONCE;
use crate::reach::steps;
use crate::transport::Exchange;
use crate::wire::nlm::{Object, Reservation, Status};

/// A host is two holders, since a reservation does not say which boot it belongs to. Both words are stored in hashes.
pub const LOCKS: &str = "nlm";
const RESERVATIONS: &str = "nlm-share";

pub fn entry(client: &Client, host: &Object, holder: Holder, state: u32) -> steps::Enter {
    let who = Identity { address: client.peer.ip(), name: host.0.to_vec() };
    steps::Enter { holder, who, tenure: Tenure { boot: state.into(), lease: None }, resumes: false }
}

impl Nlm {
    /// Precedes a lock. A new state ends what the host had in this share, and in all if this node knew its old one.
    pub(super) async fn enter(
        self: &Arc<Self>,
        client: &Client,
        host: &Object,
        &Claim { holder, file, .. }: &Claim,
        state: u32,
    ) -> Result<(), Error> {
        self.require_some_right(client, file).await?;
        self.reach.run(&client.visitor(), file, &entry(client, host, holder, state)).await?;
        let mut states = self.states.lock();
        if states.get(holder.id).is_some_and(|old| old != state) {
            let (locks, client, host) = (self.clone(), client.clone(), waiting::detach(host));
            tokio::task::spawn_local(async move { locks.dismiss(&client, &host, &[LOCKS], Some(state)).await });
        }
        states.insert(holder.id, state);
        Ok(())
    }

    /// Ends all that the host of that name at the caller's address has, except for the locks of its present `state`.
    pub async fn free_host(&self, exchange: &Exchange<'_>, host: &Object, state: Option<u32>) {
        self.dismiss(&Client::of(exchange, true, &self.reach.limits), host, &[LOCKS, RESERVATIONS], state).await;
    }

    async fn dismiss(&self, client: &Client, host: &Object, kinds: &[&str], state: Option<u32>) {
        let shares =
            self.reach.shares.list_with_parts().into_iter().filter(|share| share.settings.allows(client.peer.ip()));
        let dismiss = async |root: Handle, name: String| {
            for kind in kinds {
                let step = steps::Dismiss { holder: client.holder(kind, host), spare: state.map(u64::from) };
                if let Err(error @ (Error::Unavailable(_) | Error::Io(_))) =
                    self.reach.run(&client.visitor(), root, &step).await
                {
                    return tracing::warn!("{} has rebooted, but keeps its locks in {name}: {error}", client.peer.ip());
                }
            }
        };
        stream::iter(shares).for_each_concurrent(DISMISSALS_AT_ONCE, |share| dismiss(share.root(), share.name)).await;
    }

    /// Makes a reservation, or ends it.
    pub(super) async fn reserve(&self, client: &Client, wanted: &Reservation, makes: bool) -> Result<Status, Error> {
        let (holder, file) = (client.holder(RESERVATIONS, &wanted.host), file(&wanted.file)?);
        let (visitor, ticket) = (client.visitor(), xxh3_64(&wanted.owner.0));
        if !makes {
            let step = steps::Close { holder, tickets: vec![ticket], lock_owners: Vec::new() };
            return match self.reach.run(&visitor, file, &step).await {
                Ok(()) | Err(Error::Expired) => Ok(Status::Granted),
                Err(error) => Err(error),
            };
        }
        self.require_some_right(client, file).await?;
        self.reach.run(&visitor, file, &entry(client, &wanted.host, holder, 0)).await?;
        let sharing = Sharing { access: wanted.access as u8, deny: wanted.deny as u8 };
        let step = steps::Open { holder, ticket, sharing, had: false, name: None, create: None };
        self.reach.run(&visitor, file, &step).await.map(|_| Status::Granted)
    }
}
