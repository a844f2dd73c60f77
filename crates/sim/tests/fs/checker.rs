//! Damage that checksums cannot see is made by changing keys behind the file system's back.

use std::time::Duration;

use weft_fs::{Ace, Holder, Lock, ROOT, Range, Tenure, Who, XattrMode};
use weft_shard::{Answer, Intent, Key, Transaction};

use crate::*;

const INODES: u8 = 1;
const ENTRIES: u8 = 2;
const DATA: u8 = 3;
const TARGETS: u8 = 4;
const RETRIES: u8 = 5;
const EXTRAS: u8 = 6;
const HOLDS: u8 = 8;
const ORPHANS: u8 = 9;
const ACL: u64 = 0;
const HEAD: u64 = 1 << 8;
const VALUE: u64 = 1 << 16;
/// The share holds `/outer/inner/file` and `/link`.
/// The file has an ACL, an attribute and a lock, and `outer` an attribute.
const OUTER: u64 = 2;
const INNER: u64 = 3;
const FILE: u64 = 4;
const LINK: u64 = 5;

type Outcome = Result<(), weft_shard::Error>;

/// `damage` is given the keys of the entries "outer" and "file".
fn assert_found(problem: &str, damage: impl Fn(&mut Transaction, [Key; 2]) -> Outcome) {
    let ((), problems) = life(&mut machine(), async |root| {
        root.directory(ROOT, "outer", 0o755).await?;
        root.directory(OUTER, "inner", 0o755).await?;
        root.put(root.file(INNER, "file", 0o644).await?, 0, b"data").await?;
        root.symlink(&root.caller, None, ROOT, b"link", b"target", &mode(0)).await?;
        let acl = vec![Ace { allows: true, flags: 0, mask: 1, who: Who::Everyone }];
        root.set(FILE, NewAttributes { acl: Some(acl), ..NewAttributes::default() }).await?;
        for inode in [FILE, OUTER] {
            root.set_xattr(&root.caller, None, inode, b"name", b"value", XattrMode::Create).await?;
        }
        let holder = Holder { id: 7, term: 1 };
        root.fs.enter(holder, &crate::holds::WHO, Tenure { boot: 1, lease: None }, false).await?;
        let lock = Lock { owner: 1, range: Range::ALL, is_exclusive: true, label: Default::default(), process: 1 };
        root.lock(holder, FILE, &lock, Duration::ZERO).await?;
        let key = async |directory, inode| {
            let entries = root.readdir(&root.caller, directory, WHOLE).await.unwrap().entries;
            Key::new(ENTRIES, directory, entries.iter().find(|entry| entry.inode == inode).unwrap().cookie)
        };
        let keys = [key(ROOT, OUTER).await, key(INNER, FILE).await];
        Ok(root.shard().change(Intent::Release, Answer::WhenDurable, |txn| damage(txn, keys)).await?)
    });
    assert!(problems.iter().any(|found| found.contains(problem)), "{problem:?} is not among {problems:?}");
}

fn erase(txn: &mut Transaction, key: Key) -> Outcome {
    txn.erase(key, 1);
    Ok(())
}

fn copy(txn: &mut Transaction, from: Key, to: Key) -> Outcome {
    let item = txn.get(from)?.unwrap();
    txn.put(to, &item)
}

fn write(txn: &mut Transaction, inode: u64, offset: u64) -> Outcome {
    txn.write(&txn.shard().prepare(Key::new(DATA, inode, offset), Bytes::from_static(b"x")))
}

#[test]
fn a_share_opens_although_its_memory_of_requests_is_damaged() {
    let mut machine = machine();
    sound_life(&mut machine, async |root| {
        let damage = |txn: &mut Transaction| txn.put(Key::new(RETRIES, 0, 0), b"?");
        Ok(root.shard().change(Intent::Release, Answer::WhenDurable, damage).await?)
    });
    sound_life(&mut machine, async |root| Ok(root.file(ROOT, "f", 0).await?));
}

#[test]
fn the_checker_finds_wrong_names() {
    assert_found("inode 4 has no name", |txn, [_, file]| erase(txn, file));
    assert_found("inode 3 has lost its entries", |txn, [_, file]| erase(txn, file));
    assert_found("inode 1 miscounts its subdirectories", |txn, [outer, _]| erase(txn, outer));
    assert_found("inode 4 has a name, but is missing", |txn, _| erase(txn, Key::new(INODES, 0, FILE)));
    assert_found("inode 3 has a name twice", |txn, [_, file]| {
        copy(txn, file, Key::new(ENTRIES, INNER, file.offset() + 1))
    });
    assert_found("inode 3 has a name that cannot be", |txn, [_, file]| copy(txn, file, Key::new(ENTRIES, INNER, 4096)));
    assert_found("inode 4 miscounts its names", |txn, [_, file]| {
        copy(txn, file, Key::new(ENTRIES, ROOT, file.offset()))
    });
    assert_found("inode 9 has entries, but", |txn, [_, file]| copy(txn, file, Key::new(ENTRIES, 9, file.offset())));
}

#[test]
fn the_checker_finds_directories_that_cannot_be_reached() {
    for problem in ["inode 2 is its own ancestor", "inode 2 has the wrong parent"] {
        assert_found(problem, |txn, [outer, _]| {
            copy(txn, outer, Key::new(ENTRIES, INNER, outer.offset()))?;
            erase(txn, outer)
        });
    }
}

#[test]
fn the_checker_finds_wrong_contents_and_totals() {
    assert_found("inode 4 miscounts its data", |txn, _| erase(txn, Key::new(DATA, FILE, 1)));
    assert_found("inode 4 has data past its end", |txn, _| write(txn, FILE, 1 << 50));
    assert_found("inode 2 has data past its end", |txn, _| write(txn, OUTER, 0));
    assert_found("inode 99 is missing, but has data", |txn, _| write(txn, 99, 0));
    assert_found("inode 5 has lost its target", |txn, _| erase(txn, Key::new(TARGETS, 0, LINK)));
    assert_found("inode 4 has a target", |txn, _| txn.put(Key::new(TARGETS, 0, FILE), b"x"));
    for problem in ["inode 9 has a number that is yet", "the share records"] {
        assert_found(problem, |txn, _| copy(txn, Key::new(INODES, 0, LINK), Key::new(INODES, 0, 9)));
    }
    assert_found("malformed", |txn, _| txn.put(Key::new(INODES, 0, FILE), &[0xff]));
}

#[test]
fn the_checker_finds_wrong_acls_and_attributes() {
    let of_file = |offset| Key::new(EXTRAS, FILE, offset);
    assert_found("inode 4 has lost its ACL", |txn, _| erase(txn, of_file(ACL)));
    assert_found("inode 4 has a mode that its ACL", |txn, _| txn.put(of_file(ACL), &[0]));
    assert_found("inode 2 has an ACL that is not", |txn, _| copy(txn, of_file(ACL), Key::new(EXTRAS, OUTER, ACL)));
    assert_found("inode 3 is missing or has no ACL", |txn, _| copy(txn, of_file(ACL), Key::new(EXTRAS, INNER, ACL)));
    assert_found("inode 99 is missing or has no ACL", |txn, _| copy(txn, of_file(HEAD), Key::new(EXTRAS, 99, HEAD)));
    assert_found("inode 4 miscounts its attributes", |txn, _| erase(txn, of_file(HEAD)));
    assert_found("inode 4 has an attribute twice", |txn, _| copy(txn, of_file(HEAD), of_file(HEAD + 1)));
    assert_found("inode 4 has lost the value", |txn, _| erase(txn, of_file(VALUE)));
    assert_found("inode 4 has a value that fits no", |txn, _| txn.put(of_file(VALUE), b"longer"));
}

#[test]
fn the_checker_finds_wrong_holds_and_orphans() {
    let holder = Key::new(HOLDS, 0, 1);
    assert_found("inode 4 is held by an unknown client", |txn, _| erase(txn, holder));
    assert_found("is listed twice", |txn, _| copy(txn, holder, Key::new(HOLDS, 0, 9)));
    assert_found("inode 4 is an orphan with a name", |txn, _| txn.put(Key::new(ORPHANS, 0, FILE), b""));
    assert_found("inode 99 is listed as an orphan", |txn, _| txn.put(Key::new(ORPHANS, 0, 99), b""));
}
