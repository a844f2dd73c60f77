//! The outcome of a run, as JSON or as a table.

use std::fmt;

use bytesize::ByteSize;
use hdrhistogram::Histogram;
use serde::Serialize;

use crate::usage::ServerUsage;

/// Above this share of its one core, the client may be what limits a rate.
const CLIENT_BUSY_PERCENT: f64 = 90.0;

#[derive(Serialize)]
pub struct Report {
    pub protocol: String,
    pub connections: usize,
    pub file_bytes: u64,
    /// What `df` shows at the end, before cleaning up. A device has only a size.
    pub total_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free_bytes: Option<u64>,
    pub stamps_only: bool,
    pub results: Vec<Measurement>,
}

#[derive(Serialize)]
pub struct Measurement {
    pub case: String,
    pub operations: u64,
    pub seconds: f64,
    pub operations_per_second: f64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub latency_microseconds: Latency,
    pub client_cpu_percent: f64,
    pub server: Option<ServerUsage>,
}

#[derive(Serialize)]
pub struct Latency {
    mean: f64,
    p50: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

impl Latency {
    pub fn of(nanoseconds: &Histogram<u64>) -> Self {
        let [p50, p99, p999, max] =
            [0.5, 0.99, 0.999, 1.0].map(|part| nanoseconds.value_at_quantile(part) as f64 / 1e3);
        Self { mean: nanoseconds.mean() / 1e3, p50, p99, p999, max }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut table = comfy_table::Table::new();
        table.load_style(comfy_table::presets::NOTHING);
        table.set_header(["CASE", "OPS/S", "MIB/S", "P50 µS", "P99 µS", "P99.9 µS", "CLIENT CPU", "SERVER CPU µS/OP"]);
        for result in &self.results {
            let Latency { p50, p99, p999, .. } = result.latency_microseconds;
            let mib = (result.read_bytes + result.written_bytes) as f64 / f64::from(1 << 20);
            let figures = [result.operations_per_second, mib / result.seconds, p50, p99, p999];
            let server = result.server.as_ref().map(|usage| usage.process_seconds * 1e6 / result.operations as f64);
            let cpu = [
                format!("{:.0}%", result.client_cpu_percent),
                server.map_or("-".to_owned(), |microseconds| format!("{microseconds:.1}")),
            ];
            table.add_row(
                [result.case.clone()].into_iter().chain(figures.map(|figure| format!("{figure:.0}"))).chain(cpu),
            );
        }
        table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(comfy_table::CellAlignment::Right));
        writeln!(formatter, "{table}\n")?;
        write!(
            formatter,
            "{}, {} connection{}, --size {}. Data is incompressible, writes are durable, {} are checked.",
            self.protocol,
            self.connections,
            if self.connections == 1 { "" } else { "s" },
            ByteSize(self.file_bytes),
            if self.stamps_only { "the stamps of reads" } else { "reads" }
        )?;
        let bound = self.results.iter().filter(|result| result.client_cpu_percent > CLIENT_BUSY_PERCENT);
        match bound.map(|result| result.case.as_str()).collect::<Vec<_>>().join(", ") {
            cases if cases.is_empty() => Ok(()),
            cases => write!(formatter, "\nThe client may have been the limit in: {cases}."),
        }
    }
}
