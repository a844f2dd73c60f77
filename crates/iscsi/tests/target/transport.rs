use std::io::Write;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use weft_iscsi::wire::*;
use weft_iscsi::{PINGS_MAX, SEGMENT_BYTES_MAX, Sense, TRANSFER_BYTES_MAX, WINDOW};

use crate::initiator::{GOOD, READ, TEST_UNIT_READY, WRITE, fails, on_range};
use crate::nodes::Nodes;
use crate::{MIB, noise};

const DIGESTS: &str = "HeaderDigest=CRC32C DataDigest=CRC32C";

#[test]
fn a_digest_is_the_one_in_the_rfc() {
    let mut tail = Vec::new();
    Digests { header: false, data: true }.put_tail(&[[0; 16], [0; 16]], |bytes| tail.extend_from_slice(bytes));
    assert_eq!(tail, [0xaa, 0x36, 0x91, 0x8a]);
}

#[test]
fn data_arrives_immediate_unsolicited_and_solicited_in_odd_pieces() {
    let nodes = Nodes::start(8 * MIB);
    let odd = "InitialR2T=No MaxBurstLength=70001 FirstBurstLength=9001 MaxRecvDataSegmentLength=30001";
    for (node, digests) in [(0, ""), (1, DIGESTS)] {
        let mut initiator = nodes.session(node, "a", &format!("{odd} {digests}"));
        let data = noise(node as u64, TRANSFER_BYTES_MAX as usize);
        let command = initiator.command(&on_range(WRITE, 3, data.len()), true, data.len());
        for byte in initiator.encode(Command { is_final: false, ..command }, &data[..101]) {
            initiator.stream.write_all(&[byte]).unwrap();
        }
        initiator.send_burst((command.task_tag, NO_TAG), 101, &data[101..9001], 999);
        assert_eq!(initiator.finish(&data), GOOD);
        assert!(initiator.read(3, data.len()) == Ok(data));
    }
}

#[test]
fn a_full_window_of_large_reads_and_writes_gets_by_on_little_memory() {
    let nodes = Nodes::with(32 * MIB, 2 * MIB, Duration::from_secs(600));
    let (mut initiator, data) = (nodes.session(0, "a", "MaxRecvDataSegmentLength=262144"), noise(1, MIB / 2));
    for index in 0..WINDOW as u64 {
        let code = if index % 2 == 0 { WRITE } else { READ };
        let command = initiator.command(&on_range(code, index / 2 * 1024, data.len()), code == WRITE, data.len());
        initiator.send(command, &[]);
    }
    (0..WINDOW).for_each(|_| assert!(initiator.finish(&data).is_ok()));
    assert!((0..WINDOW as u64 / 2).all(|index| initiator.read(index * 1024, data.len()).unwrap() == data));
    initiator.log_out();
    assert_eq!(nodes.budget.used_bytes(), 0);
}

#[test]
fn a_wrong_digest_ends_the_session_and_writes_nothing() {
    let nodes = Nodes::start(MIB);
    for (at, is_in_data) in [(37, false), (HEADER_BYTES, false), (100, true), (HEADER_BYTES + 4 + 512, true)] {
        let mut initiator = nodes.session(0, "a", DIGESTS);
        let command = initiator.command(&on_range(WRITE, 0, 512), true, 512);
        let mut pdu = initiator.encode(command, &[7; 512]);
        pdu[at] ^= 1;
        initiator.stream.write_all(&pdu).unwrap();
        assert!(!is_in_data || initiator.rejection() == Reject::DATA_DIGEST);
        assert_eq!(initiator.receive(), None);
    }
    assert_eq!(nodes.session(0, "a", DIGESTS).read(0, MIB), Ok(vec![0; MIB]));
}

#[test]
fn further_header_segments_are_covered_by_the_digest_and_passed_over() {
    let nodes = Nodes::start(MIB);
    let mut initiator = nodes.session(0, "a", "HeaderDigest=CRC32C");
    for flaw in [0, 1] {
        let mut head = Header::from(initiator.command(&on_range(WRITE, 0, 512), true, 512)).encode(512).to_vec();
        head[4] = 2;
        head.extend([0, 5, 2, 0, 0, 0, 0, 0]);
        let digest = (crc_fast::crc32_iscsi(&head) + flaw).to_le_bytes();
        initiator.stream.write_all(&[&head[..], &digest, &[7; 512]].concat()).unwrap();
        assert_eq!(initiator.receive().is_some(), flaw == 0);
    }
    assert_eq!(nodes.session(0, "a", "").read(0, 512), Ok(vec![7; 512]));
}

#[test]
fn data_that_breaks_the_rules_ends_the_session_and_writes_nothing() {
    let nodes = Nodes::start(MIB);
    type Spoiler = fn(&mut DataOut);
    let flaws: [(Spoiler, usize); 4] =
        [(|it| it.offset = 512, 512), (|it| it.transfer_tag = NO_TAG, 1024), (|_| (), 512), (|_| (), 1536)];
    for (spoil, bytes) in flaws {
        let mut initiator = nodes.session(0, "a", "");
        let command = initiator.command(&on_range(WRITE, 0, 1024), true, 1024);
        initiator.send(command, &[]);
        let Some((Header::ReadyToTransfer(ReadyToTransfer { task_tag, transfer_tag, .. }), _)) = initiator.receive()
        else {
            panic!("no R2T")
        };
        let mut header = DataOut { is_final: true, task_tag, transfer_tag, ..DataOut::default() };
        spoil(&mut header);
        initiator.send(header, &vec![7; bytes]);
        assert_eq!((initiator.rejection(), initiator.receive()), (Reject::PROTOCOL_ERROR, None));
    }
    for (keys, is_final, bytes) in [("ImmediateData=No", true, 512), ("", false, 0), ("", true, 1536)] {
        let mut initiator = nodes.session(0, "a", keys);
        let command = initiator.command(&on_range(WRITE, 0, 1024), true, 1024);
        initiator.send(Command { is_final, ..command }, &vec![7; bytes]);
        assert_eq!((initiator.rejection(), initiator.receive()), (Reject::PROTOCOL_ERROR, None));
    }
    assert_eq!(nodes.session(0, "a", "").read(0, 2048), Ok(vec![0; 2048]));
}

#[test]
fn a_gap_in_the_data_fails_only_its_command() {
    let nodes = Nodes::start(MIB);
    let mut initiator = nodes.session(0, "a", "InitialR2T=No");
    let command = initiator.command(&on_range(WRITE, 0, 1024), true, 1024);
    initiator.send(Command { is_final: false, ..command }, &[]);
    let last = DataOut { is_final: true, task_tag: command.task_tag, transfer_tag: NO_TAG, ..DataOut::default() };
    initiator.send(DataOut { data_sn: 1, offset: 512, ..last }, &[7; 512]);
    assert_eq!([initiator.finish(&[]), initiator.read(0, 1024)], [fails(Sense::DATA_LOST), Ok(vec![0; 1024])]);
}

#[test]
fn malformed_pdus_harm_nobody_else() {
    let (nodes, mut random) = (Nodes::start(MIB), SmallRng::seed_from_u64(1));
    let mut bystander = nodes.session(0, "b", "");
    bystander.stream.write_all(&[&[0x1c][..], &[0; HEADER_BYTES - 1]].concat()).unwrap();
    assert_eq!(bystander.rejection(), Reject::NOT_SUPPORTED);
    let oversized = Header::from(NopOut::default()).encode(SEGMENT_BYTES_MAX as usize + 1);
    for mut initiator in [nodes.connect(0), nodes.session(0, "a", "")] {
        initiator.stream.write_all(&oversized).unwrap();
        assert_eq!(initiator.receive(), None);
    }
    let codes = [0x03, 0x12, 0x1a, 0x25, 0x28, 0x2a, 0x2f, 0x41, 0x42, 0x5a, 0x5e, 0x89, 0x9e, 0xa0, 0xa3];
    for _ in 0..150 {
        let mut initiator = nodes.session(0, "a", "InitialR2T=No");
        let mut stream = Vec::new();
        for _ in 0..20 {
            let (code, bytes) = (codes[random.random_range(0..codes.len())], random.random_range(0..3) * 512);
            let command = initiator.command(&[code, 0, 0, 0, 0, 0, 0, 0, 1], bytes > 0, bytes);
            let mut pdu = initiator.encode(command, &noise(1, bytes));
            for at in [random.random_range(0..4), random.random_range(8..HEADER_BYTES), random.random_range(33..48)] {
                pdu[at] ^= u8::from(random.random_ratio(1, 3)) << random.random_range(0..8);
            }
            stream.extend(pdu);
        }
        initiator.digests.encode(LogoutRequest { is_immediate: true, ..LogoutRequest::default() }, &[], &mut stream);
        initiator.stream.write_all(&stream).unwrap();
        let last = std::iter::from_fn(|| initiator.receive()).last();
        assert!(matches!(last, Some((Header::LogoutResponse(_) | Header::Reject(_), _))), "{last:?}");
    }
    assert_eq!(bystander.write(0, &[1; 512]), GOOD);
}

#[test]
fn a_command_outside_the_window_is_ignored() {
    let nodes = Nodes::start(MIB);
    let mut initiator = nodes.session(0, "a", "");
    let (before, command) = (initiator.ping(), initiator.command(TEST_UNIT_READY, false, 0));
    assert_eq!(before.max_cmd_sn.wrapping_sub(before.exp_cmd_sn), WINDOW as u32 - 1);
    for cmd_sn in [before.exp_cmd_sn.wrapping_sub(1), before.max_cmd_sn.wrapping_add(1)] {
        initiator.send(Command { cmd_sn, ..command }, &[]);
    }
    assert_eq!(initiator.ping(), Numbers { stat_sn: before.stat_sn + 1, ..before });
}

#[test]
fn an_initiator_is_pinged_and_dropped_when_it_stops_answering() {
    let nodes = Nodes::with(MIB, MIB, Duration::from_millis(200));
    let mut initiator = nodes.session(0, "a", "");
    for _ in 0..=PINGS_MAX {
        let Some((Header::NopIn(NopIn { task_tag: NO_TAG, transfer_tag, .. }), _)) = initiator.receive() else {
            panic!("no ping")
        };
        initiator.send(NopOut { is_immediate: true, task_tag: NO_TAG, transfer_tag, ..NopOut::default() }, &[]);
    }
    assert!(std::iter::from_fn(|| initiator.receive()).count() >= PINGS_MAX as usize);
}
