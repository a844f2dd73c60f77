//! The target on real volumes, through two nodes, with an initiator of our own. Outside ones are in tests/client.

mod commands;
mod initiator;
mod login;
mod nodes;
mod pressure;
mod properties;
mod reservations;
#[path = "../../../volume/tests/volume/rig.rs"]
mod rig;
mod tasks;
mod transport;

use rand::rngs::SmallRng;
use rand::{Rng, RngExt, SeedableRng};

pub const MIB: usize = 1 << 20;

pub fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut noise);
    noise
}

#[test]
fn any_bytes_decode_or_are_refused() {
    let mut random = SmallRng::seed_from_u64(1);
    let keys = b"MaxBurstLength=0x200\0FirstBurstLength=999\0HeaderDigest=CRC32C,None\0InitialR2T=No\0X=0bAAEC\0";
    for _ in 0..20_000 {
        // Mostly zeros, or hardly any command would get past its reserved bits.
        let mut input =
            Vec::from_iter((0..48).map(|at| if at == 0 || random.random_ratio(1, 5) { random.random() } else { 0 }));
        input.extend(keys);
        let at = random.random_range(0..input.len());
        input[at] = random.random();
        properties::check(&input);
    }
}
