//! The `weft` command. Results go to stdout, and everything else to stderr.

mod address;
mod arguments;
mod check;
mod cluster;
mod cluster_arguments;
mod distribution_text;
mod leaving;
mod lock;
mod playground;
mod pool;
mod pool_arguments;
mod pool_text;
mod recover;
mod serve;
mod share;
mod share_arguments;
mod terminal;
mod text;
mod volume;
mod volume_arguments;
mod volume_image;
mod volume_text;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use serde::Serialize;
use weft_api::Client;
use weft_runtime::block_on;

use crate::arguments::{Arguments, Command, Format};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let log = tracing_subscriber::fmt().with_max_level(arguments.log).with_target(false).with_writer(io::stderr);
    // Reporting a failed write to stderr would panic.
    log.log_internal_errors(false).init();
    match run(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "weft: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(Arguments { data, command, .. }: Arguments) -> Result<()> {
    let data = data.or_else(arguments::default_data).context("there is no home directory; give --data");
    match command {
        Command::Serve(serve) => block_on(serve::run(&data?, *serve))?,
        Command::Status(format) => format.print(&block_on(Client::new(data?).status())??, text::status),
        Command::Share(command) => block_on(share::run(&data?, command))?,
        Command::Volume(command) => block_on(volume::run(&data?, command))?,
        Command::Node(command) => block_on(pool::node(&data?, command))?,
        Command::Disk(command) => block_on(pool::disk(&data?, command))?,
        Command::Address(command) => block_on(address::run(&data?, command))?,
        Command::Lock(command) => block_on(lock::run(&data?, command))?,
        Command::Scrub { no_wait } => block_on(pool::scrub(&data?, no_wait))?,
        Command::Playground(playground) => block_on(playground::run(playground.nodes))?,
        Command::Check { storage, format } => block_on(check::run(&data?, storage, format))?,
        Command::Recover(recover) => block_on(recover::run(&data?, *recover))?,
        Command::Cluster(command) => cluster::run(data, command),
        Command::Bench(bench) => weft_bench::run(bench),
    }
}

impl Format {
    fn print<T: Serialize>(self, value: &T, in_words: impl FnOnce(&T) -> String) -> Result<()> {
        print(&if self.json { serde_json::to_string_pretty(value)? } else { in_words(value) })
    }
}

/// A reader that has had enough, as `head` does, is no error.
fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the output"),
    }
}
