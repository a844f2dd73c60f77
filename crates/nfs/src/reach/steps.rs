//! The steps that a share's owner takes for another node's clients. Each is about the object that it is run on.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weft_fs::{self as fs, Attributes, Change, CreateMode, Error, Holder, Kind, NewAttributes, Sharing};

use super::direct::Guidance;
use super::{Reach, Site, Step};
use crate::transport::{Exchange, Unanswered};
use crate::wire::Chunks;

/// `NUMBER Name { fields } -> Output, is_change, |step, site| body`, then any other items of [`Step`] in braces.
macro_rules! steps {
    ($($(#[$meta:meta])* $number:literal $name:ident { $($field:ident: $type:ty),* } -> $output:ty,
        |$step:pat_param, $at:pat_param| changes: $changes:expr, $body:expr $(, { $($item:item)* })?;)*) => {
        $(
            $(#[$meta])*
            #[derive(Serialize, Deserialize)]
            pub struct $name { $(pub $field: $type),* }

            impl Step for $name {
                const NUMBER: u32 = $number;
                type Output = $output;

                async fn run(&self, $at: &Site<'_>) -> Result<$output, Error> {
                    let $step = self;
                    $body
                }

                #[allow(unused_variables)]
                fn is_change(&self) -> bool {
                    let $step = self;
                    $changes
                }

                $($($item)*)?
            }
        )*

        impl Reach {
            pub(super) async fn dispatch(&self, number: u32, exchange: &Exchange<'_>) -> Result<(), Unanswered> {
                match number {
                    $($number => Box::pin(self.answer_step::<$name>(exchange)).await,)*
                    _ => Err(Unanswered::NO_PROCEDURE),
                }
            }
        }
    };
}

steps! {
    1 GetAttr {} -> Attributes, |_, at| changes: false, at.fs.getattr(at.inode).await;
    2 Access {} -> (Attributes, fs::Permissions), |_, at| changes: false, at.fs.access(&at.caller, at.inode).await;
    3 StatFs {} -> fs::Usage, |_, at| changes: false, at.fs.statfs().await;
    4 GetAcl {} -> Vec<fs::Ace>, |_, at| changes: false, at.fs.acl(at.inode).await;
    5 SetAttr { new: NewAttributes } -> Change,
        |step, at| changes: true, at.fs.setattr(&at.caller, at.request, at.inode, &step.new, None).await;
    /// Whether the visitor's request has run.
    6 Remembers {} -> bool,
        |_, at| changes: false, Ok(at.request.is_some_and(|request| at.fs.remembers(request)));

    10 Lookup { name: Bytes } -> Attributes,
        |step, at| changes: false, Ok(at.fs.lookup(&at.caller, at.inode, &step.name).await?.attributes);
    11 List { page: fs::Page } -> fs::Listing,
        |step, at| changes: false, at.fs.readdir(&at.caller, at.inode, step.page).await,
        { fn reply_bytes(&self) -> usize { self.page.bytes_max } };
    12 ReadLink {} -> Vec<u8>, |_, at| changes: false, Ok(at.fs.readlink(at.inode).await?.1);
    13 Make { name: Bytes, what: Made, new: NewAttributes } -> fs::Created, |step, at| changes: true, step.make(at).await;
    /// Into the object, which is a directory.
    14 Link { inode: u64, name: Bytes } -> fs::Created,
        |step, at| changes: true, at.fs.link(&at.caller, at.request, step.inode, at.inode, &step.name).await;
    /// Of any kind.
    15 Remove { name: Bytes } -> Change, |step, at| changes: true,
        match at.fs.remove(&at.caller, at.request, at.inode, &step.name).await {
            Err(Error::IsDirectory) => at.fs.rmdir(&at.caller, at.request, at.inode, &step.name).await,
            removed => removed,
        };
    16 Rename { directory: u64, from: Bytes, to: Bytes } -> (Change, Change), |step, at| changes: true,
        at.fs.rename(&at.caller, at.request, (step.directory, &step.from), (at.inode, &step.to)).await;

    20 Read { offset: u64, count: u32 } -> Data, |step, at| changes: false,
        at.fs.read(&at.caller, at.inode, step.offset, step.count).await.map(Data::from),
        {
            fn payload(data: &mut Data) -> Option<&mut Chunks> { Some(&mut data.chunks) }
            fn reply_bytes(&self) -> usize { self.count as usize }
        };
    /// Of the visitor's data. This and the next two also give the write verifier.
    21 Write { offset: u64, stability: fs::Stability } -> (fs::Written, u64), |step, at| changes: true,
        at.fs.write(&at.caller, at.request, at.inode, step.offset, at.data.clone(), step.stability).await
            .map(|written| (written, at.fs.verifier()));
    22 Commit {} -> (Attributes, u64), |_, at| changes: false, Ok((at.fs.commit(at.inode).await?, at.fs.verifier()));
    23 CopyRange { from: (u64, u64), offset: u64, bytes: u64 } -> (u64, u64), |step, at| changes: true,
        Ok((at.fs.copy(&at.caller, step.from, (at.inode, step.offset), step.bytes).await?, at.fs.verifier()));
    24 Seek { offset: u64, to_data: bool } -> (u64, bool),
        |step, at| changes: false, at.fs.seek(&at.caller, at.inode, step.offset, step.to_data).await;
    25 Allocate { offset: u64, bytes: u64 } -> Change,
        |step, at| changes: true, at.fs.allocate(&at.caller, at.request, at.inode, step.offset, step.bytes).await;
    26 Deallocate { offset: u64, bytes: u64 } -> Change,
        |step, at| changes: true, at.fs.deallocate(&at.caller, at.request, at.inode, step.offset, step.bytes).await;
    27 Guide { asked: fs::Inquiry } -> Guidance, |step, at| changes: false, Guidance::give(at, &step.asked).await,
        {
            fn payload(guidance: &mut Guidance) -> Option<&mut Chunks> { guidance.chunks() }
            fn reply_bytes(&self) -> usize { self.asked.count as usize }
        };

    30 GetXattr { name: Bytes } -> Vec<u8>,
        |step, at| changes: false, at.fs.get_xattr(&at.caller, at.inode, &step.name).await,
        { fn reply_bytes(&self) -> usize { fs::XATTR_BYTES_MAX } };
    31 ListXattrs {} -> Vec<Vec<u8>>, |_, at| changes: false, at.fs.list_xattrs(&at.caller, at.inode).await,
        { fn reply_bytes(&self) -> usize { fs::XATTR_BYTES_MAX } };
    /// To the visitor's data.
    32 SetXattr { name: Bytes, mode: fs::XattrMode } -> Change, |step, at| changes: true,
        at.fs.set_xattr(&at.caller, at.request, at.inode, &step.name, at.data, step.mode).await;
    33 RemoveXattr { name: Bytes } -> Change,
        |step, at| changes: true, at.fs.remove_xattr(&at.caller, at.request, at.inode, &step.name).await;

    38 Forfeit { holder: Holder, age: Duration } -> bool,
        |step, at| changes: true, at.fs.forfeit_delegations(step.holder, step.age).await;
    39 Knows { holder: u64 } -> bool, |step, at| changes: false, Ok(at.fs.knows_holder(step.holder));
    40 Enter { holder: Holder, who: fs::Identity, tenure: fs::Tenure, resumes: bool } -> (),
        |step, at| changes: true, at.fs.enter(step.holder, &step.who, step.tenure, step.resumes).await;
    41 Dismiss { holder: Holder, spare: Option<u64> } -> (),
        |step, at| changes: true, at.fs.dismiss(step.holder, step.spare).await;
    42 Renew { holder: Holder, age: Duration, seen: u64, patience: Duration } -> fs::News,
        |step, at| changes: false, at.fs.renew(step.holder, step.age, step.seen, step.patience).await;
    43 AssertOpens { holder: Holder, opens: Vec<fs::Open> } -> (),
        |step, at| changes: false, at.fs.assert_opens(step.holder, &step.opens);
    /// Only for the owner that has had the holder's opens.
    44 Settle { holder: Holder, epoch: u64 } -> (), |step, at| changes: true,
        if at.fs.shard().epoch() == step.epoch { at.fs.settle(step.holder).await } else { Err(Error::Changed) };
    /// Of the object, or of a name in it.
    45 Open { holder: Holder, ticket: u64, sharing: Sharing, had: bool, name: Option<Bytes>,
        create: Option<(CreateMode, NewAttributes)> } -> Opened,
        |step, at| changes: step.create.is_some() || step.sharing.deny != 0, step.open(at).await;
    46 Close { holder: Holder, tickets: Vec<u64>, lock_owners: Vec<u64> } -> (),
        |step, at| changes: !step.lock_owners.is_empty(),
        at.fs.close(step.holder, at.inode, &step.tickets, &step.lock_owners).await;
    47 RequireUnreserved { access: u8 } -> (),
        |step, at| changes: false, at.fs.require_unreserved(at.inode, step.access).await;
    /// Of a file that is still as the holder saw it, or else one that the holder had in its last term.
    48 Delegate { holder: Holder, change: Option<u64> } -> bool, |step, at| changes: true, step.delegate(at).await;
    49 ReturnDelegation { holder: Holder } -> (),
        |step, at| changes: true, at.fs.return_delegation(step.holder, at.inode).await;

    50 Lock { holder: Holder, lock: fs::Lock, patience: Duration } -> Option<fs::Conflict>,
        |step, at| changes: true, {
            if step.lock.is_exclusive {
                at.caller.require_writable()?;
            }
            at.fs.lock(step.holder, at.inode, &step.lock, step.patience).await
        };
    51 TestLock { holder: Holder, lock: fs::Lock } -> Option<fs::Conflict>,
        |step, at| changes: false, at.fs.test_lock(step.holder, at.inode, &step.lock).await;
    52 Unlock { holder: Holder, owner: u64, range: fs::Range } -> bool,
        |step, at| changes: true, at.fs.unlock(step.holder, at.inode, step.owner, step.range).await;
}

#[derive(Serialize, Deserialize)]
pub enum Made {
    Directory,
    Symlink(Bytes),
    Special(fs::Special),
}

#[derive(Serialize, Deserialize)]
pub struct Data {
    pub count: u32,
    pub end: bool,
    #[serde(skip)]
    pub chunks: Chunks,
}

impl From<fs::Read> for Data {
    fn from(fs::Read { count, end, chunks, .. }: fs::Read) -> Self {
        Self { count, end, chunks }
    }
}

/// Unless it is a regular file, nothing was opened.
#[derive(Serialize, Deserialize)]
pub struct Opened {
    pub attributes: Attributes,
    pub permissions: fs::Permissions,
    pub directory: Change,
    pub is_new: bool,
}

impl Make {
    async fn make(&self, &Site { fs, inode, ref caller, request, .. }: &Site<'_>) -> Result<fs::Created, Error> {
        match &self.what {
            Made::Directory => fs.mkdir(caller, request, inode, &self.name, &self.new).await,
            Made::Symlink(target) => fs.symlink(caller, request, inode, &self.name, target, &self.new).await,
            Made::Special(special) => fs.mknod(caller, request, inode, &self.name, *special, &self.new).await,
        }
    }
}

impl Delegate {
    async fn delegate(&self, &Site { fs, inode, .. }: &Site<'_>) -> Result<bool, Error> {
        let Some(change) = self.change else { return fs.reclaim_delegation(self.holder, inode).await };
        let is_granted = fs.delegate(self.holder, inode).await?;
        if is_granted && fs.getattr(inode).await?.change != change {
            return fs.return_delegation(self.holder, inode).await.map(|()| false);
        }
        Ok(is_granted)
    }
}

impl Open {
    /// A name may be replaced between its look-up and the open. Then it is looked up again.
    async fn open(&self, at: &Site<'_>) -> Result<Opened, Error> {
        let Some(name) = &self.name else { return self.hold(at, at.inode, Change::default(), false).await };
        let mut request = at.request;
        for _ in 0..crate::limits::OPEN_ATTEMPTS_MAX {
            if let Some((mode, new)) = &self.create {
                // Truncation must wait until the open is granted.
                let guarded = if *mode == CreateMode::Unchecked { CreateMode::Guarded } else { *mode };
                match Box::pin(at.fs.create(&at.caller, request, at.inode, name, guarded, new)).await {
                    Ok(created) => match self.hold(at, created.inode, created.directory, true).await {
                        Err(Error::Stale) => request = None,
                        opened => return opened,
                    },
                    Err(Error::Exists | Error::ReadOnly) if *mode == CreateMode::Unchecked => {}
                    Err(error) => return Err(error),
                }
            }
            let found = match at.fs.lookup(&at.caller, at.inode, name).await {
                Err(Error::NotFound) if self.create.is_some() => {
                    at.caller.require_writable()?;
                    continue;
                }
                found => found?,
            };
            let directory = Change { before: Some(found.directory), after: Some(found.directory) };
            match self.hold(at, found.attributes.inode, directory, false).await {
                Err(Error::Stale) => {}
                opened => return opened,
            }
        }
        Err(Error::Busy)
    }

    async fn hold(&self, at: &Site<'_>, inode: u64, directory: Change, is_new: bool) -> Result<Opened, Error> {
        let (attributes, permissions) = at.fs.access(&at.caller, inode).await?;
        let mut opened = Opened { attributes, permissions, directory, is_new };
        if attributes.kind != Kind::File {
            return Ok(opened);
        } else if attributes.links == 0 && !self.had {
            // Linux opens by the handle that it has cached for a name, and only this makes it look the name up again.
            return Err(Error::Stale);
        }
        let truncates = !is_new && self.create.as_ref().is_some_and(|(_, new)| new.size_bytes == Some(0));
        let (reads, writes) = (self.sharing.access & Sharing::READ != 0, self.sharing.access & Sharing::WRITE != 0);
        if writes || self.sharing.deny != 0 {
            at.caller.require_writable()?;
        }
        // A mode binds neither the open that makes the file, nor one that is older than the mode.
        let is_exempt = is_new || (self.had && attributes.uid == at.caller.uid);
        let is_allowed = (!reads || permissions.read || permissions.execute) && (!writes || permissions.write);
        if !is_exempt && !is_allowed {
            return Err(Error::AccessDenied);
        } else if truncates && !writes {
            return Err(Error::Invalid);
        }
        at.fs.hold_open(self.holder, fs::Open { inode, ticket: self.ticket, sharing: self.sharing }, self.had).await?;
        if truncates {
            let empty = NewAttributes { size_bytes: Some(0), ..NewAttributes::default() };
            // Under its own identity, or a retry would take it for the file's creation.
            let request = at.request.map(|request| fs::Request { hash: !request.hash, ..request });
            match Box::pin(at.fs.setattr(&at.caller, request, inode, &empty, None)).await {
                Ok(change) => opened.attributes = change.after.unwrap_or(attributes),
                Err(error) => return at.fs.close(self.holder, inode, &[self.ticket], &[]).await.and(Err(error)),
            }
        }
        Ok(opened)
    }
}
