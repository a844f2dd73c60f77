//! An NBD client with one connection. It asks for no structured replies, so each request has one answer.

use std::io;
use std::ops::Deref;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes};
use tokio::io::AsyncWriteExt;
use tokio::task::yield_now;
use weft_nbd::wire::{
    BlockSizes, ClientFlags, Export, Greeting, InfoRequest, OptionReply, OptionRequest, Request, SimpleReply, command,
    command_flag, export_flag, handshake_flag, info, option, option_reply,
};

use super::link::{Input, Link, Wire, violation};
use super::{Device, Shape};
use crate::content::NOISE_BYTES;
use crate::target::Server;

/// Of one answer in the handshake. Its strings have at most 4 KiB.
const OPTION_BYTES_MAX: u32 = 64 << 10;

pub struct Nbd {
    /// An answer is an errno, and what was read.
    link: Link<(u32, Bytes)>,
    export: Export,
    sizes: BlockSizes,
}

impl Nbd {
    pub async fn open(server: &Server, name: &str) -> Result<Self> {
        let (link, (export, sizes)) = Link::open(server, async |wire| handshake(wire, name).await).await?;
        ensure!(export.flags & export_flag::READ_ONLY == 0, "the device is read-only");
        Ok(Self { link, export, sizes })
    }

    fn offers(&self, flag: u16) -> bool {
        self.export.flags & flag != 0
    }

    /// The cookie also says how much data follows the reply, which nothing else does.
    async fn request(&self, request: Request, data: Bytes) -> Result<Bytes> {
        let pending = self.link.calls.begin();
        let read_bytes = if request.command == command::READ { request.length } else { 0 };
        let cookie = u64::from(read_bytes) << 32 | u64::from(pending.id);
        self.link.send(&Request { cookie, ..request }.encode(), data);
        let (error, data) = pending.answer().await?;
        ensure!(error == 0, "the server answered: {}", io::Error::from_raw_os_error(error as i32));
        ensure!(data.len() == read_bytes as usize, violation("it changed a cookie"));
        Ok(data)
    }

    async fn receive(&self, input: &mut Input) -> io::Result<()> {
        let reply = SimpleReply::decode(&mut &input.array::<{ SimpleReply::BYTES }>().await?[..]);
        let reply = reply.filter(|reply| reply.cookie >> 32 <= NOISE_BYTES as u64);
        let SimpleReply { error, cookie } = reply.ok_or_else(|| violation("it sent something that is not a reply"))?;
        let data = input.take(if error == 0 { (cookie >> 32) as usize } else { 0 }).await?;
        self.link.calls.deliver(cookie as u32, (error, data));
        Ok(())
    }
}

async fn handshake(Wire { input, output }: &mut Wire, name: &str) -> Result<(Export, BlockSizes)> {
    let greeting = Greeting::decode(&mut &input.take(Greeting::BYTES).await?[..]);
    let is_fixed = greeting.is_some_and(|greeting| greeting.flags & handshake_flag::FIXED_NEWSTYLE != 0);
    ensure!(is_fixed, "this is no NBD server, or one too old for the fixed newstyle handshake");
    let flags = ClientFlags { flags: handshake_flag::FIXED_NEWSTYLE.into() };
    let wish = InfoRequest { name: name.as_bytes(), wanted: vec![info::BLOCK_SIZE] }.encode();
    let request = OptionRequest { option: option::GO, length: wish.len() as u32 };
    output.write_all(&[&flags.encode()[..], &request.encode(), &wish].concat()).await?;

    let (mut export, mut sizes) = (None, None);
    loop {
        let reply = OptionReply::decode(&mut &input.take(OptionReply::BYTES).await?[..]);
        let reply = reply.filter(|reply| reply.length <= OPTION_BYTES_MAX).context("the server's answer is garbled")?;
        let mut data = input.take(reply.length as usize).await?;
        match reply.kind {
            option_reply::ACK => break,
            option_reply::INFO => match data.try_get_u16()? {
                info::EXPORT => export = Export::decode(&mut &data[..]),
                info::BLOCK_SIZE => sizes = BlockSizes::decode(&mut &data[..]),
                _ => {}
            },
            _ => bail!("the server refused the export {name:?}, and said {:?}", String::from_utf8_lossy(&data)),
        }
    }
    Ok((
        export.context("the server gave no size")?,
        sizes.unwrap_or(BlockSizes { minimum: 1, ..BlockSizes::default() }),
    ))
}

impl Device for Nbd {
    const PROTOCOL: &str = "NBD";

    async fn drive(&self) {
        self.link.drive(async |input| self.receive(input).await).await;
    }

    async fn shape(&self) -> Result<Shape> {
        Ok(Shape {
            size_bytes: self.export.size,
            sector_bytes: self.sizes.minimum,
            transfer_bytes_max: self.sizes.maximum.into(),
            discard_bytes_max: if self.offers(export_flag::SEND_TRIM) { u32::MAX.into() } else { 0 },
        })
    }

    async fn read(&self, offset: u64, bytes: usize) -> Result<impl Deref<Target = [u8]>> {
        self.request(plain(command::READ, offset, bytes as u32), Bytes::new()).await
    }

    async fn write(&self, offset: u64, data: Bytes) -> Result<()> {
        let flags = if self.offers(export_flag::SEND_FUA) { command_flag::FUA } else { 0 };
        self.request(Request { flags, ..plain(command::WRITE, offset, data.len() as u32) }, data).await?;
        if flags == 0 && self.offers(export_flag::SEND_FLUSH) {
            self.request(plain(command::FLUSH, 0, 0), Bytes::new()).await?;
        }
        Ok(())
    }

    async fn discard(&self, offset: u64, bytes: u64) -> Result<()> {
        self.request(plain(command::TRIM, offset, bytes as u32), Bytes::new()).await.map(drop)
    }

    async fn close(&self) {
        self.link.send(&plain(command::DISC, 0, 0).encode(), Bytes::new());
        // It has no answer, and is sent in the link's next turn.
        yield_now().await;
    }
}

fn plain(command: u16, offset: u64, length: u32) -> Request {
    Request { command, offset, length, ..Request::default() }
}
