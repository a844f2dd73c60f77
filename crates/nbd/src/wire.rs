//! The messages of NBD, each declared once for client and server, under the specification's names.
//!
//! Decoding takes bytes from the front of its input. It gives `None` if they are too few or the magic is wrong, and
//! never allocates from a length that the peer sent.

use bytes::BufMut;

/// Big-endian numbers after any magic ones.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident [$($magic:expr => $kind:ty),*] { $($field:ident: $type:ty),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name {
            $(pub $field: $type),*
        }

        impl $name {
            pub const BYTES: usize = 0 $(+ size_of::<$kind>())* $(+ size_of::<$type>())*;

            pub fn encode(&self) -> [u8; Self::BYTES] {
                let mut bytes = [0; Self::BYTES];
                let mut rest = &mut bytes[..];
                $(rest.put_slice(&<$kind>::to_be_bytes($magic));)*
                $(rest.put_slice(&self.$field.to_be_bytes());)*
                bytes
            }

            pub fn decode(input: &mut &[u8]) -> Option<Self> {
                $((<$kind>::from_be_bytes(take(input)?) == $magic).then_some(())?;)*
                Some(Self { $($field: <$type>::from_be_bytes(take(input)?)),* })
            }
        }
    )*};
}

/// A module of constants for each field.
macro_rules! values {
    ($($(#[$doc:meta])* $module:ident: $type:ty { $($name:ident = $value:expr),* })*) => {$(
        $(#[$doc])*
        pub mod $module {
            $(pub const $name: $type = $value;)*
        }
    )*};
}

const NBDMAGIC: u64 = u64::from_be_bytes(*b"NBDMAGIC");
const IHAVEOPT: u64 = u64::from_be_bytes(*b"IHAVEOPT");
/// The one metadata context that is served.
pub const BASE_ALLOCATION: &[u8] = b"base:allocation";
/// What follows the answer to EXPORT_NAME, unless the client has asked for `NO_ZEROES`.
pub const EXPORT_PADDING: [u8; 124] = [0; _];

messages! {
    Greeting [NBDMAGIC => u64, IHAVEOPT => u64] { flags: u16 }
    ClientFlags [] { flags: u32 }
    /// `length` bytes of data follow.
    OptionRequest [IHAVEOPT => u64] { option: u32, length: u32 }
    /// `length` bytes of data follow.
    OptionReply [0x0003_e889_0455_65a9 => u64] { option: u32, kind: u32, length: u32 }
    /// The answer to EXPORT_NAME, and what follows [`info::EXPORT`].
    Export [] { size: u64, flags: u16 }
    /// What follows [`info::BLOCK_SIZE`].
    BlockSizes [] { minimum: u32, preferred: u32, maximum: u32 }
    /// `length` bytes follow a write.
    Request [0x2560_9513 => u32] { flags: u16, command: u16, cookie: u64, offset: u64, length: u32 }
    /// The data follows if it answers a read and `error` is zero.
    SimpleReply [0x6744_6698 => u32] { error: u32, cookie: u64 }
    /// A part of a structured reply. `length` bytes follow.
    Chunk [0x668e_33ef => u32] { flags: u16, kind: u16, cookie: u64, length: u32 }
    /// Begins a [`chunk::OFFSET_DATA`].
    DataHead [] { offset: u64 }
    /// Begins a [`chunk::ERROR`]. `length` bytes of text follow.
    ErrorHead [] { error: u32, length: u16 }
    /// Begins a [`chunk::BLOCK_STATUS`], where extents follow, and an [`option_reply::META_CONTEXT`], where a name does.
    Context [] { id: u32 }
    Extent [] { length: u32, state: u32 }
}

values! {
    /// Of [`Greeting`], and widened of [`ClientFlags`].
    handshake_flag: u16 { FIXED_NEWSTYLE = 1, NO_ZEROES = 1 << 1 }
    option: u32 {
        EXPORT_NAME = 1, ABORT = 2, LIST = 3, STARTTLS = 5, INFO = 6, GO = 7, STRUCTURED_REPLY = 8,
        LIST_META_CONTEXT = 9, SET_META_CONTEXT = 10
    }
    /// Every error has the bit `ERR`, and a text as its data.
    option_reply: u32 {
        ACK = 1, SERVER = 2, INFO = 3, META_CONTEXT = 4, ERR = 1 << 31, ERR_UNSUP = ERR + 1, ERR_POLICY = ERR + 2,
        ERR_INVALID = ERR + 3, ERR_UNKNOWN = ERR + 6, ERR_TOO_BIG = ERR + 9
    }
    /// The first field of an [`option_reply::INFO`].
    info: u16 { EXPORT = 0, NAME = 1, BLOCK_SIZE = 3 }
    export_flag: u16 {
        HAS_FLAGS = 1, READ_ONLY = 1 << 1, SEND_FLUSH = 1 << 2, SEND_FUA = 1 << 3, SEND_TRIM = 1 << 5,
        SEND_WRITE_ZEROES = 1 << 6, SEND_DF = 1 << 7, CAN_MULTI_CONN = 1 << 8, SEND_CACHE = 1 << 10,
        SEND_FAST_ZERO = 1 << 11
    }
    command: u16 { READ = 0, WRITE = 1, DISC = 2, FLUSH = 3, TRIM = 4, CACHE = 5, WRITE_ZEROES = 6, BLOCK_STATUS = 7 }
    command_flag: u16 { FUA = 1, NO_HOLE = 1 << 1, DF = 1 << 2, REQ_ONE = 1 << 3, FAST_ZERO = 1 << 4 }
    chunk: u16 { NONE = 0, OFFSET_DATA = 1, BLOCK_STATUS = 5, ERROR = (1 << 15) + 1 }
    chunk_flag: u16 { DONE = 1 }
    /// Of an [`Extent`] in [`BASE_ALLOCATION`].
    state: u32 { HOLE = 1, ZERO = 1 << 1 }
    error: u32 { EPERM = 1, EIO = 5, EINVAL = 22, ENOSPC = 28, EOVERFLOW = 75 }
}

/// The data of INFO and GO.
#[derive(Debug, PartialEq, Eq)]
pub struct InfoRequest<'a> {
    pub name: &'a [u8],
    /// Of [`info`].
    pub wanted: Vec<u16>,
}

impl<'a> InfoRequest<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let mut data = counted(self.name);
        data.put_u16(self.wanted.len() as u16);
        self.wanted.iter().for_each(|&wanted| data.put_u16(wanted));
        data
    }

    /// It must be all of `data`.
    pub fn decode(mut data: &'a [u8]) -> Option<Self> {
        let (name, count) = (take_counted(&mut data)?, u16::from_be_bytes(take(&mut data)?));
        let wanted = (0..count).map(|_| take(&mut data).map(u16::from_be_bytes)).collect::<Option<_>>()?;
        data.is_empty().then_some(Self { name, wanted })
    }
}

/// The data of LIST_META_CONTEXT and SET_META_CONTEXT.
#[derive(Debug, PartialEq, Eq)]
pub struct ContextRequest<'a> {
    pub name: &'a [u8],
    pub queries: Vec<&'a [u8]>,
}

impl<'a> ContextRequest<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let mut data = counted(self.name);
        data.put_u32(self.queries.len() as u32);
        data.extend(self.queries.iter().flat_map(|query| counted(query)));
        data
    }

    /// It must be all of `data`.
    pub fn decode(mut data: &'a [u8]) -> Option<Self> {
        let (name, count) = (take_counted(&mut data)?, u32::from_be_bytes(take(&mut data)?));
        let queries = (0..count).map(|_| take_counted(&mut data)).collect::<Option<_>>()?;
        data.is_empty().then_some(Self { name, queries })
    }
}

/// A string after its length, which is also the data of an [`option_reply::SERVER`].
pub fn counted(string: &[u8]) -> Vec<u8> {
    [&(string.len() as u32).to_be_bytes(), string].concat()
}

pub fn take_counted<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u32::from_be_bytes(take(input)?);
    input.split_off(..length as usize)
}

fn take<const BYTES: usize>(input: &mut &[u8]) -> Option<[u8; BYTES]> {
    input.split_off(..BYTES)?.try_into().ok()
}

/// For a [`weft_socket::HeadFramer`] of what a client sends after the handshake.
pub struct Requests;

impl weft_socket::Heads for Requests {
    type Head = Request;

    fn head_bytes(&self) -> usize {
        Request::BYTES
    }

    fn parse(&self, mut bytes: &[u8]) -> Result<(Request, usize), weft_socket::Closed> {
        let request = Request::decode(&mut bytes).ok_or_else(|| weft_socket::Closed::because("not an NBD request"))?;
        Ok((request, if request.command == command::WRITE { request.length as usize } else { 0 }))
    }
}
