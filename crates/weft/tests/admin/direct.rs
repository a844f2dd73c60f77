//! Large reads through a node that does not own the share, which takes the bytes from the replicas.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bytes::Bytes;
use weft_bench::nfs::{Client, Error, Stability, Status, Target};

use crate::cluster::Cluster;
use crate::files::{MIB, load, noise, store};
use crate::rig::{Rig, files_in, run, wait_until};

fn direct_reads(rig: &Rig) -> u64 {
    rig.json("status")["direct_reads"].as_u64().unwrap()
}

/// The replica on this node that holds `needle`, and where.
fn find(rig: &Rig, needle: &[u8]) -> Option<(PathBuf, u64)> {
    let is_replica = |path: &PathBuf| path.extension().is_some_and(|kind| kind == "extent");
    files_in(&rig.path("disk")).into_iter().filter(is_replica).find_map(|path| {
        let sector = fs::read(&path).ok()?.chunks(4096).position(|sector| sector.starts_with(needle))?;
        Some((path, sector as u64 * 4096))
    })
}

#[test]
fn large_reads_through_another_node_are_direct_and_right() {
    // With two copies, one of the fronts has no replica of any given extent.
    let cluster = Cluster::new(&["", "", ""]);
    let owner = &cluster.rigs[0];
    owner.succeeds("share set default --any-port");
    for (index, front) in cluster.rigs.iter().enumerate().skip(1) {
        run(async {
            let (writer, reader) = (owner.mount("default").await, front.mount("default").await);
            let plain = noise(index as u64, 9 * MIB);
            let packed = Bytes::from(b"warp and weft ".repeat(MIB)).slice(..2 * MIB);
            let sparse = Bytes::from([&plain[..5000], &vec![0; 2 * MIB], &plain[..MIB - 5000]].concat());
            for (name, content) in [("plain", &plain), ("packed", &packed), ("sparse", &sparse)] {
                let file = store(&writer, &format!("{name}{index}"), content).await.unwrap();
                let before = direct_reads(front);
                for _ in ["cold", "cached"] {
                    assert!(load(&reader, &file).await.unwrap() == *content, "{name}");
                }
                assert!(direct_reads(front) > before + (content.len() / MIB) as u64, "{name}");
            }

            let file = writer.lookup(&writer.root(), format!("plain{index}")).await.unwrap();
            let (mut content, before) = (plain.to_vec(), direct_reads(front));
            assert!(reader.read(&file, 3, 4096).await.unwrap() == content[3..][..4096]);
            assert_eq!(direct_reads(front), before, "a small read is forwarded");
            for (seed, (offset, bytes)) in (10..).zip([(0, MIB), (7, 100), (500_000, 200_000), (0, MIB)]) {
                let new = noise(seed, bytes);
                content[offset..][..bytes].copy_from_slice(&new);
                writer.write(&file, offset as u64, new, Stability::Unstable).await.unwrap();
                assert!(reader.read(&file, 0, MIB as u32).await.unwrap() == content[..MIB]);
                writer.commit(&file).await.unwrap();
                assert!(reader.read(&file, 1, MIB as u32).await.unwrap() == content[1..][..MIB]);
            }
            assert!(direct_reads(front) >= before + 4);

            let port = Some(front.port("nfs"));
            let target = Target { host: "127.0.0.1".into(), nfs_port: port, mount_port: port, path: "/default".into() };
            let (modern, before) = (Client::mount_v41(&target, 1).await.unwrap(), direct_reads(front));
            let opened = modern.open(&modern.root(), format!("plain{index}"), false).await.unwrap();
            assert!(modern.read(&opened, 0, 10 * MIB as u32).await.unwrap() == content);
            assert!(direct_reads(front) >= before + 9);
            modern.close(&opened).await.unwrap();

            owner.succeeds("share set default --allow 127.9.0.0/16");
            let refused = reader.read(&file, 0, MIB as u32).await;
            assert!(matches!(refused, Err(Error::Status(Status::Access))), "what is cached is no way in");
            owner.succeeds("share set default --allow loopback");
        });
    }
    assert_eq!(direct_reads(owner), 0);
}

#[test]
fn a_damaged_copy_at_the_front_is_passed_over_and_then_mended_by_repair() {
    let mut cluster = Cluster::new(&["", ""]);
    let content = noise(1, 2 * MIB);
    let file = run(async { store(&cluster.rigs[0].mount("default").await, "file", &content).await.unwrap() });
    // That seals the extent.
    cluster.restart(0);
    cluster.rigs[0].succeeds("share move default n0");
    let (front, needle) = (&cluster.rigs[1], &content[MIB + 8192..][..32]);
    let (path, offset) = find(front, needle).expect("the front has a copy");
    File::options().write(true).open(path).unwrap().write_all_at(b"rot", offset).unwrap();
    assert!(run(async { load(&front.mount("default").await, &file).await.unwrap() }) == content);
    assert_eq!(direct_reads(front), 2);
    wait_until("the copy is mended", || find(front, needle).is_some());
    assert_eq!(front.json("status")["damaged_reads"], 0);
}
