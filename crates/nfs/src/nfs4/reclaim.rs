//! Ending what a client had in its last term and has not reclaimed, also in shares that it does not come back to.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokio::time::sleep;
use weft_fs::Handle;

use super::Nfs4;
use super::clients::{Client, Standing};
use super::limits::{OWNERS_ASKED_AT_ONCE, RECLAIM_PAUSES_PER_LEASE, TICK};
use crate::reach::{Visitor, steps};

impl Nfs4 {
    /// Says whether that is news. Every owner that knows the client is told, also where it has reclaimed nothing:
    /// there its old delegations and locks would otherwise stand for a whole lease.
    pub(super) fn end_reclaim(self: &Arc<Self>, client: &Arc<Client>) -> bool {
        let mut inner = client.inner.lock();
        if std::mem::replace(&mut inner.has_reclaimed, true) {
            return false;
        }
        inner.ties.values().for_each(|tie| tie.wake.notify_one());
        let (nfs, client) = (self.clone(), client.clone());
        tokio::task::spawn_local(async move {
            let tell = async |root| {
                if nfs.reach.run(&Visitor::NODE, root, &steps::Knows { holder: client.holder.id }).await == Ok(true) {
                    let _ = nfs.tie(&Visitor::NODE, &client, root, false).await;
                }
            };
            stream::iter(nfs.roots_for(&client)).for_each_concurrent(OWNERS_ASKED_AT_ONCE, tell).await;
        });
        true
    }

    /// A 4.0 client cannot say that it has reclaimed all. But once it has a new id it knows that its old delegations
    /// count only if they are reclaimed. So while it pauses, those that others wait for end, and a late reclaim fails.
    pub(super) fn watch_reclaim(self: &Arc<Self>, client: Arc<Client>) {
        let (nfs, mut roots) = (Arc::downgrade(self), self.roots_for(&client));
        let pause = client.lease / RECLAIM_PAUSES_PER_LEASE;
        tokio::task::spawn_local(async move {
            while !roots.is_empty() {
                sleep(TICK.min(pause)).await;
                let (standing, reclaimed) = {
                    let inner = client.inner.lock();
                    (inner.standing, inner.reclaimed)
                };
                let Some(nfs) = nfs.upgrade().filter(|_| standing == Standing::Confirmed) else { return };
                if client.is_past_reclaiming() {
                    return;
                } else if client.born.elapsed() > reclaimed + pause {
                    let forfeit = async |root| {
                        let step = steps::Forfeit { holder: client.holder, age: client.born.elapsed() };
                        (nfs.reach.run(&Visitor::NODE, root, &step).await != Ok(false)).then_some(root)
                    };
                    let asked = stream::iter(roots).map(forfeit).buffer_unordered(OWNERS_ASKED_AT_ONCE);
                    roots = asked.filter_map(std::future::ready).collect().await;
                }
            }
        });
    }

    /// Of the shares and parts that admit it.
    fn roots_for(&self, client: &Client) -> Vec<Handle> {
        let shares = self.reach.shares.list_with_parts().into_iter();
        shares.filter(|share| share.settings.allows(client.who.peer.ip())).map(|share| share.root()).collect()
    }
}
