//! The numbers of attributes, sets of them, and the types of their values.

use bytes::Bytes;

use super::super::{Decoder, Malformed, Sink, Xdr};

pub const SUPPORTED: u32 = 0;
pub const TYPE: u32 = 1;
pub const HANDLE_EXPIRY: u32 = 2;
pub const CHANGE: u32 = 3;
pub const SIZE: u32 = 4;
pub const LINK_SUPPORT: u32 = 5;
pub const SYMLINK_SUPPORT: u32 = 6;
pub const NAMED_ATTRIBUTES: u32 = 7;
pub const FSID: u32 = 8;
pub const UNIQUE_HANDLES: u32 = 9;
pub const LEASE_TIME: u32 = 10;
pub const READ_ERROR: u32 = 11;
pub const ACL: u32 = 12;
pub const ACL_SUPPORT: u32 = 13;
pub const CAN_SET_TIME: u32 = 15;
pub const CASE_INSENSITIVE: u32 = 16;
pub const CASE_PRESERVING: u32 = 17;
pub const CHOWN_RESTRICTED: u32 = 18;
pub const HANDLE: u32 = 19;
pub const FILEID: u32 = 20;
pub const FILES_AVAILABLE: u32 = 21;
pub const FILES_FREE: u32 = 22;
pub const FILES_TOTAL: u32 = 23;
pub const LOCATIONS: u32 = 24;
pub const HOMOGENEOUS: u32 = 26;
pub const FILE_SIZE_MAX: u32 = 27;
pub const LINKS_MAX: u32 = 28;
pub const NAME_MAX: u32 = 29;
pub const READ_MAX: u32 = 30;
pub const WRITE_MAX: u32 = 31;
pub const MODE: u32 = 33;
pub const NO_TRUNCATION: u32 = 34;
pub const LINKS: u32 = 35;
pub const OWNER: u32 = 36;
pub const GROUP: u32 = 37;
pub const DEVICE: u32 = 41;
pub const SPACE_AVAILABLE: u32 = 42;
pub const SPACE_FREE: u32 = 43;
pub const SPACE_TOTAL: u32 = 44;
pub const SPACE_USED: u32 = 45;
pub const ATIME: u32 = 47;
pub const SET_ATIME: u32 = 48;
pub const BIRTH: u32 = 50;
pub const TIME_DELTA: u32 = 51;
pub const CTIME: u32 = 52;
pub const MTIME: u32 = 53;
pub const SET_MTIME: u32 = 54;
pub const MOUNTED_ON_FILEID: u32 = 55;
pub const SUPPORTED_AT_EXCLUSIVE_CREATE: u32 = 75;
pub const CHANGE_TYPE: u32 = 79;
pub const MODE_AND_UMASK: u32 = 81;
pub const XATTR_SUPPORT: u32 = 82;

/// In an entry's flags: it names a group.
pub const ACE_OF_GROUP: u32 = 0x40;

/// A set of attributes. The last stands for all that have higher numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bitmap(pub u128);

impl Bitmap {
    pub const fn of(mut numbers: &[u32]) -> Self {
        let mut bits = 0;
        while let [number, rest @ ..] = numbers {
            (bits, numbers) = (bits | 1 << *number, rest);
        }
        Self(bits)
    }

    pub fn has(self, number: u32) -> bool {
        self.0 >> number & 1 == 1
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn is_within(self, other: Self) -> bool {
        self.0 & !other.0 == 0
    }

    /// In order.
    pub fn numbers(mut self) -> impl Iterator<Item = u32> {
        std::iter::from_fn(move || {
            let number = (self.0 != 0).then(|| self.0.trailing_zeros());
            self.0 &= self.0.wrapping_sub(1);
            number
        })
    }
}

impl Xdr for Bitmap {
    fn encode(&self, sink: &mut impl Sink) {
        let words = (u128::BITS - self.0.leading_zeros()).div_ceil(u32::BITS);
        words.encode(sink);
        (0..words).for_each(|word| ((self.0 >> (word * u32::BITS)) as u32).encode(sink));
    }

    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        let mut bits = 0;
        for index in 0..input.read::<u32>()? {
            let word = u128::from(input.read::<u32>()?);
            bits |= if index < 4 { word << (index * u32::BITS) } else { u128::from(word != 0) << (u128::BITS - 1) };
        }
        Ok(Self(bits))
    }
}

structs! {
    /// The values follow each other in the order of their numbers.
    #[derive(Default)]
    Attributes { present: Bitmap, values: Bytes }
    /// The seconds are signed.
    #[derive(Copy)]
    Time { seconds: u64, nanos: u32 }
    Ace { kind: u32, flags: u32, mask: u32, who: Bytes }
}

unions! {
    #[derive(Copy)]
    SetTime { ServerTime = 0, ClientTime(time: Time) = 1 }
}
