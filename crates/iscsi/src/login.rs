//! The login phase: which target the initiator wants, whether it may have it, and on what terms.

use std::net::IpAddr;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use weft_socket::{Closed, Socket};
use weft_volume::{Attachment, Chap, Client, Description, Ending, Listing, Protocol};

use crate::chap::Challenge;
use crate::limits::{LOGIN_SEGMENT_BYTES_MAX, NAME_BYTES_MAX, SEGMENT_BYTES_MAX, TEXT_BYTES_MAX, WINDOW};
use crate::server::Tenancy;
use crate::wire::{Digests, HEADER_BYTES, Header, LoginRequest, LoginResponse, Numbers, text};
use crate::{Parameters, Server, names, target_name};

/// What a login has settled.
pub struct Terms {
    pub parameters: Parameters,
    /// For the first PDU after it.
    pub numbers: Numbers,
    pub connection: u16,
    /// `None` in a discovery session.
    pub target: Option<Target>,
}

pub struct Target {
    pub attachment: Arc<Attachment>,
    /// What the initiator has proven.
    pub chap: Option<Chap>,
    pub tenancy: Tenancy,
}

/// A login's status, and the reason for the log.
struct Refusal(u16, String);

fn refuse<T>(status: u16, reason: impl ToString) -> Result<T, Refusal> {
    Err(Refusal(status, reason.to_string()))
}

impl From<Ending> for Refusal {
    fn from(ending: Ending) -> Self {
        let status = match ending {
            Ending::Deleted => LoginResponse::NOT_FOUND,
            Ending::Crowded => LoginResponse::OUT_OF_RESOURCES,
            _ => LoginResponse::AUTHORIZATION_FAILURE,
        };
        Self(status, ending.to_string())
    }
}

enum Proof {
    Owed,
    /// CHAP is agreed on.
    Promised,
    Challenged(Challenge),
    /// Or none is needed.
    Given,
}

struct Login<'a> {
    server: &'a Server,
    address: IpAddr,
    /// The target port that it has connected to.
    port: u64,
    /// `None` before the first request.
    stage: Option<u8>,
    /// The keys of a request that is continued.
    text: Vec<u8>,
    initiator: Option<String>,
    listing: Option<Arc<Listing>>,
    chap: Option<Chap>,
    proof: Proof,
    parameters: Parameters,
    has_declared: bool,
}

/// Whether the volume asks for another secret than the one that was proven.
pub fn is_outdated(proven: Option<&Chap>, description: &Description) -> bool {
    description.settings.chap.as_ref().is_some_and(|chap| Some(chap) != proven)
}

/// Reads no further than the login's end.
pub async fn run(server: &Server, socket: &mut Socket, address: IpAddr, port: u64) -> Result<Terms, Closed> {
    let mut login = Login {
        server,
        address,
        port,
        stage: None,
        text: Vec::new(),
        initiator: None,
        listing: None,
        chap: None,
        proof: Proof::Given,
        parameters: Parameters::default(),
        has_declared: false,
    };
    let mut next_stat_sn = None;
    loop {
        let (request, data) = receive(socket).await?;
        let LoginRequest { stage, isid, task_tag, cmd_sn, connection, .. } = request;
        let stat_sn = next_stat_sn.unwrap_or(request.exp_stat_sn);
        let numbers = Numbers { stat_sn, exp_cmd_sn: cmd_sn, max_cmd_sn: cmd_sn.wrapping_add(WINDOW as u32 - 1) };
        let mut response = LoginResponse { isid, task_tag, numbers, ..LoginResponse::default() };
        let mut answer = Vec::new();
        let outcome = match login.step(&request, &data, &mut answer) {
            Ok(()) if login.stage == Some(LoginRequest::FULL_FEATURE) => {
                login.attach(isid, socket.is_connected()?).await.map(Some)
            }
            outcome => outcome.map(|()| None),
        };
        let target = match outcome {
            Ok(target) => target,
            Err(Refusal(status, reason)) => {
                let volume = login.listing.map(|it| format!(" to volume {}", it.description().name));
                if server.warnings.may_log() {
                    tracing::warn!("refused an iSCSI login from {address}{}: {reason}", volume.unwrap_or_default());
                }
                send(socket, LoginResponse { status, ..response }, &[]).await?;
                socket.linger().await?;
                return Err(Closed::because(reason));
            }
        };
        let next_stage = login.stage.filter(|&next| next != stage);
        (response.stage, response.transits, response.next_stage) =
            (stage, next_stage.is_some(), next_stage.unwrap_or(0));
        response.tsih = if target.is_some() { rand::random_range(1..=u16::MAX) } else { 0 };
        send(socket, response, &answer).await?;
        let stat_sn = *next_stat_sn.insert(stat_sn.wrapping_add(1));
        if let Some(target) = target {
            return Ok(Terms {
                parameters: login.parameters,
                numbers: Numbers { stat_sn, ..numbers },
                connection,
                target,
            });
        }
    }
}

async fn receive(socket: &mut Socket) -> Result<(LoginRequest, Vec<u8>), Closed> {
    let mut header = [0; HEADER_BYTES];
    socket.stream().read_exact(&mut header).await?;
    let lengths = Digests::default().lengths(&header);
    let is_plain = lengths.head_bytes == HEADER_BYTES && lengths.data_bytes <= LOGIN_SEGMENT_BYTES_MAX as usize;
    let Some(Header::LoginRequest(request)) = Header::decode(&header).filter(|_| is_plain) else {
        return Err(Closed::because("it sent something else than a login request"));
    };
    let mut data = vec![0; lengths.data_bytes + lengths.tail_bytes];
    socket.stream().read_exact(&mut data).await?;
    data.truncate(lengths.data_bytes);
    Ok((request, data))
}

async fn send(socket: &mut Socket, response: LoginResponse, answer: &[u8]) -> Result<(), Closed> {
    let mut pdu = Vec::new();
    Digests::default().encode(response, answer, &mut pdu);
    Ok(socket.stream().write_all(&pdu).await?)
}

impl Login<'_> {
    fn step(&mut self, request: &LoginRequest, data: &[u8], answer: &mut Vec<u8>) -> Result<(), Refusal> {
        let &LoginRequest { stage, next_stage, transits, continues, .. } = request;
        let is_forward = matches!((stage, next_stage), (0, 1 | 3) | (1, 3)) && !continues;
        if request.version_min != 0 {
            return refuse(LoginResponse::UNSUPPORTED_VERSION, "it needs a newer version of iSCSI");
        } else if request.tsih != 0 {
            return refuse(LoginResponse::NO_SUCH_SESSION, "a session has only one connection");
        } else if stage != *self.stage.get_or_insert(stage) || stage > 1 || (transits && !is_forward) {
            return refuse(LoginResponse::INITIATOR_ERROR, "its stages are out of order");
        } else if self.text.len() + data.len() > TEXT_BYTES_MAX {
            return refuse(LoginResponse::INITIATOR_ERROR, "its keys are too long");
        }
        self.text.extend_from_slice(data);
        if continues {
            return Ok(());
        }
        let whole = std::mem::take(&mut self.text);
        let Some(pairs) = text::parse(&whole) else {
            return refuse(LoginResponse::INITIATOR_ERROR, "its keys are malformed");
        };
        let value = |wanted: &str| pairs.iter().find(|(key, _)| *key == wanted).map(|(_, value)| *value);
        if self.initiator.is_none() {
            self.identify(value, answer)?;
        }
        self.authenticate(stage, value, answer)?;
        for (key, offer) in pairs.iter().filter(|(key, _)| *key != "AuthMethod" && !key.starts_with("CHAP_")) {
            self.parameters.negotiate(key, offer, answer);
        }
        if stage == LoginRequest::OPERATIONAL && !std::mem::replace(&mut self.has_declared, true) {
            text::put(answer, "MaxRecvDataSegmentLength", SEGMENT_BYTES_MAX);
        }
        if answer.len() > LOGIN_SEGMENT_BYTES_MAX as usize {
            return refuse(LoginResponse::INITIATOR_ERROR, "it has too many unknown keys");
        } else if transits && matches!(self.proof, Proof::Given) {
            self.stage = Some(next_stage);
        }
        Ok(())
    }

    fn identify<'t>(&mut self, value: impl Fn(&str) -> Option<&'t str>, answer: &mut Vec<u8>) -> Result<(), Refusal> {
        let Some(initiator) = value("InitiatorName").filter(|name| (1..=NAME_BYTES_MAX).contains(&name.len())) else {
            return refuse(LoginResponse::MISSING_PARAMETER, "it has no valid InitiatorName");
        };
        self.initiator = Some(initiator.into());
        let wanted = match (value("SessionType").unwrap_or("Normal"), value("TargetName")) {
            ("Discovery", _) => return Ok(()),
            ("Normal", Some(wanted)) => wanted,
            ("Normal", None) => return refuse(LoginResponse::MISSING_PARAMETER, "it has no TargetName"),
            _ => return refuse(LoginResponse::UNSUPPORTED_SESSION_TYPE, "its SessionType is unknown"),
        };
        let is_wanted = |listing: &Arc<Listing>| target_name(&listing.description()).eq_ignore_ascii_case(wanted);
        let Some(listing) = self.server.volumes.list().into_iter().find(is_wanted) else {
            return refuse(LoginResponse::NOT_FOUND, format!("no volume is the target {wanted:.NAME_BYTES_MAX$?}"));
        };
        let listing = self.listing.insert(listing);
        listing.admit(Protocol::Iscsi, Some(self.address))?;
        self.chap = listing.description().settings.chap.clone();
        self.proof = if self.chap.is_some() { Proof::Owed } else { Proof::Given };
        text::put(answer, "TargetPortalGroupTag", names::portal_group(self.port));
        Ok(())
    }

    /// While a proof is owed, every request must bring its next step.
    fn authenticate<'t>(
        &mut self,
        stage: u8,
        value: impl Fn(&str) -> Option<&'t str>,
        answer: &mut Vec<u8>,
    ) -> Result<(), Refusal> {
        let fail = |reason| refuse(LoginResponse::AUTHENTICATION_FAILURE, reason);
        let offers = |method| value("AuthMethod").map(|offer| offer.split(',').any(|offered| offered == method));
        match (&self.proof, &self.chap) {
            (Proof::Given, _) | (_, None) => match offers("None") {
                Some(true) => text::put(answer, "AuthMethod", "None"),
                Some(false) => return fail("it insists on authentication, and there is no CHAP secret for this"),
                None => {}
            },
            (Proof::Owed, _) if stage == LoginRequest::SECURITY && offers("CHAP") == Some(true) => {
                text::put(answer, "AuthMethod", "CHAP");
                self.proof = Proof::Promised;
            }
            (Proof::Owed, _) => return fail("the volume has a CHAP secret, and the initiator offers none"),
            (Proof::Promised, _) => match value("CHAP_A").and_then(|offer| Challenge::new(offer, answer)) {
                Some(challenge) => self.proof = Proof::Challenged(challenge),
                None => return fail("it offers neither MD5 nor SHA-256 for CHAP"),
            },
            (Proof::Challenged(challenge), Some(chap)) => {
                if !value("CHAP_N").zip(value("CHAP_R")).is_some_and(|(user, it)| challenge.is_met(chap, user, it)) {
                    return fail("its CHAP user or secret is wrong");
                } else if value("CHAP_C").is_some() {
                    return fail("it asks for mutual CHAP, and a volume has only one secret");
                }
                self.proof = Proof::Given;
            }
        }
        Ok(())
    }

    /// An earlier session of the same initiator port has ended when this does.
    async fn attach(
        &self,
        isid: [u8; 6],
        is_connected: Box<dyn Fn() -> bool + Send + Sync>,
    ) -> Result<Option<Target>, Refusal> {
        let (Some(listing), Some(initiator)) = (&self.listing, &self.initiator) else { return Ok(None) };
        // The settings may have changed during the login, which must then not end another session.
        listing.admit(Protocol::Iscsi, Some(self.address))?;
        if is_outdated(self.chap.as_ref(), &listing.description()) {
            return refuse(LoginResponse::AUTHENTICATION_FAILURE, "the volume has a new CHAP secret");
        }
        let nexus = names::nexus(initiator, isid, self.port);
        let tenancy = self.server.reinstate(listing.description().id, nexus.clone()).await;
        let client =
            Client { protocol: Protocol::Iscsi, address: Some(self.address), nexus: Some(nexus), is_connected };
        let attachment = self.server.volumes.attach(listing.clone(), client)?;
        Ok(Some(Target { attachment, chap: self.chap.clone(), tenancy }))
    }
}
