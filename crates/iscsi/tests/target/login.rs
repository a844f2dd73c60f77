use weft_iscsi::wire::{Header, LoginRequest, LoginResponse, LogoutRequest, NO_TAG, NopOut, Reject, TextRequest, text};
use weft_volume::Chap;

use crate::MIB;
use crate::initiator::{GOOD, Initiator, TEST_UNIT_READY, keys, spaced};
use crate::nodes::{Nodes, portal};

const DISCOVERY: &str = "InitiatorName=a SessionType=Discovery MaxRecvDataSegmentLength=512";

fn set_secret(nodes: &Nodes, secret: &str) {
    nodes.change("disk", |it| it.settings.chap = Some(Chap { user: "alice".into(), secret: secret.into() }));
}

fn prove(nodes: &Nodes, algorithms: &str, user: &str, secret: &str) -> Result<Initiator, u16> {
    let (mut initiator, request) =
        (nodes.connect(0), LoginRequest { transits: true, next_stage: 1, ..Default::default() });
    let first = format!("InitiatorName=a TargetName={} AuthMethod=None,CHAP", nodes.target("disk"));
    assert!(!initiator.step(request, &first)?.transits);
    assert!(!initiator.step(request, &format!("CHAP_A={algorithms}"))?.transits);
    let [algorithm, identifier, challenge] = ["CHAP_A", "CHAP_I", "CHAP_C"].map(|key| initiator.answer(key).unwrap());
    let hashed = [&[identifier.parse().unwrap()], secret.as_bytes(), &text::binary(challenge).unwrap()].concat();
    let response = match algorithm {
        "5" => text::hexadecimal(&md5::compute(hashed).0),
        _ => {
            format!("0b{}", data_encoding::BASE64.encode(ring::digest::digest(&ring::digest::SHA256, &hashed).as_ref()))
        }
    };
    initiator.step(request, &format!("CHAP_N={user} CHAP_R={response}"))?;
    initiator.log_in("").map(|()| initiator)
}

/// The request goes in two PDUs, and the answer comes in as many as it takes.
fn send_targets(initiator: &mut Initiator, wanted: &str) -> String {
    let (asked, mut answer, mut transfer_tag) = (keys(&format!("SendTargets={wanted}")), Vec::new(), NO_TAG);
    for (index, part) in [&asked[..5], &asked[5..]].into_iter().chain([&[][..]; 100]).enumerate() {
        let (cmd_sn, continues) = (initiator.next_number(), index == 0);
        initiator
            .send(TextRequest { is_final: !continues, continues, transfer_tag, cmd_sn, ..Default::default() }, part);
        let Some((Header::TextResponse(response), data)) = initiator.receive() else { panic!("no text response") };
        assert!(data.len() <= 512);
        answer.extend(data);
        transfer_tag = response.transfer_tag;
        if response.is_final {
            break;
        }
    }
    spaced(&answer)
}

#[test]
fn only_the_right_chap_secret_logs_in() {
    let nodes = Nodes::start(MIB);
    set_secret(&nodes, "twelve letters");
    let refusal = Some(LoginResponse::AUTHENTICATION_FAILURE);
    for algorithms in ["5", "8,7,5"] {
        assert_eq!(prove(&nodes, algorithms, "alice", "twelve letters").unwrap().ask(TEST_UNIT_READY, 0), GOOD);
        assert_eq!(prove(&nodes, algorithms, "alice", "twelve lettuces").err(), refusal);
        assert_eq!(prove(&nodes, algorithms, "bob", "twelve letters").err(), refusal);
    }
    assert_eq!(prove(&nodes, "6", "alice", "twelve letters").err(), refusal);

    let names = format!("InitiatorName=a TargetName={}", nodes.target("disk"));
    let leave = LoginRequest { transits: true, next_stage: 3, ..LoginRequest::default() };
    assert_eq!(nodes.connect(0).log_in(&format!("{names} AuthMethod=CHAP")).err(), refusal);
    for shortcut in ["", "AuthMethod=None", "CHAP_N=alice CHAP_R=0x00"] {
        assert_eq!(nodes.connect(0).step(leave, &format!("{names} {shortcut}")).err(), refusal);
        let mut initiator = nodes.connect(0);
        initiator.step(leave, &format!("{names} AuthMethod=CHAP")).unwrap();
        assert_eq!(initiator.step(leave, shortcut).err(), refusal);
    }
}

#[test]
fn a_session_ends_when_the_volume_no_longer_admits_it() {
    let nodes = Nodes::start(MIB);
    let mut unproven = nodes.session(1, "a", "");
    set_secret(&nodes, "twelve letters");
    assert_eq!(unproven.receive(), None);
    let mut proven = prove(&nodes, "5", "alice", "twelve letters").unwrap();
    nodes.change("disk", |it| it.settings.allow = vec!["192.0.2.0/24".parse().unwrap()]);
    assert_eq!(proven.receive(), None);
    assert_eq!(prove(&nodes, "5", "alice", "twelve letters").err(), Some(LoginResponse::AUTHORIZATION_FAILURE));
}

#[test]
fn discovery_names_every_node_for_each_volume_that_admits_the_client() {
    let nodes = Nodes::start(MIB);
    let names = ["a_b", "A-B", "hidden", &"Z".repeat(64), "x.1", "x.2", "x.3"].map(|name| {
        nodes.open(name, MIB);
        nodes.target(name)
    });
    assert!(names[0] != names[1]);
    assert!(names.concat().bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || b"-.:".contains(&it)));
    nodes.change("hidden", |it| it.settings.allow = vec!["192.0.2.0/24".parse().unwrap()]);

    let mut initiator = nodes.connect(0);
    initiator.log_in(DISCOVERY).unwrap();
    let portals =
        format!("TargetAddress={},1 TargetAddress={},2 ", initiator.stream.peer_addr().unwrap(), portal(2).address);
    let entry = |name: &str| format!("TargetName={} {portals}", nodes.target(name));
    let visible = ["a-b", "a_b", "disk", "x.1", "x.2", "x.3", &"z".repeat(64)].map(entry);
    assert_eq!(send_targets(&mut initiator, "All"), visible.concat());
    assert_eq!(send_targets(&mut initiator, &names[0]), entry("a_b"));
    assert_eq!(send_targets(&mut initiator, &names[2]), "");
    let command = initiator.command(TEST_UNIT_READY, false, 0);
    initiator.send(command, &[]);
    assert_eq!(initiator.rejection(), Reject::PROTOCOL_ERROR);
    assert_eq!(nodes.session(1, "a", "").answer("TargetPortalGroupTag"), Some("2"));
}

#[test]
fn keys_are_negotiated_and_may_be_continued() {
    let nodes = Nodes::start(MIB);
    let mut initiator = nodes.connect(0);
    initiator.step(LoginRequest { stage: 1, continues: true, ..LoginRequest::default() }, "InitiatorName=a").unwrap();
    let offers = "MaxBurstLength=0x10000 FirstBurstLength=262144 MaxConnections=8 ErrorRecoveryLevel=2 DataPDUInOrder=No \
        InitialR2T=No HeaderDigest=MD5 DataDigest=MD5,CRC32C,None DefaultTime2Wait=9999 X-org.example.colour=red";
    initiator.log_in(&format!("TargetName={} {offers}", nodes.target("disk").to_uppercase())).unwrap();
    let expected = "TargetPortalGroupTag=1 MaxBurstLength=65536 FirstBurstLength=65536 MaxConnections=1 \
        ErrorRecoveryLevel=0 DataPDUInOrder=Yes InitialR2T=No HeaderDigest=Reject DataDigest=CRC32C \
        DefaultTime2Wait=Reject X-org.example.colour=NotUnderstood MaxRecvDataSegmentLength=262144 ";
    assert_eq!(initiator.answers, expected);
}

#[test]
fn a_faulty_login_is_refused_with_its_reason() {
    let nodes = Nodes::start(MIB);
    let sound = LoginRequest { transits: true, stage: 1, next_stage: 3, ..LoginRequest::default() };
    for (request, offers, status) in [
        (sound, "SessionType=Discovery", LoginResponse::MISSING_PARAMETER),
        (sound, "InitiatorName=a", LoginResponse::MISSING_PARAMETER),
        (sound, "InitiatorName=a TargetName=disk", LoginResponse::NOT_FOUND),
        (sound, "InitiatorName=a SessionType=Other", LoginResponse::UNSUPPORTED_SESSION_TYPE),
        (sound, "InitiatorName", LoginResponse::INITIATOR_ERROR),
        (sound, &format!("{DISCOVERY} {}", "a= ".repeat(2000)), LoginResponse::INITIATOR_ERROR),
        (LoginRequest { next_stage: 0, ..sound }, DISCOVERY, LoginResponse::INITIATOR_ERROR),
        (LoginRequest { stage: 3, transits: false, ..sound }, DISCOVERY, LoginResponse::INITIATOR_ERROR),
        (LoginRequest { version_min: 1, ..sound }, DISCOVERY, LoginResponse::UNSUPPORTED_VERSION),
        (LoginRequest { tsih: 1, ..sound }, DISCOVERY, LoginResponse::NO_SUCH_SESSION),
    ] {
        let mut initiator = nodes.connect(0);
        assert_eq!((initiator.step(request, offers).err(), initiator.receive()), (Some(status), None), "{offers:.50}");
    }
}

#[test]
fn a_new_login_of_the_same_port_ends_its_old_session() {
    let nodes = Nodes::start(MIB);
    let [mut old, other_name, other_node] =
        [(0, "a"), (0, "b"), (1, "a")].map(|(at, name)| nodes.session(at, name, ""));
    let new = nodes.session(0, "A", "");
    assert_eq!(old.receive(), None);
    [new, other_name, other_node].into_iter().for_each(Initiator::log_out);
}

#[test]
fn a_discovery_session_may_only_ask_for_targets_and_close() {
    let nodes = Nodes::start(MIB);
    let logout = LogoutRequest { is_immediate: true, reason: LogoutRequest::CLOSE_CONNECTION, ..Default::default() };
    for header in [Header::from(NopOut { is_immediate: true, ..NopOut::default() }), logout.into()] {
        let mut initiator = nodes.connect(0);
        initiator.log_in(DISCOVERY).unwrap();
        assert_eq!(send_targets(&mut initiator, "x MaxRecvDataSegmentLength=8192"), "MaxRecvDataSegmentLength=Reject ");
        initiator.send(header, &[]);
        assert_eq!((initiator.rejection(), initiator.receive()), (Reject::PROTOCOL_ERROR, None));
    }
}

#[test]
fn a_login_that_began_before_a_new_secret_is_refused_and_ends_no_session() {
    let nodes = Nodes::start(MIB);
    let (mut late, names) = (nodes.connect(0), format!("InitiatorName=a TargetName={}", nodes.target("disk")));
    late.step(LoginRequest { stage: 1, ..LoginRequest::default() }, &names).unwrap();
    set_secret(&nodes, "twelve letters");
    let mut proven = prove(&nodes, "5", "alice", "twelve letters").unwrap();
    assert_eq!(late.log_in(""), Err(LoginResponse::AUTHENTICATION_FAILURE));
    assert_eq!(proven.ask(TEST_UNIT_READY, 0), GOOD);
}
