use weft_fs::{NOBODY, NewTime, Permissions, ROOT, Refusal, Settings, Share, Shares, Time};

use crate::*;

fn owner(uid: Option<u32>, gid: Option<u32>) -> NewAttributes {
    NewAttributes { uid, gid, ..NewAttributes::default() }
}

#[test]
fn the_owner_can_fill_a_read_only_file_but_is_told_not_to_open_it() {
    on_new_share(async |root| {
        let (alice, bob) = (root.other(1), root.other(2));
        let file = alice.file(ROOT, "f", 0o444).await?;
        alice.put(file, 0, b"object").await?;
        alice.set(file, size(3)).await?;
        assert_eq!(
            alice.access(&alice.caller, file).await?.1,
            Permissions { read: true, write: false, execute: false }
        );
        assert_eq!(root.access(&root.caller, file).await?.1, Permissions { read: true, write: true, execute: false });
        assert_eq!(bob.put(file, 0, b"x").await, Err(Error::AccessDenied));
        assert_eq!(bob.set(file, size(0)).await, Err(Error::AccessDenied));
        alice.set(file, mode(0o001)).await?;
        assert_eq!(bob.get(file, 0, 9).await?, b"obj");
        alice.set(file, mode(0)).await?;
        assert_eq!((alice.get(file, 0, 9).await?.len(), bob.get(file, 0, 9).await), (3, Err(Error::AccessDenied)));
        Ok(())
    });
}

#[test]
fn only_the_first_class_that_matches_counts() {
    on_new_share(async |root| {
        let (alice, mut bob) = (root.other(1), root.other(2));
        let directory = alice.directory(ROOT, "d", 0o047).await?;
        assert_eq!(alice.file(directory, "f", 0).await, Err(Error::AccessDenied));
        bob.file(directory, "f", 0).await?;
        bob.caller.groups.extend((1..=20).rev());
        assert_eq!(bob.find(directory, "f").await, Err(Error::AccessDenied));
        let listing = bob.readdir(&bob.caller, directory, WHOLE).await?;
        assert!(listing.entries.len() == 3 && listing.entries.iter().all(|entry| entry.attributes.is_none()));
        assert_eq!(alice.readdir(&alice.caller, directory, WHOLE).await.err(), Some(Error::AccessDenied));
        Ok(())
    });
}

#[test]
fn a_sticky_directory_protects_what_belongs_to_others() {
    on_new_share(async |root| {
        let (alice, bob, carol) = (root.other(1), root.other(2), root.other(3));
        let directory = carol.directory(ROOT, "d", 0o1777).await?;
        alice.file(directory, "a", 0o666).await?;
        bob.directory(directory, "b", 0o555).await?;
        bob.file(directory, "c", 0o666).await?;
        assert_eq!(bob.unlink(directory, "a").await, Err(Error::NotPermitted));
        assert_eq!(bob.move_name((directory, "a"), (directory, "x")).await, Err(Error::NotPermitted));
        assert_eq!(bob.move_name((directory, "c"), (directory, "a")).await, Err(Error::NotPermitted));
        assert_eq!(bob.move_name((directory, "b"), (ROOT, "b")).await, Err(Error::AccessDenied));
        bob.move_name((directory, "b"), (directory, "x")).await?;
        alice.unlink(directory, "a").await?;
        Ok(carol.unlink(directory, "c").await?)
    });
}

#[test]
fn a_set_group_id_directory_hands_down_its_group() {
    on_new_share(async |root| {
        let (alice, directory) = (root.other(1), root.directory(ROOT, "d", 0o777).await?);
        root.set(directory, NewAttributes { gid: Some(50), ..mode(0o2777) }).await?;
        let below = root.getattr(alice.directory(directory, "e", 0o4755).await?).await?;
        let file = root.getattr(alice.file(directory, "f", 0o2755).await?).await?;
        assert_eq!([(below.gid, below.mode), (file.gid, file.mode)], [(50, 0o2755), (50, 0o755)]);
        assert_eq!(alice.set(file.inode, mode(0o2755)).await?.mode, 0o755);
        Ok(())
    });
}

#[test]
fn privileges_go_with_the_contents_or_the_owner() {
    on_new_share(async |root| {
        let alice = root.other(1);
        let file = alice.file(ROOT, "f", 0o6777).await?;
        assert_eq!(root.put(file, 0, b"x").await?.mode, 0o6777);
        assert_eq!(alice.put(file, 0, b"x").await?.mode, 0o777);
        for (who, before, change, after) in [
            (&alice, 0o6777, size(0), 0o777),
            (&root, 0o6777, size(0), 0o6777),
            (&alice, 0o6666, size(0), 0o2666),
            (&root.other(2), 0o6666, size(0), 0o666),
            (&root, 0o6777, owner(Some(1), None), 0o777),
            (&alice, 0o6777, owner(None, Some(1)), 0o777),
        ] {
            alice.set(file, mode(before)).await?;
            assert_eq!(who.set(file, change.clone()).await?.mode, after, "{before:o} {change:?}");
        }
        Ok(())
    });
}

#[test]
fn only_root_gives_away_and_only_the_owner_sets_modes_and_times() {
    on_new_share(async |root| {
        let (mut alice, bob) = (root.other(1), root.other(2));
        alice.caller.groups.push(50);
        let file =
            alice.create(&alice.caller, None, ROOT, b"f", CreateMode::Guarded, &owner(Some(0), Some(0))).await?.inode;
        let (long_ago, before) = (Time { seconds: -1 << 40, nanos: 999_999_999 }, root.getattr(file).await?);
        assert_eq!((before.uid, before.gid), (1, 1));
        let at = |time| NewAttributes { atime: Some(time), mtime: Some(time), ..NewAttributes::default() };
        for (who, change, error) in [
            (&alice, owner(Some(2), None), Error::NotPermitted),
            (&alice, owner(None, Some(2)), Error::NotPermitted),
            (&bob, owner(None, Some(2)), Error::NotPermitted),
            (&bob, mode(0o777), Error::NotPermitted),
            (&bob, at(NewTime::At(long_ago)), Error::NotPermitted),
            (&bob, at(NewTime::Now), Error::AccessDenied),
            (&alice, at(NewTime::At(Time { seconds: 0, nanos: 1_000_000_000 })), Error::Invalid),
        ] {
            assert_eq!(who.set(file, change.clone()).await, Err(error), "{change:?}");
        }
        assert_eq!(bob.set(file, owner(Some(u32::MAX), None)).await?, before);
        let after =
            alice.set(file, NewAttributes { gid: Some(50), mode: Some(0o666), ..at(NewTime::At(long_ago)) }).await?;
        assert_eq!((after.gid, after.mtime, after.atime, after.birth), (50, long_ago, long_ago, before.birth));
        assert_eq!(root.setattr(&root.caller, None, file, &mode(0), Some(before.ctime)).await, Err(Error::Changed));
        root.setattr(&root.caller, None, file, &owner(Some(43_210), None), Some(after.ctime)).await?;
        assert!(bob.set(file, at(NewTime::Now)).await?.mtime > after.ctime);
        Ok(())
    });
}

#[test]
fn a_share_admits_only_whom_its_settings_name() {
    on_new_share(async |root| {
        let share = Arc::new(Share::new(5, "s".into(), Settings::default(), root.fs.clone()));
        let admit = |peer: &str| {
            let mut caller = Caller::new(0, 0);
            share.admit(peer.parse().unwrap(), &mut caller).map(|()| (caller.uid, caller.gid))
        };
        for peer in ["127.0.0.1:700", "[::1]:1023", "[::ffff:127.0.0.1]:1"] {
            assert_eq!(admit(peer), Ok((NOBODY, NOBODY)));
        }
        assert_eq!(admit("127.0.0.1:1024"), Err(Refusal::Port));
        assert_eq!(admit("[::ffff:10.0.0.9]:700"), Err(Refusal::Address("10.0.0.9/32".parse()?)));
        let allow = vec!["10.0.0.0/24".parse()?];
        share.set_settings(Settings { allow, root_squash: false, reserved_port: false, ..Settings::default() });
        assert_eq!(admit("[::ffff:10.0.0.9]:5000"), Ok((0, 0)));
        assert!(admit("10.0.1.9:700").is_err() && admit("127.0.0.1:700").is_err());

        let (shares, handle) = (Shares::default(), share.handle(ROOT));
        shares.insert(share.clone());
        assert!(shares.by_handle(&handle).is_ok());
        assert_eq!(shares.by_handle(&weft_fs::Handle { top: 9, ..handle }).err(), Some(Error::Stale));
        shares.announce(5, "s".into(), Settings::default());
        assert!(matches!(shares.by_handle(&handle), Err(Error::Unavailable(_))) && shares.by_name("s").is_err());
        Ok(())
    });
}
