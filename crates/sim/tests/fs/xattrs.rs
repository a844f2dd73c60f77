use std::collections::BTreeMap;

use weft_fs::XattrMode::{Create, Either, Replace};
use weft_fs::{FILE_XATTR_BYTES_MAX, NAME_CHARGE_BYTES, ROOT, Special};
use weft_fs::{XATTR_BYTES_MAX, XATTR_CHARGE_BYTES, XATTR_NAME_BYTES_MAX, XATTRS_MAX};

use crate::*;

impl User {
    pub(crate) async fn tag(&self, inode: u64, name: impl AsRef<[u8]>, value: &[u8]) -> Result<(), Error> {
        self.set_xattr(&self.caller, None, inode, name.as_ref(), value, Either).await.map(drop)
    }
}

#[test]
fn attributes_follow_a_map_through_power_losses_and_go_with_their_file() {
    let (mut machine, mut model) = (machine(), BTreeMap::<Vec<u8>, Vec<u8>>::new());
    let world = machine.world.clone();
    let file = sound_life(&mut machine, async |root| Ok(root.file(ROOT, "f", 0o644).await?));
    for _ in 0..4 {
        sound_life(&mut machine, async |root| {
            for _ in 0..100 {
                let mut names = root.list_xattrs(&root.caller, file).await?;
                names.sort();
                assert!(names.iter().eq(model.keys()));
                let name = vec![0xfe; world.within(1..9) as usize];
                let old = model.get(&name).cloned().ok_or(Error::NoAttribute);
                assert!(root.get_xattr(&root.caller, file, &name).await == old);
                if world.one_in(4) {
                    assert_eq!(root.remove_xattr(&root.caller, None, file, &name).await.err(), old.err());
                    model.remove(&name);
                    continue;
                }
                let mut value =
                    vec![0; world.pick(&[0, 8192, 8193, XATTR_BYTES_MAX, world.scaled(1..60_000) as usize])];
                world.fill(&mut value);
                let mode = world.pick(&[Either, Create, Replace]);
                match (root.set_xattr(&root.caller, None, file, &name, &value, mode).await, mode, old.is_ok()) {
                    (Err(Error::Exists), Create, true) | (Err(Error::NoAttribute), Replace, false) => {}
                    (Ok(change), Either, _) | (Ok(change), Create, false) | (Ok(change), Replace, true) => {
                        let (before, after) = change.before.zip(change.after).unwrap();
                        assert!(after.change > before.change && after.mtime == before.mtime);
                        model.insert(name, value);
                    }
                    other => panic!("{other:?}"),
                }
            }
            let charged = model.iter().map(|(name, value)| (name.len() + value.len()) as u64 + XATTR_CHARGE_BYTES);
            assert_eq!(root.statfs().await?.used_bytes, NAME_CHARGE_BYTES + charged.sum::<u64>());
            Ok(())
        });
    }
    sound_life(&mut machine, async |root| {
        root.unlink(ROOT, "f").await?;
        assert_eq!(root.statfs().await?.used_bytes, 0);
        Ok(())
    });
}

#[test]
fn attributes_stop_at_their_limits_and_at_the_quota() {
    on_new_share(async |root| {
        let (many, large) = (root.file(ROOT, "many", 0).await?, root.file(ROOT, "large", 0).await?);
        let (name, value) = (|index| format!("{index:0XATTR_NAME_BYTES_MAX$}"), vec![1; XATTR_BYTES_MAX + 1]);
        assert_eq!(root.tag(many, name(0) + "0", b"").await, Err(Error::NameTooLong));
        assert_eq!(
            [root.tag(many, "", b"").await, root.tag(many, "a\0", b"").await],
            [const { Err(Error::Invalid) }; 2]
        );
        assert_eq!(root.tag(many, "a", &value).await, Err(Error::AttributeTooLarge));
        for index in 0..XATTRS_MAX {
            root.tag(many, name(index), b"").await?;
        }
        let names = root.list_xattrs(&root.caller, many).await?;
        assert!(names.iter().map(|name| "user.\0".len() + name.len()).sum::<usize>() <= 64 << 10);
        assert_eq!(root.tag(many, "more", b"").await, Err(Error::AttributeTooLarge));
        root.tag(many, name(7), b"replaced").await?;
        assert_eq!(root.list_xattrs(&root.caller, many).await?, names);

        for index in 1..FILE_XATTR_BYTES_MAX as usize / XATTR_BYTES_MAX {
            root.tag(large, name(index), &value[1..]).await?;
        }
        assert_eq!(root.tag(large, "more", &value[1..]).await, Err(Error::AttributeTooLarge));
        root.set_quota(Some(1));
        assert_eq!(root.tag(large, "more", b"").await, Err(Error::Quota));
        root.tag(large, name(1), b"smaller").await?;
        root.remove_xattr(&root.caller, None, large, name(2).as_bytes()).await?;
        Ok(())
    });
}

#[test]
fn attributes_are_guarded_as_the_contents_are_and_a_retry_runs_once() {
    on_new_share(async |root| {
        let (alice, bob) = (root.other(1), root.other(2));
        let file = alice.file(ROOT, "f", 0o600).await?;
        for _ in 0..2 {
            alice.set_xattr(&alice.caller, request(1), file, b"a", b"secret", Create).await?;
        }
        assert_eq!(bob.get_xattr(&bob.caller, file, b"a").await, Err(Error::AccessDenied));
        assert_eq!(bob.list_xattrs(&bob.caller, file).await, Err(Error::AccessDenied));
        alice.set(file, mode(0o644)).await?;
        assert_eq!(bob.get_xattr(&bob.caller, file, b"a").await?, b"secret");
        assert_eq!(bob.remove_xattr(&bob.caller, None, file, b"a").await, Err(Error::AccessDenied));
        for _ in 0..2 {
            alice.remove_xattr(&alice.caller, request(2), file, b"a").await?;
        }
        let fifo = alice.mknod(&alice.caller, None, ROOT, b"p", Special::Fifo, &mode(0o666)).await?.inode;
        assert_eq!(
            [alice.tag(fifo, "a", b"").await, alice.tag(ROOT, "a", b"").await],
            [const { Err(Error::NotPermitted) }; 2]
        );
        alice.tag(alice.directory(ROOT, "d", 0o1777).await?, "a", b"").await?;
        alice.rmdir(&alice.caller, None, ROOT, b"d").await?;
        Ok(())
    });
}
