//! What holds for any bytes that a client sends. The fuzz target runs this too.

use bytes::Bytes;
use weft_nbd::wire::{ContextRequest, InfoRequest, Request, Requests};
use weft_socket::{Frame, Framer, HeadFramer};

/// So many come first, and give the sizes of the reads.
pub const SIZES_BYTES: usize = 4;

pub fn check(input: &[u8]) {
    let Some((sizes, stream)) = input.split_first_chunk::<SIZES_BYTES>() else { return };
    assert!(InfoRequest::decode(stream).is_none_or(|request| request.encode() == stream));
    assert!(ContextRequest::decode(stream).is_none_or(|request| request.encode() == stream));
    let whole = requests(stream, [stream.len()].into_iter());
    assert_eq!(requests(stream, sizes.iter().cycle().map(|&size| usize::from(size) + 1)), whole);
    let first = |(head, payload): &(Request, Bytes)| [&head.encode()[..], payload].concat();
    assert!(whole.first().is_none_or(|request| stream.starts_with(&first(request))));
}

/// Up to the first error.
fn requests(mut stream: &[u8], mut sizes: impl Iterator<Item = usize>) -> Vec<(Request, Bytes)> {
    let (mut framer, mut input, mut requests) = (HeadFramer::new(Requests), Bytes::new(), Vec::new());
    loop {
        match framer.next(&mut input) {
            Ok(Frame::Record(piece)) => requests.push((piece.head, piece.payload)),
            Ok(Frame::NeedsRoom { .. }) => framer.make_room(),
            Ok(Frame::NeedsInput) if !stream.is_empty() => {
                let size = sizes.next().unwrap().min(stream.len());
                input = Bytes::copy_from_slice(stream.split_off(..size).unwrap());
            }
            _ => return requests,
        }
    }
}
