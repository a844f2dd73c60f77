//! The negotiation of a session's operational keys (RFC 7143, section 13). The target only answers.

use std::ops::RangeInclusive;

use crate::limits::{FIRST_BURST_BYTES_MAX, LOGIN_SEGMENT_BYTES_MAX, TRANSFER_BYTES_MAX};
use crate::wire::{Digests, text};

const LENGTHS: RangeInclusive<u32> = 512..=(1 << 24) - 1;
const COUNTS: RangeInclusive<u32> = 1..=65535;
const SECONDS: RangeInclusive<u32> = 0..=3600;

#[derive(Clone, Copy, Debug)]
pub struct Parameters {
    pub digests: Digests,
    /// Of the data in one PDU to the initiator.
    pub segment_bytes: u32,
    pub burst_bytes: u32,
    pub first_burst_bytes: u32,
    pub has_immediate_data: bool,
    pub has_unsolicited_data: bool,
}

/// What holds for a key that is not named.
impl Default for Parameters {
    fn default() -> Self {
        Self {
            digests: Digests::default(),
            segment_bytes: LOGIN_SEGMENT_BYTES_MAX,
            burst_bytes: 256 << 10,
            first_burst_bytes: 64 << 10,
            has_immediate_data: true,
            has_unsolicited_data: false,
        }
    }
}

impl Parameters {
    /// Takes what it can of an offer, and adds the result to `answer`.
    pub fn negotiate(&mut self, key: &str, offer: &str, answer: &mut Vec<u8>) {
        let number = |range: RangeInclusive<u32>| text::number(offer).filter(|number| range.contains(number));
        let least = |range, ours: u32| number(range).map(|number| number.min(ours));
        let flag = ["No", "Yes"].iter().position(|word| *word == offer).map(|index| index == 1);
        let first_of = |known: &[&str]| offer.split(',').find(|value| known.contains(value));
        let digest = |is_used: &mut bool| first_of(&["None", "CRC32C"]).inspect(|&it| *is_used = it != "None");
        let result = match key {
            "InitiatorName" | "InitiatorAlias" | "SessionType" | "TargetName" => return,
            "MaxRecvDataSegmentLength" => match number(LENGTHS) {
                Some(bytes) => return self.segment_bytes = bytes,
                None => None,
            },
            "HeaderDigest" => show(digest(&mut self.digests.header)),
            "DataDigest" => show(digest(&mut self.digests.data)),
            "MaxBurstLength" => show(least(LENGTHS, TRANSFER_BYTES_MAX).inspect(|&bytes| self.burst_bytes = bytes)),
            "FirstBurstLength" => {
                let bytes = least(LENGTHS, FIRST_BURST_BYTES_MAX.min(self.burst_bytes));
                show(bytes.inspect(|&bytes| self.first_burst_bytes = bytes))
            }
            "ImmediateData" => show(flag.inspect(|&flag| self.has_immediate_data = flag).and(Some(offer))),
            "InitialR2T" => show(flag.inspect(|&flag| self.has_unsolicited_data = !flag).and(Some(offer))),
            "DataPDUInOrder" | "DataSequenceInOrder" => show(flag.and(Some("Yes"))),
            "IFMarker" | "OFMarker" => show(flag.and(Some("No"))),
            "IFMarkInt" | "OFMarkInt" => None,
            "MaxConnections" | "MaxOutstandingR2T" => show(least(COUNTS, 1)),
            "ErrorRecoveryLevel" => show(least(0..=2, 0)),
            "DefaultTime2Wait" => show(number(SECONDS)),
            "DefaultTime2Retain" => show(least(SECONDS, 0)),
            "iSCSIProtocolLevel" => show(least(0..=31, 1)),
            "TaskReporting" => show(first_of(&["RFC3720"])),
            _ => show(Some("NotUnderstood")),
        };
        text::put(answer, key, result.as_deref().unwrap_or("Reject"));
    }
}

fn show(result: Option<impl ToString>) -> Option<String> {
    result.as_ref().map(ToString::to_string)
}
