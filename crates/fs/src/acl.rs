//! NFSv4 access control lists, and how they and the mode bits follow each other (RFC 8881, section 6).
//!
//! An inode's nine permission bits are always what its list gives the owner, the owning group and everyone. A list that
//! says no more than those bits is not stored, so most inodes have none and are judged by their mode alone.

use serde::{Deserialize, Serialize};
use weft_shard::{Key, Transaction, View};

use crate::error::{Error, Result};
use crate::inode::{Body, File, Inode};
use crate::layout::{self, Space};
use crate::limits::ACES_MAX;
use crate::{Fs, Kind, NewAttributes};

/// Of a directory: to list it.
pub(crate) const READ: u32 = 0x1;
/// Of a directory: to add anything but a directory.
pub(crate) const WRITE: u32 = 0x2;
/// Of a file it is the right to append, which grants nothing by itself.
pub(crate) const ADD_DIRECTORY: u32 = 0x4;
pub(crate) const EXECUTE: u32 = 0x20;
pub(crate) const DELETE_CHILD: u32 = 0x40;
const READ_ATTRIBUTES: u32 = 0x80;
pub(crate) const WRITE_ATTRIBUTES: u32 = 0x100;
pub(crate) const DELETE: u32 = 0x1_0000;
const READ_ACL: u32 = 0x2_0000;
pub(crate) const WRITE_ACL: u32 = 0x4_0000;
pub(crate) const WRITE_OWNER: u32 = 0x8_0000;
const SYNCHRONIZE: u32 = 0x10_0000;
const KNOWN_RIGHTS: u32 = 0x1f_07ff;
/// What the mode bits stand for.
const MODE_RIGHTS: u32 = READ | WRITE | ADD_DIRECTORY | EXECUTE;
/// They have no bit of their own, and are lost with the write bit.
const CHANGING_RIGHTS: u32 = DELETE_CHILD | WRITE_ATTRIBUTES | DELETE | WRITE_ACL | WRITE_OWNER;
/// No list takes these away.
const COMMON_RIGHTS: u32 = READ_ATTRIBUTES | READ_ACL | SYNCHRONIZE;
const OWNER_RIGHTS: u32 = WRITE_ATTRIBUTES | WRITE_ACL;

const FILE_INHERIT: u32 = 0x1;
const DIRECTORY_INHERIT: u32 = 0x2;
const NO_PROPAGATE: u32 = 0x4;
const INHERIT_ONLY: u32 = 0x8;
/// Belongs to automatic inheritance, which is not offered. It is accepted and dropped.
const INHERITED: u32 = 0x80;
const INHERITABLE: u32 = FILE_INHERIT | DIRECTORY_INHERIT;

const PERMISSION_BITS: u32 = 0o777;
/// With the place of each one's bits in a mode.
const CLASSES: [(Who, u32); 3] = [(Who::Owner, 6), (Who::OwningGroup, 3), (Who::Everyone, 0)];

/// One entry of a list. For each right, the first entry that names the caller and that right decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ace {
    pub allows: bool,
    /// NFSv4's, without the one that tells a group from a user.
    pub flags: u32,
    /// NFSv4's.
    pub mask: u32,
    pub who: Who,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Who {
    Owner,
    OwningGroup,
    /// The owner and the group too.
    Everyone,
    User(u32),
    Group(u32),
}

/// What a list says about somebody. A right that is in neither is not granted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Verdict {
    pub allowed: u32,
    pub denied: u32,
}

impl Ace {
    fn new(allows: bool, mask: u32, who: Who) -> Self {
        Self { allows, flags: 0, mask, who }
    }

    fn is_effective(&self) -> bool {
        self.flags & INHERIT_ONLY == 0
    }

    fn grants(&self) -> bool {
        self.allows && self.is_effective()
    }

    /// A file made without a mode keeps what it inherited in this form, which no client can set, until the mode comes.
    fn is_waiting(&self) -> bool {
        self.flags == INHERIT_ONLY
    }

    /// What stands in its place if only `mask` is to apply here. It still hands down all that it did.
    fn narrowed(self, mask: u32) -> impl Iterator<Item = Self> + use<> {
        let handed_down = (self.flags & INHERITABLE != 0).then_some(Self { flags: self.flags | INHERIT_ONLY, ..self });
        let applied = (mask != 0).then_some(Self::new(self.allows, mask, self.who));
        if mask == self.mask { [Some(self), None] } else { [handed_down, applied] }.into_iter().flatten()
    }

    /// What a new inode in the directory gets of this entry.
    fn handed_down(&self, kind: Kind) -> Option<Self> {
        let (is_directory, goes_on) = (kind == Kind::Directory, self.flags & NO_PROPAGATE == 0);
        let applies = self.flags & if is_directory { DIRECTORY_INHERIT } else { FILE_INHERIT } != 0;
        let passed_on = if is_directory && goes_on { self.flags & INHERITABLE } else { 0 };
        let flags = if applies { passed_on } else { passed_on | INHERIT_ONLY };
        (applies || passed_on != 0).then_some(Self { flags, ..*self })
    }
}

impl Verdict {
    pub fn of(acl: &[Ace], is_meant: impl Fn(Who) -> bool) -> Self {
        let mut verdict = Self::default();
        for ace in acl.iter().filter(|ace| ace.is_effective() && is_meant(ace.who)) {
            let undecided = ace.mask & !(verdict.allowed | verdict.denied);
            *if ace.allows { &mut verdict.allowed } else { &mut verdict.denied } |= undecided;
        }
        verdict
    }

    fn of_class(acl: &[Ace], class: Who) -> Self {
        Self::of(acl, |who| who == class || who == Who::Everyone)
    }
}

/// What the lowest three of `bits` stand for.
pub(crate) fn rights_of(bits: u32) -> u32 {
    ((bits >> 2 & 1) * READ) | ((bits >> 1 & 1) * (WRITE | ADD_DIRECTORY)) | ((bits & 1) * EXECUTE)
}

/// The most that an entry may grant to those who are limited to `rights`.
fn ceiling(rights: u32) -> u32 {
    rights | !(MODE_RIGHTS | if rights & WRITE == 0 { CHANGING_RIGHTS } else { 0 })
}

pub(crate) fn mode_of(acl: &[Ace]) -> u32 {
    let bits = |(class, shift)| {
        let allowed = Verdict::of_class(acl, class).allowed;
        [4, 2, 1].into_iter().filter(|&bit| rights_of(bit) & !allowed == 0).sum::<u32>() << shift
    };
    CLASSES.into_iter().map(bits).sum()
}

/// The list after a `chmod`, or after the mode that completes an exclusive create.
pub(crate) fn with_mode(acl: &[Ace], mode: u32) -> Vec<Ace> {
    let waiting: Vec<_> = acl.iter().filter(|ace| ace.is_waiting()).map(|ace| Ace { flags: 0, ..*ace }).collect();
    if waiting.is_empty() { confine(acl, mode) } else { inherit(&waiting, mode, 0) }
}

/// Gives the three classes exactly their bits of `mode`, and named entries no more than the group's.
///
/// Denials to named users and groups stay, and so does all that is handed down. A second call adds no entry.
fn confine(acl: &[Ace], mode: u32) -> Vec<Ace> {
    let rights @ [_, group, _] = CLASSES.map(|(_, shift)| rights_of(mode >> shift));
    let (mut confined, mut owner_place) = (Vec::new(), None);
    for (place, ace) in acl.iter().enumerate() {
        let mask = match (ace.who, ace.allows) {
            _ if !ace.is_effective() => ace.mask,
            (Who::User(_) | Who::Group(_), true) => {
                // A denial to everyone makes way for the new bits, and must not uncover what stood behind it.
                let covered = Verdict::of_class(&acl[..place], Who::Everyone).denied & MODE_RIGHTS;
                ace.mask & ceiling(group) & !covered
            }
            (Who::User(_) | Who::Group(_), false) => ace.mask,
            (_, true) => 0,
            (_, false) => ace.mask & !MODE_RIGHTS,
        };
        if ace.who == Who::Owner && ace.grants() {
            // It stays ahead of the denials that it was ahead of.
            owner_place.get_or_insert(confined.len());
        }
        confined.extend(ace.narrowed(mask));
    }
    with_classes(confined, acl, rights, owner_place)
}

/// Adds the entries that give the three classes these of the mode's rights to what is left of `acl`.
fn with_classes(
    mut confined: Vec<Ace>,
    acl: &[Ace],
    [owner, group, everyone]: [u32; 3],
    owner_place: Option<usize>,
) -> Vec<Ace> {
    let grant = |class, rights, limit| {
        let others = Verdict::of_class(acl, class).allowed & !MODE_RIGHTS & ceiling(limit);
        Ace::new(true, rights | others | COMMON_RIGHTS, class)
    };
    let deny = |class, mask| (mask != 0).then_some(Ace::new(false, mask, class));
    confined.insert(owner_place.unwrap_or(confined.len()), grant(Who::Owner, owner | OWNER_RIGHTS, owner));
    confined.push(grant(Who::OwningGroup, group, group));
    confined.extend(deny(Who::OwningGroup, everyone & !group));
    confined.push(grant(Who::Everyone, everyone, everyone & group));
    let offered = confined.iter().filter(|ace| ace.grants()).fold(0, |offered, ace| offered | ace.mask);
    deny(Who::Owner, offered & MODE_RIGHTS & !owner).into_iter().chain(confined).collect()
}

/// A list from a client, as it is kept. What is not a directory hands nothing down.
pub(crate) fn accept(acl: &[Ace], kind: Kind) -> Result<Vec<Ace>> {
    if acl.len() > ACES_MAX {
        return Err(Error::AttributeTooLarge);
    }
    let is_sound = |ace: &Ace| {
        let is_known =
            ace.mask & !KNOWN_RIGHTS == 0 && ace.flags & !(INHERITABLE | NO_PROPAGATE | INHERIT_ONLY | INHERITED) == 0;
        is_known && (ace.is_effective() || ace.flags & INHERITABLE != 0)
    };
    if !acl.iter().all(is_sound) {
        return Err(Error::Invalid);
    }
    let kept = |ace: &Ace| match kind {
        Kind::Directory => Some(Ace { flags: ace.flags & !INHERITED, ..*ace }),
        _ => ace.is_effective().then_some(Ace { flags: 0, ..*ace }),
    };
    Ok(acl.iter().filter_map(kept).collect())
}

/// The mode of a new inode in `directory`, and its list if it has one. Without a mode or a list it is private.
pub(crate) fn initial(
    view: &mut View,
    directory: &Inode,
    kind: Kind,
    new: &NewAttributes,
) -> Result<(u32, Option<Vec<Ace>>)> {
    let mode = new.mode.unwrap_or(if kind == Kind::Directory { 0o700 } else { 0o600 });
    let umask = new.umask.unwrap_or(0) & PERMISSION_BITS;
    let acl = match &new.acl {
        _ if kind == Kind::Symlink => return Ok((PERMISSION_BITS, None)),
        Some(acl) => Some(accept(acl, kind)?),
        None if directory.has_acl() => {
            let inherited: Vec<_> = directory.acl(view)?.iter().filter_map(|ace| ace.handed_down(kind)).collect();
            let mut acl = (!inherited.is_empty()).then(|| inherit(&inherited, mode, umask));
            if let Some(acl) = acl.as_mut().filter(|_| kind == Kind::File && new.mode.is_none()) {
                acl.extend(inherited.iter().map(|ace| Ace { flags: INHERIT_ONLY, ..*ace }));
            }
            acl
        }
        None => None,
    };
    Ok(match acl {
        Some(acl) => (mode & !PERMISSION_BITS | mode_of(&acl), Some(acl)),
        None => (mode & !umask, None),
    })
}

/// Programs ask for mode 0666 and count on the umask. So the mode only limits what entries grant, and a class that none
/// grants anything gets the mode less the umask. So does the owner, unless a grant names it alone.
///
/// No grant moves ahead of a denial, so each binds all whom it bound in `acl`.
fn inherit(acl: &[Ace], mode: u32, umask: u32) -> Vec<Ace> {
    let has_grant = |who| acl.iter().any(|ace| ace.grants() && ace.who == who);
    let is_named = |class| has_grant(class) || (class != Who::Owner && has_grant(Who::Everyone));
    let least = ceiling(rights_of(mode >> 6 & mode >> 3 & mode));
    if CLASSES.iter().all(|&(class, _)| is_named(class))
        && acl.iter().all(|ace| !ace.grants() || ace.mask & !least == 0)
    {
        return acl.to_vec();
    }
    let rights @ [owner, group, _] = CLASSES.map(|(class, shift)| {
        let Verdict { allowed, denied } = Verdict::of_class(acl, class);
        let unnamed = if is_named(class) { 0 } else { rights_of(!umask >> shift) & !denied };
        rights_of(mode >> shift) & (allowed | unnamed)
    });
    let narrowed = |(place, ace): (usize, &Ace)| {
        // The classes' grants go to the end. What a later denial would take from them there stays here too.
        let contested = || {
            let denials = acl[place..].iter().filter(|later| later.is_effective() && !later.allows);
            ace.mask & denials.fold(0, |denied, later| denied | later.mask)
        };
        ace.narrowed(match (ace.who, ace.allows) {
            _ if !ace.is_effective() => ace.mask,
            (Who::User(_) | Who::Group(_), true) => ace.mask & ceiling(rights_of(mode >> 3)),
            (Who::Owner, true) => contested() & ceiling(owner),
            (Who::OwningGroup, true) => contested() & ceiling(group),
            (Who::Everyone, true) => 0,
            // What everyone was granted earlier, it denied to nobody.
            (_, false) => ace.mask & !Verdict::of_class(&acl[..place], Who::Everyone).allowed,
        })
    };
    with_classes(acl.iter().enumerate().flat_map(narrowed).collect(), acl, rights, None)
}

impl Inode {
    fn acl_key(&self) -> Key {
        Space::Extras.key(self.number, layout::ACL_OFFSET)
    }

    pub fn acl(&self, view: &mut View) -> Result<Vec<Ace>> {
        if !self.has_acl() {
            return Ok(with_mode(&[], self.mode));
        }
        let item = view.get(self.acl_key())?.ok_or_else(|| layout::damaged("an ACL is missing"))?;
        let mut acl: Vec<Ace> = layout::decode(&item)?;
        // Only the first change after an exclusive create can bring its mode.
        if !matches!(self.body, Body::File(File { verifier: Some(_), .. })) {
            acl.retain(|ace| !ace.is_waiting());
        }
        Ok(acl)
    }

    /// Sets the permission bits too. The inode is yet to be stored.
    pub fn set_acl(&mut self, txn: &mut Transaction, acl: &[Ace]) -> Result<()> {
        self.mode = self.mode & !PERMISSION_BITS | mode_of(acl);
        let is_needed = acl != with_mode(&[], self.mode);
        if is_needed {
            txn.put(self.acl_key(), &postcard::to_stdvec(acl).expect("a list can be encoded"))?;
        } else if self.has_acl() {
            txn.erase(self.acl_key(), 1);
        }
        self.note_acl(is_needed);
        Ok(())
    }
}

impl Fs {
    /// Anyone may read it. A `chmod` or inheritance can make it up to twice as long as [`ACES_MAX`], and five more.
    pub async fn acl(&self, inode: u64) -> Result<Vec<Ace>> {
        let acl = self.view(|view| Inode::load(view, inode)?.acl(view)).await?;
        Ok(acl.into_iter().filter(|ace| !ace.is_waiting()).collect())
    }
}
