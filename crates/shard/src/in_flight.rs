//! Knowing when everything that was under way has ended.
//!
//! Whoever reads an extent holds a token from the moment it learns the address. Whoever appends holds one until the
//! index names what it wrote. So an extent may be dropped once the index does not name it and the older tokens are gone.

use std::sync::Arc;

use tokio::sync::oneshot;

#[derive(Clone)]
pub(crate) struct Token {
    _alive: Arc<oneshot::Sender<()>>,
}

pub(crate) struct InFlight {
    token: Token,
    ended: oneshot::Receiver<()>,
}

impl Default for InFlight {
    fn default() -> Self {
        let (alive, ended) = oneshot::channel();
        Self { token: Token { _alive: Arc::new(alive) }, ended }
    }
}

impl InFlight {
    pub fn token(&self) -> Token {
        self.token.clone()
    }

    /// Ends when the tokens given out since the last call are gone.
    pub fn drain(&mut self) -> impl Future<Output = ()> + use<> {
        let ended = std::mem::take(self).ended;
        async move { drop(ended.await) }
    }
}
