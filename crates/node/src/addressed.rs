//! A request for one node. It names that node, since a peer address may have passed to another.

use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_fabric::NodeId;
use weft_transport::Message;

use crate::Error;

#[derive(Serialize, Deserialize)]
struct Addressed<R> {
    to: NodeId,
    request: R,
}

impl<R: Record> Record for Addressed<R> {
    const NAME: &'static str = R::NAME;
    const VERSION: u8 = R::VERSION;
}

pub fn message(to: NodeId, request: impl Record) -> Message {
    Message { head: Addressed { to, request }.encode().into(), body: Vec::new() }
}

/// Fails unless the message is for `this` node.
pub fn request<R: Record>(message: &Message, this: NodeId) -> Result<R, Error> {
    let Addressed { to, request } = Addressed::decode(&message.head)?;
    (to == this).then_some(request).ok_or_else(|| Error::Failed("another node has taken its address".into()))
}
