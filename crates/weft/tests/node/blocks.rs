//! Volumes through NBD, with QEMU's and libnbd's tools as the clients.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::rig::{Process, Rig, wait_until};

/// A volume, as the rig's node serves it.
#[derive(Clone, Copy)]
pub struct Disk<'a>(pub &'a Rig, pub &'a str);

impl Disk<'_> {
    pub fn shown(self) -> Value {
        self.0.json(&format!("volume show {}", self.1))
    }

    pub fn text(self, field: &str) -> String {
        self.shown()[field].as_str().unwrap().into()
    }

    pub fn clients(self) -> usize {
        self.shown()["clients"].as_array().unwrap().len()
    }

    pub fn qemu_io(self) -> Command {
        let mut command = self.0.command("qemu-io", "-f raw -d unmap");
        command.arg(self.text("nbd_uri"));
        command
    }

    #[track_caller]
    pub fn write(self, offset: usize, content: &[u8]) {
        fs::write(self.0.path("pattern"), content).unwrap();
        let output = self.qemu_io().args(["-c", &format!("write -s pattern {offset} {}", content.len())]).output();
        assert!(output.as_ref().unwrap().status.success(), "{output:?}");
    }

    /// All of it. It waits for a volume that is being recovered.
    #[track_caller]
    pub fn read(self) -> Vec<u8> {
        wait_until("it is listed", || self.0.weft("volume show").arg(self.1).output().unwrap().status.success());
        let output = self.0.command("nbdcopy", "").args([&self.text("nbd_uri"), "-"]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    /// A client that stays connected, and takes commands on its standard input.
    pub fn hold(self) -> Process {
        let before = self.clients();
        let client = self.qemu_io().stdin(Stdio::piped()).stdout(Stdio::null()).spawn().map(Process).unwrap();
        wait_until("the client is listed", || self.clients() > before);
        client
    }
}

/// A line for each volume, with all that must outlast a restart or a recovery.
pub fn volumes(rig: &Rig) -> Vec<String> {
    let fields =
        ["name", "id", "serial", "size_bytes", "copies", "allow", "chap_user", "max_iops", "max_bytes_per_second"];
    let describe = |volume: &Value| format!("volume {}", fields.map(|field| volume[field].to_string()).join(" "));
    rig.json("volume list").as_array().unwrap().iter().map(describe).collect()
}
