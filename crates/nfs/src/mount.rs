//! MOUNT version 3: from a path to a handle. A peer sees only the shares that its address may use.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use weft_fs::{Caller, Error, Handle, Kind, Known, ROOT, Share};

use crate::limits::{MOUNTS_MAX, TRANSFER_BYTES_MAX};
use crate::nfs3::handle;
use crate::reach::{Reach, Visitor, steps};
use crate::transport::{Exchange, Link, Unanswered};
use crate::wire::mount::*;
use crate::wire::rpc::{self, AUTH_NONE, AUTH_SYS, Credentials, Procedure, User};
use crate::wire::{List, Opaque, Xdr};

pub struct Mounts {
    reach: Arc<Reach>,
    /// Oldest first. Only DUMP reads it: it grants nothing, and a restart forgets it.
    list: Mutex<VecDeque<Noted>>,
}

#[derive(PartialEq)]
struct Noted {
    host: IpAddr,
    share: u64,
    path: Path,
}

pub fn reply_bytes(exchange: &Exchange) -> usize {
    if matches!(exchange.call.procedure, Dump::NUMBER | Export::NUMBER) { TRANSFER_BYTES_MAX } else { 0 }
}

impl Mounts {
    pub fn new(reach: Arc<Reach>) -> Self {
        Self { reach, list: Mutex::default() }
    }

    pub async fn answer(&self, exchange: &Exchange<'_>) -> Result<(), Unanswered> {
        exchange.require_version(VERSION, VERSION)?;
        let host = exchange.link.peer.ip();
        match exchange.call.procedure {
            Null::NUMBER => exchange.reply(&()),
            Mount::NUMBER => Box::pin(self.mount(exchange)).await,
            Dump::NUMBER => exchange.serve(|Dump {}| self.dump(host)),
            Unmount::NUMBER => exchange.serve(|Unmount { path }| {
                let path = tidy(&path);
                self.list.lock().retain(|noted| noted.host != host || noted.path != path);
            }),
            UnmountAll::NUMBER => exchange.serve(|UnmountAll {}| self.list.lock().retain(|noted| noted.host != host)),
            Export::NUMBER => exchange.serve(|Export {}| self.export(host)),
            _ => Err(Unanswered::NO_PROCEDURE),
        }
    }

    /// The known share that a MNT call names.
    pub fn share_of(&self, exchange: &Exchange) -> Option<u64> {
        self.reach.shares.id_of(names(&exchange.arguments().read().ok()?).next()?)
    }

    /// Lists a mount that another node has granted, since it is here that the client will unmount.
    pub fn note_forwarded(&self, exchange: &Exchange, share: u64, reply: &Bytes) {
        if let (Ok(Mount { path }), Ok(Ok(_))) = (exchange.arguments().read(), rpc::decode_reply::<Mount>(reply)) {
            self.note(Noted { host: exchange.link.peer.ip(), share, path: tidy(&path) });
        }
    }

    async fn mount(&self, exchange: &Exchange<'_>) -> Result<(), Unanswered> {
        let (link, Mount { path }) = (exchange.link, exchange.arguments().read()?);
        let Some(name) = names(&path).next() else { return exchange.reply(&Status::NoEnt) };
        let share = self.reach.shares.by_name(name).map_err(|_| Unanswered::Unavailable)?;
        match follow(&self.reach, &share, link, &path).await {
            Ok(found) => {
                if !link.is_forwarded {
                    self.note(Noted { host: link.peer.ip(), share: share.id, path: tidy(&path) });
                }
                let mounted = MountOk { root: handle(found), auth_flavors: [AUTH_SYS, AUTH_NONE][..].into() };
                exchange.reply(&Ok::<_, Status>(mounted))
            }
            Err(Status::ServerFault) => Err(Unanswered::Unavailable),
            Err(status) => exchange.reply(&status),
        }
    }

    fn note(&self, noted: Noted) {
        let mut list = self.list.lock();
        list.retain(|other| *other != noted);
        if list.len() == MOUNTS_MAX {
            list.pop_front();
        }
        list.push_back(noted);
    }

    fn visible(&self, host: IpAddr) -> impl Iterator<Item = Known> {
        self.reach.shares.list_known().into_iter().filter(move |share| share.settings.allows(host))
    }

    fn dump(&self, host: IpAddr) -> List<Mounted> {
        let visible: Vec<_> = self.visible(host).map(|share| share.id).collect();
        let mounted = |noted: &Noted| Mounted { host: text(noted.host), path: noted.path.clone() };
        List(self.list.lock().iter().filter(|noted| visible.contains(&noted.share)).map(mounted).collect())
    }

    fn export(&self, host: IpAddr) -> List<Exported> {
        let exported = |share: Known| {
            // An empty list would mean everyone.
            let allow = share.settings.allow;
            let mut groups = if allow.is_empty() { vec![text("localhost")] } else { allow.iter().map(text).collect() };
            groups.extend(share.settings.read_only.iter().map(text));
            Exported { path: text(format_args!("/{}", share.name)), groups: List(groups) }
        };
        let mut bytes = 0;
        let fits = |exported: &Exported| {
            bytes += true.encoded_bytes() + exported.encoded_bytes();
            bytes <= TRANSFER_BYTES_MAX
        };
        List(self.visible(host).map(exported).take_while(fits).collect())
    }
}

async fn follow(reach: &Reach, share: &Share, link: &Link, path: &Path) -> Result<Handle, Status> {
    share.admit(link.peer, &mut Caller::new(0, 0)).map_err(|_| Status::Access)?;
    // The one who mounts is not the one who will use the directory, so the path is followed as root.
    let root = Credentials::System(User { uid: 0, gid: 0, groups: Default::default() });
    let (visitor, mut directory) = (Visitor { credentials: &root, ..Visitor::NODE }, share.handle(ROOT));
    for name in names(path).skip(1) {
        let step = steps::Lookup { name: path.0.slice_ref(name) };
        let found = reach.run(&visitor, directory, &step).await.map_err(status)?;
        directory = (found.kind == Kind::Directory).then(|| directory.to(found.inode)).ok_or(Status::NotDir)?;
    }
    Ok(directory)
}

fn names(path: &Path) -> impl Iterator<Item = &[u8]> {
    path.0.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']))
}

/// With one slash before each name, as far as a path's length allows.
fn tidy(path: &Path) -> Path {
    Opaque(names(path).flat_map(|name| b"/".iter().chain(name)).copied().take(PATH_BYTES_MAX).collect())
}

fn text<const BYTES_MAX: usize>(value: impl ToString) -> Opaque<BYTES_MAX> {
    Opaque(value.to_string().into())
}

fn status(error: Error) -> Status {
    match error {
        Error::NotFound | Error::Stale => Status::NoEnt,
        Error::NameTooLong => Status::NameTooLong,
        Error::Invalid | Error::AccessDenied => Status::Inval,
        Error::Unavailable(_) | Error::Busy => Status::ServerFault,
        _ => Status::Io,
    }
}
