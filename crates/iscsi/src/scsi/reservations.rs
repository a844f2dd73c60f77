//! The formats of PERSISTENT RESERVE IN and OUT. What they do is the volume's matter.

use bytes::BufMut;
use weft_volume::REGISTRANTS_MAX;
use weft_volume::reservation::{Action, Change, Kind, Registrant, Reservations, Sharing};

use super::{Sense, counted, number, terminated};
use crate::names;

/// Of the list of PERSISTENT RESERVE OUT.
pub const PARAMETER_BYTES: u32 = 24;
/// With the longest names.
pub const FULL_STATUS_BYTES_MAX: u32 = 8 + 272 * REGISTRANTS_MAX as u32;

/// A registration is only for the path that it comes by, so it names neither more initiators nor all target ports.
const MORE_INITIATORS: u8 = 0x08;
const ALL_TARGET_PORTS: u8 = 0x04;
/// RESERVE and RELEASE beside them as SPC-4 has it, persistence through a loss of power, which is always on, more
/// commands under a write exclusive reservation, and all six types.
const CAPABILITIES: [u8; 8] = [0, 8, 0x11, 0xb1, 0xea, 0x01, 0, 0];
/// An iSCSI name with an ISID.
const INITIATOR_PORT: u8 = 0x45;

const KINDS: [(u8, Kind); 6] = [
    (1, Kind { forbids_reads: false, sharing: Sharing::HolderOnly }),
    (3, Kind { forbids_reads: true, sharing: Sharing::HolderOnly }),
    (5, Kind { forbids_reads: false, sharing: Sharing::RegistrantsOnly }),
    (6, Kind { forbids_reads: true, sharing: Sharing::RegistrantsOnly }),
    (7, Kind { forbids_reads: false, sharing: Sharing::AllRegistrants }),
    (8, Kind { forbids_reads: true, sharing: Sharing::AllRegistrants }),
];

#[derive(Clone, Copy, Debug)]
pub enum Service {
    Register {
        ignores_key: bool,
    },
    /// It takes the victim from the list. The victim's session fails its commands when it meets the attention.
    Preempt(Option<Kind>),
    Change(Change),
}

impl Service {
    pub fn parse(cdb: &[u8; 16]) -> Result<Self, Sense> {
        let kind = KINDS.iter().find(|(code, _)| *code == cdb[2]).map(|(_, kind)| *kind);
        let named = kind.ok_or(Sense::invalid_field(2));
        match cdb[1] {
            _ if number(&cdb[5..9]) != PARAMETER_BYTES.into() => Err(Sense::PARAMETER_LIST_LENGTH),
            1 => named.map(Change::Reserve).map(Self::Change),
            2 => named.map(Change::Release).map(Self::Change),
            3 => Ok(Self::Change(Change::Clear)),
            4 | 5 => Ok(Self::Preempt(kind)),
            action => Ok(Self::Register { ignores_key: action == 6 }),
        }
    }

    pub fn action(self, list: &[u8]) -> Result<Action, Sense> {
        let (key, other_key, flags) = (number(&list[..8]), number(&list[8..16]), list[20]);
        match self {
            _ if flags & MORE_INITIATORS != 0 => Err(Sense::INVALID_FIELD_IN_PARAMETERS),
            Self::Register { .. } if flags & ALL_TARGET_PORTS != 0 => Err(Sense::INVALID_FIELD_IN_PARAMETERS),
            Self::Register { ignores_key } => {
                Ok(Action::Register { key: (!ignores_key).then_some(key), new_key: other_key })
            }
            Self::Preempt(kind) => Ok(Action::Persistent { key, change: Change::Preempt { victim: other_key, kind } }),
            Self::Change(change) => Ok(Action::Persistent { key, change }),
        }
    }
}

pub fn report(cdb: &[u8; 16], state: &Reservations) -> Vec<u8> {
    let code = KINDS.iter().find(|(_, kind)| Some(*kind) == state.kind()).map_or(0, |(code, _)| *code);
    let mut body = Vec::new();
    match cdb[1] {
        0 => state.registrants().iter().for_each(|registrant| body.put_u64(registrant.key)),
        1 => {
            if let Some((kind, holder)) = state.kind().zip(state.registrants().iter().find(|it| it.is_holder)) {
                body.put_u64(if kind.sharing == Sharing::AllRegistrants { 0 } else { holder.key });
                body.extend([0, 0, 0, 0, 0, code, 0, 0]);
            }
        }
        2 => return CAPABILITIES.into(),
        _ => state.registrants().iter().for_each(|registrant| describe(registrant, code, &mut body)),
    }
    [&state.generation().to_be_bytes(), &counted(&[], &body)[..]].concat()
}

fn describe(Registrant { nexus, key, is_holder }: &Registrant, code: u8, body: &mut Vec<u8>) {
    let (initiator, target_port) = names::ports(nexus);
    let name = terminated(initiator);
    body.put_u64(*key);
    body.extend([0, 0, 0, 0, u8::from(*is_holder), if *is_holder { code } else { 0 }, 0, 0, 0, 0]);
    body.put_u16(target_port);
    body.extend(counted(&[], &[&[INITIATOR_PORT, 0][..], &(name.len() as u16).to_be_bytes(), &name].concat()));
}
