use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::timeout;
use weft_volume::{ATTACHMENTS_MAX, Chap, Client, Description, Ending, Error, Protocol, Settings};

use crate::rig::{Rig, run};
use crate::{client, read};

fn from(address: &str, protocol: Protocol) -> Client {
    Client { address: Some(address.parse().unwrap()), protocol, ..client() }
}

#[test]
fn a_client_is_cut_off_when_the_list_or_a_secret_no_longer_admits_it() {
    let rig = Rig::start();
    let listing = rig.open("disk", 4096);
    let attach = |client| rig.volumes.attach(listing.clone(), client);
    let refusal = attach(from("10.0.0.1", Protocol::Nbd)).err();
    assert_eq!(refusal, Some(Ending::NotAdmitted("10.0.0.1".parse().unwrap())));
    let clients = [client(), from("::ffff:127.0.0.1", Protocol::Iscsi), from("127.0.0.1", Protocol::Nbd)];
    let disks = clients.map(|client| attach(client).unwrap());
    let errors = || disks.clone().map(|disk| run(&rig.core, async move || disk.read(0, 512).await.err()));

    rig.change("disk", |it| it.settings.chap = Some(Chap { user: "u".into(), secret: "s".into() }));
    let unproven = Some(Error::Ended(Ending::Unproven));
    assert_eq!(errors(), [None, None, unproven.clone()]);
    rig.change("disk", |it| it.settings.allow.clear());
    let unlisted = Some(Error::Ended(Ending::NotAdmitted("127.0.0.1".parse().unwrap())));
    assert_eq!(errors(), [None, unlisted, unproven]);
    rig.volumes.remove(listing.description().id);
    assert_eq!(errors()[0], Some(Error::Ended(Ending::Deleted)));
    assert_eq!(attach(client()).err(), Some(Ending::Deleted));
}

#[test]
fn connections_past_the_limit_are_refused_until_one_ends() {
    let rig = Rig::start();
    let listing = rig.open("disk", 4096);
    let attach = || rig.volumes.attach(listing.clone(), client());
    let mut held: Vec<_> = (0..ATTACHMENTS_MAX).map(|_| attach().unwrap()).collect();
    assert_eq!(attach().err(), Some(Ending::Crowded));
    held.pop();
    assert!(attach().is_ok());
}

#[test]
fn a_write_that_is_read_from_a_closed_connection_does_not_land_after_its_successor() {
    let (rig, is_open) = (Rig::start(), Arc::new(AtomicBool::new(true)));
    let (listing, seen) = (rig.open("disk", 4096), is_open.clone());
    let first = Client { is_connected: Box::new(move || seen.load(Ordering::SeqCst)), ..client() };
    let [old, new] = [first, client()].map(|client| rig.volumes.attach(listing.clone(), client).unwrap());
    run(&rig.core, async move || {
        old.write(0, vec![1; 512].into()).await.unwrap();
        is_open.store(false, Ordering::SeqCst);
        new.write(0, vec![3; 512].into()).await.unwrap();
        assert_eq!(old.write(0, vec![2; 512].into()).await, Err(Error::Ended(Ending::Disconnected)));
        assert_eq!(read(&new, 0, 512).await, [3; 512]);
    });
}

#[test]
fn lifting_a_rate_limit_frees_the_requests_that_wait_under_it() {
    let rig = Rig::start();
    let disk = rig.volumes.attach(rig.open("disk", 1 << 20), client()).unwrap();
    rig.change("disk", |it| it.settings.bytes_per_second = 1.try_into().ok());
    let volumes = rig.volumes.clone();
    run(&rig.core, async move || {
        read(&disk, 0, 1 << 20).await;
        let mut held = pin!(read(&disk, 0, 512));
        assert!(timeout(Duration::from_millis(20), &mut held).await.is_err());
        let description = Description::clone(&disk.listing().description());
        volumes.announce(Description { settings: Settings::default(), ..description });
        assert!(timeout(Duration::from_secs(30), held).await.is_ok());
    });
}
