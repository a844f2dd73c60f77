//! Runs a test again in network, mount and process namespaces of its own, so that nothing outlives it.

use std::path::Path;
use std::process::Command;
use std::sync::{Condvar, Mutex};
use std::{env, thread};

use crate::rig::skip;

const DIRECTORY_VARIABLE: &str = "WEFT_TEST_SANDBOX";
const ENTER: &str = "setpriv --pdeathsig KILL unshare --net --mount --pid --kill-child --mount-proc";
/// Each has seven servers.
const RUNNING_MAX: usize = 2;

static RUNNING: Mutex<usize> = Mutex::new(0);
static HAS_ENDED: Condvar = Condvar::new();

/// `test` gets an empty directory.
pub fn apart(test: impl FnOnce(&Path)) {
    if let Some(directory) = env::var_os(DIRECTORY_VARIABLE) {
        return test(directory.as_ref());
    } else if !command(&format!("{ENTER} true")).output().is_ok_and(|output| output.status.success()) {
        return skip("making namespaces needs root");
    }
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut inner = command(ENTER);
    inner.arg(env::current_exe().unwrap()).args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    *HAS_ENDED.wait_while(RUNNING.lock().unwrap(), |running| *running == RUNNING_MAX).unwrap() += 1;
    let output = inner.env(DIRECTORY_VARIABLE, directory.path()).output();
    *RUNNING.lock().unwrap() -= 1;
    HAS_ENDED.notify_one();
    let output = output.unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "it failed in its namespaces");
}

/// `line` is split as a shell would.
fn command(line: &str) -> Command {
    let words = shlex::split(line).unwrap();
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("PATH", format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap()));
    command
}

#[track_caller]
pub fn execute(line: &str) -> String {
    let output = command(line).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A file system that can lose whatever was not flushed.
pub struct Volatile<'a>(&'a Path);

impl<'a> Volatile<'a> {
    /// Covers `directory`.
    pub fn mount(directory: &'a Path) -> Self {
        execute(&format!("mkfs.ext4 -q {:?} 4G", directory.join("image")));
        let volatile = Self(directory);
        volatile.attach();
        volatile
    }

    /// No process may have a file open in it.
    pub fn lose_power(&self) {
        // EXT4_IOC_SHUTDOWN with EXT4_GOING_FLAGS_NOLOGFLUSH.
        let script = r#"open F, "<", $ARGV[0] and ioctl F, 0x8004587d, $flags = pack "L", 2 or die $!"#;
        execute(&format!("perl -e '{script}' {:?}", self.0));
        execute(&format!("umount {:?}", self.0));
        self.attach();
    }

    fn attach(&self) {
        execute(&format!("mount -o loop,commit=600 {:?} {:?}", self.0.join("image"), self.0));
    }
}
