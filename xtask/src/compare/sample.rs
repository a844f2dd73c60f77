//! What one timed step gave.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::usage::ServerUsage;

/// The parts of `weft bench --json` that a comparison uses.
#[derive(Default, Deserialize)]
pub struct Report {
    /// These two are of a share only.
    #[serde(default)]
    pub total_bytes: u64,
    #[serde(default)]
    pub free_bytes: u64,
    pub results: Vec<Sample>,
}

impl Report {
    pub fn sample(mut self) -> Result<Sample> {
        self.results.pop().context("the benchmark reported nothing")
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sample {
    pub case: String,
    pub operations: u64,
    pub seconds: f64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub client_cpu_percent: f64,
    pub latency_microseconds: BTreeMap<String, f64>,
    pub server: Option<ServerUsage>,
    #[serde(default)]
    pub memory_limit_bytes: u64,
    /// For a row that is about a size instead of a rate.
    #[serde(default)]
    pub size_bytes: u64,
    #[serde(default)]
    pub note: String,
}

impl Sample {
    pub fn rate(&self) -> f64 {
        self.operations as f64 / self.seconds
    }

    /// For a row that is about one of its latencies instead of its rate.
    pub fn latency(self, which: &str) -> Result<Self> {
        let seconds = self.latency_microseconds.get(which).context("the benchmark gave no such latency")? / 1e6;
        Ok(Self { operations: 1, seconds, ..self })
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.operations {
            0 => write!(formatter, "{} bytes {}", self.size_bytes, self.note),
            _ => write!(formatter, "{:.0} a second over {:.2} s {}", self.rate(), self.seconds, self.note),
        }
    }
}
