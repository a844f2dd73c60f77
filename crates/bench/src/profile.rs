//! The kinds of load, by name.

use clap::ValueEnum;

/// Requests in flight.
pub const LARGE_DEPTH: usize = 8;
pub const SMALL_DEPTH: usize = 64;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Profile {
    /// 1 MiB sequential writes, 8 in flight; over NFS unstable, with a COMMIT after each pass
    #[value(name = "write-1m")]
    Write1m,
    /// 1 MiB sequential reads, 8 in flight
    #[value(name = "read-1m")]
    Read1m,
    /// 4 KiB random reads, one at a time
    #[value(name = "read-4k-q1")]
    Read4kQ1,
    /// 4 KiB random reads, 64 in flight
    #[value(name = "read-4k")]
    Read4k,
    /// A file's attributes, 64 in flight
    Getattr,
    /// 4 KiB random stable writes, one at a time
    #[value(name = "sync-write-4k-q1")]
    SyncWrite4kQ1,
    /// 4 KiB random stable writes, 64 in flight
    #[value(name = "sync-write-4k")]
    SyncWrite4k,
    /// 8 KiB at random, 70% reads and 30% stable writes, 64 in flight
    #[value(name = "mixed-8k")]
    Mixed8k,
    /// 32 workers: create, stable 8 KiB write, 8 look-ups, read, close; every other file is removed
    SmallFiles,
    /// The nine above; on a device, the seven of them that need no files, and read-8k
    All,
    /// 8 KiB random reads, 64 in flight
    #[value(name = "read-8k")]
    Read8k,
    /// 32 workers: open, read and close files of 8 KiB; each file counts as one operation
    OpenReadClose,
    /// Write the data once, as write-1m does
    Fill,
    /// Write the data once, in stable 4 KiB writes in random order
    FillRandom,
    /// Make --files files, a tenth of them in one directory; time look-ups, then creates and listings in that one
    ManyFiles,
}

impl Profile {
    pub fn name(self) -> String {
        self.to_possible_value().expect("no profile is skipped").get_name().to_owned()
    }

    pub fn needs_files(self) -> bool {
        matches!(self, Self::Getattr | Self::SmallFiles | Self::OpenReadClose | Self::ManyFiles)
    }

    pub fn expand_for_device(self) -> impl Iterator<Item = Self> {
        let fitting = self.expand().into_iter().filter(|profile| !profile.needs_files());
        fitting.chain((self == Self::All).then_some(Self::Read8k))
    }

    pub fn expand(self) -> Vec<Self> {
        match self {
            Self::All => Self::value_variants().iter().copied().take_while(|&profile| profile != Self::All).collect(),
            single => vec![single],
        }
    }
}
