//! A volume as a thin SCSI disk, by SPC-4 and SBC-3. Nothing here knows how commands and data travel.

mod blocks;
mod commands;
mod inquiry;
mod modes;
mod operation;
mod reservations;
mod sense;
mod unit;

pub use operation::Operation;
pub use sense::{Failure, Sense};
pub use unit::Unit;

/// A big-endian field.
fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// Puts the length of `body` before it, in four bytes, and `gap` between them.
fn counted(gap: &[u8], body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), gap, body].concat()
}

/// A name with a zero after it, and more of them up to a multiple of four bytes.
fn terminated(name: &str) -> Vec<u8> {
    [name.as_bytes(), &[0; 4][name.len() % 4..]].concat()
}
