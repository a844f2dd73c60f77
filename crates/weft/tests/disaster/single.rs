//! `weft recover` on a single node.

use std::fs;

use crate::rig::{Rig, SERVE, coordinator_files, files_in};
use crate::stored::{Stored, stores};

/// Returns with the node killed.
fn serves_all(rig: &Rig, stored: &mut Stored, before: &[String]) {
    rig.says("check", "all is sound");
    let node = rig.serve("");
    assert_eq!(stores(rig), before);
    stored.verify(rig);
    stored.add(rig, "default");
    drop(node);
}

#[test]
fn a_deleted_or_damaged_coordinator_is_rebuilt() {
    let (rig, mut stored) = (Rig::new(), Stored::default());
    rig.fails("recover", &["--disk"]);
    let node = rig.serve("");
    rig.succeeds("share create Other --quota 1GiB --copies 1");
    ["Other", "default"].into_iter().for_each(|share| stored.add(&rig, share));
    stored.add_volume(&rig, "Disk");
    let before = stores(&rig);
    rig.fails("recover", &["in use", "stop it"]);
    drop(node);
    rig.fails("recover", &["is sound"]);

    coordinator_files(&rig.data).iter().for_each(|file| fs::remove_file(file).unwrap());
    rig.fails(SERVE, &["weft recover"]);
    rig.says("recover", "Volume Disk is back.\nShare Other is back");
    serves_all(&rig, &mut stored, &before);

    coordinator_files(&rig.data).iter().for_each(|file| fs::write(file, "rubbish").unwrap());
    rig.succeeds("recover");
    serves_all(&rig, &mut stored, &before);
}

#[test]
fn a_coordinator_from_a_backup_is_not_believed() {
    let (rig, mut stored) = (Rig::new(), Stored::default());
    let node = rig.serve("--disk first --disk second,size=1GiB");
    rig.succeeds("share create brief");
    stored.add(&rig, "default");
    node.stop();
    let backup = coordinator_files(&rig.data).into_iter().map(|file| (fs::read(&file).unwrap(), file));
    let backup: Vec<_> = backup.collect();

    let node = rig.serve("");
    rig.succeeds("share delete brief --yes");
    rig.succeeds("share create later");
    stored.add_volume(&rig, "brief");
    ["later", "default"].into_iter().for_each(|share| stored.add(&rig, share));
    let before = stores(&rig);
    drop(node);
    backup.iter().for_each(|(bytes, file)| fs::write(file, bytes).unwrap());
    rig.fails(SERVE, &["later state", "weft recover"]);
    rig.succeeds("recover");
    serves_all(&rig, &mut stored, &before);

    // With the data directory, the list of disks is gone too.
    fs::remove_dir_all(&rig.data).unwrap();
    rig.fails("recover --disk first", &["second", "--without-missing"]);
    rig.succeeds("recover --disk first --disk second");
    serves_all(&rig, &mut stored, &before);
}

#[test]
fn a_deleted_share_that_turns_up_again_is_kept_under_another_name() {
    let rig = Rig::new();
    rig.serve("").stop();
    let replicas = files_in(&rig.data).into_iter().filter(|file| file.extension().is_some_and(|kind| kind == "extent"));
    let replicas: Vec<_> = replicas.map(|file| (fs::read(&file).unwrap(), file)).collect();
    let node = rig.serve("");
    rig.succeeds("share delete default --yes");
    rig.succeeds("share create default");
    node.stop();
    replicas.iter().for_each(|(bytes, file)| fs::write(file, bytes).unwrap());
    rig.fails(SERVE, &["data that the coordinator does not know", "weft recover"]);
    let report = rig.succeeds("recover");
    assert!(report.contains("Share default is back") && report.contains("Share recovered-"), "{report}");
}
