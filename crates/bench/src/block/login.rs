//! Logging in to an iSCSI target, with CHAP if it asks for that. Digests stay off, as in Linux's initiator.

use std::collections::HashMap;
use std::io;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use tokio::io::AsyncWriteExt;
use weft_iscsi::wire::{Digests, Header, LoginRequest, LoginResponse, Numbers, text};

use super::link::{Input, Wire, violation};
use crate::content::NOISE_BYTES;
use crate::target::Unit;

const INITIATOR_NAME: &str = "iqn.2027-01.invalid.weft:bench";
/// Of all that a target says in one login.
const TEXT_BYTES_MAX: usize = 64 << 10;
/// CHAP's number for MD5, which every target has.
const MD5: &str = "5";
/// What RFC 7143 assumes unless a target says otherwise.
const DEFAULT_SEGMENT_BYTES: u32 = 8192;
const DEFAULT_FIRST_BURST_BYTES: u32 = 65536;
const REDIRECTION_CLASS: u16 = 1;

pub struct Agreement {
    pub numbers: Numbers,
    /// Of the data in one message to the target.
    pub segment_bytes: usize,
    /// Of the data that a command may bring along. The target asks for the rest.
    pub immediate_bytes: usize,
}

struct Login<'a> {
    wire: &'a mut Wire,
    request: LoginRequest,
    last: LoginResponse,
    /// All that the target has said.
    said: Vec<u8>,
}

pub async fn receive(input: &mut Input) -> io::Result<(Header, Bytes)> {
    let head = input.array().await?;
    let (header, lengths) = (Header::decode(&head), Digests::default().lengths(&head));
    let header = header.ok_or_else(|| violation("it sent an unknown message"))?;
    let mut data = input.take(lengths.total_bytes() - head.len()).await?;
    data.truncate(data.len() - lengths.tail_bytes);
    Ok((header, data.split_off(lengths.head_bytes - head.len())))
}

pub async fn log_in(wire: &mut Wire, unit: &Unit) -> Result<Agreement> {
    // The first byte marks the session's id as a random one.
    let isid = [0x80, rand::random(), rand::random(), rand::random(), 0, 0];
    let (stage, next_stage) = (LoginRequest::SECURITY, LoginRequest::OPERATIONAL);
    let request = LoginRequest { is_immediate: true, stage, next_stage, isid, ..LoginRequest::default() };
    let mut login = Login { wire, request, last: LoginResponse::default(), said: Vec::new() };
    login.authenticate(unit).await?;
    (login.request.stage, login.request.next_stage) = (LoginRequest::OPERATIONAL, LoginRequest::FULL_FEATURE);
    login.negotiate().await
}

impl Login<'_> {
    async fn authenticate(&mut self, unit: &Unit) -> Result<()> {
        let methods = if unit.chap.is_some() { "CHAP,None" } else { "None" };
        let names = [("InitiatorName", INITIATOR_NAME), ("TargetName", &unit.target), ("SessionType", "Normal")];
        self.exchange(false, &[&names[..], &[("AuthMethod", methods)]].concat()).await?;
        let Some((user, secret)) = unit.chap.as_ref().filter(|_| self.keys().get("AuthMethod") == Some(&"CHAP")) else {
            return self.finish_stage(&[]).await;
        };
        self.exchange(false, &[("CHAP_A", MD5)]).await?;
        let keys = self.keys();
        let id = keys.get("CHAP_I").and_then(|id| u8::try_from(text::number(id)?).ok());
        let challenge = keys.get("CHAP_C").and_then(|challenge| text::binary(challenge));
        let (id, challenge) = id.zip(challenge).context("the target sent no CHAP challenge")?;
        let proof = text::hexadecimal(&md5::compute([&[id], secret.as_bytes(), &challenge].concat()).0);
        self.finish_stage(&[("CHAP_N", user), ("CHAP_R", &proof)]).await
    }

    async fn negotiate(&mut self) -> Result<Agreement> {
        let largest = NOISE_BYTES.to_string();
        let sizes = ["MaxRecvDataSegmentLength", "MaxBurstLength", "FirstBurstLength"].map(|key| (key, &*largest));
        let choices =
            [("HeaderDigest", "None"), ("DataDigest", "None"), ("InitialR2T", "Yes"), ("ImmediateData", "Yes")];
        self.finish_stage(&[&sizes[..], &choices].concat()).await?;
        let keys = self.keys();
        let is_plain = ["HeaderDigest", "DataDigest"].iter().all(|key| keys.get(key).is_none_or(|&is| is == "None"));
        ensure!(is_plain, "the target insists on digests, which this client does not make");
        let size = |key, default| keys.get(key).and_then(|size| text::number(size)).unwrap_or(default) as usize;
        let segment_bytes = size("MaxRecvDataSegmentLength", DEFAULT_SEGMENT_BYTES) / 4 * 4;
        ensure!(segment_bytes > 0, violation("it takes no data"));
        let immediate_bytes = match keys.get("ImmediateData") {
            Some(&"No") => 0,
            _ => size("FirstBurstLength", DEFAULT_FIRST_BURST_BYTES).min(segment_bytes) / 4 * 4,
        };
        Ok(Agreement { numbers: self.last.numbers, segment_bytes, immediate_bytes })
    }

    fn keys(&self) -> HashMap<&str, &str> {
        text::parse(&self.said).into_iter().flatten().collect()
    }

    async fn finish_stage(&mut self, keys: &[(&str, &str)]) -> Result<()> {
        self.exchange(true, keys).await?;
        while !self.last.transits {
            self.exchange(true, &[]).await?;
        }
        Ok(())
    }

    async fn exchange(&mut self, transits: bool, keys: &[(&str, &str)]) -> Result<()> {
        let mut data = Vec::new();
        keys.iter().for_each(|(key, value)| text::put(&mut data, key, value));
        self.request.transits = transits;
        loop {
            let mut message = Vec::new();
            Digests::default().encode(self.request, &std::mem::take(&mut data), &mut message);
            self.wire.output.write_all(&message).await?;
            let (Header::LoginResponse(response), said) = receive(&mut self.wire.input).await? else {
                bail!(violation("it did not answer the login"));
            };
            self.said.extend_from_slice(&said);
            ensure!(self.said.len() <= TEXT_BYTES_MAX, violation("its answers never end"));
            (self.last, self.request.exp_stat_sn) = (response, response.numbers.stat_sn.wrapping_add(1));
            match response.status {
                0 if response.continues => self.request.transits = false,
                0 => return Ok(()),
                LoginResponse::AUTHENTICATION_FAILURE => bail!("the target wants the right CHAP user and secret"),
                LoginResponse::AUTHORIZATION_FAILURE => bail!("the target does not admit this client"),
                LoginResponse::NOT_FOUND => bail!("the server has no such target for this client"),
                status if status >> 8 == REDIRECTION_CLASS => {
                    bail!("the target is at {}: give that address", self.keys().get("TargetAddress").unwrap_or(&"?"))
                }
                status => bail!("the target refused the login with the status {status:#06x}"),
            }
        }
    }
}
