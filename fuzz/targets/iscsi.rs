//! iSCSI's headers, digests and keys, and SCSI's command descriptor blocks.
#![no_main]

#[path = "../../crates/iscsi/tests/target/properties.rs"]
mod properties;

libfuzzer_sys::fuzz_target!(|input: &[u8]| properties::check(input));
