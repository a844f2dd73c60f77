//! What clients can still do while a cluster has too few nodes to take writes.

use std::pin::pin;

use futures_util::future::{Either, select};
use weft_bench::nfs::{Client, Target};

use crate::cluster::{Cluster, wait_until_status_says};
use crate::files::{MIB, noise, store};
use crate::rig::run;

#[test]
fn a_new_client_of_version_4_opens_and_reads_a_file_while_writes_wait() {
    let mut cluster = Cluster::new(&["", ""]);
    let content = noise(1, MIB + 5000);
    run(async {
        let writer = cluster.rigs[0].mount("default").await;
        store(&writer, "old", &content).await.unwrap();
        cluster.kill(1, 0);
        wait_until_status_says(&cluster.rigs[0], "too few nodes are healthy (1) for --min-copies 2");

        let port = Some(cluster.rigs[0].port("nfs"));
        let target = Target { host: "127.0.0.1".into(), nfs_port: port, mount_port: port, path: "/default".into() };
        let reading = pin!(async {
            let reader = Client::mount_v41(&target, 1).await.unwrap();
            // The second open is the one that could earn a delegation, which would have to be journalled.
            for _ in 0..2 {
                let file = reader.open(&reader.root(), "old", false).await.unwrap();
                assert!(reader.read(&file, 0, 2 * MIB as u32).await.unwrap() == content);
                reader.close(&file).await.unwrap();
            }
        });
        let mut writing = pin!(store(&writer, "new", &content));
        assert!(matches!(select(&mut writing, reading).await, Either::Right(_)), "the write did not wait");
        cluster.restart(1);
        writing.await.unwrap();
    });
}
