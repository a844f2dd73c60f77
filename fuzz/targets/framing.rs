//! Record marking. The first bytes give the sizes of the reads, and the rest is the stream.
#![no_main]

/// Small enough for the fuzzer's inputs to reach.
const RECORD_BYTES_MAX: usize = 4096;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((sizes, stream)) = input.split_first_chunk::<8>() {
        let mut sizes = sizes.iter().cycle().map(|&size| usize::from(size % 32) << (size / 32));
        weft_fuzz::framing(stream, RECORD_BYTES_MAX, || sizes.next().unwrap());
    }
});
