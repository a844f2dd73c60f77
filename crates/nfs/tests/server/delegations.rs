//! Delegations that end in other ways than by a return, and one that must not begin.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::time::Duration;

use weft_nfs::Limits;
use weft_nfs::wire::nfs4::*;
use weft_nfs::wire::{Opaque, Xdr, nfs3, portmap};

use crate::client::{self, Client};
use crate::client4::{Answer, Client4, READ, alone, compound};
use crate::mesh::{DELEGATE, Mesh};
use crate::nlm::host::Daemons;
use crate::node::{Node, limits, wait_until};

/// A client of NFSv4.0 with one open owner, and a port for callbacks.
struct Client40 {
    rpc: Client,
    id: u64,
    seqid: Cell<u32>,
    callbacks: Daemons,
}

impl Client40 {
    fn start(node: &Node) -> Self {
        let (rpc, callbacks) = (node.client(), Daemons::on(Ipv4Addr::LOCALHOST.into()));
        let callback = NetAddress { netid: "tcp".into(), address: portmap::universal_address(callbacks.address).0 };
        let set = SetClientId { verifier: [1; 8], name: Opaque("old".into()), program: 1 << 30, callback, ident: 1 };
        let known: ClientIdOk = alone(&rpc, 0, Operation::SetClientId(set)).unwrap();
        let id = known.client;
        alone::<()>(&rpc, 0, Operation::ConfirmClientId(known)).unwrap();
        callbacks.next_call().reply(&());
        Self { rpc, id, seqid: Cell::new(0), callbacks }
    }

    fn on<T: Xdr>(&self, object: &[u8], operation: Operation) -> Result<T, Status> {
        let put = Operation::PutHandle(Opaque(object.to_vec().into()));
        self.rpc.send(&self.rpc.encode(&compound(0, [put, operation])));
        let mut answer = Answer::of(self.rpc.receive().unwrap());
        answer.next::<()>().and_then(|()| answer.next())
    }

    fn next_seqid(&self) -> u32 {
        self.seqid.replace(self.seqid.get() + 1)
    }

    fn open(&self, at: &[u8], claim: Claim) -> Result<OpenOk, Status> {
        let (seqid, owner) = (self.next_seqid(), Owner { client: self.id, name: Opaque("opener".into()) });
        self.on(at, Operation::Open(Open { seqid, access: READ, deny: 0, owner, create: None, claim }))
    }

    /// Opens the file until it is delegated.
    fn obtain(&self, name: &'static str, file: &[u8]) -> Stateid {
        let mut granted = None;
        wait_until(|| {
            let OpenOk { stateid, flags, delegation, .. } =
                self.open(&self.rpc.root(), Claim::Name(name.into())).unwrap();
            if flags & OPEN_MUST_CONFIRM != 0 {
                let confirm = Operation::ConfirmOpen(ConfirmOpen { stateid, seqid: self.next_seqid() });
                self.on::<Stateid>(file, confirm).unwrap();
            }
            if let Delegation::Read(delegation) = delegation {
                granted = Some(delegation.stateid);
            }
            granted.is_some()
        });
        granted.unwrap()
    }

    fn renew(&self) -> Result<(), Status> {
        alone(&self.rpc, 0, Operation::Renew(self.id))
    }
}

fn overwrite(file: weft_nfs::wire::Handle) -> nfs3::Write {
    client::write(file, 0, nfs3::Stability::FileSync, &"new".into())
}

#[test]
fn a_client_of_4_0_is_told_once_that_a_delegation_it_kept_is_revoked() {
    let node = Node::with(Limits { lease: Duration::from_secs(2), ..limits() });
    let (reader, writer) = (Client40::start(&node), node.client());
    let file = writer.file_with("file", &"old".into());
    let stateid = reader.obtain("file", &file);
    writer.send(&writer.encode(&overwrite(file)));
    let agreement = CallbackReply { status: Ok(()), tag: Default::default(), operations: 1, first: (4, Ok(())) };
    reader.callbacks.next_call().reply(&agreement);

    let read = || reader.on::<ReadOk>(&file, Operation::Read(Read { stateid, offset: 0, count: 3 })).err();
    assert_eq!((reader.renew(), read()), (Ok(()), None));
    wait_until(|| read().is_some());
    assert_eq!(read(), Some(Status::BadStateid));
    assert_eq!([reader.renew(), reader.renew()], [Err(Status::CallbackPathDown), Ok(())]);
    assert!(writer.results::<nfs3::Write>().unwrap().is_ok() || writer.call(overwrite(file)).is_ok());
}

#[test]
fn a_client_of_4_0_that_is_back_and_idle_loses_only_the_old_delegations_that_others_wait_for() {
    let lease = Duration::from_secs(24);
    let mesh = Mesh::with(Limits { lease, ..limits() });
    let (front, writer) = (&mesh.nodes[1], mesh.nodes[2].client());
    let reader = Client40::start(front);
    let [wanted, quiet] = ["wanted", "quiet"].map(|name| {
        let file = writer.file_with(name, &"old".into());
        reader.obtain(name, &file);
        file
    });
    weft_runtime::block_on(front.server.give_up(front.nfs.ip())).unwrap();
    assert_eq!(client::status(writer.call(overwrite(wanted))), Some(nfs3::Status::Jukebox));

    let reader = Client40::start(front);
    wait_until(|| writer.call(overwrite(wanted)).is_ok());
    // After a lease this would be too late.
    assert!(matches!(reader.open(&quiet, Claim::Previous(1)).unwrap().delegation, Delegation::Read(_)));
    assert_eq!(reader.open(&wanted, Claim::Previous(1)).err(), Some(Status::ReclaimBad));
}

#[test]
fn a_file_that_is_renamed_between_its_open_and_its_delegation_gets_none() {
    let mesh = Mesh::start();
    let (reader, renamer) = (Client4::start(&mesh.nodes[1], "reader"), mesh.nodes[0].client());
    for name in ["renamed", "left"] {
        reader.open(name, READ);
    }
    assert!(reader.open("left", READ).delegation.is_some());
    mesh.state().withheld = Some(DELEGATE);
    let opened = std::thread::scope(|scope| {
        let opening = scope.spawn(move || reader.open("renamed", READ));
        mesh.take_set_aside();
        let [from, to] = ["renamed", "other"].map(|name| client::place(renamer.root(), name));
        renamer.call(nfs3::Rename { from, to }).unwrap();
        mesh.state().withheld = None;
        opening.join().unwrap()
    });
    assert_eq!(opened.delegation, None);
    renamer.call(nfs3::Remove { place: client::place(renamer.root(), "other") }).unwrap();
}
