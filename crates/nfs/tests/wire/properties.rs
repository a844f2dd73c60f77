//! What must hold for any bytes. The seeded tests and the fuzz targets share these checks.

use std::fmt::Debug;

use bytes::{Buf, BufMut, Bytes};
use weft_nfs::wire::rpc::{self, Procedure};
use weft_nfs::wire::{
    Decoder, Encoder, Frame, Framer, MARKER_BYTES, Records, Xdr, mount, nfs3, nfs4, nlm, nsm, portmap,
};

/// Says whether the bytes decode.
pub type Check = fn(&Bytes) -> bool;

macro_rules! checks {
    ($($module:ident: $($name:ident)*;)*) => {
        /// One for each message: every procedure's arguments and results, and the two headers.
        pub const CHECKS: &[(&str, Check)] = &[
            $($(
                (stringify!($module::$name), round_trip::<$module::$name>),
                (stringify!($module::$name::Reply), round_trip::<<$module::$name as Procedure>::Reply>),
            )*)*
            ("nfs4::Operation", round_trip::<nfs4::Operation>),
            ("rpc::Call", round_trip::<rpc::Call>),
            ("rpc::Reply", round_trip::<rpc::Reply>),
        ];
    };
}

checks! {
    nfs3: Null GetAttr SetAttr Lookup Access ReadLink Read Write Create MkDir Symlink MkNod Remove RmDir Rename Link
        ReadDir ReadDirPlus FsStat FsInfo PathConf Commit;
    nfs4: Null Compound CallbackNull Callback;
    nlm: Null Test Lock Cancel Unlock Granted TestMessage LockMessage CancelMessage UnlockMessage GrantedMessage
        TestResult LockResult CancelResult UnlockResult GrantedResult Share Unshare UnmonitoredLock FreeAll;
    nsm: Null Stat Notify;
    mount: Null Mount Dump Unmount UnmountAll Export;
    portmap: Null SetPort UnsetPort GetPort DumpPorts Set Unset GetAddress Dump GetTime GetVersionAddress
        GetAddressList;
}

/// Whatever decodes is encoded in the announced size, decodes to the same value again, and not when it is cut short.
fn round_trip<T: Xdr + PartialEq + Debug>(input: &Bytes) -> bool {
    let Ok(value) = Decoder::new(input).read::<T>() else { return false };
    let mut encoder = Encoder::default();
    encoder.record(&(), &value);
    encoder.advance(MARKER_BYTES);
    let encoded = encoder.copy_to_bytes(encoder.remaining());
    assert_eq!(encoded.len(), value.encoded_bytes());
    assert!(encoded.len() <= input.len() && encoded.len().is_multiple_of(4));
    let mut again = Decoder::new(&encoded);
    assert_eq!((again.read(), again.rest()), (Ok(value), &[][..]));
    assert!(encoded.is_empty() || Decoder::new(&encoded.slice(..encoded.len() - 1)).read::<T>().is_err());
    true
}

/// However a stream is cut into reads, and whichever of them go straight into a record's buffer, the framer finds the
/// same records as a plain parser, and the same record too large. Gives their number.
pub fn framing(stream: &[u8], record_bytes_max: usize, mut read_bytes: impl FnMut() -> usize) -> usize {
    let (mut framer, mut input, mut rest) = (Framer::new(record_bytes_max), Bytes::new(), stream);
    let mut records = Vec::new();
    let oversized = loop {
        match framer.next(&mut input) {
            Err(_) => break true,
            Ok(Frame::Record(record)) => records.push(record.to_vec()),
            Ok(Frame::NeedsRoom { bytes, .. }) => {
                assert!(bytes <= record_bytes_max.next_multiple_of(4096));
                framer.make_room();
            }
            Ok(Frame::NeedsInput) if rest.is_empty() => break false,
            Ok(Frame::NeedsInput) => {
                let bytes = read_bytes().clamp(1, rest.len());
                match framer.gap(bytes).filter(|_| bytes % 2 == 0) {
                    Some(mut gap) => gap.put(rest.copy_to_bytes(bytes)),
                    None => input = rest.copy_to_bytes(bytes),
                }
            }
        }
    };
    let count = records.len();
    assert_eq!((records, oversized), plain_records(stream, record_bytes_max));
    count
}

fn plain_records(mut stream: &[u8], record_bytes_max: usize) -> (Vec<Vec<u8>>, bool) {
    let (mut records, mut record) = (Vec::new(), Vec::new());
    while let Ok(marker) = stream.try_get_u32() {
        let bytes = (marker << 1 >> 1) as usize;
        if record.len() + bytes > record_bytes_max {
            return (records, true);
        }
        let Some(fragment) = stream.split_off(..bytes) else { break };
        record.extend(fragment);
        if marker >> 31 == 1 {
            records.push(std::mem::take(&mut record));
        }
    }
    (records, false)
}
