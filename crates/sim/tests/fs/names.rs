use std::collections::BTreeSet;

use weft_fs::{DEPTH_MAX, Device, Kind, ROOT, Special};

use crate::*;

#[test]
fn a_new_share_is_an_empty_sticky_directory() {
    on_new_share(async |root| {
        let listing = root.readdir(&root.caller, ROOT, WHOLE).await?;
        assert_eq!((listing.directory.mode, listing.directory.links, listing.end), (0o1777, 2, true));
        let entries: Vec<_> = listing.entries.iter().map(|entry| (&entry.name[..], entry.inode)).collect();
        assert_eq!(entries, [(&b"."[..], ROOT), (b"..", ROOT)]);
        assert_eq!(root.find(ROOT, "..").await, Ok(ROOT));
        Ok(())
    });
}

#[test]
fn names_are_bytes_and_case_matters() {
    on_new_share(async |root| {
        let names = [&b"a"[..], b"A", b"\xff\xfe", "é".as_bytes(), "É".as_bytes(), "e\u{301}".as_bytes(), &[b'x'; 255]];
        for name in names {
            root.create(&root.caller, None, ROOT, name, CreateMode::Guarded, &mode(0o644)).await?;
        }
        let listing = root.readdir(&root.caller, ROOT, Page { cookie: 2, ..WHOLE }).await?;
        assert_eq!(listing.entries.iter().map(|entry| &entry.name[..]).collect::<BTreeSet<_>>(), names.into());
        assert_eq!(root.file(ROOT, &"x".repeat(256), 0).await, Err(Error::NameTooLong));
        for name in ["", "a/b", "a\0"] {
            assert_eq!(root.file(ROOT, name, 0).await, Err(Error::AccessDenied));
        }
        for name in [".", ".."] {
            assert_eq!(root.file(ROOT, name, 0).await, Err(Error::Exists));
            assert!(root.rmdir(&root.caller, None, ROOT, name.as_bytes()).await.is_err());
            assert!(root.move_name((ROOT, "a"), (ROOT, name)).await.is_err());
        }
        Ok(())
    });
}

#[test]
fn names_that_differ_only_in_case_have_a_limit_and_reuse_their_slots() {
    on_new_share(async |root| {
        let variant = |bits: u32| (0..13).map(|bit| if bits >> bit & 1 == 0 { 'a' } else { 'A' }).collect::<String>();
        let names: Vec<_> = (0..4096).map(variant).collect();
        futures_util::future::try_join_all(names.iter().map(|name| root.file(ROOT, name, 0))).await?;
        assert_eq!(root.file(ROOT, &variant(4096), 0).await, Err(Error::NoSpace));
        root.unlink(ROOT, &variant(7)).await?;
        let last = root.file(ROOT, &variant(4096), 0).await?;
        assert_eq!(root.find(ROOT, &variant(4096)).await, Ok(last));
        assert_eq!(root.find(ROOT, &variant(7)).await, Err(Error::NotFound));
        Ok(())
    });
}

#[test]
fn a_listing_shows_each_original_once_while_names_come_and_go() {
    on_new_share(async |root| {
        let mut originals = BTreeSet::new();
        for number in 0..1000 {
            originals.insert(root.file(ROOT, &format!("old{number}"), 0).await?);
        }
        let mut page = Page { cookie: 2, bytes_max: 500, bytes_per_entry: 24, attributes: true };
        loop {
            let listing = root.readdir(&root.caller, ROOT, page).await?;
            assert!(listing.entries.iter().map(|entry| 24 + entry.name.len()).sum::<usize>() <= 500);
            for entry in listing.entries {
                page.cookie = entry.cookie;
                assert_eq!(entry.attributes.map(|attributes| attributes.inode), Some(entry.inode));
                if entry.name.starts_with(b"old") {
                    assert!(originals.remove(&entry.inode));
                    root.remove(&root.caller, None, ROOT, &entry.name).await?;
                    root.file(ROOT, &format!("new{}", entry.inode), 0).await?;
                }
            }
            if listing.end {
                break;
            }
        }
        assert!(originals.is_empty());
        let too_small = root.readdir(&root.caller, ROOT, Page { bytes_max: 3, ..WHOLE }).await?;
        assert!(too_small.entries.is_empty() && !too_small.end);
        assert!(root.readdir(&root.caller, ROOT, Page { cookie: u64::MAX, ..WHOLE }).await?.end);
        Ok(())
    });
}

#[test]
fn a_file_lives_until_its_last_name_goes_and_its_number_is_never_used_again() {
    on_new_share(async |root| {
        let (file, directory) = (root.file(ROOT, "a", 0o644).await?, root.directory(ROOT, "d", 0o755).await?);
        root.put(file, 0, b"data").await?;
        let linked = root.link(&root.caller, None, file, directory, b"b").await?;
        assert_eq!(linked.attributes.map(|attributes| attributes.links), Some(2));
        assert_eq!(root.link(&root.caller, None, file, ROOT, b"d").await.err(), Some(Error::Exists));
        assert_eq!(root.link(&root.caller, None, directory, ROOT, b"e").await.err(), Some(Error::IsDirectory));
        root.unlink(ROOT, "a").await?;
        assert_eq!(root.get(file, 0, 9).await?, b"data");
        assert_eq!(root.unlink(ROOT, "d").await, Err(Error::IsDirectory));
        assert_eq!(root.rmdir(&root.caller, None, ROOT, b"d").await, Err(Error::NotEmpty));
        assert_eq!(root.rmdir(&root.caller, None, directory, b"b").await, Err(Error::NotDirectory));
        root.unlink(directory, "b").await?;
        root.rmdir(&root.caller, None, ROOT, b"d").await?;
        assert!(root.file(ROOT, "a", 0).await? > directory);
        for gone in [0, file, directory, u64::MAX] {
            assert_eq!(root.getattr(gone).await, Err(Error::Stale));
            assert_eq!(root.put(gone, 0, b"x").await, Err(Error::Stale));
            assert_eq!(root.file(gone, "x", 0).await, Err(Error::Stale));
        }
        Ok(())
    });
}

#[test]
fn rename_follows_posix() {
    on_new_share(async |root| {
        let top = root.directory(ROOT, "top", 0o755).await?;
        let (inner, empty) = (root.directory(top, "inner", 0o755).await?, root.directory(ROOT, "empty", 0o755).await?);
        let (file, other) = (root.file(inner, "file", 0).await?, root.file(ROOT, "other", 0).await?);
        for (from, to, error) in [
            ((ROOT, "absent"), (ROOT, "x"), Error::NotFound),
            ((ROOT, "top"), (top, "x"), Error::Invalid),
            ((ROOT, "top"), (inner, "x"), Error::Invalid),
            ((inner, "file"), (ROOT, "top"), Error::NotEmpty),
            ((ROOT, "empty"), (ROOT, "top"), Error::NotEmpty),
            ((ROOT, "other"), (ROOT, "empty"), Error::IsDirectory),
            ((ROOT, "empty"), (ROOT, "other"), Error::NotDirectory),
            ((ROOT, "empty"), (other, "x"), Error::NotDirectory),
        ] {
            assert_eq!(root.move_name(from, to).await, Err(error), "{from:?} {to:?}");
        }
        root.link(&root.caller, None, file, ROOT, b"twin").await?;
        root.move_name((ROOT, "twin"), (inner, "file")).await?;
        assert_eq!(root.find(ROOT, "twin").await, Ok(file));
        root.move_name((ROOT, "twin"), (ROOT, "TWIN")).await?;
        assert_eq!(root.find(ROOT, "twin").await, Err(Error::NotFound));
        let before = root.getattr(file).await?;
        root.move_name((ROOT, "TWIN"), (ROOT, "other")).await?;
        assert!(root.getattr(file).await?.ctime > before.ctime);
        assert_eq!(root.getattr(other).await, Err(Error::Stale));
        root.move_name((top, "inner"), (ROOT, "empty")).await?;
        assert_eq!((root.find(inner, "..").await, root.getattr(empty).await), (Ok(ROOT), Err(Error::Stale)));
        assert_eq!((root.getattr(ROOT).await?.links, root.getattr(top).await?.links), (4, 2));
        Ok(())
    });
}

#[test]
fn the_loop_check_has_a_depth_limit() {
    on_new_share(async |root| {
        let mut chain = vec![ROOT];
        for depth in 0..=DEPTH_MAX {
            chain.push(root.directory(chain[depth], "d", 0o755).await?);
        }
        root.directory(ROOT, "moved", 0o755).await?;
        assert_eq!(root.move_name((ROOT, "d"), (chain[DEPTH_MAX], "x")).await, Err(Error::Invalid));
        assert_eq!(root.move_name((ROOT, "moved"), (chain[DEPTH_MAX + 1], "x")).await, Err(Error::NameTooLong));
        Ok(root.move_name((ROOT, "moved"), (chain[DEPTH_MAX], "x")).await?)
    });
}

#[test]
fn each_way_to_create_treats_an_existing_file_as_it_should() {
    on_new_share(async |root| {
        let create = async |how, new| Ok(root.create(&root.caller, None, ROOT, b"f", how, &new).await?.inode);
        let file = create(CreateMode::Exclusive([1; 8]), NewAttributes::default()).await?;
        let made = root.getattr(file).await?;
        assert_eq!((made.mode, made.mtime, made.atime), (0o600, made.birth, made.birth));
        assert_eq!(create(CreateMode::Exclusive([1; 8]), mode(0)).await, Ok(file));
        assert_eq!(create(CreateMode::Exclusive([2; 8]), mode(0)).await, Err(Error::Exists));
        assert_eq!(create(CreateMode::Guarded, mode(0)).await, Err(Error::Exists));
        root.put(file, 0, b"data").await?;
        assert_eq!(create(CreateMode::Exclusive([1; 8]), mode(0)).await, Err(Error::Exists));
        assert_eq!(create(CreateMode::Unchecked, mode(0)).await, Ok(file));
        assert_eq!(root.get(file, 0, 9).await?, b"data");
        assert_eq!(create(CreateMode::Unchecked, NewAttributes { mode: Some(0), ..size(0) }).await, Ok(file));
        assert_eq!(root.getattr(file).await.map(|file| (file.size_bytes, file.mode)), Ok((0, 0o600)));
        Ok(())
    });
}

#[test]
fn symbolic_links_and_special_files_keep_what_they_were_given() {
    on_new_share(async |root| {
        let (user, device) = (root.other(7), Device { major: 259, minor: 70_000 });
        let symlink = async |target: &[u8]| user.symlink(&user.caller, None, ROOT, b"l", target, &mode(0)).await;
        assert_eq!(symlink(&[0xff; 4096]).await.err(), Some(Error::NameTooLong));
        let link = symlink(&[0xff; 4095]).await?.inode;
        let (attributes, target) = user.readlink(link).await?;
        assert_eq!((attributes.mode, attributes.size_bytes, target), (0o777, 4095, vec![0xff; 4095]));
        assert_eq!(
            (user.readlink(ROOT).await.err(), user.get(link, 0, 1).await),
            (Some(Error::Invalid), Err(Error::Invalid))
        );
        let mknod =
            async |who: &User, name, special| who.mknod(&who.caller, None, ROOT, name, special, &mode(0o600)).await;
        assert_eq!(mknod(&user, b"b", Special::Block(device)).await.err(), Some(Error::NotPermitted));
        let block = root.getattr(mknod(&root, b"b", Special::Block(device)).await?.inode).await?;
        assert_eq!((block.kind, block.device), (Kind::Block, device));
        assert_eq!(root.getattr(mknod(&user, b"s", Special::Socket).await?.inode).await?.kind, Kind::Socket);
        Ok(())
    });
}
