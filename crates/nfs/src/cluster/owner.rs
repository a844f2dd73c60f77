//! Running a call that another node has forwarded. It is never forwarded again.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use bytes::Bytes;
use tokio::time::sleep;
use weft_transport::Message;

use super::Cluster;
use crate::limits::{HOLD_POLL, OPENING_POLLS_MAX, REPLY_HEAD_BYTES};

use crate::transport::{Budget, Exchange, Link, Programs};
use crate::wire::Decoder;
use crate::wire::forward::{Envelope, Forwarded};

impl Cluster {
    /// The call's reply. `None` if it is fenced or its share is not served here; it then does nothing more.
    pub async fn run_forwarded(&self, request: Message, programs: &impl Programs, budget: &Budget) -> Option<Message> {
        let Some((forwarded, record)) = unpack(request) else {
            tracing::debug!("a forwarded call is malformed, or from a newer release");
            return None;
        };
        let link = Link::forwarded(forwarded.client);
        let exchange = Exchange::parse(&link, record).ok()?;
        self.note_generation(&forwarded);
        let bytes = exchange.record.len() + REPLY_HEAD_BYTES + programs.reply_bytes(&exchange);
        for _ in 0..OPENING_POLLS_MAX {
            let memory = budget.cover_forwarded(bytes).await;
            if self.complete_unless_fenced(&exchange, &forwarded, programs).await? {
                let (head, body) = link.take_output().into_parts();
                return Some(Message { head, body });
            }
            drop(memory);
            if self.routes.owner(forwarded.share).is_some() {
                break;
            }
            sleep(HOLD_POLL).await;
        }
        None
    }

    /// A read fences too: its client must not see a change appear that it had found not to have happened.
    fn note_generation(&self, &Forwarded { front, share, generation, .. }: &Forwarded) {
        if self.generations.read().get(&(front, share)) < Some(&generation) {
            let mut generations = self.generations.write();
            let newest = generations.entry((front, share)).or_default();
            *newest = generation.max(*newest);
        }
    }

    /// Whether the share was available. A change can wait here too, for memory or space, so each of its steps is checked.
    async fn complete_unless_fenced(
        &self,
        exchange: &Exchange<'_>,
        &Forwarded { front, share, epoch, generation, .. }: &Forwarded,
        programs: &impl Programs,
    ) -> Option<bool> {
        let (is_change, mut complete) = (crate::server::is_change(&exchange.call), pin!(exchange.complete(programs)));
        poll_fn(|context| {
            // Held through the step, so that a newer generation starts only after it.
            let generations;
            if is_change {
                let is_member = self.routes.session_of(front).is_some_and(|session| generation.session >= session);
                generations = self.generations.read();
                // Another owner may have served the share since an older epoch, and seen newer generations.
                if !is_member
                    || epoch < self.routes.epoch(share)
                    || generations.get(&(front, share)) > Some(&generation)
                {
                    return Poll::Ready(None);
                }
            }
            complete.as_mut().poll(context).map(|completed| Some(completed.is_ok()))
        })
        .await
    }
}

fn unpack(Message { head, mut body }: Message) -> Option<(Forwarded, Bytes)> {
    let mut input = Decoder::new(&head);
    let Envelope::First(forwarded) = input.read().ok()?;
    let mut carrier = body.pop().filter(|part| !part.is_empty()).unwrap_or(head.slice_ref(input.rest()));
    let record = carrier.split_off(carrier.len().checked_sub(forwarded.record_bytes as usize)?);
    Some((forwarded, record))
}
