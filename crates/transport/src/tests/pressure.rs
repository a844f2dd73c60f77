use futures_util::future::{join_all, try_join_all};

use super::*;
use crate::limits::{WINDOW_BYTES, WINDOW_REQUESTS};

#[test]
fn a_call_dropped_before_it_is_sent_frees_its_buffers_and_never_runs() {
    run(async {
        let (node, peers) = pair();
        // First while connecting, then on the open connection.
        for pings in 1..=2 {
            let body = Bytes::from(vec![1; 100]);
            drop(node.call(&peers, message("", body.clone())));
            assert!(body.is_unique());
            node.ping(&peers).await;
            assert_eq!(node.started(), pings);
        }
    });
}

#[test]
fn calls_dropped_after_they_were_sent_give_their_room_back() {
    run(async {
        let (node, peers) = pair();
        let calls: Vec<_> = (0..WINDOW_REQUESTS).map(|_| node.call(&peers, message("wait", ""))).collect();
        until(|| node.started() == WINDOW_REQUESTS).await;
        drop(calls);
        node.open_gate();
        node.ping(&peers).await;
        assert_eq!(node.accepted.load(Ordering::SeqCst), 1);
    });
}

#[test]
fn calls_beyond_the_window_wait_and_hold_up_no_other_lane() {
    for (body_bytes, admitted) in [(0, WINDOW_REQUESTS), (WINDOW_BYTES / 8, 8)] {
        run(async {
            let (node, peers) = pair();
            let request = message("wait", vec![0; body_bytes]);
            let calls: Vec<_> = (0..admitted + 3).map(|_| node.call(&peers, request.clone())).collect();
            until(|| node.started() >= admitted).await;
            peers.call(node.address, Service::Fabric, Lane::Urgent, Message::default()).await.unwrap();
            assert_eq!(node.started(), admitted + 1);
            node.open_gate();
            try_join_all(calls).await.unwrap();
        });
    }
}

#[test]
fn a_frozen_peer_holds_one_abandoned_request_at_most_and_then_loses_its_connection() {
    run(async {
        let (node, peers) = pair();
        node.ping(&peers).await;
        let (thaw, frozen) = std::sync::mpsc::channel::<()>();
        let (report, reported) = tokio::sync::oneshot::channel();
        node.core.spawn(move || async move {
            report.send(()).unwrap();
            frozen.recv().unwrap_err();
        });
        reported.await.unwrap();

        let mut bodies = Vec::new();
        for _ in 0..100 {
            let body = Bytes::from(vec![0; 1 << 20]);
            let call = node.call(&peers, message("", body.clone()));
            assert!(!matches!(tokio::time::timeout(Duration::from_millis(1), call).await, Ok(Ok(_))));
            bodies.push(body);
            assert!(bodies.iter().filter(|body| !body.is_unique()).count() <= 1);
        }
        for result in join_all([0, 1].map(|_| node.call(&peers, message("patient", "")))).await {
            unreachable(result);
        }
        assert!(bodies.iter().all(Bytes::is_unique));

        drop(thaw);
        node.ping(&peers).await;
    });
}
