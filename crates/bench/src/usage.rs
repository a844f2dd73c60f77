//! What the client, and a server on the same machine, use of it while a case is timed.

use anyhow::{Context, Result};
use procfs::process::Process;
use procfs::{CurrentSI, KernelStats};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ServerUsage {
    pub process_seconds: f64,
    /// Busy time of all cores that the server may use, which includes the kernel's work on its behalf.
    pub cores_seconds: f64,
    pub disk_read_bytes: u64,
    pub disk_written_bytes: u64,
    /// Since the process started.
    pub peak_resident_bytes: u64,
}

/// Counters as they stood at the start.
pub struct Probe {
    client_seconds: f64,
    server: Option<(i32, ServerUsage)>,
}

impl Probe {
    pub fn start(server_pid: Option<i32>) -> Result<Self> {
        let server = server_pid.map(|pid| server_counters(pid).map(|counters| (pid, counters))).transpose()?;
        Ok(Self { client_seconds: seconds(ClockId::ProcessCPUTime), server })
    }

    /// The client's processor time, and the server's usage.
    pub fn finish(self) -> Result<(f64, Option<ServerUsage>)> {
        let client_seconds = seconds(ClockId::ProcessCPUTime) - self.client_seconds;
        let Some((pid, before)) = self.server else { return Ok((client_seconds, None)) };
        let mut usage = server_counters(pid)?;
        usage.process_seconds -= before.process_seconds;
        usage.cores_seconds -= before.cores_seconds;
        usage.disk_read_bytes -= before.disk_read_bytes;
        usage.disk_written_bytes -= before.disk_written_bytes;
        Ok((client_seconds, Some(usage)))
    }
}

fn seconds(clock: ClockId) -> f64 {
    let time = clock_gettime(clock);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn server_counters(pid: i32) -> Result<ServerUsage> {
    let read = || {
        let process = Process::new(pid)?;
        let (stat, status, io) = (process.stat()?, process.status()?, process.io()?);
        let tick_seconds = 1.0 / procfs::ticks_per_second() as f64;
        let cores = KernelStats::current()?.cpu_time;
        let allowed = status.cpus_allowed_list.unwrap_or_default().into_iter().flat_map(|(first, last)| first..=last);
        // The kernel measures idle time but only samples busy time, so this goes by what is left.
        let busy_seconds = |core: &procfs::CpuTime| {
            let free_ticks = core.idle + core.iowait.unwrap_or(0) + core.steal.unwrap_or(0);
            seconds(ClockId::Monotonic) - free_ticks as f64 * tick_seconds
        };
        procfs::ProcResult::Ok(ServerUsage {
            process_seconds: (stat.utime + stat.stime) as f64 * tick_seconds,
            cores_seconds: allowed.filter_map(|core| cores.get(core as usize)).map(busy_seconds).sum(),
            disk_read_bytes: io.read_bytes,
            disk_written_bytes: io.write_bytes,
            peak_resident_bytes: status.vmhwm.unwrap_or(0) << 10,
        })
    };
    read().with_context(|| format!("cannot watch process {pid}: --server-pid takes one of yours on this machine"))
}
