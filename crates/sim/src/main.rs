//! Runs a range of seeds, and says which failed and what the others went through.

use std::fmt;
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use parking_lot::Mutex;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::Writer;
use weft_sim::{Scenario, Tally, moment};

/// Runs the shipped file system, shard and fabric in a seeded simulation.
#[derive(Parser)]
struct Arguments {
    /// How many seeds to run
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// What to try; may be repeated [default: all but fairness and those of scale]
    #[arg(long, ignore_case = true)]
    scenario: Vec<Scenario>,
    /// Seeds to run at once [default: one per core]
    #[arg(long)]
    jobs: Option<NonZeroUsize>,
    /// Print the faults, the engine's log and the coordinator's commits
    #[arg(long)]
    log: bool,
}

/// Names the seed of a panic, also in a build where a panic ends the process.
fn name_seed_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        eprintln!("FAILED {}", RUNNING.take());
        report(panic);
    }));
}

thread_local! {
    static RUNNING: std::cell::Cell<String> = Default::default();
}

fn main() -> ExitCode {
    let Arguments { seeds, from, scenario, jobs, log } = Arguments::parse();
    if log {
        let timer: fn(&mut Writer<'_>) -> fmt::Result = |writer| write!(writer, "{:.6}", moment().as_secs_f64());
        tracing_subscriber::fmt().with_timer(timer).with_max_level(LevelFilter::TRACE).init();
    }
    let jobs = jobs.or(thread::available_parallelism().ok()).map_or(1, usize::from);
    name_seed_on_panic();
    let mut status = ExitCode::SUCCESS;
    let usual = Scenario::value_variants()
        .iter()
        .copied()
        .filter(|&scenario| !matches!(scenario, Scenario::Fairness | Scenario::Scale | Scenario::SmallScale));
    for scenario in if scenario.is_empty() { usual.collect() } else { scenario } {
        let name = scenario.to_possible_value().expect("every scenario has a name").get_name().to_owned();
        let (started, taken, totals) = (Instant::now(), AtomicU64::new(0), Mutex::new((0, Tally::default())));
        let run_seeds = || {
            while let Some(index) = Some(taken.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < seeds) {
                let seed = from.wrapping_add(index);
                RUNNING.set(format!("--scenario {name} --from {seed} --seeds 1"));
                match scenario.run(seed, None) {
                    Ok(outcome) => {
                        let (passed, tally) = &mut *totals.lock();
                        *passed += 1;
                        tally.merge(&outcome.tally);
                    }
                    Err(error) => eprintln!("FAILED {}: {error:#}", RUNNING.take()),
                }
            }
        };
        thread::scope(|scope| (0..jobs).for_each(|_| drop(scope.spawn(run_seeds))));
        let (passed, tally) = totals.into_inner();
        println!("{name}: {passed} of {seeds} seeds passed in {:.1} s\n{tally}", started.elapsed().as_secs_f64());
        if passed < seeds {
            status = ExitCode::FAILURE;
        }
    }
    status
}
