//! An iSCSI initiator with one connection, and the few SCSI commands that a run needs.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::ops::Deref;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use weft_iscsi::wire::{Command, DataOut, Header, LogoutRequest, NO_TAG, NopOut, Numbers, ReadyToTransfer, Response};

use super::link::{Input, Link, violation};
use super::login::{Agreement, log_in, receive};
use super::{Device, Shape};
use crate::content::NOISE_BYTES;
use crate::target::Unit;

const INQUIRY: u8 = 0x12;
const UNMAP: u8 = 0x42;
const READ_16: u8 = 0x88;
const WRITE_16: u8 = 0x8a;
const READ_CAPACITY_16: [u8; 2] = [0x9e, 0x10];
const FORCE_UNIT_ACCESS: u8 = 0x08;
const BLOCK_LIMITS_PAGE: u8 = 0xb0;
/// Holds the capacity, and the block limits.
const DESCRIPTION_BYTES: u8 = 64;
const BUSY: u8 = 0x08;
const UNIT_ATTENTION: u8 = 6;
/// A command that the target turns away for now is sent again, for about ten seconds.
const RETRY_PAUSE: Duration = Duration::from_millis(1);
const ATTEMPTS_MAX: usize = 5000;

pub struct Iscsi {
    /// An answer is a status, and what was read or else the sense data.
    link: Link<(u8, Bytes)>,
    agreement: Agreement,
    lun: u64,
    sector_bytes: Cell<u64>,
    cmd_sn: Cell<u32>,
    max_cmd_sn: Cell<u32>,
    exp_stat_sn: Cell<u32>,
    /// Commands for which the target has no room yet.
    held: RefCell<VecDeque<(Command, Bytes)>>,
    /// By task, the data that the target is still to ask for, and the data that it has sent so far.
    outgoing: RefCell<foldhash::HashMap<u32, Bytes>>,
    incoming: RefCell<foldhash::HashMap<u32, Vec<u8>>>,
}

impl Iscsi {
    pub async fn open(unit: &Unit) -> Result<Self> {
        let (link, agreement) = Link::open(&unit.server, async |wire| log_in(wire, unit).await).await?;
        let Numbers { stat_sn, exp_cmd_sn, max_cmd_sn } = agreement.numbers;
        let flat_addressing = if unit.number > 255 { 0x4000 } else { 0 };
        Ok(Self {
            link,
            agreement,
            lun: u64::from(flat_addressing | unit.number) << 48,
            sector_bytes: Cell::new(1),
            cmd_sn: Cell::new(exp_cmd_sn),
            max_cmd_sn: Cell::new(max_cmd_sn),
            exp_stat_sn: Cell::new(stat_sn.wrapping_add(1)),
            held: RefCell::default(),
            outgoing: RefCell::default(),
            incoming: RefCell::default(),
        })
    }

    /// All data here is a multiple of four bytes, and needs no padding.
    fn send(&self, header: impl Into<Header>, data: Bytes) {
        self.link.send(&header.into().encode(data.len()), data);
    }

    fn send_held(&self) {
        while is_at_most(self.cmd_sn.get(), self.max_cmd_sn.get())
            && let Some((command, data)) = self.held.borrow_mut().pop_front()
        {
            let cmd_sn = self.cmd_sn.replace(self.cmd_sn.get().wrapping_add(1));
            self.send(Command { cmd_sn, exp_stat_sn: self.exp_stat_sn.get(), ..command }, data);
        }
    }

    async fn command(&self, cdb: [u8; 16], read_bytes: usize, data: Bytes) -> Result<Bytes> {
        for _ in 0..ATTEMPTS_MAX {
            let pending = self.link.calls.begin();
            let command = Command {
                is_final: true,
                reads: read_bytes > 0,
                writes: !data.is_empty(),
                attribute: Command::SIMPLE,
                lun: self.lun,
                task_tag: pending.id,
                expected_bytes: (read_bytes + data.len()) as u32,
                cdb,
                ..Command::default()
            };
            if data.len() > self.agreement.immediate_bytes {
                self.outgoing.borrow_mut().insert(pending.id, data.clone());
            }
            self.held.borrow_mut().push_back((command, data.slice(..data.len().min(self.agreement.immediate_bytes))));
            self.send_held();
            match pending.answer().await? {
                (Response::GOOD, data) => return Ok(data),
                (Response::CHECK_CONDITION, sense) => match reason(&sense) {
                    Some([UNIT_ATTENTION, ..]) => {}
                    Some([key, code, qualifier]) => {
                        bail!("the server answered with the sense key {key:#x} and the code {code:02x}/{qualifier:02x}")
                    }
                    None => bail!("the server answered with an error, and gave no reason"),
                },
                (BUSY | Response::TASK_SET_FULL, _) => {}
                (Response::RESERVATION_CONFLICT, _) => bail!("another host has reserved the device"),
                (status, _) => bail!("the server answered with the SCSI status {status:#04x}"),
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        bail!("the device stays busy")
    }

    /// The first sector and the count, as READ (16), WRITE (16) and UNMAP all give them.
    fn sectors(&self, offset: u64, bytes: u64) -> [u8; 12] {
        let (sector_bytes, mut range) = (self.sector_bytes.get(), [0; 12]);
        range[..8].copy_from_slice(&(offset / sector_bytes).to_be_bytes());
        range[8..].copy_from_slice(&((bytes / sector_bytes) as u32).to_be_bytes());
        range
    }

    async fn receive(&self, input: &mut Input) -> io::Result<()> {
        let (numbers, has_status) = match receive(input).await? {
            (Header::DataIn(part), data) => {
                if part.has_status && part.offset == 0 {
                    self.link.calls.deliver(part.task_tag, (part.status, data));
                } else {
                    self.gather(part.task_tag, part.offset, &data)?;
                    if part.has_status {
                        self.complete(part.task_tag, part.status, Bytes::new());
                    }
                }
                (part.numbers, part.has_status)
            }
            (Header::Response(response), sense) if response.response == 0 => {
                self.complete(response.task_tag, response.status, sense);
                (response.numbers, true)
            }
            (Header::LogoutResponse(response), _) => {
                self.complete(response.task_tag, Response::GOOD, Bytes::new());
                (response.numbers, true)
            }
            (Header::ReadyToTransfer(request), _) => {
                self.transfer(request).ok_or_else(|| violation("it asked for data that no command has"))?;
                (request.numbers, false)
            }
            (Header::NopIn(ping), _) => {
                if ping.transfer_tag != NO_TAG {
                    let (lun, transfer_tag) = (ping.lun, ping.transfer_tag);
                    let (cmd_sn, exp_stat_sn) = (self.cmd_sn.get(), self.exp_stat_sn.get());
                    let answer =
                        NopOut { is_immediate: true, lun, task_tag: NO_TAG, transfer_tag, cmd_sn, exp_stat_sn };
                    self.send(answer, Bytes::new());
                }
                (ping.numbers, false)
            }
            (other, _) => return Err(io::Error::other(format!("the server sent {other:?}"))),
        };
        if has_status {
            self.exp_stat_sn.set(numbers.stat_sn.wrapping_add(1));
        }
        if is_at_most(self.max_cmd_sn.get(), numbers.max_cmd_sn) {
            self.max_cmd_sn.set(numbers.max_cmd_sn);
            self.send_held();
        }
        Ok(())
    }

    fn gather(&self, task: u32, offset: u32, part: &[u8]) -> io::Result<()> {
        let mut incoming = self.incoming.borrow_mut();
        let whole = incoming.entry(task).or_default();
        if offset as usize != whole.len() || whole.len() + part.len() > NOISE_BYTES {
            return Err(violation("it sent data out of order, or too much"));
        }
        whole.extend_from_slice(part);
        Ok(())
    }

    fn complete(&self, task: u32, status: u8, sense: Bytes) {
        self.outgoing.borrow_mut().remove(&task);
        let data = self.incoming.borrow_mut().remove(&task).filter(|_| status == Response::GOOD);
        self.link.calls.deliver(task, (status, data.map_or(sense, Bytes::from)));
    }

    fn transfer(&self, request: ReadyToTransfer) -> Option<()> {
        let ReadyToTransfer { task_tag, transfer_tag, offset, bytes, .. } = request;
        let whole = self.outgoing.borrow().get(&task_tag)?.clone();
        let asked = whole.get(offset as usize..)?.get(..bytes as usize).filter(|asked| asked.len() % 4 == 0)?;
        let (lun, exp_stat_sn, mut sent) = (self.lun, self.exp_stat_sn.get(), 0);
        for (data_sn, part) in (0..).zip(asked.chunks(self.agreement.segment_bytes)) {
            let offset = offset + sent;
            sent += part.len() as u32;
            let header = DataOut { is_final: sent == bytes, lun, task_tag, transfer_tag, exp_stat_sn, data_sn, offset };
            self.send(header, whole.slice_ref(part));
        }
        Some(())
    }
}

impl Device for Iscsi {
    const PROTOCOL: &str = "iSCSI";

    async fn drive(&self) {
        self.link.drive(async |input| self.receive(input).await).await;
    }

    async fn shape(&self) -> Result<Shape> {
        let ask = async |cdb| self.command(cdb, DESCRIPTION_BYTES.into(), Bytes::new()).await;
        let capacity = ask(cdb(&[&READ_CAPACITY_16, &[0; 11], &[DESCRIPTION_BYTES]])).await;
        let capacity = capacity.context("cannot read the capacity; check the LUN")?;
        // A device need not have this page.
        let limits = ask(cdb(&[&[INQUIRY, 1, BLOCK_LIMITS_PAGE, 0, DESCRIPTION_BYTES]])).await.unwrap_or_default();
        let (last_sector, sector_bytes) = (number(&capacity, 0..8), number(&capacity, 8..12));
        let is_thin = number(&capacity, 14..15) & 0x80 != 0;
        self.sector_bytes.set(sector_bytes);
        Ok(Shape {
            size_bytes: last_sector.saturating_add(1).saturating_mul(sector_bytes),
            sector_bytes: sector_bytes as u32,
            transfer_bytes_max: number(&limits, 8..12) * sector_bytes,
            discard_bytes_max: if is_thin { number(&limits, 20..24) * sector_bytes } else { 0 },
        })
    }

    async fn read(&self, offset: u64, bytes: usize) -> Result<impl Deref<Target = [u8]>> {
        let data =
            self.command(cdb(&[&[READ_16, 0], &self.sectors(offset, bytes as u64)]), bytes, Bytes::new()).await?;
        Ok((data.len() == bytes).then_some(data).ok_or_else(|| violation("it read another length than was asked"))?)
    }

    async fn write(&self, offset: u64, data: Bytes) -> Result<()> {
        let cdb = cdb(&[&[WRITE_16, FORCE_UNIT_ACCESS], &self.sectors(offset, data.len() as u64)]);
        self.command(cdb, 0, data).await.map(drop)
    }

    async fn discard(&self, offset: u64, bytes: u64) -> Result<()> {
        // The lengths of what follows and of the one descriptor, and then that.
        let list = [&[0, 22, 0, 16, 0, 0, 0, 0][..], &self.sectors(offset, bytes), &[0; 4]].concat();
        self.command(cdb(&[&[UNMAP], &[0; 7], &[list.len() as u8]]), 0, list.into()).await.map(drop)
    }

    async fn close(&self) {
        let pending = self.link.calls.begin();
        let (task_tag, cmd_sn, exp_stat_sn) = (pending.id, self.cmd_sn.get(), self.exp_stat_sn.get());
        let logout = LogoutRequest { is_immediate: true, task_tag, cmd_sn, exp_stat_sn, ..LogoutRequest::default() };
        self.send(logout, Bytes::new());
        let _ = pending.answer().await;
    }
}

/// Sequence numbers wrap around.
fn is_at_most(number: u32, limit: u32) -> bool {
    limit.wrapping_sub(number) as i32 >= 0
}

fn cdb(parts: &[&[u8]]) -> [u8; 16] {
    let mut bytes = parts.iter().copied().flatten().copied();
    std::array::from_fn(|_| bytes.next().unwrap_or(0))
}

/// Zero if the data is too short.
fn number(data: &[u8], field: std::ops::Range<usize>) -> u64 {
    data.get(field).unwrap_or_default().iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// The key, code and qualifier, from sense data in either of its formats, after its length.
fn reason(sense: &[u8]) -> Option<[u8; 3]> {
    let sense = sense.get(2..)?;
    let [key, code, qualifier] = if sense.first()? & 0x7f >= 0x72 { [1, 2, 3] } else { [2, 12, 13] };
    Some([sense.get(key)? & 0x0f, *sense.get(code)?, *sense.get(qualifier)?])
}
