//! Text requests, and above all SendTargets: the volumes that the initiator may use, through every live node.

use bytes::Bytes;

use crate::limits::TEXT_BYTES_MAX;
use crate::names::portal_group;
use crate::session::{Fault, Session};
use crate::wire::{NO_TAG, Reject, TextRequest, TextResponse, text};
use crate::{Portal, target_name};

/// A session has one exchange at a time, so any tag but the reserved one will do.
const TRANSFER_TAG: u32 = 1;

/// A request and its answer, each of which may take several PDUs.
#[derive(Default)]
pub struct Exchange {
    /// Set while it goes on.
    task_tag: Option<u32>,
    asked: Vec<u8>,
    unsent: Bytes,
}

impl Session<'_> {
    pub fn exchange_text(&self, request: &TextRequest, data: &[u8]) -> Result<(), Fault> {
        let (&TextRequest { lun, task_tag, .. }, mut exchange) = (request, self.exchange.take());
        if request.transfer_tag == NO_TAG {
            exchange = Exchange { task_tag: Some(task_tag), ..Exchange::default() };
        }
        if exchange.task_tag != Some(task_tag) || exchange.asked.len() + data.len() > TEXT_BYTES_MAX {
            return Err(Fault::Slight(Reject::INVALID_FIELD));
        }
        exchange.asked.extend_from_slice(data);
        if !request.continues && exchange.unsent.is_empty() {
            exchange.unsent = self.answer_keys(&std::mem::take(&mut exchange.asked))?.into();
        }
        let part =
            exchange.unsent.split_to(exchange.unsent.len().min(self.link.parameters.get().segment_bytes as usize));
        let continues = !exchange.unsent.is_empty();
        let is_final = request.is_final && !request.continues && !continues;
        let (transfer_tag, numbers) = (if is_final { NO_TAG } else { TRANSFER_TAG }, self.numbers(true));
        self.link.send(TextResponse { is_final, continues, lun, task_tag, transfer_tag, numbers }, &[part]);
        if !is_final {
            self.exchange.replace(exchange);
        }
        Ok(())
    }

    fn answer_keys(&self, asked: &[u8]) -> Result<Vec<u8>, Fault> {
        let (mut answer, mut has_listed) = (Vec::new(), false);
        for (key, value) in text::parse(asked).ok_or(Fault::Slight(Reject::INVALID_FIELD))? {
            match key {
                "SendTargets" if !std::mem::replace(&mut has_listed, true) => self.list_targets(value, &mut answer),
                // The one key that may change after the login.
                "MaxRecvDataSegmentLength" if self.unit.is_some() => {
                    let mut parameters = self.link.parameters.get();
                    parameters.negotiate(key, value, &mut answer);
                    self.link.parameters.set(parameters);
                }
                _ => text::put(&mut answer, key, "Reject"),
            }
        }
        Ok(answer)
    }

    /// A normal session learns only of its own target.
    fn list_targets(&self, wanted: &str, answer: &mut Vec<u8>) {
        for listing in self.unit.map_or_else(|| self.server.visible(self.address), |it| vec![it.listing().clone()]) {
            let name = target_name(&listing.description());
            if wanted == "All" || name.eq_ignore_ascii_case(wanted) || (wanted.is_empty() && self.unit.is_some()) {
                text::put(answer, "TargetName", name);
                for Portal { port, address } in &self.portals {
                    text::put(answer, "TargetAddress", format_args!("{address},{}", portal_group(*port)));
                }
            }
        }
    }
}
