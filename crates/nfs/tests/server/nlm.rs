//! The locks of NFSv3 clients, whose portmappers and lock managers the tests play.

pub mod host;

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use weft_fs::Settings;
use weft_nfs::Limits;
use weft_nfs::wire::nlm::*;
use weft_nfs::wire::rpc::{AcceptStatus, ReplyError};
use weft_nfs::wire::{Handle, nfs3, nsm};

use crate::client::{mode, user};
use crate::discovery::over_udp;
use crate::mesh::{DEFAULT, Fault, Mesh};
use crate::node::{Node, open_settings, wait_until};
use host::*;

fn new_file(node: &Node, share: &str) -> Handle {
    node.client().create(node.client().mount(share).unwrap(), "file")
}

/// A node, a file, and two hosts, of which the first has all of it locked.
fn contended() -> (Node, Handle, Host, Host) {
    let daemons = Daemons::start();
    let node = Node::on(SERVER.into(), daemons.limits());
    let (file, holder, waiter) = (new_file(&node, "default"), Host::new("a", &node), daemons.host("b", &node));
    assert_eq!(holder.lock(file, ALL), Status::Granted);
    (node, file, holder, waiter)
}

#[test]
fn locks_exclude_other_hosts_and_processes_by_range_and_kind() {
    let node = Node::start();
    let (file, a, b) = (new_file(&node, "default"), Host::new("a", &node), Host::new("b", &node));
    assert_eq!([a.lock(file, (10, 10)), a.lock(file, (100, 0)), a.lock(file, (10, 5))], [Status::Granted; 3]);
    assert_eq!([b.lock(file, (19, 1)), b.lock(file, (u64::MAX, 9))], [Status::Denied; 2]);
    assert_eq!(b.lock(file, (20, 80)), Status::Granted);
    let held = |offset, bytes| Some(Holder { is_exclusive: true, process: 1, owner: object("1@a"), offset, bytes });
    assert_eq!(
        [b.test(file, (0, 11)), b.test(file, (500, 1)), b.test(file, (0, 10))],
        [held(10, 10), held(100, 0), None]
    );
    let sibling = Lock { region: Region { process: 2, ..a.region(file, (10, 1)) }, ..a.request(file, ALL) };
    assert_eq!(a.client.call(sibling).status, Status::Denied);

    assert_eq!(a.unlock(file, (12, 2)), Status::Granted);
    assert_eq!([b.test(file, (12, 2)), b.test(file, (12, 3))], [None, held(14, 6)]);
    let shared = |host: &Host| host.client.call(Lock { is_exclusive: false, ..host.request(file, (0, 5)) }).status;
    assert_eq!([shared(&a), shared(&b), a.lock(file, (0, 5))], [Status::Granted, Status::Granted, Status::Denied]);
    assert_eq!(Host::new("stranger", &node).unlock(file, ALL), Status::Granted);
    assert_eq!(over_udp(node.nfs, a.request(file, (20, 1))).unwrap().status, Status::Denied);
}

#[test]
fn a_lock_needs_admission_a_file_and_some_right_to_it() {
    let node = Node::start();
    let (file, root, mut host) = (new_file(&node, "default"), node.client(), Host::new("a", &node));
    host.client.credentials = user(7, &[]);
    let chmod = |bits| root.call(nfs3::SetAttr { object: file, attributes: mode(bits), guard_ctime: None }).unwrap();
    assert_eq!(host.lock(file, ALL), Status::Granted);
    chmod(0o600);
    assert_eq!([host.lock(file, ALL), host.unlock(file, ALL)], [Status::Failed, Status::Granted]);
    chmod(0o602);
    assert_eq!(host.lock(file, ALL), Status::Granted);
    let attributes = nfs3::NewAttributes { uid: Some(7), ..mode(0) };
    root.call(nfs3::SetAttr { object: file, attributes, guard_ctime: None }).unwrap();
    assert_eq!(host.lock(file, ALL), Status::Granted);
    assert_eq!(
        [host.lock(root.root(), ALL), host.lock(Handle::new(b"x").unwrap(), ALL)],
        [Status::Failed, Status::Stale]
    );
    node.share("default").set_settings(Settings::default());
    assert_eq!([host.lock(file, ALL), host.unlock(file, ALL), host.cancel(file, ALL)], [Status::Failed; 3]);
}

#[test]
fn a_lock_outlives_a_crash() {
    let (node, file, _, _) = contended();
    let node = node.crash_and_restart();
    let (a, b) = (Host::new("a", &node), Host::new("b", &node));
    assert_eq!(
        [b.lock(file, ALL), a.unlock(file, ALL), b.lock(file, ALL)],
        [Status::Denied, Status::Granted, Status::Granted]
    );
}

#[test]
fn a_blocked_lock_is_granted_from_the_address_that_was_called() {
    let (_node, file, holder, waiter) = contended();
    assert_eq!([waiter.wait_for(file, (5, 5)), waiter.wait_for(file, (5, 5))], [Status::Blocked; 2]);
    holder.unlock(file, ALL);
    let call = waiter.next_call();
    let Granted { lock } = call.arguments();
    assert_eq!((call.source, lock.is_exclusive, lock.region), (SERVER.into(), true, waiter.region(file, (5, 5))));
    call.reply(&Answer { cookie: lock.cookie, status: Status::Granted });
    assert_eq!([waiter.lock(file, (0, 1)), holder.lock(file, (5, 1))], [Status::Granted, Status::Denied]);
}

#[test]
fn a_grant_reaches_a_host_over_ipv6() {
    let daemons = Daemons::on(Ipv6Addr::LOCALHOST.into());
    let node = Node::on(Ipv6Addr::LOCALHOST.into(), daemons.limits());
    let (file, holder, waiter) = (new_file(&node, "default"), Host::new("a", &node), daemons.host("b", &node));
    assert_eq!([holder.lock(file, ALL), waiter.wait_for(file, ALL)], [Status::Granted, Status::Blocked]);
    holder.unlock(file, ALL);
    waiter.answer_grant(Status::Granted);
}

#[test]
fn a_refused_grant_leaves_the_lock_free() {
    let (_node, file, holder, waiter) = contended();
    waiter.wait_for(file, ALL);
    holder.unlock(file, ALL);
    waiter.answer_grant(Status::Denied);
    wait_until(|| holder.test(file, ALL).is_none());
}

#[test]
fn a_cancelled_request_leaves_the_lock_free_even_if_it_crosses_the_grant() {
    let (_node, file, holder, waiter) = contended();
    waiter.wait_for(file, ALL);
    assert_eq!([waiter.cancel(file, ALL), waiter.cancel(file, ALL)], [Status::Granted, Status::Denied]);
    holder.unlock(file, ALL);
    assert_eq!([holder.lock(file, ALL), waiter.wait_for(file, (1, 1))], [Status::Granted, Status::Blocked]);
    holder.unlock(file, ALL);
    assert_eq!(waiter.answer_grant(Status::Granted).offset, 1);
    assert_eq!([waiter.cancel(file, (1, 1)), holder.lock(file, ALL)], [Status::Granted; 2]);
}

#[test]
fn a_grant_whose_answer_is_lost_is_kept_and_sent_again() {
    let (_node, file, holder, waiter) = contended();
    waiter.wait_for(file, ALL);
    holder.unlock(file, ALL);
    drop(waiter.next_call());
    waiter.answer_grant(Status::Denied);
    assert_eq!([waiter.lock(file, (0, 1)), holder.lock(file, (1, 1))], [Status::Granted, Status::Denied]);
}

#[test]
fn a_host_that_vanishes_while_it_waits_gets_no_lock() {
    let (_node, file, holder, waiter) = contended();
    waiter.wait_for(file, ALL);
    let daemons = waiter.daemons();
    wait_until(|| daemons.lookups() == 1);
    daemons.unregister();
    holder.unlock(file, ALL);
    wait_until(|| daemons.lookups() == 2 && holder.test(file, ALL).is_none());
}

#[test]
fn messages_over_udp_are_answered_by_messages() {
    let (_node, file, holder, host) = contended();
    let (cookie, region) = (object("cookie"), host.region(file, ALL));
    let answer = |status| Answer { cookie: cookie.clone(), status };
    host.post(TestMessage { test: Test { cookie: cookie.clone(), is_exclusive: false, region: region.clone() } });
    let TestResult { answer: tested } = host.next_call().arguments();
    assert_eq!((tested.answer, tested.holder.unwrap().owner), (answer(Status::Denied), object("1@a")));

    let block = || {
        host.post(LockMessage { lock: Lock { blocks: true, ..host.request(file, ALL) } });
        assert_eq!(host.next_call().arguments::<LockResult>().answer, answer(Status::Blocked));
    };
    block();
    let cancel = Cancel { cookie: cookie.clone(), blocks: true, is_exclusive: true, region: region.clone() };
    host.post(CancelMessage { cancel });
    assert_eq!(host.next_call().arguments::<CancelResult>().answer, answer(Status::Granted));
    for status in [Status::Denied, Status::Granted] {
        wait_until(|| holder.lock(file, ALL) == Status::Granted);
        block();
        holder.unlock(file, ALL);
        let GrantedMessage { lock } = host.next_call().arguments();
        host.post(GrantedResult { answer: Answer { cookie: lock.cookie, status } });
    }
    assert_eq!(holder.lock(file, ALL), Status::Denied);
    host.post(UnlockMessage { unlock: Unlock { cookie: cookie.clone(), region } });
    assert_eq!(host.next_call().arguments::<UnlockResult>().answer, answer(Status::Granted));
    assert_eq!(holder.lock(file, ALL), Status::Granted);
}

#[test]
fn a_message_over_tcp_is_answered_unless_no_share_admits_its_host() {
    let (node, file, _, host) = contended();
    host.client.call(LockMessage { lock: host.request(file, ALL) });
    assert_eq!(host.next_call().arguments::<LockResult>().answer.status, Status::Denied);
    let elsewhere = Settings { allow: vec!["192.0.2.0/24".parse().unwrap()], ..open_settings() };
    ["default", "other"].iter().for_each(|name| node.share(name).set_settings(elsewhere.clone()));
    host.client.call(LockMessage { lock: host.request(file, ALL) });
    assert_eq!(host.daemons().lookups(), 1);
}

#[test]
fn a_repeated_call_undoes_nothing_that_came_after_it() {
    let (_node, file, a, b) = contended();
    let (lock, unlock) = (b.client.encode(&b.request(file, ALL)), b.client.encode(&b.release(file, ALL)));
    let (refused, send) =
        (b.client.encode(&b.request(file, ALL)), |call: &[u8]| b.client.exchange::<Lock>(call).unwrap().status);
    assert_eq!(send(&refused), Status::Denied);
    a.unlock(file, ALL);
    assert_eq!(
        [send(&lock), send(&unlock), send(&lock), send(&refused)],
        [Status::Granted, Status::Granted, Status::Granted, Status::Denied]
    );
    assert_eq!(a.test(file, ALL), None);
    assert_eq!(
        [b.lock(file, ALL), send(&unlock), a.lock(file, ALL)],
        [Status::Granted, Status::Granted, Status::Denied]
    );
}

#[test]
fn a_reboot_frees_the_locks_of_that_host_in_every_share() {
    let (node, file, mut holder, other) = contended();
    let (second, notify) = (new_file(&node, "other"), |state| nsm::Notify { host: object("a"), state });
    let held = || [file, second].map(|file| other.test(file, (0, 1)).is_some());
    holder.lock(second, ALL);
    other.client.call(notify(3));
    holder.client.call(notify(holder.state));
    assert_eq!(held(), [true; 2]);
    holder.client.call(notify(3));
    assert_eq!(held(), [false; 2]);

    [file, second].into_iter().for_each(|file| assert_eq!(holder.lock(file, ALL), Status::Granted));
    holder.state = 5;
    holder.lock(file, (1, 1));
    wait_until(|| held() == [false; 2]);
    assert!(other.test(file, (1, 1)).is_some());
}

#[test]
fn the_status_monitor_is_not_taken_for_the_machines_own() {
    let node = Node::start();
    assert_eq!(over_udp(node.nfs, nsm::Null {}), Err(ReplyError::NotRun(AcceptStatus::ProgramUnavailable)));
    assert_eq!(
        over_udp(node.nfs, nsm::Stat { host: object("a") }),
        Ok(nsm::StatAnswer { has_failed: false, state: 1 })
    );
}

#[test]
fn reservations_and_unmonitored_locks_last_until_they_are_freed() {
    let node = Node::start();
    let (file, a, b) = (new_file(&node, "default"), Host::new("a", &node), Host::new("b", &node));
    let share = |host: &Host, access, deny| {
        let Region { host, file, owner, .. } = host.region(file, ALL);
        Share { cookie: object(""), reservation: Reservation { host, file, owner, deny, access }, is_reclaim: false }
    };
    let open = |host: &Host, access, deny| host.client.call(share(host, access, deny)).answer.status;
    let lock =
        |host: &Host| host.client.call(UnmonitoredLock { lock: Lock { blocks: true, ..host.request(file, ALL) } });
    assert_eq!([open(&a, Uses::Read, Uses::Write), lock(&a).status], [Status::Granted; 2]);
    assert_eq!(
        [open(&b, Uses::Write, Uses::Neither), open(&b, Uses::Read, Uses::Read), lock(&b).status],
        [Status::Denied; 3]
    );
    a.client.call(FreeAll { host: object("a"), state: a.state });
    assert_eq!([open(&b, Uses::Both, Uses::Both), lock(&b).status], [Status::Granted; 2]);
    assert_eq!(open(&a, Uses::Read, Uses::Neither), Status::Denied);
    b.client.call(Unshare { share: share(&b, Uses::Both, Uses::Both) });
    assert_eq!(open(&a, Uses::Read, Uses::Neither), Status::Granted);
}

#[test]
fn one_address_has_a_bounded_number_of_waiters() {
    let (_node, file, _, waiter) = contended();
    waiter.daemons().unregister();
    (0..1024).for_each(|offset| assert_eq!(waiter.wait_for(file, (offset, 1)), Status::Blocked));
    assert_eq!(waiter.wait_for(file, ALL), Status::NoLocks);
    waiter.cancel(file, (0, 1));
    assert_eq!(waiter.wait_for(file, ALL), Status::Blocked);
}

#[test]
fn locks_and_waiters_work_through_other_nodes_and_follow_the_owner() {
    let daemons = Daemons::on(Ipv4Addr::new(127, 0, 0, 23).into());
    let mesh = Mesh::with(daemons.limits());
    let (file, holder) = (new_file(&mesh.nodes[0], "default"), Host::new("a", &mesh.nodes[1]));
    let waiter = daemons.host("b", &mesh.nodes[2]);
    mesh.state().faults.extend([Fault::LoseReply; 3]);
    assert_eq!([holder.lock(file, ALL), waiter.wait_for(file, ALL)], [Status::Granted, Status::Blocked]);
    mesh.hand_over(DEFAULT, 1);
    assert_eq!(Host::new("a", &mesh.nodes[0]).unlock(file, ALL), Status::Granted);
    waiter.answer_grant(Status::Granted);
    assert_eq!(holder.lock(file, ALL), Status::Denied);
    waiter.client.call(nsm::Notify { host: object("b"), state: 3 });
    assert_eq!(holder.lock(file, ALL), Status::Granted);
}

#[test]
fn a_client_is_told_to_try_again_while_no_node_has_the_share() {
    let reopen_timeout = Duration::from_millis(100);
    let mesh = Mesh::with(Limits { reopen_timeout, ..crate::node::limits() });
    let (file, host, start) = (new_file(&mesh.nodes[0], "default"), Host::new("a", &mesh.nodes[0]), Instant::now());
    mesh.close(DEFAULT);
    let call = host.client.encode(&host.request(file, ALL));
    assert!(host.client.exchange::<Lock>(&call).unwrap().status == Status::Grace && start.elapsed() >= reopen_timeout);
    mesh.hand_over(DEFAULT, 2);
    assert_eq!(host.client.exchange::<Lock>(&call).unwrap().status, Status::Granted);
}
