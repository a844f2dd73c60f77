//! What holds for any bytes from a front end. The fuzz target runs the same.

use weft_vhost::wire::{HEADER_BYTES, Header, Request, TABLE_REGIONS_MAX};

/// A request never depends on bytes beyond its own, and names no more regions than it can bring files for.
pub fn decode_message(input: &[u8]) {
    let Ok(header) = Header::decode(input) else { return };
    let Some(payload) = input[HEADER_BYTES..].get(..header.payload_bytes) else { return };
    let Ok(request) = Request::decode(&header, payload) else { return };
    assert_eq!(Request::decode(&header, &input[HEADER_BYTES..]).as_ref(), Ok(&request));
    assert!(!matches!(request, Request::SetMemTable(regions) if regions.len() > TABLE_REGIONS_MAX));
}
