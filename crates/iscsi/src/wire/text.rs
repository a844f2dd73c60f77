//! The `key=value` pairs in login and text PDUs, each ended by a zero byte.

use std::fmt::Display;

use data_encoding::{BASE64, HEXLOWER, HEXLOWER_PERMISSIVE};

/// `None` unless all of it is pairs.
pub fn parse(text: &[u8]) -> Option<Vec<(&str, &str)>> {
    let pairs = str::from_utf8(text).ok()?.split('\0').filter(|pair| !pair.is_empty());
    pairs.map(|pair| pair.split_once('=').filter(|(key, _)| !key.is_empty())).collect()
}

pub fn put(text: &mut Vec<u8>, key: &str, value: impl Display) {
    text.extend_from_slice(format!("{key}={value}\0").as_bytes());
}

/// Decimal, or hexadecimal after `0x`.
pub fn number(value: &str) -> Option<u32> {
    match value.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => u32::from_str_radix(digits, 16).ok(),
        _ => value.parse().ok(),
    }
}

/// Hexadecimal after `0x`, or Base64 after `0b`.
pub fn binary(value: &str) -> Option<Vec<u8>> {
    match value.split_at_checked(2)? {
        ("0x" | "0X", digits) => {
            HEXLOWER_PERMISSIVE.decode(format!("{}{digits}", "0".repeat(digits.len() % 2)).as_bytes()).ok()
        }
        ("0b" | "0B", digits) => BASE64.decode(digits.as_bytes()).ok(),
        _ => None,
    }
}

pub fn hexadecimal(bytes: &[u8]) -> String {
    format!("0x{}", HEXLOWER.encode(bytes))
}
