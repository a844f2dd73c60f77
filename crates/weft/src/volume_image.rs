//! `weft volume import` and `export`: qemu-img copies between an image and the node's NBD socket.
//!
//! qemu-img gets the image as an open file and is told its format, so no name or content makes it open anything else.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, ValueEnum};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use weft_api::Client;
use weft_node::{StoreName, VolumeChange, VolumeInfo};

use crate::terminal::{Progress, note};
use crate::volume_arguments::VolumeSettings;
use crate::{print, volume_text};

/// qemu-img's standard input.
const IMAGE_PATH: &str = "/proc/self/fd/0";
/// The status of `qemu-img check` for an image that only wastes some space.
const ONLY_LEAKS: i32 = 3;
/// For the node to see that a connection has ended.
const PARTING_PATIENCE: Duration = Duration::from_secs(1);
const PARTING_POLL: Duration = Duration::from_millis(20);
/// How files begin that would become a volume of nonsense if they were taken as raw.
const OTHER_KINDS: [(&[u8], &str); 12] = [
    (b"KDMV", "a VMDK image"),
    (b"# Disk DescriptorFile", "a VMDK image"),
    (b"vhdxfile", "a VHDX image"),
    (b"conectix", "a VHD image"),
    (b"<<< ", "a VDI image"),
    (b"QED\0", "a QED image"),
    (b"\x1f\x8b\x08", "compressed with gzip"),
    (b"\xfd7zXZ\0", "compressed with xz"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"BZh", "compressed with bzip2"),
    (b"\x04\x22\x4d\x18", "compressed with lz4"),
    (b"PK\x03\x04", "a zip archive"),
];
const QCOW_MAGIC: &[u8] = b"QFI\xfb";
/// A qcow2 header's 64-bit words, as far as those that matter here.
const QCOW_WORDS: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ImageFormat {
    Raw,
    Qcow2,
}

#[derive(Args)]
pub struct Import {
    /// For the new volume
    name: StoreName,
    /// A raw or qcow2 image, or a block device
    file: PathBuf,
    /// Give raw for a disk that others have written, so that its content is not taken for a header [default: by content]
    #[arg(long = "format", value_name = "FORMAT")]
    image_format: Option<ImageFormat>,
    #[command(flatten)]
    settings: VolumeSettings,
}

#[derive(Args)]
pub struct Export {
    name: StoreName,
    /// It appears only when it is complete
    file: PathBuf,
    /// [default: qcow2 if the file's name ends so, and otherwise raw]
    #[arg(long)]
    format: Option<ImageFormat>,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
    /// Permit the volume to have clients. If they write, the image is a mixture of old and new, and may be unusable
    #[arg(long)]
    in_use: bool,
}

pub async fn import(client: &Client, data: &Path, Import { name, file, image_format, settings }: Import) -> Result<()> {
    let (image, format, size_bytes) =
        inspect(&file, image_format).with_context(|| format!("cannot import {file:?}"))?;
    let (wanted, mut progress) = (settings.change()?, Progress::of_bytes()?);
    // Nobody is let in, and nothing slows the copy, until it is complete.
    let (allow, max_iops, max_bytes_per_second) = Default::default();
    let closed = VolumeChange { size_bytes: Some(size_bytes), allow, max_iops, max_bytes_per_second, ..wanted.clone() };
    let volume = client.create_volume(&name, &closed).await?;
    let fill = async {
        let mut source = json!({ "driver": format.name(), "file": { "filename": IMAGE_PATH } });
        if format == ImageFormat::Qcow2 {
            source["backing"] = json!(null);
            // What a download that broke off lacks would be copied as zeros.
            let check = ["check", "-q", &format!("json:{source}")];
            let checked = qemu_img(&check, (&image, &file), size_bytes, &mut progress, async || Ok(())).await;
            checked.context("cannot check that the image is whole")?;
        }
        let copy = ["convert", "-p", "-n", "--target-is-zero", "-W", &format!("json:{source}"), &nbd_image(&volume)];
        qemu_img(&copy, (&image, &file), size_bytes, &mut progress, async || Ok(())).await?;
        anyhow::Ok(client.set_volume(&name, &wanted).await?)
    };
    let filled = fill.await;
    let parted = without_clients(client, &name).await;
    drop(progress);
    match filled {
        Ok(volume) => settings.format.print(&parted.unwrap_or(volume), |volume| volume_text::volume(volume, data)),
        Err(error) => Err(error.context(match client.delete_volume(&name).await {
            Ok(()) => format!("{file:?} was not imported"),
            Err(why) => {
                format!("{name} holds only a part of {file:?}; run weft volume delete {name}, which failed ({why})")
            }
        })),
    }
}

pub async fn export(client: &Client, Export { name, file, format, overwrite, in_use }: Export) -> Result<()> {
    let format = format.map_or_else(|| ImageFormat::by_name(&file), Ok)?;
    if let Ok(existing) = file.symlink_metadata() {
        ensure!(existing.is_file(), "{file:?} exists, and is not a plain file");
        ensure!(overwrite, "{file:?} exists; to replace it, add --overwrite");
    }
    let volume = without_clients(client, &name).await?;
    let is_shared = |volume: &VolumeInfo, own: usize| {
        let is_shared = volume.clients.iter().map(|client| client.connections).sum::<usize>() > own;
        let clients = Vec::from_iter(volume.clients.iter().map(ToString::to_string)).join(", ");
        ensure!(
            in_use || !is_shared,
            "{name} was not exported, as it is in use: {clients}; disconnect, or add --in-use"
        );
        Ok(is_shared)
    };
    if let Some(problem) = &volume.problem {
        bail!("{name} is not served: {problem}");
    } else if is_shared(&volume, 0)? {
        note(&format!("{name} is in use. If it is written meanwhile, the image will be a mixture of old and new."));
    }
    let mut progress = Progress::of_bytes()?;
    let directory = file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let cannot_write = || format!("cannot write {file:?}");
    let partial = tempfile::Builder::new().prefix(".weft-export-").tempfile_in(directory).with_context(cannot_write)?;
    let copy = ["convert", "-p", "-O", format.name(), &nbd_image(&volume), IMAGE_PATH];
    let watch = async || is_shared(&client.volume(&name).await?, 1).map(drop);
    qemu_img(&copy, (partial.as_file(), &file), volume.size_bytes, &mut progress, watch).await?;
    is_shared(&if in_use { volume } else { without_clients(client, &name).await? }, 0)?;
    drop(progress);
    let keep = || {
        partial.as_file().sync_all()?;
        if overwrite { partial.persist(&file) } else { partial.persist_noclobber(&file) }?;
        File::open(directory)?.sync_all()
    };
    keep().with_context(cannot_write)?;
    print(&format!("Exported {name} to {file:?} as {}.", format.name()))
}

impl ImageFormat {
    fn name(self) -> &'static str {
        if self == Self::Raw { "raw" } else { "qcow2" }
    }

    fn by_name(file: &Path) -> Result<Self> {
        match file.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            "qcow2" | "qcow" => Ok(Self::Qcow2),
            "vmdk" | "vhd" | "vhdx" | "vdi" | "qed" => {
                bail!("an image is written as raw or qcow2; say which with --format")
            }
            _ => Ok(Self::Raw),
        }
    }
}

/// The open image, its format, and the size of the disk in it.
fn inspect(path: &Path, format: Option<ImageFormat>) -> Result<(File, ImageFormat, u64)> {
    let kind = path.metadata()?.file_type();
    ensure!(kind.is_file() || kind.is_block_device(), "it is neither a file nor a block device");
    let (mut file, mut head) = (File::open(path)?, Vec::new());
    file.by_ref().take(8 * QCOW_WORDS as u64).read_to_end(&mut head)?;
    ensure!(!head.is_empty(), "it is empty");
    if let (None, Some((_, kind))) = (format, OTHER_KINDS.iter().find(|(magic, _)| head.starts_with(magic))) {
        bail!("it is {kind}; make a raw or qcow2 image of it first, or add --format raw to take its bytes as they are");
    }
    if format.map_or(!head.starts_with(QCOW_MAGIC), |format| format == ImageFormat::Raw) {
        let size_bytes = file.seek(SeekFrom::End(0))?;
        return Ok((file, ImageFormat::Raw, size_bytes));
    }
    let words = Vec::from_iter(head.as_chunks().0.iter().map(|&word| u64::from_be_bytes(word)));
    let (true, &[start, backing_at, _, size_bytes, _, _, _, _, _, features]) =
        (head.starts_with(QCOW_MAGIC), &words[..])
    else {
        bail!("it is not a qcow2 image");
    };
    // Version 2 has no features. The third incompatible one is a separate data file.
    let has_data_file = start as u32 > 2 && features & 1 << 2 != 0;
    ensure!(
        backing_at == 0 && !has_data_file,
        "it names a backing file or a data file, which could be any file on this machine; \
         if you trust it, make one image of both with qemu-img convert first"
    );
    Ok((file, ImageFormat::Qcow2, size_bytes))
}

fn nbd_image(volume: &VolumeInfo) -> String {
    let server = json!({ "type": "unix", "path": volume.access.nbd_socket.to_string_lossy() });
    format!("json:{}", json!({ "driver": "raw", "file": { "driver": "nbd", "server": server, "export": volume.name } }))
}

/// The volume as soon as it has no clients, or with those that stay.
async fn without_clients(client: &Client, name: &StoreName) -> Result<VolumeInfo> {
    let start = Instant::now();
    loop {
        let volume = client.volume(name).await?;
        if volume.clients.is_empty() || start.elapsed() > PARTING_PATIENCE {
            return Ok(volume);
        }
        tokio::time::sleep(PARTING_POLL).await;
    }
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Runs it until it ends, the user interrupts it, or `watch` fails.
async fn qemu_img(
    arguments: &[&str],
    (image, shown): (&File, &Path),
    size_bytes: u64,
    progress: &mut Progress,
    watch: impl AsyncFn() -> Result<()>,
) -> Result<()> {
    let mut command = Command::new("qemu-img");
    command.args(arguments).stdin(image.try_clone()?).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut running = Running(command.spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound => anyhow!("qemu-img is needed; install the package qemu-utils or qemu-img"),
        _ => anyhow!("cannot run qemu-img: {error}"),
    })?);
    // A closed terminal now ends only qemu-img, and not even that under nohup. So there is time to tidy up.
    let _hangup = signal(SignalKind::hangup())?;
    let (output, errors) = running.0.stdout.take().zip(running.0.stderr.take()).expect("both are piped");
    let (report, reports) = mpsc::channel();
    let complaint =
        std::thread::spawn(|| BufReader::new(errors).lines().map_while(Result::ok).reduce(|first, _| first));
    std::thread::spawn(move || {
        let lines = BufReader::new(output).split(b'\r').map_while(Result::ok);
        lines.filter_map(|line| percentage(&line)).try_for_each(|done| report.send(done))
    });
    let mut done = 0.0;
    let status = loop {
        progress.show((size_bytes as f64 * (1.0 - done / 100.0)) as u64, "interrupted").await?;
        done = reports.try_iter().last().unwrap_or(done);
        match running.0.try_wait()? {
            Some(status) => break status,
            None => watch().await?,
        }
    };
    let complaint = complaint.join().expect("it only reads").unwrap_or_else(|| format!("qemu-img ended with {status}"));
    let complaint = complaint.replace(IMAGE_PATH, &shown.to_string_lossy());
    ensure!(status.success() || status.code() == Some(ONLY_LEAKS), "{complaint}");
    Ok(())
}

/// From a line like `    (12.34/100%)`.
fn percentage(line: &[u8]) -> Option<f64> {
    str::from_utf8(line).ok()?.trim().strip_prefix('(')?.strip_suffix("/100%)")?.parse().ok()
}
