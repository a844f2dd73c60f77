use super::*;

#[test]
fn inherited_entries_replace_the_umask_and_open_up_nothing_else() {
    on_new_share(async |root| {
        let (alice, bob, carol) = (root.other(1), root.other(2), root.other(3));
        let usual = || NewAttributes { umask: Some(0o077), ..mode(0o666) };
        let directory = alice.directory(ROOT, "d", 0o755).await?;
        alice.prepend(directory, &[allow(Who::User(3), RWX)]).await?;
        assert_eq!(alice.make(directory, "plain", usual()).await?.mode, 0o600);
        let handed_down = [deny(Who::User(2), READ), allow(Who::User(3), RWX)];
        alice.prepend(directory, &handed_down.map(|ace| flagged(FILES | DIRECTORIES | INHERIT_ONLY, ace))).await?;
        let below = alice.directory(directory, "e", 0o755).await?;
        let file = alice.make(below, "f", usual()).await?;
        assert_eq!((root.getattr(below).await?.mode, file.mode), (0o755, 0o600));
        assert_eq!([bob.bits(directory).await?, bob.bits(below).await?, carol.bits(file.inode).await?], [5, 1, 6]);
        assert_eq!(bob.get(file.inode, 0, 1).await, Err(Error::AccessDenied));

        let private = alice.make(below, "private", mode(0o600)).await?;
        assert_eq!((private.mode, carol.bits(private.inode).await?), (0o600, 0));
        let own = [allow(Who::Everyone, READ)];
        let chosen = alice.make(below, "own", NewAttributes { mode: Some(0o4777), ..acl(&own) }).await?;
        assert_eq!((chosen.mode, root.acl(chosen.inode).await?), (0o4444, own.into()));
        let link = alice.symlink(&alice.caller, None, below, b"link", b"f", &usual()).await?.inode;
        assert_eq!(alice.set(link, acl(&own)).await?.mode, 0o777);
        Ok(())
    });
}

#[test]
fn an_inherited_denial_to_a_class_binds_named_users_too() {
    on_new_share(async |root| {
        let (alice, in_both, in_named) = (root.other(1), root.member(2, &[1, 100]), root.member(3, &[100]));
        for (name, class, named_bits) in [("group", Who::OwningGroup, 6), ("everyone", Who::Everyone, 4)] {
            let top = alice.handing_down(name, &[deny(class, WRITE), allow(Who::Group(100), READ | WRITE)]).await?;
            let below = root.mkdir(&root.caller, None, top, b"d", &mode(0o777)).await?.inode;
            for directory in [top, below] {
                let file = root.make(directory, "f", NewAttributes { gid: Some(1), ..mode(0o666) }).await?.inode;
                assert_eq!([in_both.bits(file).await?, in_named.bits(file).await?], [4, named_bits], "{name}");
                assert_eq!(in_both.put(file, 0, b"x").await, Err(Error::AccessDenied));
                root.set(file, mode(0o664)).await?;
                assert_eq!([in_both.bits(file).await?, in_named.bits(file).await?], [6, named_bits], "{name}");
            }
        }
        Ok(())
    });
}

#[test]
fn an_inherited_grant_stays_ahead_of_a_later_denial() {
    on_new_share(async |root| {
        let (alice, member) = (root.other(1), root.member(2, &[1]));
        let entries = [
            allow(Who::Owner, RWX),
            allow(Who::OwningGroup, RWX),
            allow(Who::Everyone, READ),
            deny(Who::Everyone, RWX),
        ];
        let directory = alice.handing_down("d", &entries).await?;
        for (bits, expected) in [(0o666, 0o664), (0o640, 0o640), (0o604, 0o604)] {
            let file = alice.make(directory, &bits.to_string(), mode(bits)).await?;
            assert_eq!(file.mode, expected);
            assert_eq!([alice.bits(file.inode).await?, member.bits(file.inode).await?], [6, expected >> 3 & 7]);
        }
        Ok(())
    });
}

#[test]
fn a_class_that_inherits_no_grant_gets_the_mode_less_the_umask() {
    on_new_share(async |root| {
        for (name, entry, umask, expected) in [
            ("usual", deny(Who::User(2), READ), 0o022, 0o644),
            ("private", deny(Who::User(2), READ), 0o077, 0o600),
            ("group", allow(Who::OwningGroup, RWX), 0o077, 0o660),
            ("everyone", allow(Who::Everyone, READ), 0o077, 0o644),
        ] {
            let directory = root.handing_down(name, &[entry]).await?;
            for bits in [0o1777, 0o755, 0o700] {
                root.set(directory, mode(bits)).await?;
                let new = NewAttributes { umask: Some(umask), ..mode(0o666) };
                assert_eq!(root.make(directory, &bits.to_string(), new).await?.mode, expected, "{name} {bits:o}");
            }
        }
        Ok(())
    });
}

#[test]
fn the_owner_gets_what_it_asks_for_unless_an_entry_says_otherwise() {
    on_new_share(async |root| {
        let (alice, everyone) = (root.other(1), allow(Who::Everyone, READ | EXECUTE));
        let outer = alice.directory(alice.handing_down("d", &[everyone]).await?, "a", 0o777).await?;
        let inner = alice.directory(outer, "b", 0o777).await?;
        assert_eq!([root.getattr(outer).await?.mode, root.getattr(inner).await?.mode], [0o755; 2]);
        for (name, entry) in [
            ("named", allow(Who::Owner, READ)),
            ("denied", deny(Who::Owner, WRITE)),
            ("all denied", deny(Who::Everyone, WRITE)),
        ] {
            let made = alice.directory(alice.handing_down(name, &[entry, everyone]).await?, "a", 0o777).await?;
            assert_eq!(root.getattr(made).await?.mode, 0o555, "{name}");
        }
        Ok(())
    });
}

#[test]
fn an_exclusive_create_is_private_until_its_mode_comes_and_then_inherits() {
    on_new_share(async |root| {
        let (alice, bob, carol) = (root.other(1), root.other(2), root.other(3));
        let entries = [deny(Who::OwningGroup, WRITE), allow(Who::User(2), RWX), allow(Who::Everyone, READ)];
        let (directory, none) = (alice.handing_down("d", &entries).await?, NewAttributes::default());
        let private = root.acl(alice.file(directory, "private", 0o600).await?).await?;
        let create = async |name: &str| {
            let how = CreateMode::Exclusive([7; 8]);
            let file = alice.create(&alice.caller, None, directory, name.as_bytes(), how, &none).await?.inode;
            assert_eq!((root.getattr(file).await?.mode, &root.acl(file).await?), (0o600, &private));
            assert_eq!([bob.bits(file).await?, carol.bits(file).await?], [0, 0]);
            anyhow::Ok(file)
        };
        for (bits, expected) in [(0o600, [0, 0]), (0o644, [4, 4]), (0o666, [6, 4])] {
            let file = create(&format!("exclusive {bits}")).await?;
            alice.set(file, NewAttributes { mtime: Some(NewTime::Now), ..mode(bits) }).await?;
            assert_eq!([bob.bits(file).await?, carol.bits(file).await?], expected);
            assert_eq!(root.acl(file).await?, root.acl(alice.file(directory, &bits.to_string(), bits).await?).await?);
            assert_eq!(alice.set(file, mode(0o660)).await?.mode, 0o660);
        }
        let written = create("written").await?;
        alice.put(written, 0, b"x").await?;
        assert_eq!((alice.set(written, mode(0o660)).await?.mode, bob.bits(written).await?), (0o660, 0));
        let below = alice.mkdir(&alice.caller, None, directory, b"below", &none).await?.inode;
        assert_eq!((root.getattr(below).await?.mode, bob.bits(below).await?), (0o700, 0));
        Ok(())
    });
}

#[test]
fn each_flag_hands_an_entry_as_far_as_it_says() {
    on_new_share(async |root| {
        let entry = |flags| flagged(flags, deny(Who::User(2), READ));
        for (flags, of_file, of_directory) in [
            (0, None, None),
            (FILES, Some(0), Some(FILES | INHERIT_ONLY)),
            (FILES | NO_PROPAGATE, Some(0), None),
            (DIRECTORIES | INHERIT_ONLY, None, Some(DIRECTORIES)),
            (FILES | DIRECTORIES, Some(0), Some(FILES | DIRECTORIES)),
            (FILES | DIRECTORIES | NO_PROPAGATE, Some(0), Some(0)),
        ] {
            let name = flags.to_string();
            let top = root.mkdir(&root.caller, None, ROOT, name.as_bytes(), &acl(&[entry(flags)])).await?.inode;
            let made = [root.file(top, "f", 0o666).await?, root.directory(top, "d", 0o777).await?];
            for (inode, expected) in made.into_iter().zip([of_file, of_directory]) {
                let found = root.acl(inode).await?.into_iter().find(|ace| ace.who == Who::User(2));
                assert_eq!(found, expected.map(entry), "{flags}");
            }
        }
        Ok(())
    });
}
