//! TLS 1.3 records after the handshake (RFC 8446, section 5), sealed and opened in place.
//!
//! rustls keeps the key schedule and hands out the traffic keys, as it does for kernel TLS. Its own record layer
//! would allocate and copy every record once more at each end.

use std::ops::Range;

use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use rustls::kernel::KernelConnection;
use rustls::{ConnectionTrafficSecrets, ExtractedSecrets};

use crate::fault::Fault;
use crate::limits::RECORDS_PER_KEY;

pub const CONTENT_BYTES_MAX: usize = 1 << 14;
const HEADER_BYTES: usize = 5;
const TAG_BYTES: usize = 16;
const SEALED_BYTES_MAX: usize = CONTENT_BYTES_MAX + 1 + TAG_BYTES;
pub const RECORD_BYTES_MAX: usize = HEADER_BYTES + SEALED_BYTES_MAX;

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
const KEY_UPDATE: &[u8] = &[24, 0, 0, 1, 0];
const KEY_UPDATE_AND_REQUEST: &[u8] = &[24, 0, 0, 1, 1];

/// The first sequence number, and the key.
type Secrets = (u64, ConnectionTrafficSecrets);

/// Hides which side of the handshake this end was.
trait KeySchedule {
    fn next_sending(&mut self) -> Result<Secrets, rustls::Error>;
    fn next_receiving(&mut self) -> Result<Secrets, rustls::Error>;
}

impl<Side> KeySchedule for KernelConnection<Side> {
    fn next_sending(&mut self) -> Result<Secrets, rustls::Error> {
        self.update_tx_secret()
    }

    fn next_receiving(&mut self) -> Result<Secrets, rustls::Error> {
        self.update_rx_secret()
    }
}

pub struct Records {
    sending: Direction,
    receiving: Direction,
    schedule: Box<dyn KeySchedule>,
    /// The sequence number at which the sending key is replaced.
    update_at: u64,
}

impl Records {
    pub fn new<Side: 'static>((secrets, schedule): (ExtractedSecrets, KernelConnection<Side>)) -> Self {
        let (sending, receiving) = (Direction::new(secrets.tx), Direction::new(secrets.rx));
        Self { sending, receiving, schedule: Box::new(schedule), update_at: RECORDS_PER_KEY }
    }

    /// Appends a record of what `fill` appends, at most [`CONTENT_BYTES_MAX`]. Says whether there was anything.
    pub fn seal(&mut self, output: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) -> Result<bool, Fault> {
        if self.sending.sequence >= self.update_at {
            self.sending.seal(output, HANDSHAKE, |output| output.extend_from_slice(KEY_UPDATE));
            self.sending = Direction::new(self.schedule.next_sending()?);
            self.update_at = RECORDS_PER_KEY;
        }
        Ok(self.sending.seal(output, APPLICATION_DATA, fill))
    }

    /// Opens the record at `input[*start..]` if it is whole, moves `start` past it, and says where its data lies.
    pub fn open(&mut self, input: &mut [u8], start: &mut usize) -> Result<Option<Range<usize>>, Fault> {
        loop {
            let Some((header, rest)) = input[*start..].split_first_chunk_mut() else { return Ok(None) };
            let sealed_bytes = match *header {
                [APPLICATION_DATA, 3, 3, high, low] => usize::from(u16::from_be_bytes([high, low])),
                _ => return Err(Fault::Violation("bytes that are no encrypted record")),
            };
            if sealed_bytes > SEALED_BYTES_MAX {
                return Err(Fault::Violation("an oversize record"));
            }
            let Some(sealed) = rest.get_mut(..sealed_bytes) else { return Ok(None) };
            let content_start = *start + HEADER_BYTES;
            *start = content_start + sealed_bytes;
            match self.receiving.open(*header, sealed).ok_or(Fault::Violation("a damaged record"))? {
                (APPLICATION_DATA, content) => return Ok(Some(content_start..content_start + content.len())),
                (HANDSHAKE, content @ (KEY_UPDATE | KEY_UPDATE_AND_REQUEST)) => {
                    self.receiving = Direction::new(self.schedule.next_receiving()?);
                    if content == KEY_UPDATE_AND_REQUEST {
                        self.update_at = 0;
                    }
                }
                (ALERT, &[_, description]) => return Err(rustls::Error::AlertReceived(description.into()).into()),
                _ => return Err(Fault::Violation("an unexpected record")),
            }
        }
    }
}

struct Direction {
    key: LessSafeKey,
    iv: rustls::crypto::cipher::Iv,
    sequence: u64,
}

impl Direction {
    fn new((sequence, secrets): Secrets) -> Self {
        let ConnectionTrafficSecrets::Aes128Gcm { key, iv } = secrets else {
            unreachable!("no other suite is offered")
        };
        let key = UnboundKey::new(&AES_128_GCM, key.as_ref()).expect("the key is of this suite");
        Self { key: LessSafeKey::new(key), iv, sequence }
    }

    fn next_nonce(&mut self) -> Nonce {
        let nonce = rustls::crypto::cipher::Nonce::new(&self.iv, self.sequence);
        self.sequence += 1;
        Nonce::assume_unique_for_key(nonce.0)
    }

    fn seal(&mut self, output: &mut Vec<u8>, content_type: u8, fill: impl FnOnce(&mut Vec<u8>)) -> bool {
        let start = output.len();
        output.extend_from_slice(&[0; HEADER_BYTES]);
        fill(output);
        if output.len() == start + HEADER_BYTES {
            output.truncate(start);
            return false;
        }
        output.push(content_type);
        let (header, content) = output[start..].split_at_mut(HEADER_BYTES);
        assert!(content.len() + TAG_BYTES <= SEALED_BYTES_MAX);
        let [high, low] = ((content.len() + TAG_BYTES) as u16).to_be_bytes();
        header.copy_from_slice(&[APPLICATION_DATA, 3, 3, high, low]);
        let nonce = self.next_nonce();
        let tag = self.key.seal_in_place_separate_tag(nonce, Aad::from(header), content).expect("a record is short");
        output.extend_from_slice(tag.as_ref());
        true
    }

    /// The content's type, and the content without padding.
    fn open<'a>(&mut self, header: [u8; HEADER_BYTES], sealed: &'a mut [u8]) -> Option<(u8, &'a [u8])> {
        let nonce = self.next_nonce();
        let padded = self.key.open_in_place(nonce, Aad::from(header), sealed).ok()?;
        let end = padded.iter().rposition(|&byte| byte != 0)?;
        Some((padded[end], &padded[..end]))
    }
}
