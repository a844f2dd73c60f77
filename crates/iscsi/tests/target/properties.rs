//! What must hold for any bytes. The seeded test and the fuzz target share this check.

use weft_iscsi::wire::{Digests, HEADER_BYTES, Header, text};
use weft_iscsi::{Operation, Parameters, TRANSFER_BYTES_MAX};

const SIZE_BYTES: u64 = 1 << 40;

/// The input is a header and its data. Its start is also taken for a command descriptor block.
pub fn check(input: &[u8]) {
    let Some((header, data)) = input.split_first_chunk::<HEADER_BYTES>() else { return };
    let digests = Digests { header: header[2] & 1 != 0, data: header[2] & 2 != 0 };
    let _ = (digests.lengths(header), digests.check_head(input), digests.check_data(header, data));
    if let Some(decoded) = Header::decode(header) {
        let mut pdu = Vec::new();
        digests.encode(decoded, data, &mut pdu);
        let lengths = digests.lengths(pdu.first_chunk().unwrap());
        assert_eq!((Header::decode(pdu.first_chunk().unwrap()), lengths.total_bytes()), (Some(decoded), pdu.len()));
        let (head, rest) = pdu.split_at(lengths.head_bytes);
        assert_eq!(digests.check_head(head).and(digests.check_data(data, &rest[data.len()..])), Ok(()));
    }

    let (mut parameters, mut answer) = (Parameters::default(), Vec::new());
    for (key, value) in text::parse(data).unwrap_or_default() {
        parameters.negotiate(key, value, &mut answer);
        assert!(text::binary(value).is_none_or(|bytes| bytes.len() < value.len()));
    }
    assert!(text::parse(&answer).is_some());
    assert!(parameters.segment_bytes.min(parameters.burst_bytes).min(parameters.first_burst_bytes) >= 512);

    if let Ok(operation) = Operation::parse(header.first_chunk().unwrap(), SIZE_BYTES) {
        assert!(operation.memory_bytes(0) <= 2 * TRANSFER_BYTES_MAX as usize);
        assert!(operation.accepted_bytes(data.len() as u32).unwrap_or(0) <= data.len() as u32);
        if let Operation::Read { offset, bytes } | Operation::Write { offset, bytes } = operation {
            assert!(offset + u64::from(bytes) <= SIZE_BYTES);
        }
    }
}
