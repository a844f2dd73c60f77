//! The profiles: what each one prepares, and what it times.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::ValueEnum;
use futures_util::future::join_all;

use crate::content::{BLOCK_BYTES, Content, NOISE_BYTES, Position};
use crate::engine::{Engine, Limit, Meter, Work};
use crate::file::DataFile;
use crate::nfs::{Client, Cursor, Error, Stability, Status, Version};
use crate::report::Measurement;

const LARGE_DEPTH: usize = 8;
const SMALL_DEPTH: usize = 64;
const SMALL_FILE_WORKERS: usize = 32;
const SMALL_FILE_BLOCKS: usize = 2;
const SMALL_FILE_BYTES: usize = SMALL_FILE_BLOCKS * BLOCK_BYTES;
/// That each worker of open-read-close goes through.
const FILES_PER_READER: u64 = 32;
const SMALL_FILE_LOOKUPS: usize = 8;
const FILES_PER_SMALL_DIRECTORY: u64 = 1000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Profile {
    /// 1 MiB sequential unstable writes, 8 in flight, with a COMMIT after each pass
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
    /// The nine above
    All,
    /// 32 workers: open, read and close files of 8 KiB; each file counts as one operation
    OpenReadClose,
    /// Write a new file once, as write-1m does
    Fill,
    /// Write a new file once, in stable 4 KiB writes in random order
    FillRandom,
    /// Make --files files, a tenth of them in one directory; time look-ups, then creates and listings in that one
    ManyFiles,
}

impl Profile {
    pub fn expand(self) -> Vec<Self> {
        match self {
            Self::All => Self::value_variants().iter().copied().take_while(|&profile| profile != Self::All).collect(),
            single => vec![single],
        }
    }
}

/// A run of one or more profiles in one directory.
pub struct Session<'a, V: Version> {
    pub engine: &'a Engine,
    pub client: &'a Client<V>,
    pub content: &'a Content,
    pub directory: V::Handle,
    pub limit: Limit,
    pub file_bytes: u64,
    pub files: u64,
}

impl<'a, V: Version> Session<'a, V> {
    pub async fn run(&self, profiles: &[Profile]) -> Result<Vec<Measurement>> {
        let (mut file, mut results) = (None, Vec::new());
        let run = async {
            for &profile in profiles {
                let name = profile.to_possible_value().context("every profile has a name")?.get_name().to_owned();
                let measured = self.run_one(profile, &name, &mut file).await;
                results.extend(measured.with_context(|| format!("{name} did not finish"))?);
            }
            Ok(results)
        };
        let results: Result<_> = run.await;
        let Some(file) = file else { return results };
        let closed = self.client.close(&file.handle).await;
        results.and_then(|results| Ok(closed.map(|()| results)?))
    }

    async fn run_one(
        &self,
        profile: Profile,
        name: &str,
        file: &mut Option<DataFile<'a, V>>,
    ) -> Result<Vec<Measurement>> {
        let file = match profile {
            Profile::ManyFiles => return self.many_files().await,
            Profile::SmallFiles => return Ok(vec![self.small_files(name).await?]),
            Profile::OpenReadClose => return Ok(vec![self.open_read_close(name).await?]),
            Profile::Fill | Profile::FillRandom => {
                let (filled, measurement) = self.fill(name, profile == Profile::Fill).await?;
                *file = Some(filled);
                return Ok(vec![measurement]);
            }
            _ => match file {
                Some(file) => file,
                None => file.insert(self.kept_or_new_file().await?),
            },
        };
        let getattr = async |meter: &Meter| {
            let size = meter.time(Work::Metadata, self.client.version.size(&file.handle)).await?;
            ensure!(size == self.file_bytes, "the server gave the file's size as {size}");
            Ok(())
        };
        let load = async |meter: &Meter| match profile {
            Profile::Write1m => file.write_in_order(meter, LARGE_DEPTH).await,
            Profile::Read1m => file.read_in_order(meter, LARGE_DEPTH).await,
            Profile::Read4kQ1 => file.at_random(meter, 1, BLOCK_BYTES, 100).await,
            Profile::Read4k => file.at_random(meter, SMALL_DEPTH, BLOCK_BYTES, 100).await,
            Profile::SyncWrite4kQ1 => file.at_random(meter, 1, BLOCK_BYTES, 0).await,
            Profile::SyncWrite4k => file.at_random(meter, SMALL_DEPTH, BLOCK_BYTES, 0).await,
            Profile::Mixed8k => file.at_random(meter, SMALL_DEPTH, 2 * BLOCK_BYTES, 70).await,
            Profile::Getattr => meter.repeat(SMALL_DEPTH, async |_| getattr(meter).await).await,
            _ => unreachable!("the other profiles use no data file"),
        };
        Ok(vec![self.timed(name, self.limit, load).await?])
    }

    async fn timed(
        &self,
        name: &str,
        limit: Limit,
        load: impl AsyncFnOnce(&Meter) -> Result<()>,
    ) -> Result<Measurement> {
        eprintln!("Timing {name}");
        self.engine.measure(name, limit, load).await
    }

    fn file_name(&self) -> String {
        format!("data-{}", self.file_bytes)
    }

    async fn kept_or_new_file(&self) -> Result<DataFile<'a, V>> {
        match self.client.open(&self.directory, self.file_name(), true).await {
            Err(Error::Status(Status::NoEnt)) => Ok(self.fill("the first write of the file", true).await?.0),
            found => Ok(DataFile::new(self.client, self.content, found?, self.file_bytes)),
        }
    }

    async fn fill(&self, name: &str, in_order: bool) -> Result<(DataFile<'a, V>, Measurement)> {
        // It gets its name when it is whole, so a later run never takes half a file for a kept one.
        let partial = unique_name("partial");
        let handle = self.client.create(&self.directory, &partial).await?;
        let file = DataFile::new(self.client, self.content, handle, self.file_bytes);
        let limit = Limit::Operations(self.file_bytes / if in_order { NOISE_BYTES } else { BLOCK_BYTES } as u64);
        let load = async |meter: &Meter| match in_order {
            true => file.write_in_order(meter, LARGE_DEPTH).await,
            false => file.write_shuffled(meter, SMALL_DEPTH).await,
        };
        let measured = self.timed(name, limit, load).await;
        if measured.is_err() {
            // The first failure is the one to report.
            let _ = self.client.close(&file.handle).await;
        }
        let measurement = measured?;
        self.client.rename(&self.directory, &partial, &self.directory, self.file_name()).await?;
        Ok((file, measurement))
    }

    async fn directories(&self, count: u64) -> Result<Vec<V::Handle>> {
        let parent = self.client.mkdir(&self.directory, unique_name("files")).await?;
        let mut directories = Vec::new();
        for number in 0..count {
            ensure!(!self.engine.interrupted.get(), "interrupted");
            directories.push(self.client.mkdir(&parent, number.to_string()).await?);
        }
        Ok(directories)
    }

    fn small_content(&self, number: u64) -> Bytes {
        self.content.make(Position { file: number + 1, offset: 0 }, [1; SMALL_FILE_BLOCKS].into_iter())
    }

    fn check_small(&self, number: u64, data: Bytes) -> Result<()> {
        self.content.check(Position { file: number + 1, offset: 0 }, [Some(1); SMALL_FILE_BLOCKS].into_iter(), &data)
    }

    /// Counted in NFSv3's operations, 11.5 to a file: a CLOSE only takes time. A limit on operations limits the files.
    async fn small_files(&self, name: &str) -> Result<Measurement> {
        const BYTES: usize = SMALL_FILE_BYTES;
        let (client, directories) = (self.client, self.directories(SMALL_FILE_WORKERS as u64).await?);
        let worker = async |meter: &Meter, directory: &V::Handle| {
            for remove in [false, true].into_iter().cycle() {
                let Some(number) = meter.admit() else { break };
                let name = numbered_name(number);
                let file = meter.time(Work::Metadata, client.create(directory, &name)).await?;
                let data = self.small_content(number);
                meter.time(Work::Write(BYTES), client.write(&file, 0, data, Stability::FileSync)).await?;
                for _ in 0..SMALL_FILE_LOOKUPS {
                    meter.time(Work::Metadata, client.lookup(directory, &name)).await?;
                }
                self.check_small(number, meter.time(Work::Read(BYTES), client.read(&file, 0, BYTES as u32)).await?)?;
                client.close(&file).await?;
                if remove {
                    meter.time(Work::Metadata, client.remove(directory, &name)).await?;
                }
            }
            Ok(())
        };
        let load = async |meter: &Meter| {
            meter.workers(SMALL_FILE_WORKERS, async |number| worker(meter, &directories[number]).await).await
        };
        self.timed(name, self.limit, load).await
    }

    /// Each worker has files of its own, so no two have one open.
    async fn open_read_close(&self, name: &str) -> Result<Measurement> {
        let (client, directories) = (self.client, self.directories(SMALL_FILE_WORKERS as u64).await?);
        let numbers = |worker: usize| worker as u64 * FILES_PER_READER..(worker as u64 + 1) * FILES_PER_READER;
        let prepare = async |worker: usize| {
            for number in numbers(worker) {
                let file = client.create(&directories[worker], numbered_name(number)).await?;
                client.write(&file, 0, self.small_content(number), Stability::FileSync).await?;
                client.close(&file).await?;
            }
            Ok::<_, Error>(())
        };
        join_all((0..SMALL_FILE_WORKERS).map(&prepare)).await.into_iter().collect::<Result<(), _>>()?;
        let read = async |directory: &V::Handle, number| {
            let file = client.open(directory, numbered_name(number), false).await?;
            self.check_small(number, client.read(&file, 0, SMALL_FILE_BYTES as u32).await?)?;
            anyhow::Ok(client.close(&file).await?)
        };
        let worker = async |meter: &Meter, worker: usize| {
            for number in numbers(worker).cycle().take_while(|_| meter.admit().is_some()) {
                meter.time(Work::Read(SMALL_FILE_BYTES), read(&directories[worker], number)).await?;
            }
            Ok(())
        };
        let load =
            async |meter: &Meter| meter.workers(SMALL_FILE_WORKERS, async |number| worker(meter, number).await).await;
        self.timed(name, self.limit, load).await
    }

    async fn many_files(&self) -> Result<Vec<Measurement>> {
        let (client, files) = (self.client, self.files);
        let (in_large, added) = (files / 10, files / 100);
        let directories = self.directories(1 + (files - in_large).div_ceil(FILES_PER_SMALL_DIRECTORY)).await?;
        let directory_of = |number: u64| match (in_large..files).contains(&number) {
            true => &directories[1 + ((number - in_large) / FILES_PER_SMALL_DIRECTORY) as usize],
            false => &directories[0],
        };
        let create_from = async |meter: &Meter, first: u64| {
            let create =
                async |number| client.close(&client.create(directory_of(number), numbered_name(number)).await?).await;
            meter.repeat(SMALL_DEPTH, async |index| Ok(meter.time(Work::Metadata, create(first + index)).await?)).await
        };
        let look_up = async |meter: &Meter| {
            let number = rand::random_range(0..files);
            meter.time(Work::Metadata, client.lookup(directory_of(number), numbered_name(number))).await?;
            Ok(())
        };
        let list = async |meter: &Meter| {
            let (mut cursor, mut listed) = (Cursor::default(), 0);
            while meter.admit().is_some() {
                let page = client.list_more(&directories[0], &mut cursor);
                listed += meter.time_batch(page, |page| page.as_ref().map_or(0, Vec::len)).await?.len() as u64;
                if cursor.ended {
                    ensure!(listed == in_large + added, "a directory of {} files listed {listed}", in_large + added);
                    (cursor, listed) = (Cursor::default(), 0);
                }
            }
            Ok(())
        };
        let look_ups = async |meter: &Meter| meter.repeat(SMALL_DEPTH, async |_| look_up(meter).await).await;
        Ok(vec![
            self.timed("populate", Limit::Operations(files), async |meter| create_from(meter, 0).await).await?,
            self.timed("lookup", self.limit, look_ups).await?,
            self.timed("create", Limit::Operations(added), async |meter| create_from(meter, files).await).await?,
            self.timed("list", self.limit, list).await?,
        ])
    }
}

fn numbered_name(number: u64) -> String {
    format!("file-{number}")
}

pub fn unique_name(prefix: &str) -> String {
    format!("{prefix}-{:08x}", rand::random::<u32>())
}
