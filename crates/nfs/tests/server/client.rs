//! A blocking client that gives a test control of every byte.

use std::io::{self, ErrorKind, Read as _, Write as _};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bytes::{Buf, Bytes};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rustix::net::{AddressFamily, SocketType};
use weft_nfs::wire::nfs3::*;
use weft_nfs::wire::rpc::{self, Call, Credentials, Procedure, ReplyError, User};
use weft_nfs::wire::{Encoder, Handle, Opaque, Records, Xdr, mount};

use crate::node::PATIENCE;

pub const MIB: usize = 1 << 20;

pub struct Client {
    pub socket: TcpStream,
    pub credentials: Credentials,
}

pub fn user(uid: u32, groups: &[u32]) -> Credentials {
    Credentials::System(User { uid, gid: uid, groups: groups.into() })
}

pub fn place(directory: Handle, name: &str) -> Place {
    Place { directory, name: name.to_owned().into() }
}

pub fn mode(mode: u32) -> NewAttributes {
    NewAttributes { mode: Some(mode), ..NewAttributes::default() }
}

pub fn write(file: Handle, offset: usize, stability: Stability, data: &Bytes) -> Write {
    Write { file, offset: offset as u64, count: data.len() as u32, stability, data: data.clone() }
}

pub fn noise(seed: usize, bytes: usize) -> Bytes {
    let mut noise = vec![0; bytes];
    StdRng::seed_from_u64(seed as u64).fill_bytes(&mut noise);
    noise.into()
}

pub fn status<T, A>(reply: Reply<T, A>) -> Option<Status> {
    reply.err().map(|failure| failure.status)
}

/// With its marker.
pub fn record(header: &Call, arguments: &impl Xdr) -> Bytes {
    let mut encoder = Encoder::default();
    encoder.record(header, arguments);
    encoder.copy_to_bytes(encoder.remaining())
}

impl Client {
    pub fn connect(server: SocketAddr) -> Self {
        Self::over(TcpStream::connect(server).unwrap())
    }

    pub fn connect_from(source: &str, server: SocketAddr) -> io::Result<Self> {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
        rustix::net::bind(&socket, &source.parse::<SocketAddr>().unwrap())?;
        rustix::net::connect(&socket, &server)?;
        Ok(Self::over(socket.into()))
    }

    fn over(socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        Self { socket, credentials: user(0, &[]) }
    }

    /// With an xid that no other has.
    pub fn header<P: Procedure>(&self) -> Call {
        static XID: AtomicU32 = AtomicU32::new(1);
        Call::of::<P>(XID.fetch_add(1, Relaxed), self.credentials.clone())
    }

    pub fn encode<P: Procedure>(&self, arguments: &P) -> Bytes {
        record(&self.header::<P>(), arguments)
    }

    pub fn send(&self, bytes: &[u8]) {
        (&self.socket).write_all(bytes).unwrap();
    }

    /// `None` if the server has closed the connection.
    pub fn receive(&self) -> Option<Bytes> {
        let read = |mut bytes: Vec<u8>| match (&self.socket).read_exact(&mut bytes) {
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => None,
            result => result.map(|()| Some(Bytes::from(bytes))).unwrap(),
        };
        let marker = read(vec![0; 4])?.get_u32();
        read(vec![0; (marker ^ 1 << 31) as usize])
    }

    pub fn results<P: Procedure>(&self) -> Result<P::Reply, ReplyError> {
        rpc::decode_reply::<P>(&self.receive().expect("the connection is open"))
    }

    pub fn exchange<P: Procedure>(&self, record: &[u8]) -> Result<P::Reply, ReplyError> {
        self.send(record);
        self.results::<P>()
    }

    pub fn call<P: Procedure>(&self, arguments: P) -> P::Reply {
        self.exchange::<P>(&self.encode(&arguments)).unwrap()
    }

    pub fn mount(&self, path: &str) -> Result<Handle, mount::Status> {
        self.call(mount::Mount { path: Opaque(path.to_owned().into()) }).map(|mounted| mounted.root)
    }

    pub fn root(&self) -> Handle {
        self.mount("/default").unwrap()
    }

    pub fn create(&self, directory: Handle, name: &str) -> Handle {
        let how = CreateHow::Guarded(mode(0o644));
        self.call(Create { place: place(directory, name), how }).unwrap().object.unwrap()
    }

    pub fn mkdir(&self, directory: Handle, name: &str, bits: u32) -> Handle {
        self.call(MkDir { place: place(directory, name), attributes: mode(bits) }).unwrap().object.unwrap()
    }

    pub fn attributes(&self, object: Handle) -> Attributes {
        self.call(GetAttr { object }).unwrap()
    }

    pub fn read(&self, file: Handle, offset: usize, count: usize) -> Vec<u8> {
        self.call(Read { file, offset: offset as u64, count: count as u32 }).unwrap().data.concat()
    }

    /// A new file in the default share that holds `data`.
    pub fn file_with(&self, name: &str, data: &Bytes) -> Handle {
        let file = self.create(self.root(), name);
        self.call(write(file, 0, Stability::FileSync, data)).unwrap();
        file
    }
}
