//! Three nodes, joined by a network and routes that a test controls. The first starts with both shares.

use std::collections::{BTreeMap, VecDeque};
use std::future::pending;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use bytes::{BufMut, Bytes};
use futures_util::future::LocalBoxFuture;
use parking_lot::{Mutex, MutexGuard};
use weft_disk::Buffer;
use weft_fs::{Known, Routes, Share, Shares};
use weft_nfs::Limits;
use weft_transport::{Error, Handler, Lane, Message, Network, Service};

use crate::node::{Node, limits, wait_until};

pub const DEFAULT: u64 = 1;
pub const OTHER: u64 = 2;
/// How nodes call each other, and two of their steps.
const STEP_PROGRAM: u32 = 0x2057_4654;
pub const SETTLE: u32 = 44;
pub const DELEGATE: u32 = 48;

#[derive(Clone, Copy)]
pub enum Fault {
    /// The request runs, and its caller gets an error.
    LoseReply,
    /// The request is set aside, and its caller gets an error.
    Delay,
    /// The request is set aside, and its caller hears nothing.
    Freeze,
}

#[derive(Default)]
pub struct State {
    /// Each strikes one call.
    pub faults: VecDeque<Fault>,
    pub set_aside: Vec<Message>,
    /// Every call of the step with this number meets [`Fault::Delay`].
    pub withheld: Option<u32>,
    /// The node that each call went to, and its request as it arrived.
    pub calls: Vec<(usize, Message)>,
    pub owners: BTreeMap<u64, usize>,
    /// Of every share.
    pub epoch: u64,
    pub sessions: [Option<u64>; 3],
    /// No node knows its own session or can catch up.
    pub is_coordinator_away: bool,
    /// What a node learns of when it catches up.
    pub unheard: Vec<Known>,
    pub catch_ups: usize,
    handlers: BTreeMap<usize, Weak<dyn Handler>>,
}

pub struct Mesh {
    shares: [Arc<Share>; 2],
    state: Arc<Mutex<State>>,
    pub nodes: [Node; 3],
}

struct Member {
    index: usize,
    shares: Arc<Shares>,
    state: Arc<Mutex<State>>,
}

impl Mesh {
    pub fn start() -> Self {
        Self::with(limits())
    }

    pub fn with(limits: Limits) -> Self {
        let state = Arc::new(Mutex::new(State { sessions: [Some(1); 3], ..State::default() }));
        let nodes = [(); 3].map(|()| Node::with(limits.clone()));
        nodes.iter().enumerate().for_each(|(index, node)| Member::join(index, node, &state));
        Self::of(nodes, state)
    }

    /// While it has both shares, which thus get an owner that knows only what is stored.
    pub fn crash_and_restart_first(self) -> Self {
        let Self { shares, state, nodes: [first, second, third] } = self;
        drop(shares);
        state.lock().owners.clear();
        let first = first.crash_and_restart();
        Member::join(0, &first, &state);
        Self::of([first, second, third], state)
    }

    fn of(nodes: [Node; 3], state: Arc<Mutex<State>>) -> Self {
        let mesh = Self { shares: ["default", "other"].map(|name| nodes[0].share(name)), state, nodes };
        mesh.hand_over(DEFAULT, 0);
        mesh.hand_over(OTHER, 0);
        mesh
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn share(&self, id: u64) -> &Arc<Share> {
        &self.shares[id as usize - 1]
    }

    /// The routes stay as they are.
    pub fn close(&self, id: u64) {
        let share = self.share(id);
        self.nodes.iter().for_each(|node| node.shares.announce(id, share.name.clone(), share.settings()));
    }

    pub fn hand_over(&self, id: u64, to: usize) {
        self.close(id);
        self.nodes[to].shares.insert(self.share(id).clone());
        self.state().owners.insert(id, to);
    }

    /// Waits until a fault has set a request aside.
    pub fn take_set_aside(&self) -> Message {
        wait_until(|| !self.state().set_aside.is_empty());
        self.state().set_aside.remove(0)
    }

    /// Says whether the node answers it with a reply.
    pub fn deliver(&self, to: usize, request: Message) -> bool {
        !weft_runtime::block_on(self.nodes[to].server.clone().handle(request)).unwrap().head.is_empty()
    }
}

/// Of those steps that are changes.
fn is_step(request: &Message, number: u32) -> bool {
    let call = [STEP_PROGRAM, 1, 1 << 16 | number].map(u32::to_be_bytes);
    request.head.windows(12).any(|bytes| bytes == call.as_flattened())
}

/// With its body in one aligned part, as the transport promises.
fn as_it_arrives(Message { head, body }: Message) -> Message {
    let gather = |whole: Vec<u8>| {
        let mut buffer = Buffer::with_capacity(whole.len());
        buffer.put_slice(&whole);
        buffer.freeze()
    };
    Message {
        head,
        body: Some(body.concat()).filter(|whole| !whole.is_empty()).map(gather).into_iter().collect::<Vec<Bytes>>(),
    }
}

impl Member {
    fn join(index: usize, node: &Node, state: &Arc<Mutex<State>>) {
        let member = Arc::new(Self { index, shares: node.shares.clone(), state: state.clone() });
        node.server.join(member.clone(), member);
    }
}

impl Network for Member {
    fn call(
        &self,
        to: SocketAddr,
        service: Service,
        lane: Lane,
        request: Message,
    ) -> LocalBoxFuture<'static, Result<Message, Error>> {
        assert!(matches!((service, lane), (Service::Nfs, Lane::Forwarded | Lane::Changes)));
        let (mut state, to, request) = (self.state.lock(), usize::from(to.port()), as_it_arrives(request));
        state.calls.push((to, request.clone()));
        let withheld = state.withheld.filter(|&step| is_step(&request, step)).map(|_| Fault::Delay);
        let (handler, fault) = (state.handlers[&to].upgrade(), withheld.or_else(|| state.faults.pop_front()));
        if let Some(Fault::Delay | Fault::Freeze) = fault {
            state.set_aside.push(request.clone());
        }
        Box::pin(async move {
            let lost = Error::Unreachable("the connection broke".into());
            let run = async || Some(tokio::task::spawn_local(handler?.handle(request)).await.unwrap());
            match fault {
                None => run().await.map(as_it_arrives).ok_or(lost),
                Some(Fault::LoseReply) => run().await.and(None).ok_or(lost),
                Some(Fault::Delay) => Err(lost),
                Some(Fault::Freeze) => pending().await,
            }
        })
    }

    fn serve(&self, service: Service, handler: Weak<dyn Handler>) {
        assert_eq!(service, Service::Nfs);
        self.state.lock().handlers.insert(self.index, handler);
    }
}

impl Routes for Member {
    fn owner(&self, share: u64) -> Option<SocketAddr> {
        let owner = *self.state.lock().owners.get(&share)?;
        (owner != self.index).then(|| ([127, 0, 0, 1], owner as u16).into())
    }

    fn epoch(&self, _share: u64) -> u64 {
        self.state.lock().epoch
    }

    fn session(&self) -> Option<(u64, u64)> {
        let state = self.state.lock();
        Some((self.index as u64, state.sessions[self.index].filter(|_| !state.is_coordinator_away)?))
    }

    fn session_of(&self, node: u64) -> Option<u64> {
        self.state.lock().sessions[node as usize]
    }

    fn catch_up(&self) -> LocalBoxFuture<'_, bool> {
        let mut state = self.state.lock();
        state.catch_ups += 1;
        let is_possible = !state.is_coordinator_away;
        if is_possible {
            state.unheard.drain(..).for_each(|known| self.shares.announce(known.id, known.name, known.settings));
        }
        Box::pin(async move { is_possible })
    }
}
