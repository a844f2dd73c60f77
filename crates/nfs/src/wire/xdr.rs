//! The basic types of XDR (RFC 4506).

use std::ops::Deref;

use bytes::Bytes;
use smallvec::SmallVec;

const UNIT_BYTES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the message is cut short or holds a value that its type does not allow")]
pub struct Malformed;

pub trait Xdr: Sized {
    fn encode(&self, sink: &mut impl Sink);

    fn decode(input: &mut Decoder) -> Result<Self, Malformed>;

    #[inline]
    fn encoded_bytes(&self) -> usize {
        let mut counter = Counter(0);
        self.encode(&mut counter);
        counter.0
    }
}

/// Where encoded bytes go.
pub trait Sink {
    fn put(&mut self, bytes: &[u8]);

    /// Takes bytes that it may keep instead of copying them.
    fn share(&mut self, chunks: &[Bytes]) {
        chunks.iter().for_each(|chunk| self.put(chunk));
    }
}

impl Sink for Vec<u8> {
    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

struct Counter(usize);

impl Sink for Counter {
    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.0 += bytes.len();
    }
}

/// A position in a record.
#[derive(Clone)]
pub struct Decoder<'a> {
    record: &'a Bytes,
    rest: &'a [u8],
}

impl<'a> Decoder<'a> {
    pub fn new(record: &'a Bytes) -> Self {
        Self::at(record, 0)
    }

    pub(crate) fn at(record: &'a Bytes, position: usize) -> Self {
        Self { record, rest: &record[position..] }
    }

    #[inline]
    pub fn read<T: Xdr>(&mut self) -> Result<T, Malformed> {
        T::decode(self)
    }

    /// What has not been read yet.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// Reads opaque data of variable length, and gives a decoder for its content.
    #[inline]
    pub(super) fn opaque(&mut self, bytes_max: usize) -> Result<Self, Malformed> {
        let bytes = self.read::<u32>()? as usize;
        let (content, rest) = self.rest.split_at_checked(bytes).filter(|_| bytes <= bytes_max).ok_or(Malformed)?;
        self.rest = rest.get(padding(bytes).len()..).ok_or(Malformed)?;
        Ok(Self { record: self.record, rest: content })
    }
}

/// Opaque data of variable length.
#[inline]
pub fn encode_slice(bytes: &[u8], sink: &mut impl Sink) {
    (bytes.len() as u32).encode(sink);
    sink.put(bytes);
    sink.put(padding(bytes.len()));
}

fn padding(bytes: usize) -> &'static [u8] {
    &[0; UNIT_BYTES][..bytes.wrapping_neg() % UNIT_BYTES]
}

/// Opaque data of fixed length.
impl<const BYTES: usize> Xdr for [u8; BYTES] {
    #[inline]
    fn encode(&self, sink: &mut impl Sink) {
        const { assert!(BYTES.is_multiple_of(UNIT_BYTES)) };
        sink.put(self);
    }

    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        let (bytes, rest) = input.rest.split_first_chunk().ok_or(Malformed)?;
        input.rest = rest;
        Ok(*bytes)
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Xdr for $type {
            #[inline]
            fn encode(&self, sink: &mut impl Sink) {
                sink.put(&self.to_be_bytes());
            }

            #[inline]
            fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
                input.read().map(Self::from_be_bytes)
            }
        }
    )*};
}
integers!(u32, u64);

impl Xdr for bool {
    #[inline]
    fn encode(&self, sink: &mut impl Sink) {
        u32::from(*self).encode(sink);
    }

    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        input.read::<u32>()?.try_into().map_err(|_| Malformed)
    }
}

impl Xdr for () {
    fn encode(&self, _: &mut impl Sink) {}

    fn decode(_: &mut Decoder) -> Result<Self, Malformed> {
        Ok(())
    }
}

impl<T: Xdr> Xdr for Option<T> {
    #[inline]
    fn encode(&self, sink: &mut impl Sink) {
        self.is_some().encode(sink);
        if let Some(value) = self {
            value.encode(sink);
        }
    }

    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        input.read::<bool>()?.then(|| input.read()).transpose()
    }
}

/// A status of zero followed by `T`, or an `E`, which starts with any other status.
impl<T: Xdr, E: Xdr> Xdr for Result<T, E> {
    #[inline]
    fn encode(&self, sink: &mut impl Sink) {
        match self {
            Ok(value) => {
                0u32.encode(sink);
                value.encode(sink);
            }
            Err(error) => error.encode(sink),
        }
    }

    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        match input.rest.strip_prefix(&[0; UNIT_BYTES]) {
            Some(rest) => {
                input.rest = rest;
                input.read().map(Ok)
            }
            None => input.read().map(Err),
        }
    }
}

#[inline]
fn encode_chunks(chunks: &[Bytes], sink: &mut impl Sink) {
    let bytes = chunks.iter().map(Bytes::len).sum();
    (bytes as u32).encode(sink);
    sink.share(chunks);
    sink.put(padding(bytes));
}

/// A string or opaque data whose length only the record limits.
impl Xdr for Bytes {
    #[inline]
    fn encode(&self, sink: &mut impl Sink) {
        encode_chunks(std::slice::from_ref(self), sink);
    }

    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        input.read::<Opaque<{ usize::MAX }>>().map(|opaque| opaque.0)
    }
}

/// A string or opaque data whose length the protocol limits.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Opaque<const BYTES_MAX: usize>(pub Bytes);

impl<const BYTES_MAX: usize> Xdr for Opaque<BYTES_MAX> {
    fn encode(&self, sink: &mut impl Sink) {
        self.0.encode(sink);
    }

    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        Ok(Self(input.record.slice_ref(input.opaque(BYTES_MAX)?.rest)))
    }
}

/// Opaque data that is encoded from any number of pieces, and decoded as exactly one.
pub type Chunks = SmallVec<[Bytes; 2]>;

impl Xdr for Chunks {
    #[inline]
    fn encode(&self, sink: &mut impl Sink) {
        encode_chunks(self, sink);
    }

    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        Ok(smallvec::smallvec![input.read()?])
    }
}

/// A counted array of at most 16 integers.
pub type Words = SmallVec<[u32; 16]>;

impl Xdr for Words {
    fn encode(&self, sink: &mut impl Sink) {
        (self.len() as u32).encode(sink);
        self.iter().for_each(|word| word.encode(sink));
    }

    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        let mut words = Self::new();
        let count = input.read::<u32>()?;
        if count as usize > words.inline_size() {
            return Err(Malformed);
        }
        for _ in 0..count {
            words.push(input.read()?);
        }
        Ok(words)
    }
}

/// A counted array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array<T, const ITEMS_MAX: usize>(pub Vec<T>);

impl<T: Xdr, const ITEMS_MAX: usize> Xdr for Array<T, ITEMS_MAX> {
    fn encode(&self, sink: &mut impl Sink) {
        (self.0.len() as u32).encode(sink);
        self.0.iter().for_each(|item| item.encode(sink));
    }

    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        let count = Some(input.read::<u32>()? as usize).filter(|&count| count <= ITEMS_MAX).ok_or(Malformed)?;
        (0..count).map(|_| input.read()).collect::<Result<_, _>>().map(Self)
    }
}

impl<A: Xdr, B: Xdr> Xdr for (A, B) {
    #[inline]
    fn encode(&self, sink: &mut impl Sink) {
        self.0.encode(sink);
        self.1.encode(sink);
    }

    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        Ok((input.read()?, input.read()?))
    }
}

/// A linked list: each item follows a `true`, and a `false` ends it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct List<T>(pub Vec<T>);

impl<T: Xdr> Xdr for List<T> {
    fn encode(&self, sink: &mut impl Sink) {
        for item in &self.0 {
            true.encode(sink);
            item.encode(sink);
        }
        false.encode(sink);
    }

    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        std::iter::from_fn(|| input.read::<Option<T>>().transpose()).collect::<Result<_, _>>().map(Self)
    }
}

/// A file handle, as NFSv3 and MOUNT carry it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle {
    length: u8,
    bytes: [u8; Self::BYTES_MAX],
}

impl Handle {
    pub const BYTES_MAX: usize = 64;

    #[inline]
    pub fn new(content: &[u8]) -> Result<Self, Malformed> {
        let mut bytes = [0; Self::BYTES_MAX];
        bytes.get_mut(..content.len()).ok_or(Malformed)?.copy_from_slice(content);
        Ok(Self { length: content.len() as u8, bytes })
    }
}

impl Deref for Handle {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }
}

impl Xdr for Handle {
    #[inline]
    fn encode(&self, sink: &mut impl Sink) {
        u32::from(self.length).encode(sink);
        sink.put(&self.bytes[..self.len().next_multiple_of(UNIT_BYTES)]);
    }

    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        Self::new(input.opaque(Self::BYTES_MAX)?.rest)
    }
}
