//! A blocking initiator that can also send what a real one would not.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use weft_iscsi::wire::*;
use weft_iscsi::{SEGMENT_BYTES_MAX, Sense};

pub struct Initiator {
    pub stream: TcpStream,
    pub digests: Digests,
    /// Also the next task tag.
    pub cmd_sn: u32,
    /// What the target has answered in the login, separated by spaces.
    pub answers: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    Sense(Sense),
    Conflict,
}

pub type Outcome = Result<Vec<u8>, Failure>;

pub const GOOD: Outcome = Ok(Vec::new());
pub const CONFLICT: Outcome = Err(Failure::Conflict);
pub const READ: u8 = 0x88;
pub const WRITE: u8 = 0x8a;
pub const TEST_UNIT_READY: &[u8] = &[0];

pub fn fails(sense: Sense) -> Outcome {
    Err(Failure::Sense(sense))
}

/// A command of 16 bytes on a range of sectors.
pub fn on_range(code: u8, address: u64, bytes: usize) -> Vec<u8> {
    [&[code, 0][..], &address.to_be_bytes(), &(bytes as u32 / 512).to_be_bytes()].concat()
}

pub fn keys(spaced: &str) -> Vec<u8> {
    spaced.split_whitespace().flat_map(|pair| pair.bytes().chain([0])).collect()
}

pub fn spaced(keys: &[u8]) -> String {
    str::from_utf8(keys).unwrap().replace('\0', " ")
}

impl Initiator {
    pub fn new(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.set_nodelay(true).unwrap();
        // So that every test's numbers wrap around.
        Self { stream, digests: Digests::default(), cmd_sn: u32::MAX - 2, answers: String::new() }
    }

    pub fn encode(&self, header: impl Into<Header>, data: &[u8]) -> Vec<u8> {
        let mut pdu = Vec::new();
        self.digests.encode(header, data, &mut pdu);
        pdu
    }

    pub fn send(&mut self, header: impl Into<Header>, data: &[u8]) {
        self.stream.write_all(&self.encode(header, data)).unwrap();
    }

    /// `None` if the connection is closed.
    pub fn receive(&mut self) -> Option<(Header, Vec<u8>)> {
        let mut header = [0; HEADER_BYTES];
        if let Err(error) = self.stream.read_exact(&mut header) {
            assert!(matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset), "{error}");
            return None;
        }
        let (lengths, mut pdu) = (self.digests.lengths(&header), header.to_vec());
        pdu.resize(lengths.total_bytes(), 0);
        self.stream.read_exact(&mut pdu[HEADER_BYTES..]).unwrap();
        let (head, rest) = pdu.split_at(lengths.head_bytes);
        let (data, tail) = rest.split_at(lengths.data_bytes);
        self.digests.check_head(head).and(self.digests.check_data(data, tail)).unwrap();
        Some((Header::decode(&header).unwrap(), data.into()))
    }

    /// The reason.
    pub fn rejection(&mut self) -> u8 {
        match self.receive() {
            Some((Header::Reject(reject), _)) => reject.reason,
            other => panic!("{other:?}"),
        }
    }

    pub fn answer(&self, key: &str) -> Option<&str> {
        self.answers.split(' ').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    }

    /// One request of a login. The error is its status.
    pub fn step(&mut self, request: LoginRequest, offers: &str) -> Result<LoginResponse, u16> {
        self.send(LoginRequest { is_immediate: true, cmd_sn: self.cmd_sn, ..request }, &keys(offers));
        let Some((Header::LoginResponse(response), answers)) = self.receive() else { panic!("no login response") };
        self.answers += &spaced(&answers);
        if response.status == 0 { Ok(response) } else { Err(response.status) }
    }

    pub fn log_in(&mut self, offers: &str) -> Result<(), u16> {
        let response =
            self.step(LoginRequest { transits: true, stage: 1, next_stage: 3, ..Default::default() }, offers)?;
        assert!(response.transits && response.tsih != 0);
        let [header, data] = ["HeaderDigest", "DataDigest"].map(|key| self.answer(key) == Some("CRC32C"));
        self.digests = Digests { header, data };
        Ok(())
    }

    pub fn next_number(&mut self) -> u32 {
        self.cmd_sn = self.cmd_sn.wrapping_add(1);
        self.cmd_sn.wrapping_sub(1)
    }

    /// The header of the next command.
    pub fn command(&mut self, start: &[u8], writes: bool, expected_bytes: usize) -> Command {
        let (mut cdb, cmd_sn, expected_bytes) = ([0; 16], self.next_number(), expected_bytes as u32);
        cdb[..start.len()].copy_from_slice(start);
        let task_tag = cmd_sn & 0xffff;
        Command { is_final: true, reads: !writes, writes, task_tag, expected_bytes, cmd_sn, cdb, ..Command::default() }
    }

    /// One sequence, in PDUs of at most `segment_bytes`.
    pub fn send_burst(&mut self, tags: (u32, u32), offset: usize, data: &[u8], segment_bytes: usize) {
        let (task_tag, transfer_tag) = tags;
        for (index, part) in data.chunks(segment_bytes).enumerate() {
            let (done, data_sn) = (index * segment_bytes, index as u32);
            let (is_final, offset) = (done + part.len() == data.len(), (offset + done) as u32);
            self.send(DataOut { is_final, task_tag, transfer_tag, data_sn, offset, ..DataOut::default() }, part);
        }
    }

    pub fn supply(&mut self, request: &ReadyToTransfer, data: &[u8]) {
        let (offset, tags) = (request.offset as usize, (request.task_tag, request.transfer_tag));
        self.send_burst(tags, offset, &data[offset..][..request.bytes as usize], SEGMENT_BYTES_MAX as usize);
    }

    /// Sends what is asked for of `data`, until the next status.
    pub fn finish(&mut self, data: &[u8]) -> Outcome {
        let mut read = Vec::new();
        loop {
            match self.receive().unwrap() {
                (Header::ReadyToTransfer(request), _) => self.supply(&request, data),
                (Header::DataIn(header), data) => {
                    assert_eq!(header.offset as usize, read.len());
                    read.extend(data);
                    if header.has_status {
                        return Ok(read);
                    }
                }
                (Header::Response(Response { status: Response::GOOD, .. }), _) => return Ok(read),
                (Header::Response(Response { status: Response::RESERVATION_CONFLICT, .. }), _) => return CONFLICT,
                (Header::Response(_), data) => {
                    let information = (data[2] == 0xf0).then(|| u32::from_be_bytes(data[5..9].try_into().unwrap()));
                    return fails(Sense {
                        key: data[4],
                        code: u16::from_be_bytes([data[14], data[15]]),
                        information,
                        field: (data[17] != 0).then_some(data[19]),
                    });
                }
                other => panic!("{other:?}"),
            }
        }
    }

    pub fn ask(&mut self, cdb: &[u8], expected_bytes: usize) -> Outcome {
        let command = self.command(cdb, false, expected_bytes);
        self.send(command, &[]);
        self.finish(&[])
    }

    pub fn tell(&mut self, cdb: &[u8], data: &[u8]) -> Outcome {
        let command = self.command(cdb, true, data.len());
        self.send(command, &data[..data.len().min(4096)]);
        self.finish(data)
    }

    pub fn read(&mut self, address: u64, bytes: usize) -> Outcome {
        self.ask(&on_range(READ, address, bytes), bytes)
    }

    pub fn write(&mut self, address: u64, data: &[u8]) -> Outcome {
        self.tell(&on_range(WRITE, address, data.len()), data)
    }

    /// A write at the volume's start that waits for its data.
    pub fn begin_write(&mut self, bytes: usize) -> (Command, ReadyToTransfer) {
        let command = self.command(&on_range(WRITE, 0, bytes), true, bytes);
        self.send(command, &[]);
        let Some((Header::ReadyToTransfer(request), _)) = self.receive() else { panic!("no R2T") };
        (command, request)
    }

    /// Sends a request for task management.
    pub fn begin_managing(&mut self, function: u8, task: &Command) {
        let (referenced_tag, ref_cmd_sn, cmd_sn) = (task.task_tag, task.cmd_sn, self.cmd_sn);
        let request = TaskRequest { function, referenced_tag, ref_cmd_sn, cmd_sn, ..TaskRequest::default() };
        self.send(TaskRequest { is_immediate: true, task_tag: 1 << 20, ..request }, &[]);
    }

    pub fn managed(&mut self) -> u8 {
        match self.receive() {
            Some((Header::TaskResponse(response), _)) => response.response,
            other => panic!("{other:?}"),
        }
    }

    pub fn manage(&mut self, function: u8, task: &Command) -> u8 {
        self.begin_managing(function, task);
        self.managed()
    }

    /// When it returns, the target has seen all that was sent, and has answered none of it.
    pub fn ping(&mut self) -> Numbers {
        self.send(
            NopOut { is_immediate: true, task_tag: 1 << 21, transfer_tag: NO_TAG, ..NopOut::default() },
            b"ping!",
        );
        match self.receive() {
            Some((Header::NopIn(answer), data)) if data == b"ping!" => answer.numbers,
            other => panic!("{other:?}"),
        }
    }

    pub fn log_out(mut self) {
        self.send(LogoutRequest { is_immediate: true, ..LogoutRequest::default() }, &[]);
        assert!(matches!(self.receive(), Some((Header::LogoutResponse(LogoutResponse { response: 0, .. }), _))));
        assert_eq!(self.receive(), None);
    }
}
