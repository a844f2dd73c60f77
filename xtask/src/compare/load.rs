//! Running a trial's client, which is fio for NBD and `weft bench` otherwise. Both take the arguments of the latter.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::cases::Interface;
use super::sample::{Report, Sample};
use super::server::Endpoint;
use super::trial::Trial;
use super::{SERVER_CORE, fio};
use crate::shell::{Run, command};

impl Trial {
    pub fn command(&self, endpoint: &Endpoint, arguments: &str) -> Result<Command> {
        if self.interface == Interface::Nbd {
            return fio::command(&endpoint.targets, arguments);
        }
        let mut bench = Command::new(self.weft()?);
        bench.arg("bench").args(arguments.split(' ')).args(&endpoint.targets);
        bench.args(["--json", "--keep", "trial", "--server-pid", &endpoint.pid.to_string()]).stdout(Stdio::piped());
        if self.interface == Interface::Vhost {
            bench.arg("--stamps-only");
        }
        Ok(bench)
    }

    /// Writes the data for fio. `weft bench` does that by itself when it finds none.
    pub fn prepare(&self, endpoint: &Endpoint) -> Result<()> {
        if self.interface == Interface::Nbd {
            self.bench(endpoint, &format!("fill --size {}MiB", self.data_mib()))?;
        }
        Ok(())
    }

    pub fn timed(&self, endpoint: &Endpoint, arguments: &str) -> Result<Sample> {
        self.bench(endpoint, &format!("{arguments} --seconds {}", self.settings.seconds))?.sample()
    }

    pub fn bench(&self, endpoint: &Endpoint, arguments: &str) -> Result<Report> {
        let mut client = self.command(endpoint, arguments)?;
        if self.interface == Interface::Nbd {
            let perf = self.start_perf()?;
            let sample = fio::measure(&mut client, endpoint.pid);
            stop_perf(perf)?;
            return Ok(Report { results: vec![sample?], ..Report::default() });
        }
        let mut bench = client.stderr(Stdio::piped()).spawn()?;
        let (mut perf, mut messages) = (None, String::new());
        for line in BufReader::new(bench.stderr.take().context("the errors are piped")?).lines() {
            let line = line?;
            if line.starts_with("Timing ") {
                stop_perf(perf.take())?;
                perf = self.start_perf()?;
            }
            messages = messages + "\n" + &line;
        }
        let output = bench.wait_with_output()?;
        stop_perf(perf)?;
        ensure!(output.status.success(), "`weft bench {arguments}` failed:{messages}");
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    fn start_perf(&self) -> Result<Option<Child>> {
        let record = |file| command(&format!("perf record -q -g -C {SERVER_CORE} -o")).arg(file).spawn();
        Ok(self.settings.perf.as_ref().map(record).transpose()?)
    }
}

fn stop_perf(perf: Option<Child>) -> Result<()> {
    if let Some(mut perf) = perf {
        command(&format!("kill -INT {}", perf.id())).run()?;
        perf.wait()?;
    }
    Ok(())
}
