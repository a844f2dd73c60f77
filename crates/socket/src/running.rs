//! The requests that one task runs. Each is polled once in a reused box, and only those that must wait are parked.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

pub struct Running<F> {
    spare: Option<Pin<Box<F>>>,
    parked: FuturesUnordered<Pin<Box<F>>>,
}

impl<F> Default for Running<F> {
    fn default() -> Self {
        Self { spare: None, parked: FuturesUnordered::new() }
    }
}

impl<F: Future> Running<F> {
    /// `None` if it is parked. Then [`Self::next_finished`] must follow in this turn, which gives it its real waker.
    #[inline]
    pub fn start(&mut self, future: F) -> Option<F::Output> {
        let mut future = match self.spare.take() {
            Some(mut boxed) => {
                boxed.set(future);
                boxed
            }
            None => Box::pin(future),
        };
        match future.poll_unpin(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => {
                self.spare = Some(future);
                Some(output)
            }
            Poll::Pending => {
                self.parked.push(future);
                None
            }
        }
    }

    /// Polls the parked requests that are new or were woken, until one finishes.
    #[inline]
    pub fn next_finished(&mut self, context: &mut Context) -> Option<F::Output> {
        if let Poll::Ready(output) = self.parked.poll_next_unpin(context) { output } else { None }
    }

    pub fn parked(&self) -> usize {
        self.parked.len()
    }

    pub fn is_empty(&self) -> bool {
        self.parked.is_empty()
    }

    /// So that a connection holds no memory for requests between its turns.
    pub(crate) fn free_spare(&mut self) {
        self.spare = None;
    }
}
