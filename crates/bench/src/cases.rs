//! The profiles over NFS: what each one prepares, and what it times.

use std::cell::Cell;
use std::ops::Deref;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::join_all;

use crate::content::{BLOCK_BYTES, Content, Position};
use crate::engine::{Engine, Limit, Meter, Work};
use crate::file::{DataFile, Store};
use crate::nfs::{Client, Cursor, Error, Stability, Status, Verifier, Version};
use crate::profile::{Profile, SMALL_DEPTH};
use crate::report::Measurement;

const SMALL_FILE_WORKERS: usize = 32;
const SMALL_FILE_BLOCKS: usize = 2;
const SMALL_FILE_BYTES: usize = SMALL_FILE_BLOCKS * BLOCK_BYTES;
/// That each worker of open-read-close goes through.
const FILES_PER_READER: u64 = 32;
const SMALL_FILE_LOOKUPS: usize = 8;
const FILES_PER_SMALL_DIRECTORY: u64 = 1000;

struct OpenFile<'a, V: Version> {
    client: &'a Client<V>,
    handle: V::Handle,
    /// Of the unstable writes since the last COMMIT.
    verifier: Cell<Option<Verifier>>,
}

type File<'a, V> = DataFile<'a, OpenFile<'a, V>>;

const LOST: &str = "the server's write verifier changed: it restarted, and may have lost unstable writes";

impl<V: Version> Store for OpenFile<'_, V> {
    async fn read(&self, offset: u64, bytes: usize) -> Result<impl Deref<Target = [u8]>> {
        Ok(self.client.read(&self.handle, offset, bytes as u32).await?)
    }

    async fn write(&self, offset: u64, data: Bytes, is_stable: bool) -> Result<()> {
        let stability = if is_stable { Stability::FileSync } else { Stability::Unstable };
        let new = self.client.write(&self.handle, offset, data, stability).await?;
        ensure!(is_stable || self.verifier.replace(Some(new)).is_none_or(|old| old == new), LOST);
        Ok(())
    }

    async fn commit(&self) -> Result<()> {
        let new = self.client.commit(&self.handle).await?;
        ensure!(self.verifier.take().is_none_or(|old| old == new), LOST);
        Ok(())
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
                let name = profile.name();
                let measured = self.run_one(profile, &name, &mut file).await;
                results.extend(measured.with_context(|| format!("{name} did not finish"))?);
            }
            Ok(results)
        };
        let results: Result<_> = run.await;
        let Some(file) = file else { return results };
        let closed = self.client.close(&file.store.handle).await;
        results.and_then(|results| Ok(closed.map(|()| results)?))
    }

    async fn run_one(&self, profile: Profile, name: &str, file: &mut Option<File<'a, V>>) -> Result<Vec<Measurement>> {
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
        if profile != Profile::Getattr {
            return Ok(vec![file.time(self.engine, profile, self.limit).await?]);
        }
        let getattr = async |meter: &Meter| {
            let size = meter.time(Work::Metadata, self.client.version.size(&file.store.handle)).await?;
            ensure!(size == self.file_bytes, "the server gave the file's size as {size}");
            Ok(())
        };
        let load = async |meter: &Meter| meter.repeat(SMALL_DEPTH, async |_| getattr(meter).await).await;
        Ok(vec![self.engine.time(name, self.limit, load).await?])
    }

    fn data_file(&self, handle: V::Handle) -> File<'a, V> {
        DataFile::new(
            OpenFile { client: self.client, handle, verifier: Cell::new(None) },
            self.content,
            self.file_bytes,
        )
    }

    fn file_name(&self) -> String {
        format!("data-{}", self.file_bytes)
    }

    async fn kept_or_new_file(&self) -> Result<File<'a, V>> {
        match self.client.open(&self.directory, self.file_name(), true).await {
            Err(Error::Status(Status::NoEnt)) => Ok(self.fill("the first write of the file", true).await?.0),
            found => Ok(self.data_file(found?)),
        }
    }

    async fn fill(&self, name: &str, in_order: bool) -> Result<(File<'a, V>, Measurement)> {
        // It gets its name when it is whole, so a later run never takes half a file for a kept one.
        let partial = unique_name("partial");
        let file = self.data_file(self.client.create(&self.directory, &partial).await?);
        let measured = file.fill(self.engine, name, in_order).await;
        if measured.is_err() {
            // The first failure is the one to report.
            let _ = self.client.close(&file.store.handle).await;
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
        self.engine.time(name, self.limit, load).await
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
        self.engine.time(name, self.limit, load).await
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
            self.engine.time("populate", Limit::Operations(files), async |meter| create_from(meter, 0).await).await?,
            self.engine.time("lookup", self.limit, look_ups).await?,
            self.engine.time("create", Limit::Operations(added), async |meter| create_from(meter, files).await).await?,
            self.engine.time("list", self.limit, list).await?,
        ])
    }
}

fn numbered_name(number: u64) -> String {
    format!("file-{number}")
}

pub fn unique_name(prefix: &str) -> String {
    format!("{prefix}-{:08x}", rand::random::<u32>())
}
