//! NBD's options and requests. The first bytes give the sizes of the reads, and the rest is the stream.
#![no_main]

#[path = "../../crates/nbd/tests/server/properties.rs"]
mod properties;

libfuzzer_sys::fuzz_target!(|input: &[u8]| properties::check(input));
