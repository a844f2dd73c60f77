//! The settings with which QEMU and libvirt use a volume, ready to paste.

/// Enough for most guests. Both ends of a migration must have the same number, so it does not follow the node.
const QUEUES: u16 = 4;
const RECONNECT_SECONDS: u32 = 1;
/// An example, which QEMU needs twice.
const MEMORY: &str = "4G";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recipe {
    /// QEMU's arguments for the guest's memory, once for all its disks.
    pub qemu_memory: String,
    /// QEMU's arguments for this disk, quoted for a shell.
    pub qemu_disk: String,
    /// A sentence on what newer versions need instead. No one form suits all that are in use.
    pub qemu_note: String,
    /// The element for libvirt's `<domain>`.
    pub libvirt_memory: String,
    /// The element for libvirt's `<devices>`, on several lines.
    pub libvirt_disk: String,
}

impl Recipe {
    pub fn new(volume: &str, socket: &str) -> Self {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
        let id = format!("weft-{}", volume.replace(|letter| !is_plain(letter), "_"));
        let chardev = format!("socket,id={id},path={},reconnect={RECONNECT_SECONDS}", socket.replace(',', ",,"));
        let path: String = socket.chars().map(for_xml).collect();
        Self {
            qemu_memory: format!(
                "-m {MEMORY} -object memory-backend-memfd,id=ram,size={MEMORY},share=on -machine memory-backend=ram"
            ),
            qemu_disk: format!(
                "-chardev {} -device vhost-user-blk-pci,chardev={id},num-queues={QUEUES}",
                for_shell(&chardev)
            ),
            qemu_note: format!(
                "From QEMU 9.2 on, write reconnect-ms={} for reconnect={RECONNECT_SECONDS}.",
                RECONNECT_SECONDS * 1000
            ),
            libvirt_memory: "<memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>".into(),
            libvirt_disk: format!(
                "<disk type='vhostuser' device='disk'>
  <driver name='qemu' type='raw' queues='{QUEUES}'/>
  <source type='unix' path='{path}'>
    <reconnect enabled='yes' timeout='{RECONNECT_SECONDS}'/>
  </source>
  <target dev='vda' bus='virtio'/>
</disk>"
            ),
        }
    }
}

/// An ordinary path leaves it without quotes, in spite of its commas and equals signs.
fn for_shell(word: &str) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "/-._,=".contains(letter);
    if word.chars().all(is_plain) { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// In an attribute, a parser would also turn tabs and line ends into spaces.
fn for_xml(letter: char) -> String {
    if "<>&'\"".contains(letter) || letter.is_control() { format!("&#{};", u32::from(letter)) } else { letter.into() }
}
