//! Frames between nodes. The first bytes give the sizes of the records, and the rest is the stream.
//!
//! However the stream is cut, the frames found in it encode back to the same bytes, and none is missed.
#![no_main]

use weft_transport::frame::{Decoder, Encoder, HEADER_BYTES};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((sizes, stream)) = input.split_first_chunk::<8>() else { return };
    let mut sizes = sizes.iter().cycle().map(|&size| 1 + (usize::from(size % 32) << (size / 32)));

    let (mut decoder, mut frames, mut rest, mut is_sound) = (Decoder::default(), Vec::new(), stream, true);
    while is_sound && !rest.is_empty() {
        let mut record = rest.split_off(..sizes.next().unwrap().min(rest.len())).unwrap();
        is_sound = loop {
            match decoder.next(&mut record) {
                Ok(Some(frame)) => frames.push(frame),
                Ok(None) => break true,
                Err(_) => break false,
            }
        };
    }

    let (mut encoder, mut frames, mut encoded) = (Encoder::default(), frames.into_iter(), Vec::new());
    loop {
        let (start, room) = (encoded.len(), sizes.next().unwrap().max(HEADER_BYTES));
        encoder.fill(&mut encoded, room, || frames.next());
        assert!(encoded.len() - start <= room);
        if encoded.len() == start {
            break;
        }
    }
    let mut undecoded = stream.strip_prefix(&encoded[..]).unwrap();
    match Decoder::default().next(&mut undecoded) {
        Ok(frame) => assert!(is_sound && frame.is_none()),
        Err(_) => assert!(!is_sound),
    }
});
