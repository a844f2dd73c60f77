//! Starting and stopping local members.

use std::path::Path;

use weft_coordinator::Coordinator;
use weft_etcd::{ConnectError, Etcd, LocalEtcd, LocalOptions};

use crate::conformance::put;
use crate::rig::{Rig, run};

#[test]
fn a_member_outlives_the_thread_that_started_it_restarts_with_its_data_and_ends_on_drop() {
    let Some(mut rig) = std::thread::spawn(|| Rig::start(1)).join().unwrap() else { return };
    let etcd = run(rig.connect());
    run(etcd.commit(put("key", ""))).unwrap();
    rig.cluster.kill(0);
    let error = run(Etcd::connect(rig.cluster.options())).err().unwrap();
    assert!(matches!(&error, ConnectError::Unreachable(cause) if cause.contains(&rig.cluster.endpoints()[0])));
    rig.cluster.restart(0).unwrap();
    rig.cluster.wait_until_serving().unwrap();
    assert!(run(etcd.get("key")).unwrap().is_some());

    let wrong = LocalOptions { arguments: vec!["--election-timeout=1".into()], ..LocalOptions::loopback(1) };
    let error = LocalEtcd::start(&rig.directory.path().join("wrong"), &wrong).err().unwrap();
    assert!(error.to_string().contains("etcd-0.log"), "{error}");
    let process = format!("/proc/{}", rig.cluster.pid(0).unwrap());
    drop(rig);
    assert!(!Path::new(&process).exists());
}
