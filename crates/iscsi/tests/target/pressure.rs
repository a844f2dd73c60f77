//! Initiators that withhold data or do not read.

use std::io::Write;
use std::time::{Duration, Instant};

use weft_iscsi::wire::*;
use weft_iscsi::{SEGMENT_BYTES_MAX, WINDOW};
use weft_socket::STALL_TIMEOUT;

use crate::MIB;
use crate::initiator::{GOOD, Initiator, WRITE, on_range};
use crate::nodes::Nodes;

const NO_PINGS: Duration = Duration::from_secs(600);

impl Initiator {
    /// Whether the connection has taken it.
    fn offer(&mut self, header: impl Into<Header>, data: &[u8]) -> bool {
        self.stream.write_all(&self.encode(header, data)).is_ok()
    }
}

fn ping() -> NopOut {
    NopOut { is_immediate: true, task_tag: 1 << 21, transfer_tag: NO_TAG, ..NopOut::default() }
}

#[test]
fn pings_do_not_keep_the_memory_of_a_write_whose_data_is_withheld() {
    // With three quarters of the budget taken, memory is scarce.
    let nodes = Nodes::with(8 * MIB, 8 * MIB, NO_PINGS);
    let mut holders = ["disk", "other", "third"].map(|name| {
        nodes.open(name, 8 * MIB);
        let mut holder = nodes.connect(0);
        holder.log_in(&format!("InitiatorName=a TargetName={}", nodes.target(name))).unwrap();
        holder.begin_write(4 * MIB);
        holder
    });
    let deadline = Instant::now() + STALL_TIMEOUT / 2;
    while holders.iter_mut().all(|holder| holder.offer(ping(), &[0; 4096]) && holder.receive().is_some()) {
        assert!(Instant::now() < deadline);
    }
}

#[test]
fn echoes_lose_their_data_while_the_initiator_does_not_read() {
    let nodes = Nodes::start(MIB);
    let mut initiator = nodes.session(0, "a", "MaxRecvDataSegmentLength=262144");
    let (_, request) = initiator.begin_write(512);
    (0..160).for_each(|_| initiator.send(ping(), &[0; SEGMENT_BYTES_MAX as usize]));
    let echoed_bytes: usize = (0..160).map(|_| initiator.receive().unwrap().1.len()).sum();
    // The kernel's buffers hold some echoes, and the pings that were read last.
    assert!(echoed_bytes < 20 * MIB, "{echoed_bytes}");
    initiator.supply(&request, &[1; 512]);
    assert_eq!(initiator.finish(&[]), GOOD);
}

#[test]
fn sessions_are_closed_beyond_the_overdraft_of_the_node() {
    let (nodes, first_burst) = (Nodes::with(MIB, MIB, NO_PINGS), vec![1; 128 << 10]);
    // Each leaves a window of first bursts unfinished, which is 16 MiB.
    let mut sessions = Vec::from_iter((0..5).map(|index| {
        let mut initiator = nodes.session(0, &format!("host-{index}"), "InitialR2T=No FirstBurstLength=131072");
        let is_open = (0..WINDOW).all(|_| {
            let command = initiator.command(&on_range(WRITE, 0, MIB), true, MIB);
            initiator.offer(Command { is_final: false, ..command }, &first_burst[..512])
        });
        let is_served = is_open && (0..2).all(|_| initiator.offer(ping(), &[]) && initiator.receive().is_some());
        (initiator, is_served)
    }));
    assert!(sessions[0].1);
    sessions.retain_mut(|(initiator, _)| initiator.offer(ping(), &[]) && initiator.receive().is_some());
    assert!(sessions.len() <= 4);
}

#[test]
fn a_discovery_session_takes_no_memory_from_clients() {
    let nodes = Nodes::start(MIB);
    let mut stranger = nodes.connect(0);
    stranger.log_in("InitiatorName=a SessionType=Discovery").unwrap();
    // A whole request, and the start of a long one in the same segment.
    let request = TextRequest { is_immediate: true, is_final: true, transfer_tag: NO_TAG, ..TextRequest::default() };
    let long = stranger.encode(request, &[0; SEGMENT_BYTES_MAX as usize]);
    stranger.stream.write_all(&[&stranger.encode(request, b"SendTargets=All\0"), &long[..100]].concat()).unwrap();
    assert!(stranger.receive().is_some());
    stranger.stream.write_all(&long[100..200]).unwrap();
    nodes.session(0, "b", "").log_out();
    assert_eq!(nodes.budget.used_bytes(), 0);
}
