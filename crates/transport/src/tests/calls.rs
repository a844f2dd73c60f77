use futures_util::future::join_all;
use weft_disk::{SECTOR_BYTES, is_aligned};

use super::*;
use crate::HEAD_BYTES_MAX;
use crate::frame::HEADER_BYTES;
use crate::limits::BATCH_BYTES;
use crate::records::CONTENT_BYTES_MAX;

const LANES: [Lane; 4] = [Lane::Urgent, Lane::Bulk, Lane::Background, Lane::Forwarded];

#[test]
fn messages_of_all_sizes_arrive_whole_and_aligned_in_every_lane() {
    run(async {
        let (node, peers) = pair();
        let mut noise = vec![0; HEAD_BYTES_MAX + 1000];
        rand::fill(&mut noise[..]);
        let noise = Bytes::from(noise);
        let edges = [1, SECTOR_BYTES, CONTENT_BYTES_MAX - HEADER_BYTES, CONTENT_BYTES_MAX, BATCH_BYTES, 1 << 20];
        let bodies = edges.into_iter().flat_map(|bytes| [bytes - 1, bytes, bytes + 1]);
        let sizes = bodies.flat_map(|body| [0, 1, 20_000].map(|head| (head, body))).chain([(HEAD_BYTES_MAX, 0)]);
        join_all(sizes.zip(LANES.iter().cycle()).enumerate().map(async |(start, ((head, body), &lane))| {
            let (head, body) = (noise.slice(start..start + head), noise.slice(start + 9..start + 9 + body));
            let parts = vec![body.slice(..body.len() / 3), Bytes::new(), body.slice(body.len() / 3..)];
            let request = Message { head: head.clone(), body: parts };
            let reply = peers.call(node.address, Service::Fabric, lane, request).await.unwrap();
            assert!(reply.head == head && reply.body.concat() == body);
            assert_eq!(reply.body.len(), body.len().min(1));
            assert!(reply.body.iter().all(|part| is_aligned(part) || part.len() % SECTOR_BYTES > 0));
        }))
        .await;
        assert_eq!(node.accepted.load(Ordering::SeqCst), LANES.len());
    });
}

#[test]
fn the_largest_message_passes_and_larger_ones_are_errors_that_spare_the_connection() {
    run(async {
        let (node, peers) = pair();
        let largest = Message { head: vec![1; HEAD_BYTES_MAX].into(), body: vec![vec![2; 1 << 20].into(); 64] };
        assert_eq!(node.call(&peers, largest.clone()).await.unwrap().total_bytes(), HEAD_BYTES_MAX + BODY_BYTES_MAX);

        let long_head = Message { head: vec![0; HEAD_BYTES_MAX + 1].into(), body: Vec::new() };
        assert!(refused(node.call(&peers, long_head).await).contains("limits"));
        let long_body = Message { head: Bytes::new(), body: [largest.body, vec!["x".into()]].concat() };
        assert!(refused(node.call(&peers, long_body).await).contains("limits"));
        assert!(unreachable(node.call(&peers, message("flood", "")).await).contains("too large"));
        node.ping(&peers).await;
        assert_eq!(node.accepted.load(Ordering::SeqCst), 1);
    });
}

#[test]
fn a_reply_overtakes_a_slow_one() {
    run(async {
        let (node, peers) = pair();
        let slow = node.call(&peers, message("wait", "slow"));
        node.ping(&peers).await;
        node.open_gate();
        assert_eq!(slow.await.unwrap().body, ["slow"]);
    });
}

#[test]
fn a_service_is_served_while_its_handler_exists() {
    run(async {
        let (node, peers) = pair();
        let call = |service| peers.call(node.address, service, Lane::Urgent, Message::default());
        assert!(unreachable(call(Service::Nfs).await).contains("does not serve Nfs"));
        let echo = Arc::new(Echo { gate: Semaphore::new(0), started: 0.into(), finished: 0.into() });
        node.serve(Service::Nfs, &echo);
        call(Service::Nfs).await.unwrap();
        unreachable(call(Service::Admin).await);
        assert_eq!((echo.started.load(Ordering::SeqCst), node.started()), (1, 0));
        drop(echo);
        unreachable(call(Service::Nfs).await);
    });
}

#[test]
fn calls_fail_when_a_peer_dies_and_work_once_it_is_back() {
    run(async {
        let (key, listener) = (ClusterKey::generate(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        let (node, peers) = (Node::start_on(&key, listener.try_clone().unwrap()), Peers::new(&key, None));
        let call = node.call(&peers, message("wait", ""));
        until(|| node.started() == 1).await;
        drop(node);
        unreachable(call.await);

        let node = Node::start_on(&key, listener);
        node.ping(&peers).await;
        assert_eq!(node.started(), 1, "a request is never sent again");
    });
}

#[test]
fn a_closed_port_is_unreachable_by_name() {
    run(async {
        let closed = tokio::net::TcpSocket::new_v4().unwrap();
        closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let (address, peers) = (closed.local_addr().unwrap(), Peers::new(&ClusterKey::generate(), None));
        let text = unreachable(peers.call(address, Service::Admin, Lane::Urgent, Message::default()).await);
        assert!(text.contains(&address.to_string()) && text.contains("Connection refused"), "{text}");
    });
}

#[test]
fn each_core_has_its_own_connection_until_the_peers_are_dropped() {
    run(async {
        let (node, peers) = pair();
        let (peers, other_core) = (Arc::new(peers), Core::start("other".into()).unwrap());
        node.ping(&peers).await;
        let (shared, to) = (peers.clone(), node.address);
        let call = move || shared.call(to, Service::Fabric, Lane::Bulk, Message::default());
        other_core.run(move || async move { call().await }).await.unwrap();
        assert_eq!(node.connections(), 2);
        drop(peers);
        until(|| node.connections() == 0).await;
    });
}

#[test]
fn a_request_runs_to_its_end_after_its_connection_broke() {
    run(async {
        let (node, peers) = pair();
        let call = node.call(&peers, message("wait", ""));
        until(|| node.started() == 1).await;
        drop(peers);
        unreachable(call.await);
        until(|| node.connections() == 0).await;
        node.open_gate();
        until(|| node.echo.finished.load(Ordering::SeqCst) == 1).await;
    });
}
