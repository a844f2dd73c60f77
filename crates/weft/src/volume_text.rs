//! Volumes in words. Each indented line is a command that can be pasted as it stands.

use std::path::Path;

use weft_node::VolumeInfo;
use weft_vhost::Recipe;

use crate::text::{copies, fields, owner, paragraphs, printable, quoted, size, table, weft};

pub fn exact(bytes: u64) -> String {
    format!("{} ({bytes} bytes)", size(bytes))
}

pub fn volumes(volumes: &[VolumeInfo]) -> String {
    if volumes.is_empty() {
        return "There are no volumes. Make one with weft volume create NAME SIZE.".into();
    }
    let rows = volumes.iter().map(|volume| {
        [
            volume.name.to_string(),
            if volume.problem.is_none() { "served" } else { "not served" }.into(),
            owner(&volume.placement),
            size(volume.size_bytes),
            volume.stored_bytes.map_or("-".into(), size),
            volume.placement.copies_now.to_string(),
            volume.clients.len().to_string(),
            admitted(volume),
        ]
    });
    table(Some(["VOLUME", "STATE", "OWNER", "SIZE", "STORED", "COPIES", "CLIENTS", "ADMITS"]), rows)
}

pub fn volume(volume: &VolumeInfo, data: &Path) -> String {
    let state = match (&volume.problem, volume.stored_bytes.zip(volume.free_bytes)) {
        (None, Some((stored, free))) => format!("served; {} stored, {} free in the pool", size(stored), size(free)),
        (problem, _) => format!("not served: {}", problem.as_deref().unwrap_or_default()),
    };
    let limits = [
        volume.max_iops.map(|operations| format!("{operations} reads and writes a second")),
        volume.max_bytes_per_second.map(|bytes| format!("{} a second", size(bytes.get()))),
    ];
    let fields = fields([
        ("Volume", volume.name.to_string()),
        ("State", state),
        ("Size", exact(volume.size_bytes)),
        ("Owner", owner(&volume.placement)),
        ("Local reads", volume.local_read_share.map(|share| format!("{:.0}%", 100.0 * share)).unwrap_or_default()),
        ("Copies", copies(&volume.placement)),
        ("Limits", list(limits.iter().flatten(), ", ", "none")),
        ("Admits", admitted(volume)),
        ("CHAP user", volume.chap_user.clone().unwrap_or_default()),
        ("Clients", list(&volume.clients, "\n", "none")),
    ]);
    paragraphs([fields, vhost(volume), nbd(volume), iscsi(volume), obstacles(volume, data)])
}

fn list(items: impl IntoIterator<Item: ToString>, separator: &str, otherwise: &str) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    if items.is_empty() { otherwise.into() } else { items.join(separator) }
}

fn admitted(volume: &VolumeInfo) -> String {
    list(&volume.allow, ", ", "only Unix sockets")
}

fn vhost(volume: &VolumeInfo) -> String {
    let Recipe { qemu_memory, qemu_disk, qemu_note, libvirt_memory, libvirt_disk } =
        Recipe::new(&volume.name.to_string(), &printable(&volume.access.vhost_socket.to_string_lossy()));
    format!(
        "For a virtual machine on this node, give QEMU shared memory of any size, and the disk:\n    {qemu_memory}\n    \
         {qemu_disk}\n{qemu_note}\nOr give libvirt the same, in <domain> and in <devices>:\n    \
         {libvirt_memory}\n    {}",
        libvirt_disk.replace('\n', "\n    ")
    )
}

fn nbd(volume: &VolumeInfo) -> String {
    let uri = quoted(&volume.access.nbd_uri);
    format!(
        "To look at it over NBD, or to attach it as root:\n    nbdinfo {uri}\n    qemu-nbd -f raw -c /dev/nbd0 {uri}"
    )
}

fn iscsi(volume: &VolumeInfo) -> String {
    let Some(url) = &volume.access.iscsi_url else { return String::new() };
    let mut parts = url.split('/').skip(2).map(quoted);
    let (portal, target) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let node = format!("    iscsiadm -m node -T {target} -p {portal}");
    let mut lines = vec![format!("To attach {url} with Linux's initiator, as root:"), format!("{node} -o new")];
    if let Some(user) = &volume.chap_user {
        let settings = [("authmethod", "CHAP".into()), ("username", quoted(user)), ("password", "\"$SECRET\"".into())];
        lines.extend(settings.map(|(name, value)| format!("{node} -o update -n node.session.auth.{name} -v {value}")));
    }
    lines.push(format!("{node} --login"));
    lines.join("\n")
}

fn obstacles(volume: &VolumeInfo, data: &Path) -> String {
    if !volume.allow.is_empty() {
        return list(volume.access.obstacles.iter().map(|obstacle| format!("Note: {obstacle}.")), "\n", "");
    }
    let (whom, network) = match volume.access.invitation {
        Some(network) => ("your network", format!(" --allow {network}")),
        None => ("this machine", String::new()),
    };
    format!(
        "Only the user who runs the node can open these sockets. To open iSCSI and NBD over TCP to {whom}:\n    \
         {} volume set {} --allow loopback{network}",
        weft(data),
        volume.name
    )
}
