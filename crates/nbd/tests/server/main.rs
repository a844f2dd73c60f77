//! The server on real volumes, with a client of our own and with outside ones.

mod client;
mod handshake;
mod node;
mod pressure;
mod properties;
mod requests;
#[path = "../../../volume/tests/volume/rig.rs"]
mod rig;
mod tools;

use rand::rngs::SmallRng;
use rand::{Rng, RngExt, SeedableRng};
use weft_nbd::wire::{Request, command};

pub const MIB: u32 = 1 << 20;

pub fn noise(seed: u64, bytes: u32) -> Vec<u8> {
    let mut noise = vec![0; bytes as usize];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut noise);
    noise
}

#[test]
fn damaged_streams_decode_alike_however_they_are_split() {
    let mut random = SmallRng::seed_from_u64(1);
    for _ in 0..2000 {
        let mut input = noise(random.random(), properties::SIZES_BYTES as u32);
        for cookie in 0..random.random_range(0..6) {
            let (command, length) = (random.random_range(0..3), random.random_range(0..300));
            input.extend(Request { command, cookie, length, ..Request::default() }.encode());
            input.extend(noise(cookie, if command == command::WRITE { length } else { 0 }));
        }
        let at = random.random_range(0..2 * input.len());
        input.get_mut(at).into_iter().for_each(|byte| *byte = random.random());
        properties::check(&input);
    }
}
