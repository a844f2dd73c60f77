//! How a command fails.

use weft_volume::reservation::{Attention, Denial};
use weft_volume::{Ending, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sense {
    pub key: u8,
    /// The additional sense code and its qualifier.
    pub code: u16,
    pub information: Option<u32>,
    /// The byte of the command that is at fault.
    pub field: Option<u8>,
}

pub enum Failure {
    Sense(Sense),
    Conflict,
    /// The volume holds it for the nexus until it is heeded.
    Attention(Attention),
    /// The connection must be closed without an answer.
    Ended(Ending),
    /// Likewise, for want of memory.
    Overdrawn,
}

const MEDIUM_ERROR: u8 = 0x3;
const ILLEGAL_REQUEST: u8 = 0x5;
const UNIT_ATTENTION: u8 = 0x6;
const DATA_PROTECT: u8 = 0x7;
const ABORTED_COMMAND: u8 = 0xb;
const MISCOMPARE: u8 = 0xe;

impl Sense {
    pub const NONE: Self = Self::new(0, 0);
    pub const UNRECOVERED_READ_ERROR: Self = Self::new(MEDIUM_ERROR, 0x1100);
    pub const INVALID_FIELD_IN_COMMAND_UNIT: Self = Self::new(ILLEGAL_REQUEST, 0x0e03);
    pub const PARAMETER_LIST_LENGTH: Self = Self::new(ILLEGAL_REQUEST, 0x1a00);
    pub const INVALID_OPERATION_CODE: Self = Self::new(ILLEGAL_REQUEST, 0x2000);
    pub const OUT_OF_RANGE: Self = Self::new(ILLEGAL_REQUEST, 0x2100);
    pub const INVALID_FIELD_IN_CDB: Self = Self::new(ILLEGAL_REQUEST, 0x2400);
    pub const NO_SUCH_UNIT: Self = Self::new(ILLEGAL_REQUEST, 0x2500);
    pub const INVALID_FIELD_IN_PARAMETERS: Self = Self::new(ILLEGAL_REQUEST, 0x2600);
    pub const INVALID_RELEASE: Self = Self::new(ILLEGAL_REQUEST, 0x2604);
    pub const SAVING_NOT_SUPPORTED: Self = Self::new(ILLEGAL_REQUEST, 0x3900);
    pub const NO_ROOM_TO_REGISTER: Self = Self::new(ILLEGAL_REQUEST, 0x5504);
    pub const RESET: Self = Self::new(UNIT_ATTENTION, 0x2900);
    pub const RESERVATIONS_PREEMPTED: Self = Self::new(UNIT_ATTENTION, 0x2a03);
    pub const RESERVATIONS_RELEASED: Self = Self::new(UNIT_ATTENTION, 0x2a04);
    pub const REGISTRATIONS_PREEMPTED: Self = Self::new(UNIT_ATTENTION, 0x2a05);
    pub const CAPACITY_CHANGED: Self = Self::new(UNIT_ATTENTION, 0x2a09);
    pub const SPACE_ALLOCATION_FAILED: Self = Self::new(DATA_PROTECT, 0x2707);
    /// The command was under way when another initiator preempted its own, or reset the unit.
    pub const CLEARED_BY_ANOTHER: Self = Self::new(ABORTED_COMMAND, 0x2f00);
    /// The standards call it a protocol service CRC error. The initiator tries again.
    pub const DATA_LOST: Self = Self::new(ABORTED_COMMAND, 0x4705);

    const fn new(key: u8, code: u16) -> Self {
        Self { key, code, information: None, field: None }
    }

    /// Where a command has service actions, this tells a wrong field from an action that is not supported.
    pub fn invalid_field(byte: u8) -> Self {
        Self { field: Some(byte), ..Self::INVALID_FIELD_IN_CDB }
    }

    /// `offset` counts in the data that the initiator sent.
    pub fn miscompare(offset: u32) -> Self {
        Self { information: Some(offset), ..Self::new(MISCOMPARE, 0x1d00) }
    }

    /// In the fixed format.
    pub fn encode(self) -> [u8; 18] {
        let mut bytes = [0; 18];
        (bytes[0], bytes[2], bytes[7]) = (if self.information.is_some() { 0xf0 } else { 0x70 }, self.key, 10);
        bytes[3..7].copy_from_slice(&self.information.unwrap_or(0).to_be_bytes());
        bytes[12..14].copy_from_slice(&self.code.to_be_bytes());
        (bytes[15], bytes[17]) = self.field.map_or((0, 0), |byte| (0xc0, byte));
        bytes
    }

    /// Only the header of the descriptor format, which is all that REQUEST SENSE ever has to tell.
    pub fn encode_as_descriptors(self) -> [u8; 8] {
        let [code, qualifier] = self.code.to_be_bytes();
        [0x72, self.key, code, qualifier, 0, 0, 0, 0]
    }
}

impl From<Sense> for Failure {
    fn from(sense: Sense) -> Self {
        Self::Sense(sense)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Sense(match error {
            Error::Ended(ending) => return Self::Ended(ending),
            Error::OutOfRange => Sense::OUT_OF_RANGE,
            Error::TooLarge => Sense::INVALID_FIELD_IN_CDB,
            Error::NoSpace => Sense::SPACE_ALLOCATION_FAILED,
            Error::Damaged(_) => Sense::UNRECOVERED_READ_ERROR,
            Error::Miscompare { offset } => Sense::miscompare(offset),
            Error::Denied(Denial::Conflict) => return Self::Conflict,
            Error::Denied(Denial::WrongRelease) => Sense::INVALID_RELEASE,
            Error::Denied(Denial::Incomplete) => Sense::INVALID_FIELD_IN_PARAMETERS,
            Error::Denied(Denial::Full) => Sense::NO_ROOM_TO_REGISTER,
            Error::Denied(Denial::Attention(attention)) => return Self::Attention(attention),
        })
    }
}

impl From<Attention> for Sense {
    fn from(attention: Attention) -> Self {
        match attention {
            Attention::Reset => Self::RESET,
            Attention::ReservationsPreempted => Self::RESERVATIONS_PREEMPTED,
            Attention::ReservationsReleased => Self::RESERVATIONS_RELEASED,
            Attention::RegistrationsPreempted => Self::REGISTRATIONS_PREEMPTED,
        }
    }
}
