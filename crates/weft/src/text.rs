//! What the commands print for people. Each indented line is a command that can be pasted as it stands.

use std::env;
use std::net::SocketAddr;
use std::path::{self, Path};

use bytesize::ByteSize;
use comfy_table::{Table, presets};
use weft_api::Status;
use weft_node::{Invitation, NfsMount, Placement, Service, ShareInfo};

use crate::address;
use crate::arguments::default_data;
use crate::distribution_text;
use crate::pool_text::{affected, disks, nodes};
use crate::volume_text;

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Volumes are named only if there are any.
pub fn stores(shares: usize, volumes: usize) -> String {
    let shares = count(shares, "share");
    if volumes == 0 { shares } else { format!("{shares} and {}", count(volumes, "volume")) }
}

/// The start of `weft serve`'s output.
pub fn ready(status: &Status) -> String {
    let shares = &status.node.shares;
    let served = || shares.iter().filter(|share| share.problem.is_none());
    let first = served().find(|share| share.name.to_string() == "default").or_else(|| served().next());
    let data = &status.node.data_directory;
    let opening = match first {
        Some(share) => format!("Weft is ready. {}", mounting(share, data)),
        None if shares.is_empty() => format!("Weft is ready. To make a share:\n    {} share create NAME", weft(data)),
        None => "Weft is ready, but cannot serve any share yet: see the warnings below.".into(),
    };
    paragraphs([opening, summary(status), warnings(status)])
}

pub fn status(status: &Status) -> String {
    let node = &status.node;
    let condition =
        if node.healthy { "is healthy".into() } else { format!("has {}", count(node.warnings.len(), "warning")) };
    let (cores, memory) = (count(node.cores, "core"), size(node.memory_bytes));
    let about = format!("Weft {}, pid {}, {cores}, {memory} of memory", node.version, node.pid);
    let (opening, parts) = match node.nodes.iter().find(|it| it.is_local && it.address.is_some()) {
        Some(local) => {
            (format!("The cluster {condition}, as node {} sees it ({about}).", local.name), nodes(&node.nodes))
        }
        None => (format!("The node {condition} ({about})."), disks(&node.disks, false)),
    };
    let (addresses, shares) = (address::in_words(&node.addresses), shares(&node.shares));
    let volumes = if node.volumes.is_empty() { String::new() } else { volume_text::volumes(&node.volumes) };
    paragraphs([opening, warnings(status), affected(node), summary(status), parts, addresses, shares, volumes])
}

pub fn shares(shares: &[ShareInfo]) -> String {
    if shares.is_empty() {
        return "There are no shares. Make one with weft share create NAME.".into();
    }
    let rows = shares.iter().map(|share| {
        let state = if share.problem.is_none() { "served" } else { "not served" };
        let (used, quota) =
            (share.used_bytes.map_or("-".into(), size), share.settings.quota_bytes.map_or("none".into(), size));
        let (owner, copies) = (owner(&share.placement), share.placement.copies_now.to_string());
        [share.name.to_string(), state.into(), owner, used, quota, copies, clients(share)]
    });
    table(Some(["SHARE", "STATE", "OWNER", "USED", "QUOTA", "COPIES", "CLIENTS"]), rows)
}

pub fn share(share: &ShareInfo, data: &Path) -> String {
    let settings = &share.settings;
    let state = match (&share.problem, share.used_bytes.zip(share.free_bytes)) {
        (None, Some((used, free))) => format!("served; {} used, {} free", size(used), size(free)),
        (problem, _) => format!("not served: {}", problem.as_deref().unwrap_or_default()),
    };
    let anonymous = format!("user {} and group {}", settings.anonymous_uid, settings.anonymous_gid);
    let squashed = match (settings.squash_all, settings.root_squash) {
        (true, _) => ("Their users", format!("all act as {anonymous} (unless --no-squash-all)")),
        (false, true) => ("Their root", format!("acts as {anonymous} (unless --no-root-squash)")),
        (false, false) => ("Their root", "acts as root".into()),
    };
    let ports = if settings.reserved_port { "below 1024 (unless --any-port)" } else { "any" };
    let fields = fields([
        ("Share", format!("{}{}", share.name, if settings.distributed { " (distributed)" } else { "" })),
        ("State", state),
        ("Owner", owner(&share.placement)),
        ("Quota", settings.quota_bytes.map_or("none".into(), size)),
        ("Copies", copies(&share.placement)),
        ("Clients", clients(share)),
        squashed,
        ("Their ports", ports.into()),
    ]);
    let distribution = share.distribution.as_ref().map(distribution_text::in_words).unwrap_or_default();
    paragraphs([fields, distribution, mounting(share, data)])
}

pub fn copies(placement: &Placement) -> String {
    match (placement.copies_now, placement.copies.map(usize::from)) {
        (1, None) => "1, and 2 once there is a disk on another device or node".into(),
        (now, Some(asked)) if now < asked => {
            format!("{now}, and {asked} once there are disks on {asked} devices or nodes")
        }
        (now, _) => now.to_string(),
    }
}

pub fn owner(placement: &Placement) -> String {
    let owner = placement.owner.as_deref().unwrap_or("-");
    match &placement.home {
        None => owner.into(),
        Some(home) if home == owner => format!("{owner} (tied to it)"),
        Some(home) => format!("{owner} (until {home} can take it)"),
    }
}

fn summary(Status { node, api, api_fingerprint }: &Status) -> String {
    let mut places = count(node.disks.len(), "disk");
    if node.peers.is_some() {
        places += &format!(" in {}", count(node.nodes.len(), "node"));
    }
    let floating = node.addresses.iter().filter(|it| it.node.is_some()).map(|it| it.address);
    let also_floating = |own: &Service| {
        service(&Service { addresses: floating.clone().chain(own.addresses.clone()).collect(), ..own.clone() })
    };
    fields([
        ("Directory", printable(&node.data_directory.to_string_lossy())),
        ("Data", node.protection.clone()),
        ("Healing", node.healing.join("\n")),
        ("Space", format!("{} of {} used, on {places}", size(node.used_bytes), size(node.total_bytes))),
        ("NFS", also_floating(&node.nfs)),
        ("Portmapper", service(&node.portmap)),
        ("NBD", also_floating(&node.nbd)),
        ("iSCSI", also_floating(&node.iscsi)),
        ("Peers", node.peers.as_ref().map(service).unwrap_or_default()),
        ("Admin API", service(api)),
        ("Its TLS", api_fingerprint.as_ref().map(|it| format!("SHA-256 fingerprint {it}")).unwrap_or_default()),
    ])
}

fn service(Service { port, addresses, note }: &Service) -> String {
    let Some(port) = *port else { return format!("off: {}", note.as_deref().unwrap_or_default()) };
    let addresses = addresses.iter().map(|&address| SocketAddr::new(address, port).to_string());
    addresses.chain(note.clone()).collect::<Vec<_>>().join(", ")
}

fn warnings(status: &Status) -> String {
    status.node.warnings.iter().map(|warning| format!("Warning: {warning}")).collect::<Vec<_>>().join("\n")
}

fn clients(share: &ShareInfo) -> String {
    let [writers, readers] = [&share.settings.allow, &share.settings.read_only]
        .map(|networks| networks.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "));
    let writers = if writers.is_empty() { "loopback".into() } else { writers };
    if readers.is_empty() { writers } else { format!("{writers}; read-only: {readers}") }
}

pub fn mounting(share: &ShareInfo, data: &Path) -> String {
    let name = &share.name;
    let is_root = rustix::process::geteuid().is_root();
    let has_sudo = env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|path| path.join("sudo").is_file());
    let (sudo, as_root) = match (is_root, has_sudo) {
        (true, _) => ("", ""),
        (false, true) => ("sudo ", ""),
        (false, false) => ("", ", as root"),
    };
    let command = |NfsMount { source, options }: &NfsMount| {
        let (source, target) = (quoted(source), format!("/mnt/weft/{name}"));
        format!("    {sudo}mkdir -p {target} && {sudo}mount -t nfs -o {options} {source} {target}")
    };
    let mut text = format!("To mount the share {name}{as_root}:\n{}", command(&share.nfs.mount));
    if !["/sbin", "/usr/sbin", "/usr/bin"].iter().any(|path| Path::new(path).join("mount.nfs").exists()) {
        text += "\nThat needs the NFS client, from the package nfs-common or nfs-utils.";
    }
    if let Some(Invitation { allow, mount }) = &share.nfs.invitation {
        let admit = format!("    {} share set {name} --allow loopback --allow {allow}", weft(data));
        text += &format!("\nThe share admits only loopback. To let your network in:\n{admit}");
        if *mount != share.nfs.mount {
            text += &format!("\nand then, on other machines:\n{}", command(mount));
        }
    } else if share.nfs.is_unreachable {
        text +=
            "\nThe node listens only on loopback, which the share does not admit. Restart it with --listen 0.0.0.0.";
    }
    text
}

/// As it was called, since it may not be on the path.
pub fn program() -> String {
    quoted_path(env::args_os().next().unwrap_or("weft".into()).as_ref())
}

/// The command that reaches this node.
pub fn weft(data: &Path) -> String {
    let data = path::absolute(data).unwrap_or_else(|_| data.to_owned());
    let is_default = env::var_os("WEFT_DATA").is_none() && default_data().is_some_and(|default| default == data);
    if is_default { program() } else { format!("{} --data {}", program(), quoted_path(&data)) }
}

pub fn quoted_path(path: &Path) -> String {
    quoted(&printable(&path.to_string_lossy()))
}

pub fn quoted(word: &str) -> String {
    shlex::try_quote(word).expect("no path or address holds a zero byte").into()
}

/// Keeps a path from steering the terminal.
pub fn printable(path: &str) -> String {
    if path.contains(char::is_control) { path.escape_debug().to_string() } else { path.into() }
}

pub fn paragraphs<const N: usize>(paragraphs: [String; N]) -> String {
    paragraphs.into_iter().filter(|paragraph| !paragraph.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// Leaves out those that are empty.
pub fn fields<const N: usize>(fields: [(&str, String); N]) -> String {
    table(
        None,
        fields.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| [format!("{name}:"), value]),
    )
}

pub fn table<const N: usize>(header: Option<[&str; N]>, rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}
