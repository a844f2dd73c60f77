//! The status monitor, which only listens for clients that have rebooted. Locks outlive the server, so it tells nobody
//! of its own restarts.

use crate::nlm::Nlm;
use crate::transport::{Exchange, Unanswered};
use crate::wire::nsm::*;
use crate::wire::rpc::Procedure;

/// An odd number means that the host is up.
const STATE: u32 = 1;

pub async fn answer(exchange: &Exchange<'_>, locks: &Nlm) -> Result<(), Unanswered> {
    exchange.require_version(VERSION, VERSION)?;
    match exchange.call.procedure {
        // This is how the machine looks for its own statd, which would not be started if another answered.
        Null::NUMBER if exchange.link.peer.ip().is_loopback() => Err(Unanswered::NO_PROGRAM),
        Null::NUMBER => exchange.reply(&()),
        Stat::NUMBER => exchange.serve(|Stat { .. }| StatAnswer { has_failed: false, state: STATE }),
        Notify::NUMBER => {
            let Notify { host, state } = exchange.arguments().read()?;
            locks.free_host(exchange, &host, Some(state)).await;
            exchange.reply(&())
        }
        _ => Err(Unanswered::NO_PROCEDURE),
    }
}
