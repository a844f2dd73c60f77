//! One volume's part of the budget, so that requests which wait for its rate limit or its owner starve no other.
//!
//! A share may grow only while it stays smaller than what the budget can still spare, so each leaves room for the next.
//! Beyond that, its connections take turns to run one request.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::Notify;

use crate::line::Line;

#[derive(Default)]
pub struct Share {
    used_bytes: AtomicUsize,
    pub(crate) line: Line,
    /// Held by the first in the line.
    first: tokio::sync::Mutex<()>,
    freed: Notify,
}

/// What one holder counts for in a share, until this is dropped.
pub struct Portion<'a> {
    pub(crate) share: &'a Share,
    bytes: usize,
}

impl<'a> Portion<'a> {
    pub(crate) fn new(share: &'a Share) -> Self {
        Self { share, bytes: 0 }
    }

    /// Becomes `bytes`, if nobody waits and the share then has at most `share_bytes_max`. One that is `essential` may
    /// go beyond that while it is alone.
    pub(crate) fn try_grow(&mut self, bytes: usize, share_bytes_max: usize, essential: bool) -> bool {
        self.share.line.wanted_bytes() == 0 && self.resize(bytes, share_bytes_max, essential)
    }

    /// It counts for nothing meanwhile, or two could wait for each other.
    pub(crate) async fn grow(&mut self, bytes: usize, share_bytes_max: impl Fn() -> usize, newcomer: bool) {
        self.shrink(0);
        let share = self.share;
        let _place = share.line.join(bytes, newcomer).await;
        let _first = share.first.lock().await;
        while !self.resize(bytes, share_bytes_max(), true) {
            share.freed.notified().await;
        }
    }

    pub(crate) fn shrink(&mut self, bytes_max: usize) {
        if self.bytes > bytes_max {
            self.share.used_bytes.fetch_sub(std::mem::replace(&mut self.bytes, bytes_max) - bytes_max, SeqCst);
            if self.share.line.wanted_bytes() > 0 {
                self.share.freed.notify_one();
            }
        }
    }

    fn resize(&mut self, bytes: usize, share_bytes_max: usize, essential: bool) -> bool {
        let resized = |used: usize| {
            let others = used - self.bytes;
            (others + bytes <= share_bytes_max || (essential && others == 0)).then_some(others + bytes)
        };
        self.share.used_bytes.fetch_update(SeqCst, SeqCst, resized).map(|_| self.bytes = bytes).is_ok()
    }
}

impl Drop for Portion<'_> {
    fn drop(&mut self) {
        self.shrink(0);
    }
}
