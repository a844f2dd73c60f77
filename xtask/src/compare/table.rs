//! The Markdown table of a comparison. A row's figures all come from the run with the median rate, except for peak
//! memory, which is the worst of any run.

use std::collections::BTreeMap;
use std::time::Duration;

use super::sample::Sample;
use super::server::Kind;
use super::usage::ServerUsage;

const COLUMNS: [&str; 13] = [
    "Case",
    "Weft, ops/s",
    "Against",
    "Its ops/s",
    "Ratio",
    "Target",
    "Weft CPU, µs/op (whole core)",
    "Its CPU",
    "Weft's disk bytes per client byte",
    "p99, ms",
    "Client CPU",
    "Peak memory of limit",
    "Notes",
];
const RESIDENT_PERCENT_MAX: u64 = 120;

/// Every run's sample, by server and label.
pub type Samples = BTreeMap<(Kind, String), Vec<Sample>>;

pub struct Row {
    label: &'static str,
    target: Target,
    p99_milliseconds_max: Option<f64>,
}

enum Target {
    /// At least this multiple of the best rate among these servers' samples.
    Ratio(Option<f64>, &'static [Kind], &'static str),
    Seconds(Option<f64>),
    Bytes(u64),
}

impl Row {
    pub const fn against_peers(label: &'static str, peers: &'static [Kind], ratio: f64) -> Self {
        Self { label, target: Target::Ratio(Some(ratio), peers, label), p99_milliseconds_max: None }
    }

    /// A ratio without a target.
    pub const fn beside_peers(label: &'static str, peers: &'static [Kind]) -> Self {
        Self { label, target: Target::Ratio(None, peers, label), p99_milliseconds_max: None }
    }

    /// A time without a target.
    pub const fn seconds(label: &'static str) -> Self {
        Self { label, target: Target::Seconds(None), p99_milliseconds_max: None }
    }

    pub const fn against(label: &'static str, baseline: &'static str, ratio: f64) -> Self {
        Self { label, target: Target::Ratio(Some(ratio), &[Kind::Weft], baseline), p99_milliseconds_max: None }
    }

    pub const fn within_seconds(label: &'static str, seconds: f64) -> Self {
        Self { label, target: Target::Seconds(Some(seconds)), p99_milliseconds_max: None }
    }

    pub const fn within_bytes(label: &'static str, bytes: u64) -> Self {
        Self { label, target: Target::Bytes(bytes), p99_milliseconds_max: None }
    }

    pub const fn with_p99_under(self, milliseconds: f64) -> Self {
        Self { p99_milliseconds_max: Some(milliseconds), ..self }
    }

    /// The servers that it is held against.
    pub fn rivals(&self) -> &'static [Kind] {
        if let Target::Ratio(_, kinds, _) = self.target { kinds } else { &[] }
    }

    fn cells(&self, samples: &Samples) -> [String; COLUMNS.len()] {
        let runs = |kind, label: &str| samples.get(&(kind, label.to_owned())).map_or(&[][..], Vec::as_slice);
        let own_runs = runs(Kind::Weft, self.label);
        let (own, peak) = (median(own_runs), cell(peak_memory(own_runs), |percent| format!("{percent}%")));
        let peak = judged(peak, peak_memory(own_runs).map(|percent| percent <= RESIDENT_PERCENT_MAX));
        let alone = |figure, target| {
            let mut cells = <[String; _]>::default();
            (cells[0], cells[1], cells[5]) = (self.label.to_owned(), figure, target);
            (cells[11], cells[12]) = (peak.clone(), cell(own, |own| own.note.clone()));
            cells
        };
        let (ratio_min, kind, label) = match self.target {
            Target::Ratio(ratio, kinds, label) => {
                let rate = |&kind: &Kind| median(runs(kind, label)).map_or(0.0, Sample::rate);
                (
                    ratio,
                    kinds
                        .iter()
                        .copied()
                        .max_by(|left, right| rate(left).total_cmp(&rate(right)))
                        .unwrap_or(Kind::Weft),
                    label,
                )
            }
            Target::Seconds(limit) => {
                let target = cell(limit, |limit| judged(format!("{limit} s"), own.map(|own| own.seconds <= limit)));
                return alone(cell(own, |own| format!("{:.2?}", Duration::from_secs_f64(own.seconds))), target);
            }
            Target::Bytes(limit) => {
                let kib = |bytes: u64| format!("{} KiB", bytes.div_ceil(1024));
                let target = judged(kib(limit), own.map(|own| own.size_bytes < limit));
                return alone(cell(own, |own| kib(own.size_bytes)), target);
            }
        };
        let other = median(runs(kind, label));
        let ratio = own.zip(other).map(|(own, other)| own.rate() / other.rate());
        let p99 = own.and_then(|own| own.latency_microseconds.get("p99")).map(|microseconds| microseconds / 1e3);
        let notes = [own, other].into_iter().flatten().map(|sample| sample.note.as_str());
        [
            self.label.to_owned(),
            cell(own, |own| format!("{:.0}", own.rate())),
            if kind == Kind::Weft { label.to_owned() } else { format!("{kind:?}") },
            cell(other, |other| format!("{:.0}", other.rate())),
            cell(ratio, |ratio| format!("{ratio:.2}x")),
            cell(ratio_min, |least| judged(format!("{least:.2}x"), ratio.map(|ratio| ratio >= least))),
            cell(own, cpu_per_operation),
            cell(other, cpu_per_operation),
            cell(own, disk_traffic),
            judged(
                cell(p99, |p99| format!("{p99:.2}")),
                p99.zip(self.p99_milliseconds_max).map(|(p99, max)| p99 < max),
            ),
            cell(own.or(other), |sample| format!("{:.0}%", sample.client_cpu_percent)),
            peak,
            notes.filter(|note| !note.is_empty()).collect::<Vec<_>>().join("; "),
        ]
    }
}

pub fn print<'a>(rows: impl Iterator<Item = &'a Row>, samples: &Samples) {
    println!("| {} |\n|{}", COLUMNS.join(" | "), " --- |".repeat(COLUMNS.len()));
    rows.for_each(|row| println!("| {} |", row.cells(samples).join(" | ")));
}

/// Of an even number of runs, the slower of the middle two.
fn median(runs: &[Sample]) -> Option<&Sample> {
    let mut sorted: Vec<_> = runs.iter().collect();
    sorted.sort_by(|left, right| right.rate().total_cmp(&left.rate()).then(left.size_bytes.cmp(&right.size_bytes)));
    sorted.get(runs.len() / 2).copied()
}

fn peak_memory(runs: &[Sample]) -> Option<u64> {
    runs.iter().filter_map(|run| Some(run.server?.peak_resident_bytes * 100 / run.memory_limit_bytes)).max()
}

fn cpu_per_operation(sample: &Sample) -> String {
    let scale = 1e6 / sample.operations as f64;
    let text =
        |usage: ServerUsage| format!("{:.1} ({:.1})", usage.process_seconds * scale, usage.cores_seconds * scale);
    cell(sample.server, text)
}

fn disk_traffic(sample: &Sample) -> String {
    let Some(usage) = sample.server else { return String::new() };
    let directions = [
        (usage.disk_written_bytes, sample.written_bytes, "written"),
        (usage.disk_read_bytes, sample.read_bytes, "read"),
    ];
    let used = directions.into_iter().filter(|&(_, client, _)| client > 0);
    used.map(|(disk, client, name)| format!("{:.2} {name}", disk as f64 / client as f64)).collect::<Vec<_>>().join(", ")
}

fn cell<T>(value: Option<T>, text: impl FnOnce(T) -> String) -> String {
    value.map(text).unwrap_or_default()
}

fn judged(text: String, met: Option<bool>) -> String {
    if met == Some(false) { text + " **missed**" } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(rates: [u64; 3]) -> Vec<Sample> {
        rates.map(|operations| Sample { operations, seconds: 1.0, ..Sample::default() }).to_vec()
    }

    #[test]
    fn a_ratio_is_of_medians_and_a_miss_is_marked() {
        let samples = Samples::from([
            ((Kind::Weft, "case".to_owned()), runs([900, 200, 100])),
            ((Kind::Ganesha, "case".to_owned()), runs([10, 110, 100])),
        ]);
        assert_eq!(
            Row::against_peers("case", &[Kind::Ganesha], 2.0).cells(&samples)[1..6],
            ["200", "Ganesha", "100", "2.00x", "2.00x"]
        );
        assert_eq!(Row::against_peers("case", &[Kind::Ganesha], 2.5).cells(&samples)[5], "2.50x **missed**");
    }
}
