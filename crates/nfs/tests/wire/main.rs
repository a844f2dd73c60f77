//! The codec and the framer, on seeded random input.

mod properties;

use std::io::IoSlice;

use bytes::{Buf, BufMut, Bytes};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use weft_nfs::wire::nfs3::{Stability, Write};
use weft_nfs::wire::rpc::{Call, Credentials, User};
use weft_nfs::wire::{Decoder, Encoder, Frame, Framer, Handle, Records, portmap};

fn noise(random: &mut StdRng, bytes: usize) -> Vec<u8> {
    random.random_iter().take(bytes).collect()
}

#[test]
fn every_message_survives_a_round_trip() {
    let mut random = StdRng::seed_from_u64(1);
    // Mostly small words, since those are the tags, booleans and lengths.
    let mut word = || [0, 0, 0, 1, 1, 1, random.random_range(0..40), random.random()][random.random_range(0..8)];
    let inputs: Vec<Bytes> = (0..3000).map(|_| (0..120).flat_map(|_| u32::to_be_bytes(word())).collect()).collect();
    for (name, check) in properties::CHECKS {
        let decoded = inputs.iter().filter(|input| check(input)).count();
        assert!(decoded >= 100, "only {decoded} inputs were a {name}");
    }
}

#[test]
fn records_are_found_however_they_are_fragmented_and_read() {
    let (mut random, mut records) = (StdRng::seed_from_u64(2), 0);
    for _ in 0..500 {
        let mut stream = Vec::new();
        for _ in 0..20 {
            let bytes = random.random_range(0..6000) >> random.random_range(0..14);
            stream.put_u32(u32::from(random.random_bool(0.5)) << 31 | bytes);
            stream.extend(noise(&mut random, bytes as usize));
        }
        stream.truncate(random.random_range(0..stream.len() * 2));
        records += properties::framing(&stream, 8192, || random.random_range(0..9000) >> random.random_range(0..14));
    }
    assert!(records > 2000);
}

#[test]
fn an_encoder_gives_its_bytes_in_order_however_they_are_taken() {
    let mut random = StdRng::seed_from_u64(3);
    let (mut encoder, mut expected) = (Encoder::default(), Vec::new());
    for _ in 0..3000 {
        let bytes = random.random_range(0..40_000) >> random.random_range(0..3) >> (random.random_range(0..2) * 12);
        match random.random_range(0..4) {
            0 => encoder.shrink(),
            1 => {
                let mut first = Bytes::from(noise(&mut random, bytes));
                expected.extend(&first);
                let second = first.split_off(bytes / 2 * random.random_range(0..=2));
                encoder.share(&[first, second]);
            }
            _ => {
                let mut parts = [IoSlice::new(&[]); 64];
                let count = encoder.chunks_vectored(&mut parts);
                let offered: Vec<_> = parts[..count].iter().flat_map(|part| part.iter().copied()).collect();
                assert!(offered == expected && encoder.remaining() == expected.len());
                encoder.advance(expected.drain(..(bytes * 3 / 4).min(offered.len())).len());
            }
        }
    }
}

#[test]
fn a_large_payload_is_not_copied_by_the_codec_and_arrives_aligned() {
    let (data, user) = (Bytes::from(vec![7; 1 << 20]), User { uid: 1, gid: 2, groups: [3, 4, 5][..].into() });
    let file = Handle::new(b"odd length").unwrap();
    let write = Write { file, offset: 0, count: 1 << 20, stability: Stability::Unstable, data: data.clone() };
    let mut encoder = Encoder::default();
    encoder.call(9, &Credentials::System(user.clone()), &write);
    let mut head = encoder.copy_to_bytes(encoder.chunk().len());
    assert_eq!(encoder.chunk().as_ptr(), data.as_ptr());

    let mut framer = Framer::new(weft_nfs::RECORD_BYTES_MAX);
    assert!(matches!(framer.next(&mut head), Ok(Frame::NeedsRoom { arrived: false, .. })));
    framer.make_room();
    assert_eq!(framer.next(&mut head), Ok(Frame::NeedsInput));
    framer.gap(1).unwrap().put(encoder);
    let Ok(Frame::Record(record)) = framer.next(&mut head) else { panic!("the record is complete") };
    let mut input = Decoder::new(&record);
    assert_eq!(input.read(), Ok(Call::of::<Write>(9, Credentials::System(user))));
    let received: Write = input.read().unwrap();
    assert!(received == write && weft_disk::is_aligned(&received.data));
}

#[test]
fn universal_addresses_are_those_of_rfc_5665() {
    for (address, universal) in [("192.0.2.7:52049", "192.0.2.7.203.81"), ("[2001:db8::1]:111", "2001:db8::1.0.111")] {
        let text = portmap::universal_address(address.parse().unwrap());
        assert_eq!((&text.0[..], portmap::socket_address(&text)), (universal.as_bytes(), address.parse().ok()));
    }
}
