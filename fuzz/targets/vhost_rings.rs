//! A guest's ring and its chains of descriptors.
#![no_main]

#[path = "../../crates/vhost/tests/backend/ring_properties.rs"]
mod properties;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    properties::serve_ring(input);
});
