use weft_iscsi::wire::{Command, Header, Response};
use weft_iscsi::{Operation, Sense, TRANSFER_BYTES_MAX};

use crate::initiator::{GOOD, Initiator, READ, WRITE, fails, on_range};
use crate::nodes::Nodes;
use crate::rig::POOL_BYTES;
use crate::{MIB, noise};

const COMPARE_AND_WRITE: u8 = 0x89;
const WRITE_SAME: u8 = 0x93;

fn unmap(initiator: &mut Initiator, ranges: &[(u64, u32)]) -> crate::initiator::Outcome {
    let bytes = 16 * ranges.len() as u8;
    let mut list = vec![0, bytes + 6, 0, bytes, 0, 0, 0, 0];
    list.extend(ranges.iter().flat_map(|&(at, sectors)| [at, u64::from(sectors) << 32]).flat_map(u64::to_be_bytes));
    initiator.tell(&[0x42, 0, 0, 0, 0, 0, 0, 0, bytes + 8], &list)
}

/// Each run's first sector, its length, and whether it is a hole.
fn runs(initiator: &mut Initiator, address: u64) -> Vec<(u64, u32, bool)> {
    let list = initiator.ask(&[&[0x9e, 0x12][..], &address.to_be_bytes(), &[0, 0, 1, 0]].concat(), 256).unwrap();
    let run = |it: &[u8]| {
        (
            u64::from_be_bytes(it[..8].try_into().unwrap()),
            u32::from_be_bytes(it[8..12].try_into().unwrap()),
            it[12] == 1,
        )
    };
    list[8..].chunks(16).map(run).collect()
}

#[test]
fn device_ids_differ_between_volumes_and_clusters_and_not_between_nodes() {
    let (nodes, elsewhere) = (Nodes::start(MIB), Nodes::start(MIB));
    nodes.open("other", MIB);
    elsewhere.change("disk", |it| it.serial += 1);
    let ids = |nodes: &Nodes, node, name| {
        let mut initiator = nodes.connect(node);
        initiator.log_in(&format!("InitiatorName=a TargetName={}", nodes.target(name))).unwrap();
        let [serial, designators] = [0x80, 0x83].map(|page| initiator.ask(&[0x12, 1, page, 1, 0], 256).unwrap());
        assert_eq!(designators[4..9], [0x01, 0x03, 0, 16, 0x60]);
        [nodes.target(name).into(), serial, designators[8..24].to_vec(), designators]
    };
    let first = ids(&nodes, 0, "disk");
    nodes.open("disk", MIB);
    nodes.change("disk", |it| it.size_bytes *= 2);
    assert_eq!([ids(&nodes, 0, "disk"), ids(&nodes, 1, "disk")], [first.clone(), first.clone()]);
    for other in [ids(&nodes, 0, "other"), ids(&elsewhere, 0, "disk")] {
        assert!(first.iter().zip(&other).all(|(first, other)| first != other));
    }
}

#[test]
fn a_range_past_the_end_is_refused_until_the_volume_has_grown() {
    let nodes = Nodes::start(8 * MIB);
    let (mut initiator, last) = (nodes.session(1, "a", ""), 8 * 2048 - 1);
    for address in [last, last + 1, 1 << 55, u64::MAX] {
        assert_eq!(initiator.write(address, &[1; 1024]), fails(Sense::OUT_OF_RANGE));
        assert_eq!(initiator.read(address, 1024), fails(Sense::OUT_OF_RANGE));
        assert_eq!(unmap(&mut initiator, &[(0, 1), (address, 2)]), fails(Sense::OUT_OF_RANGE));
    }
    assert_eq!(initiator.read(0, TRANSFER_BYTES_MAX as usize + 512), fails(Sense::INVALID_FIELD_IN_CDB));
    assert_eq!(initiator.read(last, 512), Ok(vec![0; 512]));

    nodes.change("disk", |it| it.size_bytes = 4 << 40);
    assert!(initiator.ask(&[0x12, 0, 0, 0, 36], 36).is_ok());
    assert_eq!(initiator.write(last, &[1; 1024]), fails(Sense::CAPACITY_CHANGED));
    assert_eq!(initiator.write(last, &[1; 1024]), GOOD);
    assert_eq!(initiator.ask(&[0x25], 8), Ok(vec![0xff, 0xff, 0xff, 0xff, 0, 0, 2, 0]));
    let capacity = initiator.ask(&[0x9e, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 16], 16);
    assert_eq!(capacity, Ok(vec![0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff, 0, 0, 2, 0, 0, 3, 0xc0, 0]));
}

#[test]
fn an_unmapped_range_is_a_hole_between_unchanged_neighbours() {
    let nodes = Nodes::start(MIB);
    let mut initiator = nodes.session(1, "a", "");
    assert_eq!(initiator.tell(&on_range(WRITE_SAME, 8, 32 * 512), &[7; 512]), GOOD);
    assert_eq!(unmap(&mut initiator, &[(16, 8), (9, 0)]), GOOD);
    assert_eq!(initiator.read(15, 10 * 512), Ok([&[7; 512][..], &[0; 4096], &[7; 512]].concat()));
    assert_eq!(runs(&mut initiator, 9), [(9, 7, false), (16, 8, true), (24, 16, false), (40, 2008, true)]);
}

#[test]
fn a_comparison_that_fails_names_the_byte_and_writes_nothing() {
    let nodes = Nodes::start(MIB);
    let (mut initiator, mut data) = (nodes.session(1, "a", ""), [[0; 512], [1; 512]].concat());
    data[77] = 9;
    assert_eq!(initiator.tell(&on_range(COMPARE_AND_WRITE, 5, 512), &data), fails(Sense::miscompare(77)));
    data[77] = 0;
    assert_eq!(initiator.tell(&on_range(COMPARE_AND_WRITE, 5, 512), &data), GOOD);
    assert_eq!(initiator.tell(&[0x2f, 2, 0, 0, 0, 4, 0, 0, 2], &data), GOOD);
    assert_eq!(initiator.tell(&[0x2f, 6, 0, 0, 0, 5, 0, 0, 2], &[1; 512]), fails(Sense::miscompare(0)));
}

#[test]
fn a_full_pool_fails_writes_with_the_sense_of_a_thin_disk() {
    let nodes = Nodes::start(2 * POOL_BYTES as usize);
    let (mut initiator, data) = (nodes.session(0, "a", ""), noise(1, MIB));
    let refusal =
        (0..2 * POOL_BYTES / MIB as u64).map(|index| initiator.write(index * 2048, &data)).find(Result::is_err);
    assert_eq!(refusal, Some(fails(Sense::SPACE_ALLOCATION_FAILED)));
    assert!(initiator.read(0, MIB) == Ok(data));
    assert_eq!(unmap(&mut initiator, &[(0, 2048)]), GOOD);
}

#[test]
fn another_unit_number_has_no_device() {
    let nodes = Nodes::start(MIB);
    let mut initiator = nodes.session(0, "a", "");
    let mut ask = |cdb: &[u8]| {
        let command = initiator.command(cdb, false, 512);
        initiator.send(Command { lun: 1 << 48, ..command }, &[]);
        initiator.finish(&[])
    };
    assert_eq!(ask(&[0x12, 0, 0, 0, 1]), Ok(vec![0x7f]));
    assert_eq!(ask(&[0xa0, 0, 0, 0, 0, 0, 0, 0, 0, 99]), Ok([&[0, 0, 0, 8][..], &[0; 12]].concat()));
    assert_eq!(ask(&on_range(READ, 0, 512)), fails(Sense::NO_SUCH_UNIT));
}

#[test]
fn a_long_verification_names_the_first_difference() {
    let nodes = Nodes::start(4 * MIB);
    let (mut initiator, mut data) = (nodes.session(0, "a", ""), noise(1, 3 * MIB));
    let mut verify = on_range(0x8f, 0, data.len());
    verify[1] = 2;
    assert_eq!([initiator.write(0, &data), initiator.tell(&verify, &data)], [GOOD, GOOD]);
    data[MIB + 7] ^= 1;
    data[2 * MIB] ^= 1;
    assert_eq!(initiator.tell(&verify, &data), fails(Sense::miscompare(MIB as u32 + 7)));
}

#[test]
fn a_verification_against_one_sector_names_the_byte_in_that_sector() {
    let nodes = Nodes::start(4 * MIB);
    let (mut initiator, mut data) = (nodes.session(1, "a", ""), noise(1, 512).repeat(3 * 2048));
    let verify = |mode: u8| [0x2f, mode, 0, 0, 0, 0, 0, 0x18, 0];
    assert_eq!([initiator.write(0, &data), initiator.tell(&verify(6), &data[..512])], [GOOD, GOOD]);
    [MIB + 515, 2 * MIB + 1].into_iter().for_each(|at| data[at] ^= 1);
    assert_eq!([initiator.write(0, &data), initiator.ask(&verify(0), 0)], [GOOD, GOOD]);
    assert_eq!(initiator.tell(&verify(6), &data[..512]), fails(Sense::miscompare(3)));
}

#[test]
fn a_command_without_the_flag_for_its_data_does_not_pass_for_done() {
    let nodes = Nodes::start(MIB);
    let mut initiator = nodes.session(0, "a", "");
    let (write, read) = (on_range(WRITE, 0, 512), on_range(READ, 0, 512));
    for (cdb, reads) in [(&write[..], false), (&write, true), (&read, false), (&[0x12, 0, 0, 0, 36], false)] {
        let command = initiator.command(cdb, false, 512);
        initiator.send(Command { reads, ..command }, &[]);
        assert_eq!(initiator.finish(&[]), fails(Sense::INVALID_FIELD_IN_COMMAND_UNIT));
    }
    let command = initiator.command(&read, true, 512);
    initiator.send(command, &[]);
    let answer = initiator.receive().unwrap().0;
    assert!(matches!(answer, Header::Response(Response { is_underflow: true, residual_bytes: 512, .. })), "{answer:?}");
}

#[test]
fn an_unmap_has_few_ranges_under_way_and_is_charged_for_them() {
    let nodes = Nodes::start(MIB);
    let (mut initiator, volume) = (nodes.session(0, "a", ""), nodes.rig.volumes.by_name("disk").unwrap().volume());
    assert_eq!(initiator.write(0, &[1; 256 * 512]), GOOD);
    nodes.change("disk", |it| it.settings.operations_per_second = 1.try_into().ok());
    let ranges = (0..256).flat_map(|at: u64| [at, 1 << 32]).flat_map(u64::to_be_bytes);
    let list = Vec::from_iter([0x10, 6, 0x10, 0, 0, 0, 0, 0].into_iter().chain(ranges));
    let command = initiator.command(&[0x42, 0, 0, 0, 0, 0, 0, 0x10, 8], true, list.len());
    initiator.send(command, &list);
    initiator.ping();
    assert!(crate::rig::run(&nodes.rig.core, async move || volume.unwrap().take_traffic())[0].1 < 32);
    assert!(Operation::parse(&command.cdb, MIB as u64).unwrap().memory_bytes(list.len()) >= 32 << 10);
    nodes.change("disk", |it| it.settings.operations_per_second = None);
    assert_eq!([initiator.finish(&[]), initiator.read(0, 256 * 512)], [GOOD, Ok(vec![0; 256 * 512])]);
}
