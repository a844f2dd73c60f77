//! What a share's settings make of a caller.

use weft_fs::{NOBODY, Permissions, ROOT, Settings, Share, Special};

use crate::*;

impl User {
    /// Tries each kind of change to the file "f" in the top directory, which has the attribute "a".
    pub(crate) async fn refusals(&self, file: u64) -> [Option<Error>; 11] {
        let caller = &self.caller;
        [
            self.put(file, 0, b"x").await.err(),
            self.set(file, mode(0o600)).await.err(),
            self.create(caller, None, ROOT, b"f", CreateMode::Unchecked, &size(0)).await.err(),
            self.tag(file, "b", b"").await.err(),
            self.remove_xattr(caller, None, file, b"a").await.err(),
            self.allocate(caller, None, file, 0, 9).await.err(),
            self.deallocate(caller, None, file, 0, 9).await.err(),
            self.copy(caller, (file, 0), (file, 9), 1).await.err(),
            self.link(caller, None, file, ROOT, b"g").await.err(),
            self.move_name((ROOT, "f"), (ROOT, "h")).await.err(),
            self.unlink(ROOT, "f").await.err(),
        ]
    }
}

fn admitted(root: &User, settings: &Settings, address: &str, mut caller: Caller) -> Option<Caller> {
    let share = Share::new(5, "s".into(), settings.clone(), root.fs.clone());
    share.admit((address.parse::<std::net::IpAddr>().unwrap(), 700).into(), &mut caller).ok().map(|()| caller)
}

#[test]
fn the_narrowest_network_says_whether_a_client_may_write() {
    on_new_share(async |root| {
        for (allow, read_only, address, expected) in [
            ("", "10.0.0.0/8", "::ffff:10.0.0.1", Some(false)),
            ("", "10.0.0.0/8", "11.0.0.1", None),
            ("", "0.0.0.0/0", "127.0.0.1", Some(true)),
            ("", "::1/128", "::1", Some(false)),
            ("10.0.0.0/8", "10.1.0.0/16", "10.1.0.1", Some(false)),
            ("10.0.0.0/8", "10.1.0.0/16", "10.2.0.1", Some(true)),
            ("10.0.0.0/8 10.1.0.1/32", "10.1.0.0/16", "10.1.0.1", Some(true)),
            ("10.0.0.0/8", "10.0.0.0/8", "10.0.0.1", Some(false)),
        ] {
            let networks = |list: &str| list.split_whitespace().map(|network| network.parse().unwrap()).collect();
            let settings = Settings { allow: networks(allow), read_only: networks(read_only), ..Settings::default() };
            let caller = admitted(&root, &settings, address, Caller::new(1, 1));
            assert_eq!(caller.map(|caller| caller.require_writable().is_ok()), expected, "{address} {settings:?}");
        }
        Ok(())
    });
}

#[test]
fn a_read_only_client_changes_nothing_even_as_root() {
    on_new_share(async |root| {
        let file = root.put(root.file(ROOT, "f", 0o777).await?, 0, b"data").await?.inode;
        root.tag(file, "a", b"").await?;
        let settings = Settings { read_only: vec!["10.0.0.0/8".parse()?], root_squash: false, ..Settings::default() };
        let reader =
            User { caller: admitted(&root, &settings, "10.0.0.1", Caller::new(0, 0)).unwrap(), ..root.other(0) };
        let caller = &reader.caller;
        assert_eq!(reader.refusals(file).await, [const { Some(Error::ReadOnly) }; 11]);
        let others = [
            reader.directory(ROOT, "d", 0).await.err(),
            reader.symlink(caller, None, ROOT, b"l", b"f", &mode(0)).await.err(),
            reader.mknod(caller, None, ROOT, b"p", Special::Fifo, &mode(0)).await.err(),
            reader.rmdir(caller, None, ROOT, b"d").await.err(),
        ];
        assert_eq!(others, [const { Some(Error::ReadOnly) }; 4]);
        for inode in [ROOT, file] {
            assert_eq!(reader.access(caller, inode).await?.1, Permissions { read: true, write: false, execute: true });
        }
        assert_eq!(reader.get(file, 0, 9).await?, b"data");
        Ok(())
    });
}

#[test]
fn squashed_and_nameless_callers_become_the_anonymous_user() {
    on_new_share(async |root| {
        for (root_squash, squash_all, claimed, expected) in [
            (true, false, [0, 0, 0], [70, 80, 80]),
            (true, false, [1, 2, 3], [1, 2, 3]),
            (false, false, [0, 0, 0], [0, 0, 0]),
            (false, false, [NOBODY, NOBODY, u32::MAX], [70, 80, 80]),
            (false, true, [1, 2, 3], [70, 80, 80]),
            (false, true, [0, 0, 0], [70, 80, 80]),
        ] {
            let settings =
                Settings { root_squash, squash_all, anonymous_uid: 70, anonymous_gid: 80, ..Settings::default() };
            let mut caller = Caller::new(claimed[0], claimed[1]);
            caller.groups.push(claimed[2]);
            let caller = admitted(&root, &settings, "127.0.0.1", caller).unwrap();
            assert_eq!([caller.uid, caller.gid, caller.groups[0]], expected);
        }
        Ok(())
    });
}
