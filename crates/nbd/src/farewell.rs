//! Whether a client still wants its changes, which must not land once it has gone on through another connection.
//!
//! A client may send DISC and close its side at once, and is then owed its answers. Over TCP that looks like a client
//! that has given up. So its changes wait until the DISC has been read, and go on only if it has just arrived.

use std::io;
use std::sync::Arc;

use tokio::sync::SetOnce;
use tokio::time::timeout;
use weft_socket::{Closed, Socket};

use crate::limits::FAREWELL_PATIENCE;

pub struct Farewell {
    is_open: Box<dyn Fn() -> bool + Send + Sync>,
    has_just_sent: Box<dyn Fn() -> bool + Send + Sync>,
    heard: SetOnce<()>,
}

impl Farewell {
    pub fn new(socket: &mut Socket) -> io::Result<Arc<Self>> {
        let (is_open, has_just_sent) = (socket.is_connected()?, socket.has_sent_within(FAREWELL_PATIENCE)?);
        Ok(Arc::new(Self { is_open, has_just_sent, heard: SetOnce::new() }))
    }

    pub fn hear(&self) {
        let _ = self.heard.set(());
    }

    pub fn is_connected(&self) -> bool {
        (self.is_open)() || (self.heard.initialized() && (self.has_just_sent)())
    }

    /// For a client that has closed its side. A connection that ends without a DISC drops this.
    pub async fn wait(&self) -> Result<(), Closed> {
        timeout(FAREWELL_PATIENCE, self.heard.wait()).await.map(drop).map_err(|_| Closed::Abandoned)
    }
}
