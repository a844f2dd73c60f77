//! A client machine: a process that locks, and the daemons that take the server's calls.

use std::io::{Read as _, Write as _};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;

use bytes::Bytes;
use weft_nfs::Limits;
use weft_nfs::wire::nlm::*;
use weft_nfs::wire::rpc::{self, AcceptStatus, Call, Procedure};
use weft_nfs::wire::{Decoder, Handle, Opaque, Xdr, portmap};

use crate::client::Client;
use crate::node::{Node, PATIENCE, limits};

pub const SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 21);
/// An offset and a length.
pub const ALL: (u64, u64) = (0, 0);

pub fn object(bytes: impl AsRef<[u8]>) -> Object {
    Opaque(Bytes::copy_from_slice(bytes.as_ref()))
}

/// A call from the server. Dropping it leaves it unanswered.
pub struct Incoming {
    pub source: IpAddr,
    record: Bytes,
    send: Box<dyn FnOnce(Vec<u8>) + Send>,
}

impl Incoming {
    fn header(&self) -> Call {
        Decoder::new(&self.record).read().unwrap()
    }

    #[track_caller]
    pub fn arguments<P: Procedure>(&self) -> P {
        let Call { program, version, procedure, .. } = self.header();
        assert_eq!((program, version, procedure), (P::PROGRAM, P::VERSION, P::NUMBER));
        Decoder::new(&self.record).read::<(Call, P)>().unwrap().1
    }

    pub fn reply(self, results: &impl Xdr) {
        let mut reply = Vec::new();
        rpc::Reply::new(self.header().xid, AcceptStatus::Success).encode(&mut reply);
        results.encode(&mut reply);
        (self.send)(reply);
    }
}

/// A portmapper and a lock manager, on one port of TCP and UDP.
pub struct Daemons {
    pub address: SocketAddr,
    listing: Arc<Listing>,
    calls: mpsc::Receiver<Incoming>,
}

struct Listing {
    port: AtomicU16,
    lookups: AtomicUsize,
}

impl Daemons {
    pub fn start() -> Self {
        Self::on(Ipv4Addr::new(127, 0, 0, 22).into())
    }

    pub fn on(ip: IpAddr) -> Self {
        let bind = |_| {
            let listener = TcpListener::bind((ip, 0)).unwrap();
            UdpSocket::bind(listener.local_addr().unwrap()).ok().map(|socket| (listener, Arc::new(socket)))
        };
        let ((listener, socket), (sender, calls)) = ((0..100).find_map(bind).unwrap(), mpsc::channel());
        let address = listener.local_addr().unwrap();
        let listing = Arc::new(Listing { port: address.port().into(), lookups: 0.into() });
        let shared = listing.clone();
        let take = move |call: Incoming| {
            let header = call.header();
            if header.program != portmap::PROGRAM {
                return drop(sender.send(call));
            }
            let port = shared.port.load(SeqCst);
            shared.lookups.fetch_add(1, SeqCst);
            match header.version {
                2 => call.reply(&u32::from(port)),
                // Only the port may be believed.
                _ => call.reply(&portmap::universal_address((std::net::Ipv6Addr::UNSPECIFIED, port).into())),
            }
        };
        let also_take = take.clone();
        thread::spawn(move || listener.incoming().filter_map(|stream| from_stream(stream.ok()?)).for_each(take));
        thread::spawn(move || std::iter::from_fn(|| from_datagram(socket.clone())).for_each(also_take));
        Self { address, listing, calls }
    }

    pub fn limits(&self) -> Limits {
        Limits { client_portmap_port: self.address.port(), ..limits() }
    }

    pub fn host(self, name: &'static str, node: &Node) -> Host {
        let client = match self.address.ip() {
            IpAddr::V4(ip) => Client::connect_from(&format!("{ip}:0"), node.nfs).unwrap(),
            IpAddr::V6(_) => node.client(),
        };
        Host { client, daemons: Some(self), ..Host::new(name, node) }
    }

    pub fn next_call(&self) -> Incoming {
        self.calls.recv_timeout(PATIENCE).unwrap()
    }

    pub fn lookups(&self) -> usize {
        self.listing.lookups.load(SeqCst)
    }

    pub fn unregister(&self) {
        self.listing.port.store(0, SeqCst);
    }
}

fn from_stream(mut stream: std::net::TcpStream) -> Option<Incoming> {
    let mut marker = [0; 4];
    stream.read_exact(&mut marker).ok()?;
    let mut record = vec![0; u16::from_be_bytes([marker[2], marker[3]]).into()];
    stream.read_exact(&mut record).ok()?;
    let source = stream.peer_addr().ok()?.ip();
    let send = move |reply: Vec<u8>| {
        drop(stream.write_all(&[&(1 << 31 | reply.len() as u32).to_be_bytes()[..], &reply].concat()));
    };
    Some(Incoming { source, record: record.into(), send: Box::new(send) })
}

fn from_datagram(socket: Arc<UdpSocket>) -> Option<Incoming> {
    let mut record = vec![0; 4096];
    let (bytes, source) = socket.recv_from(&mut record).ok()?;
    let send = Box::new(move |reply: Vec<u8>| drop(socket.send_to(&reply, source)));
    Some(Incoming { source: source.ip(), record: Bytes::from(record).slice(..bytes), send })
}

pub struct Host {
    pub client: Client,
    pub state: u32,
    name: &'static str,
    daemons: Option<Daemons>,
}

impl Host {
    /// One that never waits.
    pub fn new(name: &'static str, node: &Node) -> Self {
        Self { client: node.client(), state: 1, name, daemons: None }
    }

    pub fn daemons(&self) -> &Daemons {
        self.daemons.as_ref().unwrap()
    }

    pub fn region(&self, file: Handle, (offset, bytes): (u64, u64)) -> Region {
        let owner = object(format!("1@{}", self.name));
        Region { host: object(self.name), file: object(&*file), owner, process: 1, offset, bytes }
    }

    pub fn request(&self, file: Handle, range: (u64, u64)) -> Lock {
        let (cookie, region) = (object("cookie"), self.region(file, range));
        Lock { cookie, blocks: false, is_exclusive: true, region, is_reclaim: false, state: self.state }
    }

    pub fn release(&self, file: Handle, range: (u64, u64)) -> Unlock {
        Unlock { cookie: object("cookie"), region: self.region(file, range) }
    }

    pub fn lock(&self, file: Handle, range: (u64, u64)) -> Status {
        self.client.call(self.request(file, range)).status
    }

    pub fn wait_for(&self, file: Handle, range: (u64, u64)) -> Status {
        self.client.call(Lock { blocks: true, ..self.request(file, range) }).status
    }

    pub fn cancel(&self, file: Handle, range: (u64, u64)) -> Status {
        let Unlock { cookie, region } = self.release(file, range);
        self.client.call(Cancel { cookie, blocks: true, is_exclusive: true, region }).status
    }

    pub fn unlock(&self, file: Handle, range: (u64, u64)) -> Status {
        self.client.call(self.release(file, range)).status
    }

    pub fn test(&self, file: Handle, range: (u64, u64)) -> Option<Holder> {
        let Unlock { cookie, region } = self.release(file, range);
        let TestAnswer { answer, holder } = self.client.call(Test { cookie, is_exclusive: true, region });
        assert!(matches!(answer.status, Status::Granted | Status::Denied));
        holder
    }

    /// Sends a message over UDP.
    pub fn post(&self, message: impl Procedure) {
        let socket = UdpSocket::bind((self.daemons().address.ip(), 0)).unwrap();
        socket.send_to(&self.client.encode(&message)[4..], self.client.socket.peer_addr().unwrap()).unwrap();
    }

    pub fn next_call(&self) -> Incoming {
        self.daemons().next_call()
    }

    pub fn answer_grant(&self, status: Status) -> Region {
        let call = self.next_call();
        let Granted { lock } = call.arguments();
        call.reply(&Answer { cookie: lock.cookie, status });
        lock.region
    }
}
