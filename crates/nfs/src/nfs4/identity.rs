//! The operations with which a client introduces itself, says that it has reclaimed, and leaves.

use std::sync::Arc;

use bytes::Bytes;

use super::callback::Dialback;
use super::clients::{Client, Introduction, Standing, is_reserved};
use super::compound::Compound;
use super::fault::{Fault, Outcome, require};
use crate::wire::nfs4::*;
use crate::wire::rpc::Credentials;
use crate::wire::{Opaque, portmap};

impl Compound<'_> {
    pub fn user(&self) -> Option<u32> {
        if let Credentials::System(user) = &self.exchange.call.credentials { Some(user.uid) } else { None }
    }

    /// A host that no share admits gets no memory.
    fn introduce(&self, name: &Name, verifier: Verifier) -> Outcome<Introduction> {
        let (peer, local) = (self.exchange.link.peer, self.exchange.link.local.ip());
        if !self.nfs.reach.shares.list_known().iter().any(|share| share.settings.allows(peer.ip())) {
            self.nfs.reach.log_stranger(peer);
            return Err(Status::Access.into());
        }
        self.nfs.keep_sweeping();
        Ok(Introduction {
            name: name.0.clone(),
            verifier,
            user: self.user(),
            peer,
            local,
            has_sessions: self.minor > 0,
        })
    }

    /// An id is no secret, so it is taken only from the host, and the kind of port, that it was given to.
    pub fn is_from(&self, client: &Client) -> bool {
        let (peer, who) = (self.exchange.link.peer, &client.who);
        (peer.ip(), is_reserved(peer), self.minor > 0) == (who.peer.ip(), is_reserved(who.peer), who.has_sessions)
    }

    /// The session's, or in 4.0 the one with that id. Using it renews its lease.
    pub fn client(&self, id: u64) -> Outcome<Arc<Client>> {
        if let Some(turn) = &self.turn {
            return Ok(turn.client.clone());
        }
        let is_usable =
            |client: &Arc<Client>| self.is_from(client) && client.inner.lock().standing == Standing::Confirmed;
        match self.nfs.clients.find(id) {
            Some(client) if is_usable(&client) => {
                client.hear();
                Ok(client)
            }
            None if self.nfs.clients.is_own(id) => Err(Status::Expired.into()),
            _ => Err(Status::StaleClientId.into()),
        }
    }

    pub async fn renew(&mut self, id: u64) -> Outcome {
        let client = self.client(id)?;
        let ties: Vec<_> = client.inner.lock().ties.values().cloned().collect();
        for tie in ties {
            self.nfs.require_lease(&client, &tie).await?;
        }
        let mut inner = client.inner.lock();
        require(!std::mem::take(&mut inner.states.has_untold_revocation), Status::CallbackPathDown)?;
        require(inner.is_reachable() || inner.states.delegations == 0, Status::CallbackPathDown)
    }

    pub fn set_client_id(&mut self, set: &SetClientId) -> Outcome {
        let (who, clients) = (self.introduce(&set.name, set.verifier)?, &self.nfs.clients);
        let offered = Arc::new(Dialback::new(set, &who));
        let registry = &mut *clients.registry.write();
        let client = match registry.confirmed.get(&who.holder_id()).cloned() {
            Some(other) if other.who.user != who.user && other.is_active() => {
                let netid = Bytes::from(if who.peer.is_ipv4() { "tcp" } else { "tcp6" });
                self.out.add(&NetAddress { netid, address: portmap::universal_address(other.who.peer).0 });
                return Err(Fault::Explained(Status::ClientIdInUse));
            }
            Some(same) if (same.who.user, same.who.verifier) == (who.user, who.verifier) => {
                if let Some(other) = registry.unconfirmed.get(&same.holder.id).cloned() {
                    registry.remove(&other, Standing::Dismissed);
                }
                same
            }
            _ => clients.add(registry, who)?,
        };
        self.out.add(&ClientIdOk { client: client.id(), confirmation: offered.confirmation });
        client.inner.lock().offered = Some(offered);
        Ok(())
    }

    pub async fn confirm_client_id(&mut self, confirm: &ClientIdOk) -> Outcome {
        let replaced = {
            let registry = &mut *self.nfs.clients.registry.write();
            let client = registry.by_id.get(&confirm.client).cloned().ok_or(Status::StaleClientId)?;
            require(client.who.user == self.user(), Status::ClientIdInUse)?;
            let mut inner = client.inner.lock();
            let Some(dialback) = inner.offered.take_if(|offered| offered.confirmation == confirm.confirmation) else {
                let is_retry = inner.dialback.as_ref().is_some_and(|last| last.confirmation == confirm.confirmation);
                return require(is_retry, Status::StaleClientId);
            };
            dialback.probe();
            inner.dialback = Some(dialback);
            let is_new = inner.standing == Standing::Unconfirmed;
            drop(inner);
            client.hear();
            if !is_new {
                return Ok(());
            }
            self.nfs.watch_reclaim(client.clone());
            registry.confirm(&client)
        };
        self.nfs.dismiss(replaced.as_deref()).await;
        Ok(())
    }

    pub fn exchange_id(&mut self, exchange: &ExchangeId) -> Outcome {
        let known = if self.minor < 2 { EXCHANGE_FLAGS } else { EXCHANGE_FLAGS | EXCHANGE_FENCES };
        require(exchange.flags & !known == 0, Status::Inval)?;
        match exchange.protection {
            Protection::None => {}
            // It needs Kerberos.
            Protection::MachineCredentials(_) => return Err(Status::Inval.into()),
            Protection::Secret(_) => return Err(Status::EncryptionUnsupported.into()),
        }
        let (who, clients) = (self.introduce(&exchange.name, exchange.verifier)?, &self.nfs.clients);
        // Clients take two addresses for one server only if this is the same. A floating address takes its name along.
        let server = Opaque(Bytes::from(format!("weft {:016x} {}", self.nfs.identity, who.local)));
        let (registry, updates) = (&mut *clients.registry.write(), exchange.flags & EXCHANGE_UPDATES != 0);
        let client = match registry.confirmed.get(&who.holder_id()).cloned() {
            Some(same) if (same.who.user, same.who.verifier) == (who.user, who.verifier) => same,
            Some(other) if updates && other.who.user != who.user => return Err(Status::Perm.into()),
            Some(_) if updates => return Err(Status::NotSame.into()),
            None if updates => return Err(Status::NoEnt.into()),
            Some(other) if other.who.user != who.user => {
                require(!other.is_active(), Status::ClientIdInUse)?;
                registry.remove(&other, Standing::Dismissed);
                clients.add(registry, who)?
            }
            _ => clients.add(registry, who)?,
        };
        let inner = client.inner.lock();
        let confirmed = if inner.standing == Standing::Confirmed { EXCHANGE_IS_CONFIRMED } else { 0 };
        self.out.add(&ExchangeIdOk {
            client: client.id(),
            sequence: inner.sequence.wrapping_add(1),
            flags: EXCHANGE_WITHOUT_PNFS | EXCHANGE_SUPPORTS_REFERRALS | confirmed,
            protection: Protection::None,
            server_minor: 0,
            server_major: server.clone(),
            scope: server,
            software: None,
        });
        Ok(())
    }

    pub async fn destroy_client_id(&mut self, id: u64) -> Outcome {
        let client = self.nfs.clients.find(id).filter(|client| self.is_from(client)).ok_or(Status::StaleClientId)?;
        let is_idle = {
            let inner = client.inner.lock();
            inner.sessions.is_empty() && inner.states.is_empty()
        };
        require(is_idle, Status::ClientIdBusy)?;
        self.nfs.clients.registry.write().remove(&client, Standing::Dismissed);
        self.nfs.dismiss(Some(&client)).await;
        Ok(())
    }

    pub async fn reclaim_complete(&mut self, of_one_file_system: bool) -> Outcome {
        if of_one_file_system {
            return self.handle().map(drop);
        }
        require(self.nfs.end_reclaim(&self.client(0)?), Status::CompleteAlready)
    }
}
