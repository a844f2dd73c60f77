//! The control messages of vhost-user, whose numbers are in the machine's byte order.

use bytes::{Buf, BufMut, TryGetError};

pub const HEADER_BYTES: usize = 12;
/// The regions of one SET_MEM_TABLE, and so the file descriptors of any message.
pub const TABLE_REGIONS_MAX: usize = 8;
pub const CONFIG_BYTES_MAX: usize = 256;
/// The longest that we know is GET_CONFIG.
const PAYLOAD_BYTES_MAX: usize = 12 + CONFIG_BYTES_MAX;

const VERSION: u32 = 1;
const REPLY: u32 = 1 << 2;
const NEED_REPLY: u32 = 1 << 3;
const BACKEND_CONFIG_CHANGE: u32 = 2;

/// Device features that belong to the transport or to the ring.
pub mod feature {
    pub const LOG_ALL: u64 = 1 << 26;
    pub const INDIRECT_DESC: u64 = 1 << 28;
    pub const EVENT_IDX: u64 = 1 << 29;
    pub const PROTOCOL_FEATURES: u64 = 1 << 30;
    pub const VERSION_1: u64 = 1 << 32;
    pub const OFFERED: u64 = LOG_ALL | INDIRECT_DESC | EVENT_IDX | PROTOCOL_FEATURES | VERSION_1;
}

pub mod protocol {
    pub const MQ: u64 = 1 << 0;
    pub const LOG_SHMFD: u64 = 1 << 1;
    pub const REPLY_ACK: u64 = 1 << 3;
    pub const BACKEND_REQ: u64 = 1 << 5;
    pub const CONFIG: u64 = 1 << 9;
    pub const INFLIGHT_SHMFD: u64 = 1 << 12;
    pub const CONFIGURE_MEM_SLOTS: u64 = 1 << 15;
    pub const OFFERED: u64 = MQ | LOG_SHMFD | REPLY_ACK | BACKEND_REQ | CONFIG | INFLIGHT_SHMFD | CONFIGURE_MEM_SLOTS;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a message has the flags {0:#x}, so it is no request of vhost-user version 1")]
    Flags(u32),
    #[error("request {0} is not supported")]
    Unknown(u32),
    #[error("a message has the wrong length")]
    Length,
}

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        Self::Length
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    request: u32,
    pub needs_reply: bool,
    pub payload_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub guest_address: u64,
    pub bytes: u64,
    /// Where the front end has mapped it.
    pub user_address: u64,
    pub file_offset: u64,
}

/// A ring's three parts, by the front end's addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    pub descriptors: u64,
    pub used: u64,
    pub available: u64,
}

/// The file that records the requests in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inflight {
    pub bytes: u64,
    pub file_offset: u64,
    pub queues: u16,
    pub queue_size: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    GetFeatures,
    SetFeatures(u64),
    GetProtocolFeatures,
    SetProtocolFeatures(u64),
    GetQueueNum,
    GetMaxMemSlots,
    SetMemTable(Vec<Region>),
    AddMemReg(Region),
    RemMemReg(Region),
    SetLogBase {
        bytes: u64,
        file_offset: u64,
    },
    SetBackendReqFd,
    GetConfig {
        offset: u32,
        bytes: usize,
        flags: u32,
    },
    GetInflightFd(Inflight),
    SetInflightFd(Inflight),
    Vring(u32, Vring),
    /// SET_OWNER, RESET_OWNER, SET_LOG_FD and SET_CONFIG, whose only field would turn on a cache that we lack.
    Ignored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vring {
    SetNum(u32),
    /// With the guest address under which writes to the used ring are to be logged, if they are.
    SetAddr(Addresses, Option<u64>),
    SetBase(u16),
    GetBase,
    SetKick,
    SetCall {
        has_file: bool,
    },
    SetErr {
        has_file: bool,
    },
    SetEnable(bool),
}

impl Header {
    pub fn decode(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let (request, flags, size) = (bytes.try_get_u32_ne()?, bytes.try_get_u32_ne()?, bytes.try_get_u32_ne()?);
        if flags & !NEED_REPLY != VERSION {
            return Err(Malformed::Flags(flags));
        } else if size as usize > PAYLOAD_BYTES_MAX {
            return Err(Malformed::Length);
        }
        Ok(Self { request, needs_reply: flags & NEED_REPLY != 0, payload_bytes: size as usize })
    }

    pub fn reply(&self, payload: &[u8]) -> Vec<u8> {
        message(self.request, VERSION | REPLY, payload)
    }
}

/// For the back end's own channel. It asks for no reply.
pub fn config_change() -> Vec<u8> {
    message(BACKEND_CONFIG_CHANGE, VERSION, &[])
}

fn message(request: u32, flags: u32, payload: &[u8]) -> Vec<u8> {
    [&words([request, flags, payload.len() as u32]), payload].concat()
}

pub fn words<const COUNT: usize>(words: [u32; COUNT]) -> Vec<u8> {
    words.into_iter().flat_map(u32::to_ne_bytes).collect()
}

impl Request {
    /// Bytes beyond the known fields are padding, in which front ends differ.
    pub fn decode(header: &Header, mut payload: &[u8]) -> Result<Self, Malformed> {
        let payload = &mut payload;
        Ok(match header.request {
            1 => Self::GetFeatures,
            2 => Self::SetFeatures(payload.try_get_u64_ne()?),
            3 | 4 | 7 | 25 => Self::Ignored,
            5 => {
                let (count, _padding) = (payload.try_get_u32_ne()?, payload.try_get_u32_ne()?);
                Self::SetMemTable((0..count).map(|_| Region::decode(payload)).collect::<Result<_, _>>()?)
            }
            6 => Self::SetLogBase { bytes: payload.try_get_u64_ne()?, file_offset: payload.try_get_u64_ne()? },
            request @ (8..=11 | 18) => {
                let (index, number) = (payload.try_get_u32_ne()?, payload.try_get_u32_ne()?);
                let vring = match request {
                    8 => Vring::SetNum(number),
                    9 => Vring::decode_addresses(number, payload)?,
                    10 => Vring::SetBase(number as u16),
                    11 => Vring::GetBase,
                    _ => Vring::SetEnable(number != 0),
                };
                Self::Vring(index, vring)
            }
            request @ 12..=14 => {
                let word = payload.try_get_u64_ne()?;
                let has_file = word & 0x100 == 0;
                let vring = match request {
                    12 => Vring::SetKick,
                    13 => Vring::SetCall { has_file },
                    _ => Vring::SetErr { has_file },
                };
                Self::Vring(word as u32 & 0xff, vring)
            }
            15 => Self::GetProtocolFeatures,
            16 => Self::SetProtocolFeatures(payload.try_get_u64_ne()?),
            17 => Self::GetQueueNum,
            21 => Self::SetBackendReqFd,
            24 => {
                let (offset, bytes) = (payload.try_get_u32_ne()?, payload.try_get_u32_ne()? as usize);
                Self::GetConfig { offset, bytes, flags: payload.try_get_u32_ne()? }
            }
            31 => Self::GetInflightFd(Inflight::decode(payload)?),
            32 => Self::SetInflightFd(Inflight::decode(payload)?),
            36 => Self::GetMaxMemSlots,
            request @ (37 | 38) => {
                let (_padding, region) = (payload.try_get_u64_ne()?, Region::decode(payload)?);
                if request == 37 { Self::AddMemReg(region) } else { Self::RemMemReg(region) }
            }
            unknown => return Err(Malformed::Unknown(unknown)),
        })
    }

    /// Whether it has a reply of its own, in whose place no refusal can be sent.
    pub fn has_reply(&self) -> bool {
        matches!(self, Self::Vring(_, Vring::GetBase) | Self::GetInflightFd(_) | Self::SetLogBase { .. })
    }
}

impl Vring {
    fn decode_addresses(flags: u32, payload: &mut &[u8]) -> Result<Self, Malformed> {
        let [descriptors, used, available, log] = numbers(payload)?;
        Ok(Self::SetAddr(Addresses { descriptors, used, available }, (flags & 1 != 0).then_some(log)))
    }
}

impl Region {
    fn decode(payload: &mut &[u8]) -> Result<Self, Malformed> {
        let [guest_address, bytes, user_address, file_offset] = numbers(payload)?;
        Ok(Self { guest_address, bytes, user_address, file_offset })
    }
}

impl Inflight {
    fn decode(payload: &mut &[u8]) -> Result<Self, Malformed> {
        let [bytes, file_offset] = numbers(payload)?;
        Ok(Self { bytes, file_offset, queues: payload.try_get_u16_ne()?, queue_size: payload.try_get_u16_ne()? })
    }

    /// With the padding that C gives it, which QEMU insists on.
    pub fn encode(&self) -> Vec<u8> {
        let mut payload = [self.bytes, self.file_offset].map(u64::to_ne_bytes).concat();
        payload.put_u16_ne(self.queues);
        payload.put_u16_ne(self.queue_size);
        payload.put_u32_ne(0);
        payload
    }
}

fn numbers<const COUNT: usize>(payload: &mut &[u8]) -> Result<[u64; COUNT], Malformed> {
    let mut numbers = [0; COUNT];
    for number in &mut numbers {
        *number = payload.try_get_u64_ne()?;
    }
    Ok(numbers)
}
