//! Questions, progress bars and signals. Without a terminal nothing is asked, and no bar is drawn.

use std::io::{self, IsTerminal, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
use tokio::signal::unix::{Signal, SignalKind, signal};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// In a large pool an answer takes a look at every extent, which must not be all that the node does.
const REST_FACTOR: u32 = 4;
/// More than any secret has, so that endless input is refused as too long.
const SECRET_BYTES_MAX: u64 = 1024;

/// `refusal` is the error unless the answer is yes.
pub fn confirm(question: &str, refusal: &str) -> Result<()> {
    ensure!(io::stdin().is_terminal(), "{refusal}, as there is no terminal to ask on; add --yes");
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "{refusal}");
    Ok(())
}

/// All of standard input, without the line end that may close it. A terminal gives one line, and does not show it.
pub fn read_secret(what: &str) -> Result<String> {
    let (mut input, mut secret) = (io::stdin(), String::new());
    let read = match tcgetattr(&input) {
        Ok(usual) => {
            let mut hidden = usual.clone();
            hidden.local_modes = (hidden.local_modes - LocalModes::ECHO) | LocalModes::ECHONL;
            tcsetattr(&input, OptionalActions::Now, &hidden)?;
            let read = write!(io::stderr(), "{what}: ").and_then(|()| input.read_line(&mut secret));
            tcsetattr(&input, OptionalActions::Now, &usual)?;
            read
        }
        Err(_) => input.by_ref().take(SECRET_BYTES_MAX).read_to_string(&mut secret),
    };
    read.with_context(|| format!("cannot read the {what} from standard input"))?;
    // Editors and PowerShell on Windows may put a byte order mark first.
    Ok(secret.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}

pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Ctrl-C and SIGTERM, which no longer end the process once this exists.
pub struct Stop([Signal; 2]);

impl Stop {
    pub fn catch() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn requested(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Of work that the cluster does, and that the command only asks about.
pub struct Progress {
    bar: ProgressBar,
    stop: Stop,
    asked: Instant,
}

impl Progress {
    pub fn of_bytes() -> Result<Self> {
        Self::new("{wide_bar} {bytes} of {total_bytes} moved, {eta} left")
    }

    pub fn of_disks() -> Result<Self> {
        Self::new("{wide_bar} {pos} of {len} disks done after {elapsed}")
    }

    fn new(template: &str) -> Result<Self> {
        let bar = ProgressBar::new(0).with_style(ProgressStyle::with_template(template)?);
        Ok(Self { bar: bar.with_finish(ProgressFinish::AndClear), stop: Stop::catch()?, asked: Instant::now() })
    }

    pub fn note(&self, text: &str) {
        self.bar.suspend(|| note(text));
    }

    /// Returns when it is time to ask again. `farewell` is the error after Ctrl-C.
    pub async fn show(&mut self, left: u64, farewell: &str) -> Result<()> {
        let total = self.bar.length().unwrap_or(0).max(left);
        self.bar.set_length(total);
        self.bar.set_position(total - left);
        tokio::select! {
            () = tokio::time::sleep(POLL_INTERVAL.max(REST_FACTOR * self.asked.elapsed())) => {}
            () = self.stop.requested() => bail!("{farewell}"),
        }
        self.asked = Instant::now();
        Ok(())
    }
}
