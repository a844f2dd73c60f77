//! What one front end has set up, and what each control message does to it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use futures_util::future::{self, join_all};
use tokio::sync::{mpsc, oneshot};
use weft_runtime::Core;

use crate::block;
use crate::channel::try_send;
use crate::error::Closed;
use crate::event::Event;
use crate::inflight::Records;
use crate::limits::{QUEUES_MAX, REGIONS_MAX};
use crate::mapping::Mapping;
use crate::memory::{Log, Memory};
use crate::queue::{self, Order, Setup, Shared};
use crate::ring::{Layout, Ring};
use crate::wire::{self, Request, Vring, feature, protocol};

const FEATURES: u64 = feature::OFFERED | block::FEATURES;

pub struct Reply {
    pub payload: Vec<u8>,
    pub file: Option<OwnedFd>,
}

/// Dropping it ends its queues.
pub struct Device {
    shared: Arc<Shared>,
    /// Its queues take them in turn.
    cores: Vec<Core>,
    /// Each queue has a copy until it has ended, and sends why if it fails.
    failures: mpsc::UnboundedSender<Closed>,
    features: u64,
    memory: Memory,
    log: Option<Log>,
    records: Option<Records>,
    queues: Vec<Slot>,
    /// The socket for our own messages.
    backchannel: Option<OwnedFd>,
    /// The size that this connection has been told of. A front end that reconnects does not ask again.
    told_bytes: Option<u64>,
}

#[derive(Default)]
struct Slot {
    layout: Layout,
    setup: Setup,
    /// While it runs.
    orders: Option<mpsc::UnboundedSender<Order>>,
}

impl Slot {
    /// `None` if it does not run. One that has failed never answers, and has the connection closed.
    async fn order<T>(&self, order: impl FnOnce(oneshot::Sender<T>) -> Order) -> Option<T> {
        let (sender, answer) = oneshot::channel();
        let _ = self.orders.as_ref()?.send(order(sender));
        match answer.await {
            Ok(answer) => Some(answer),
            Err(_) => future::pending().await,
        }
    }

    async fn stop(&mut self) {
        self.layout.base = self.order(Order::Stop).await.unwrap_or(self.layout.base);
        self.orders = None;
    }
}

fn reply(payload: impl Into<Vec<u8>>) -> Result<Option<Reply>, Closed> {
    Ok(Some(Reply { payload: payload.into(), file: None }))
}

fn only(files: Vec<OwnedFd>) -> Result<OwnedFd, Closed> {
    <[_; 1]>::try_from(files).map(|[file]| file).map_err(|_| Closed::Descriptors)
}

fn among(offered: u64, features: u64) -> Result<u64, Closed> {
    if features & !offered == 0 { Ok(features) } else { Err(Closed::Features(features & !offered)) }
}

impl Device {
    pub fn new(shared: Arc<Shared>, cores: Vec<Core>, failures: mpsc::UnboundedSender<Closed>) -> Self {
        Self {
            shared,
            cores,
            failures,
            features: 0,
            memory: Memory::default(),
            log: None,
            records: None,
            queues: (0..QUEUES_MAX).map(|_| Slot::default()).collect(),
            backchannel: None,
            told_bytes: None,
        }
    }

    pub async fn perform(&mut self, request: Request, files: Vec<OwnedFd>) -> Result<Option<Reply>, Closed> {
        match request {
            Request::GetFeatures => return reply(FEATURES.to_ne_bytes()),
            Request::GetProtocolFeatures => return reply(protocol::OFFERED.to_ne_bytes()),
            Request::GetQueueNum => return reply(u64::from(QUEUES_MAX).to_ne_bytes()),
            Request::GetMaxMemSlots => return reply((REGIONS_MAX as u64).to_ne_bytes()),
            Request::GetConfig { offset, bytes, flags } => return reply(self.configuration(offset, bytes, flags)),
            Request::GetInflightFd(layout) => {
                let (layout, file) = Records::create(layout)?;
                return Ok(Some(Reply { payload: layout.encode(), file: Some(file) }));
            }
            Request::SetLogBase { bytes, file_offset } => {
                self.log = Some(Log(Mapping::new(&only(files)?, file_offset, bytes, &self.memory.loss)?.into()));
                self.update_all().await;
                return reply(0u64.to_ne_bytes());
            }
            Request::Vring(index, request) => return self.perform_on_ring(index, request, files).await,
            Request::SetFeatures(features) => self.features = among(FEATURES, features)?,
            Request::SetProtocolFeatures(features) => drop(among(protocol::OFFERED, features)?),
            Request::SetMemTable(regions) if regions.len() != files.len() => return Err(Closed::Descriptors),
            Request::SetMemTable(regions) => {
                self.memory.clear();
                regions.into_iter().zip(&files).try_for_each(|(region, file)| self.memory.add(region, file))?;
            }
            Request::AddMemReg(region) => self.memory.add(region, &only(files)?)?,
            Request::RemMemReg(region) => self.memory.remove(region)?,
            Request::SetInflightFd(_) if self.is_running() => return Err(Closed::Running),
            Request::SetInflightFd(layout) => {
                self.records = Some(Records::open(layout, &only(files)?, &self.memory.loss)?);
            }
            Request::SetBackendReqFd => self.backchannel = Some(only(files)?),
            Request::Ignored => return Ok(None),
        }
        self.update_all().await;
        Ok(None)
    }

    async fn perform_on_ring(
        &mut self,
        index: u32,
        request: Vring,
        files: Vec<OwnedFd>,
    ) -> Result<Option<Reply>, Closed> {
        let slot = self.queues.get_mut(index as usize).ok_or(Closed::NoSuchQueue)?;
        let is_running = slot.orders.is_some();
        match request {
            Vring::SetNum(_) | Vring::SetBase(_) if is_running => return Err(Closed::Running),
            Vring::SetAddr(addresses, _) if is_running && addresses != slot.layout.addresses => {
                return Err(Closed::Running);
            }
            Vring::SetNum(size) => {
                slot.layout.size =
                    u16::try_from(size).ok().filter(|size| size.is_power_of_two()).ok_or(Closed::RingSize)?;
            }
            Vring::SetBase(base) => slot.layout.base = base,
            Vring::SetAddr(addresses, logged) => (slot.layout.addresses, slot.setup.used_address) = (addresses, logged),
            Vring::SetCall { has_file } => slot.setup.call = notifier(has_file, files)?,
            Vring::SetErr { has_file } => slot.setup.error = notifier(has_file, files)?,
            Vring::SetEnable(is_enabled) => slot.setup.is_enabled = is_enabled,
            Vring::SetKick => {
                slot.stop().await;
                self.start(index as u16, Event::new(only(files)?)?)?;
            }
            Vring::GetBase => {
                slot.stop().await;
                return reply(wire::words([index, slot.layout.base.into()]));
            }
        }
        self.update(&self.queues[index as usize]).await;
        Ok(None)
    }

    /// It does not wait for a first kick, which went to the former process if requests are on record.
    fn start(&mut self, index: u16, kick: Event) -> Result<(), Closed> {
        let (slot, has_event_index) = (&mut self.queues[usize::from(index)], self.features & feature::EVENT_IDX != 0);
        let ring = Ring::open(index, slot.layout, &self.memory, self.records.as_ref(), has_event_index)?;
        let (sender, orders) = mpsc::unbounded_channel();
        slot.orders = Some(sender);
        let (shared, failures) = (self.shared.clone(), self.failures.clone());
        self.cores[usize::from(index) % self.cores.len()].spawn(move || async move {
            if let Err(closed) = queue::run(ring, kick, &shared, orders).await {
                let _ = failures.send(closed);
            }
        });
        Ok(())
    }

    async fn update(&self, slot: &Slot) {
        let (is_logged, may_disable) =
            (self.features & feature::LOG_ALL != 0, self.features & feature::PROTOCOL_FEATURES != 0);
        // A device that starts during a migration gets its log after its rings.
        let is_enabled = (slot.setup.is_enabled || !may_disable) && (!is_logged || self.log.is_some());
        let (setup, log) = (Setup { is_enabled, ..slot.setup.clone() }, self.log.clone().filter(|_| is_logged));
        slot.order(|followed| Order::Follow(setup, self.memory.clone(), log, followed)).await;
    }

    async fn update_all(&self) {
        join_all(self.queues.iter().filter(|slot| slot.orders.is_some()).map(|slot| self.update(slot))).await;
    }

    fn is_running(&self) -> bool {
        self.queues.iter().any(|slot| slot.orders.is_some())
    }

    fn size_bytes(&self) -> u64 {
        self.shared.disk.listing().description().size_bytes
    }

    /// An empty payload is the refusal.
    fn configuration(&mut self, offset: u32, bytes: usize, flags: u32) -> Vec<u8> {
        let size_bytes = self.size_bytes();
        let space = block::configuration(size_bytes);
        let Some(part) = space.get(offset as usize..offset as usize + bytes) else { return Vec::new() };
        if offset == 0 {
            self.told_bytes = Some(size_bytes);
        }
        [&wire::words([offset, bytes as u32, flags]), part].concat()
    }

    /// A device whose rings are all stopped must be silent.
    pub fn owes_announcement(&self) -> bool {
        self.backchannel.is_some() && self.is_running() && self.told_bytes != Some(self.size_bytes())
    }

    /// If the socket is full, it holds the same news already.
    pub fn announce(&mut self) {
        self.told_bytes = Some(self.size_bytes());
        let _ = self.backchannel.as_ref().map(|socket| try_send(socket, &wire::config_change(), None));
    }
}

fn notifier(has_file: bool, files: Vec<OwnedFd>) -> Result<Option<Arc<Event>>, Closed> {
    has_file.then(|| Event::new(only(files)?).map(Arc::new)).transpose()
}
