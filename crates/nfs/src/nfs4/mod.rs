//! NFS version 4.
//!
//! A client's record, sessions and stateids live in the memory of the node that it talks to. What they stand for lives
//! with each share's owner, which keeps it through restarts. So a client whose node has forgotten it can reclaim at
//! once, and nobody else has to wait for that.

mod attributes;
mod callback;
mod clients;
mod compound;
mod data;
mod delegations;
mod fault;
mod identity;
mod limits;
mod listing;
mod locks;
mod names;
mod opens;
mod reclaim;
mod referrals;
mod results;
mod sequenced;
mod sessions;
mod settable;
mod state;
mod tie;
mod xattrs;

use std::sync::Arc;

use weft_fs::{Handle, XATTR_BYTES_MAX};

use crate::limits::{LISTING_BYTES_MAX, RECORD_BYTES_MAX, SMALL_BYTES, TRANSFER_BYTES_MAX};
use crate::reach::Reach;
use crate::transport::{Exchange, Unanswered};
use crate::wire::nfs4::{COMPOUND, CompoundHead, Operation, attribute};
use clients::Clients;
use compound::Compound;
use limits::{ACL_BYTES_MAX, OPERATIONS_MAX};

/// The directory that holds the shares. No file has the number 0.
const PSEUDO_ROOT: Handle = Handle { share: 0, top: 0, snapshot: 0, inode: 0 };

pub struct Nfs4 {
    reach: Arc<Reach>,
    identity: u64,
    clients: Clients,
}

/// A large call gets no memory for its reply, and its reads are cut short instead.
pub fn reply_bytes(exchange: &Exchange) -> usize {
    let mut input = exchange.arguments();
    let (Ok(head), true) = (input.read::<CompoundHead>(), exchange.record.len() <= SMALL_BYTES) else { return 0 };
    let operations = (0..head.operations.min(OPERATIONS_MAX)).map_while(|_| input.read().ok());
    let bytes = operations.map(|operation| match operation {
        Operation::Read(read) => TRANSFER_BYTES_MAX.min(read.count as usize),
        Operation::ReadDir(read) => LISTING_BYTES_MAX.min(read.count as usize),
        Operation::ReadLink => weft_fs::SYMLINK_BYTES_MAX,
        Operation::GetXattr(_) | Operation::ListXattrs(_) => 2 * XATTR_BYTES_MAX,
        Operation::GetAttr(wanted) if wanted.has(attribute::ACL) => ACL_BYTES_MAX,
        _ => 0,
    });
    bytes.sum::<usize>().min(RECORD_BYTES_MAX)
}

impl Nfs4 {
    pub fn new(reach: Arc<Reach>, identity: u64) -> Arc<Self> {
        Arc::new(Self { clients: Clients::new(&reach.limits), reach, identity })
    }

    pub fn forget_clients_at(&self, address: std::net::IpAddr) {
        self.clients.forget_at(address);
    }

    pub async fn answer(self: &Arc<Self>, exchange: &Exchange<'_>) -> Result<(), Unanswered> {
        match exchange.call.procedure {
            0 => exchange.reply(&()),
            COMPOUND => {
                let mut input = exchange.arguments();
                let head = input.read()?;
                Compound::new(self, exchange, &head).run(&head, input).await
            }
            _ => Err(Unanswered::NO_PROCEDURE),
        }
    }
}
