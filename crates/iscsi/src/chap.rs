//! One-way CHAP (RFC 1994): the initiator proves that it knows the volume's secret.

use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use subtle::ConstantTimeEq;
use weft_volume::Chap;

use crate::wire::text;

const MD5: &str = "5";
const SHA_256: &str = "7";
const MD5_BYTES: usize = 16;

pub struct Challenge {
    is_md5: bool,
    identifier: u8,
    /// As long as the digest.
    bytes: Vec<u8>,
}

impl Challenge {
    /// With the first of the initiator's algorithms that is known here. Its keys are added to `answer`.
    pub fn new(algorithms: &str, answer: &mut Vec<u8>) -> Option<Self> {
        let algorithm = algorithms.split(',').find(|algorithm| [MD5, SHA_256].contains(algorithm))?;
        let is_md5 = algorithm == MD5;
        let bytes = rand::random_iter().take(if is_md5 { MD5_BYTES } else { SHA256_OUTPUT_LEN }).collect();
        let challenge = Self { is_md5, identifier: rand::random(), bytes };
        text::put(answer, "CHAP_A", algorithm);
        text::put(answer, "CHAP_I", challenge.identifier);
        text::put(answer, "CHAP_C", text::hexadecimal(&challenge.bytes));
        Some(challenge)
    }

    pub fn is_met(&self, chap: &Chap, user: &str, response: &str) -> bool {
        let hashed = [&[self.identifier], chap.secret.as_bytes(), &self.bytes].concat();
        let expected =
            if self.is_md5 { md5::compute(hashed).to_vec() } else { digest(&SHA256, &hashed).as_ref().into() };
        let response = text::binary(response).unwrap_or_default();
        (expected.ct_eq(&response) & chap.user.as_bytes().ct_eq(user.as_bytes())).into()
    }
}
