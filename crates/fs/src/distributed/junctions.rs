//! Making, removing and renaming what is in a distributed share's top directory.
//!
//! A `mkdir` has happened once its junction is journalled. A removal has happened once the part has found the
//! directory empty. In here, [`Error::Changed`] means that another request was in the way, and leads to a new attempt.

use weft_shard::{Transaction, View};

use super::errand::Errand;
use super::intents::{Intent, Ledger, Removal};
use super::part::Seed;
use super::{Member, member_of, superuser};
use crate::entry::{Name, Place};
use crate::error::{Error, Result};
use crate::inode::Inode;
use crate::remove::RELEASE;
use crate::{Caller, Change, Created, Kind, NewAttributes, ROOT, Request};

/// How a name loses what it refers to.
#[derive(Clone, Copy)]
pub(crate) enum Loss<'a> {
    Remove { of_directory: bool },
    RenameFrom(Name<'a>),
}

/// The junctions that have the name that is lost, and the name that is moved.
type Junctions = [Option<u64>; 2];

impl Member<'_> {
    pub async fn mkdir(
        self,
        caller: &Caller,
        request: Option<Request>,
        name: &[u8],
        new: &NewAttributes,
    ) -> Result<Created> {
        let created = loop {
            self.find_ready_part().await?;
            match self.fs.mkdir_here(caller, request, ROOT, name, new).await {
                Err(Error::Changed) => self.settle(|_| true).await?,
                created => break created?,
            }
        };
        self.settle(|intent| intent.concerns(created.inode)).await?;
        // The top directory has changed once more.
        let directory = Change { before: None, ..created.directory };
        Ok(Created { attributes: self.fetch_one(created.inode).await?, directory, ..created })
    }

    pub async fn take_name(
        self,
        caller: &Caller,
        request: Option<Request>,
        name: Name<'_>,
        loss: Loss<'_>,
    ) -> Result<Change> {
        loop {
            match self.attempt(caller, request, name, loss).await {
                Err(Error::Changed) => {}
                outcome => return outcome,
            }
        }
    }

    async fn attempt(
        self,
        caller: &Caller,
        request: Option<Request>,
        name: Name<'_>,
        loss: Loss<'_>,
    ) -> Result<Change> {
        let (fs, has_run) = (self.fs, || request.is_some_and(|request| self.fs.remembers(request)));
        let seen @ [victim, moved] = fs.view(|view| junctions(view, name, loss)).await?;
        let removed = victim.filter(|&victim| match loss {
            Loss::Remove { of_directory } => of_directory,
            Loss::RenameFrom(_) => moved.is_some_and(|moved| moved != victim),
        });
        let is_in_the_way = |intent: &Intent| {
            seen.iter().flatten().any(|&it| intent.concerns(it)) || removed.map(member_of) == Some(intent.part())
        };
        let require_as_seen = |view: &mut View| {
            let ledger = Ledger::load(view)?;
            let is_as_seen = junctions(view, name, loss)? == seen && !ledger.pending.iter().any(is_in_the_way);
            if is_as_seen { Ok(ledger) } else { Err(Error::Changed) }
        };
        if !has_run() {
            self.settle(is_in_the_way).await?;
            for junction in seen.into_iter().flatten() {
                self.refresh(junction).await?;
            }
        }
        let Some(inode) = removed.filter(|_| !has_run()) else {
            let apply = |txn: &mut Transaction, stamp| match (require_as_seen(txn)?, loss) {
                _ if removed.is_some() => Err(Error::Changed),
                (_, Loss::Remove { of_directory }) => {
                    Ok((0, fs.erase_name(txn, caller, (ROOT, name), of_directory, stamp)?))
                }
                (_, Loss::RenameFrom(from)) => Ok((0, fs.move_name(txn, caller, (ROOT, from), (ROOT, name), stamp)?.1)),
            };
            return fs.change(request, RELEASE, apply, |view, _| Change::current(view, ROOT)).await;
        };
        let begin = |txn: &mut Transaction, _| {
            let (ledger, mut heir) = (require_as_seen(txn)?, None);
            let top = require_unlink(txn, caller, name)?;
            if let Loss::RenameFrom(from) = loss {
                require_unlink(txn, caller, from)?;
                caller.require_add(txn, &top, Kind::Directory)?;
                heir = moved.map(|moved| (moved, from.bytes.to_vec()));
            }
            let removal = Removal { name: name.bytes.to_vec(), heir, request };
            Ok((0, ledger.add(txn, fs.shard().epoch(), inode, Some(removal))?))
        };
        let intent = fs.change(None, RELEASE, begin, |_, _| Err(Error::Changed)).await?;
        if self.finish(&intent).await? {
            return Err(Error::NotEmpty);
        } else if request.is_some() && !has_run() {
            // The sweep found it in use, and a later request has removed it.
            return Err(Error::Changed);
        }
        fs.view(|view| Change::current(view, ROOT)).await
    }

    /// Who may remove a directory depends on its owner and its ACL, which are changed in its part.
    async fn refresh(self, junction: u64) -> Result<()> {
        let Some(seed): Option<Seed> = self.of.family.ask(member_of(junction), Errand::Copy(junction)).await? else {
            return Ok(());
        };
        let copy = |txn: &mut Transaction, _| {
            if Seed::of(txn, junction)?.is_some_and(|own| own.rights != seed.rights) {
                let inode = Inode::load(txn, junction)?;
                seed.store_in(txn, inode)?;
            }
            Ok((0, ()))
        };
        self.fs.change(None, RELEASE, copy, |_, _| Ok(())).await
    }
}

fn junctions(view: &mut View, name: Name, loss: Loss) -> Result<Junctions> {
    let mut find = |name| {
        let found = Place::find(view, &superuser(), ROOT, name)?.inode;
        Ok::<_, Error>(found.filter(|inode| inode.kind() == Kind::Directory).map(|inode| inode.number))
    };
    Ok([find(name)?, if let Loss::RenameFrom(from) = loss { find(from)? } else { None }])
}

/// Gives the top directory.
fn require_unlink(view: &mut View, caller: &Caller, name: Name) -> Result<Inode> {
    let place = Place::find(view, caller, ROOT, name)?;
    caller.require_unlink(view, &place.directory, &place.inode.ok_or(Error::NotFound)?).map(|()| place.directory)
}
