mod inheritance;

use weft_fs::{ACES_MAX, Ace, NewTime, Permissions, ROOT, Time, Who};

use crate::*;

const READ: u32 = 0x1;
const WRITE: u32 = 0x2;
const APPEND: u32 = 0x4;
const EXECUTE: u32 = 0x20;
const DELETE_CHILD: u32 = 0x40;
const WRITE_ATTRIBUTES: u32 = 0x100;
const DELETE: u32 = 0x1_0000;
const WRITE_ACL: u32 = 0x4_0000;
const WRITE_OWNER: u32 = 0x8_0000;
const RWX: u32 = READ | WRITE | APPEND | EXECUTE;
const FILES: u32 = 1;
const DIRECTORIES: u32 = 2;
const NO_PROPAGATE: u32 = 4;
const INHERIT_ONLY: u32 = 8;

fn allow(who: Who, mask: u32) -> Ace {
    Ace { allows: true, flags: 0, mask, who }
}

fn deny(who: Who, mask: u32) -> Ace {
    Ace { allows: false, ..allow(who, mask) }
}

fn flagged(flags: u32, ace: Ace) -> Ace {
    Ace { flags, ..ace }
}

fn acl(entries: &[Ace]) -> NewAttributes {
    NewAttributes { acl: Some(entries.into()), ..NewAttributes::default() }
}

impl User {
    /// As three bits of a mode.
    async fn bits(&self, inode: u64) -> Result<u32> {
        let Permissions { read, write, execute } = self.access(&self.caller, inode).await?.1;
        Ok(u32::from(read) << 2 | u32::from(write) << 1 | u32::from(execute))
    }

    async fn make(&self, directory: u64, name: &str, new: NewAttributes) -> Result<Attributes> {
        let created = self.create(&self.caller, None, directory, name.as_bytes(), CreateMode::Guarded, &new).await?;
        Ok(self.getattr(created.inode).await?)
    }

    async fn prepend(&self, inode: u64, entries: &[Ace]) -> Result<Attributes> {
        Ok(self.set(inode, acl(&[entries, &self.acl(inode).await?].concat())).await?)
    }

    /// A directory of mode 1777 that hands these entries down.
    async fn handing_down(&self, name: &str, entries: &[Ace]) -> Result<u64> {
        let directory = self.directory(ROOT, name, 0o1777).await?;
        let entries: Vec<_> = entries.iter().map(|ace| flagged(FILES | DIRECTORIES | INHERIT_ONLY, *ace)).collect();
        Ok(self.prepend(directory, &entries).await?.inode)
    }

    fn member(&self, uid: u32, groups: &[u32]) -> Self {
        let mut user = self.other(uid);
        user.caller.groups.extend_from_slice(groups);
        user
    }
}

#[test]
fn the_first_entry_that_names_a_right_decides_also_after_a_power_loss() {
    let mut machine = machine();
    let entries = [
        allow(Who::User(2), READ | WRITE),
        deny(Who::Group(50), READ | WRITE),
        allow(Who::Owner, READ | WRITE | APPEND),
        allow(Who::Everyone, READ),
    ];
    let file = sound_life(&mut machine, async |root| root.other(1).make(ROOT, "f", acl(&entries)).await);
    assert_eq!(file.mode, 0o644);
    sound_life(&mut machine, async |root| {
        let (mut bob, mut carol, dave, file) = (root.other(2), root.other(3), root.other(4), file.inode);
        bob.caller.groups.push(50);
        carol.caller.groups.push(50);
        assert_eq!(root.acl(file).await?, entries);
        bob.put(file, 0, b"bob").await?;
        assert_eq!(carol.get(file, 0, 9).await, Err(Error::AccessDenied));
        assert_eq!(dave.get(file, 0, 9).await?, b"bob");
        assert_eq!(dave.set(file, size(0)).await, Err(Error::AccessDenied));
        assert_eq!([bob.bits(file).await?, carol.bits(file).await?, root.bits(file).await?], [6, 0, 6]);
        root.prepend(file, &[allow(Who::User(9), EXECUTE)]).await?;
        assert_eq!(root.bits(file).await?, 7);
        Ok(root.unlink(ROOT, "f").await?)
    });
}

#[test]
fn a_directory_tells_apart_listing_searching_adding_and_deleting() {
    on_new_share(async |root| {
        let (bob, directory) = (root.other(2), root.directory(ROOT, "d", 0o700).await?);
        let grant = async |mask| root.set(directory, acl(&[allow(Who::User(2), mask)])).await;
        let (kept, denied) = (root.file(directory, "kept", 0o666).await?, Some(Error::AccessDenied));
        grant(READ).await?;
        assert!(bob.readdir(&bob.caller, directory, WHOLE).await?.entries[2].attributes.is_none());
        assert_eq!(bob.find(directory, "kept").await.err(), denied);
        grant(EXECUTE | APPEND).await?;
        bob.directory(directory, "e", 0o700).await?;
        assert_eq!(bob.readdir(&bob.caller, directory, WHOLE).await.err(), denied);
        assert_eq!(bob.file(directory, "f", 0).await.err(), denied);
        assert_eq!(bob.unlink(directory, "kept").await.err(), denied);
        grant(EXECUTE | WRITE).await?;
        bob.file(directory, "f", 0).await?;
        assert_eq!(bob.move_name((directory, "e"), (directory, "x")).await.err(), denied);
        root.prepend(kept, &[deny(Who::Everyone, DELETE)]).await?;
        assert_eq!(bob.unlink(directory, "kept").await.err(), denied);
        assert_eq!(bob.move_name((directory, "f"), (directory, "kept")).await.err(), denied);
        root.prepend(directory, &[deny(Who::User(2), DELETE_CHILD)]).await?;
        assert_eq!(bob.unlink(directory, "f").await.err(), denied);
        bob.prepend(bob.find(directory, "f").await?, &[allow(Who::Owner, DELETE)]).await?;
        bob.unlink(directory, "f").await?;
        grant(EXECUTE | DELETE_CHILD).await?;
        Ok(bob.unlink(directory, "kept").await?)
    });
}

#[test]
fn an_owners_rights_can_be_shared_but_not_its_privileges() {
    on_new_share(async |root| {
        let (alice, bob) = (root.other(1), root.other(2));
        let file = alice.file(ROOT, "f", 0o4755).await?;
        let old = NewAttributes { mtime: Some(NewTime::At(Time::default())), ..NewAttributes::default() };
        let owner = |uid| NewAttributes { uid: Some(uid), ..NewAttributes::default() };
        for (right, change) in [(WRITE_ATTRIBUTES, old), (WRITE_ACL, mode(0o6777)), (WRITE_OWNER, owner(2))] {
            assert_eq!(bob.set(file, change.clone()).await, Err(Error::NotPermitted));
            assert_eq!(bob.set(file, owner(3)).await, Err(Error::NotPermitted));
            alice.prepend(file, &[allow(Who::User(2), right)]).await?;
            assert_eq!(bob.set(file, owner(3)).await, Err(Error::NotPermitted));
            bob.set(file, change).await?;
            assert_eq!(root.getattr(file).await?.mode, if right == WRITE_ATTRIBUTES { 0o4755 } else { 0o777 });
        }
        Ok(())
    });
}

#[test]
fn a_bad_list_changes_nothing() {
    on_new_share(async |root| {
        let before = root.make(ROOT, "f", mode(0o640)).await?;
        let entry = allow(Who::User(u32::MAX - 1), RWX);
        for (entries, error) in [
            (vec![entry; ACES_MAX + 1], Error::AttributeTooLarge),
            (vec![flagged(INHERIT_ONLY, entry)], Error::Invalid),
            (vec![flagged(0x10, entry)], Error::Invalid),
            (vec![allow(Who::Owner, 1 << 31)], Error::Invalid),
        ] {
            let new = NewAttributes { size_bytes: Some(9), ..acl(&entries) };
            assert_eq!(root.set(before.inode, new.clone()).await, Err(error.clone()));
            assert_eq!(root.mkdir(&root.caller, None, ROOT, b"d", &new).await.err(), Some(error));
        }
        assert_eq!((root.getattr(before.inode).await?, root.find(ROOT, "d").await), (before, Err(Error::NotFound)));
        root.set(ROOT, acl(&[flagged(FILES | DIRECTORIES, entry); ACES_MAX])).await?;
        root.set(ROOT, mode(0o057)).await?;
        assert_eq!(root.acl(ROOT).await?.len(), 2 * ACES_MAX + 5);
        root.directory(ROOT, "d", 0o750).await?;
        Ok(())
    });
}

fn random_acl(world: &SimWorld) -> Vec<Ace> {
    let entry = |_| Ace {
        allows: !world.one_in(3),
        flags: world.pick(&[0, 0, FILES, FILES | DIRECTORIES, DIRECTORIES | NO_PROPAGATE, FILES | INHERIT_ONLY]),
        mask: world.within(0..1 << 21) as u32 & (RWX | DELETE | WRITE_ACL) | world.pick(&[0, WRITE | APPEND]),
        who: world.pick(&[
            Who::Owner,
            Who::OwningGroup,
            Who::Everyone,
            Who::User(1),
            Who::User(2),
            Who::Group(1),
            Who::Group(4),
        ]),
    };
    (0..world.within(0..9)).map(entry).collect()
}

/// RFC 8881, section 6.3.2.
fn mode_by_the_book(acl: &[Ace]) -> u32 {
    let has = |class, right: u32| {
        let mut entries = acl.iter().filter(|ace| ace.flags & INHERIT_ONLY == 0 && ace.mask & right != 0);
        entries.find(|ace| ace.who == class || ace.who == Who::Everyone).is_some_and(|ace| ace.allows)
    };
    let bits = |class| [has(class, READ), has(class, WRITE) && has(class, APPEND), has(class, EXECUTE)];
    [Who::Owner, Who::OwningGroup, Who::Everyone]
        .into_iter()
        .flat_map(bits)
        .fold(0, |mode, bit| mode << 1 | u32::from(bit))
}

/// The inode belongs to user and group 1. User 2 and group 4 may be named, user 3 is in group 1, and 5 is a stranger.
async fn assert_within(root: &User, inode: u64, mode: u32) -> Result<()> {
    let member = User { caller: Caller::new(3, 1), ..root.other(3) };
    let (group, other) = (mode >> 3 & 7, mode & 7);
    let [owner, named, in_named, stranger] = [1, 2, 4, 5].map(|uid| root.other(uid));
    for (user, limit) in
        [(owner, mode >> 6), (member, group), (named, group | other), (in_named, group | other), (stranger, other)]
    {
        let (bits, acl) = (user.bits(inode).await?, root.acl(inode).await?);
        assert_eq!(bits & !limit, 0, "user {} exceeds {mode:o} by {acl:?}", user.caller.uid);
    }
    Ok(())
}

/// The file belongs to user and group 1, and was made in a directory with the list `given`.
async fn assert_denials_bind(root: &User, file: u64, given: &[Ace]) -> Result<()> {
    for (uid, groups) in [1, 2, 5].into_iter().flat_map(|uid| [[5, 5], [1, 5], [4, 5], [1, 4]].map(|ids| (uid, ids))) {
        let is_meant = |who| match who {
            Who::Owner => uid == 1,
            Who::OwningGroup => uid == 1 || groups.contains(&1),
            Who::Everyone => true,
            Who::User(id) => id == uid,
            Who::Group(id) => id == uid || groups.contains(&id),
        };
        let bits = root.member(uid, &groups).bits(file).await?;
        for (bit, right) in [(4, READ), (2, WRITE), (1, EXECUTE)] {
            let first = given.iter().find(|ace| ace.flags & FILES != 0 && ace.mask & right != 0 && is_meant(ace.who));
            assert!(bits & bit == 0 || first.is_none_or(|ace| ace.allows), "user {uid} of {groups:?}: {given:?}");
        }
    }
    Ok(())
}

#[test]
fn mode_and_acl_agree_whatever_is_set_or_inherited() {
    let mut machine = machine();
    let world = machine.world.clone();
    sound_life(&mut machine, async |root| {
        let alice = root.other(1);
        let agreed = async |inode| {
            let (acl, mode) = (root.acl(inode).await?, root.getattr(inode).await?.mode);
            assert_eq!(mode_by_the_book(&acl), mode, "{acl:?}");
            anyhow::Ok((acl, mode))
        };
        let plain = alice.file(ROOT, "plain", 0).await?;
        for bits in 0..0o1000 {
            alice.set(plain, mode(bits)).await?;
            assert_eq!(alice.set(plain, acl(&agreed(plain).await?.0)).await?.mode, bits);
        }
        for round in 0..1000 {
            let (given, bits) = (random_acl(&world), world.pick(&[0o777, 0o666, world.within(0..0o1000) as u32]));
            let directory =
                alice.mkdir(&alice.caller, None, ROOT, round.to_string().as_bytes(), &acl(&given)).await?.inode;
            assert_eq!(agreed(directory).await?.0, given);
            let new = NewAttributes { uid: Some(1), gid: Some(1), ..mode(bits) };
            let subdirectory = root.mkdir(&root.caller, None, directory, b"d", &new).await?.inode;
            let file = root.make(directory, "f", new).await?.inode;
            assert_denials_bind(&root, file, &given).await?;
            for child in [file, subdirectory] {
                assert_eq!(agreed(child).await?.1 & !bits, 0);
                assert_within(&root, child, bits).await?;
            }

            assert_eq!(alice.set(directory, mode(bits)).await?.mode, bits);
            let changed = agreed(directory).await?.0;
            assert_within(&root, directory, bits).await?;
            let named_denials = |acl: &[Ace]| -> Vec<_> {
                acl.iter()
                    .filter(|ace| !ace.allows && matches!(ace.who, Who::User(_) | Who::Group(_)))
                    .copied()
                    .collect()
            };
            let inheritable = |acl: &[Ace]| -> Vec<_> {
                acl.iter().filter(|ace| ace.flags != 0).map(|ace| flagged(ace.flags | INHERIT_ONLY, *ace)).collect()
            };
            assert_eq!((named_denials(&changed), inheritable(&changed)), (named_denials(&given), inheritable(&given)));
            alice.set(directory, mode(bits)).await?;
            assert_eq!(root.acl(directory).await?.len(), changed.len(), "{given:?} {bits:o}");
        }
        Ok(())
    });
}
