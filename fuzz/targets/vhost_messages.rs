//! A vhost-user front end's control message.
#![no_main]

#[path = "../../crates/vhost/tests/backend/properties.rs"]
mod properties;

libfuzzer_sys::fuzz_target!(|input: &[u8]| properties::decode_message(input));
