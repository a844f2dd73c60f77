//! What a directory tree should hold, kept as plainly as possible.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use bytes::Bytes;
use weft_fs::{Kind, Stability};

/// The numbers of the names on the way down. The top of the tree is the empty path.
pub(crate) type Path = Vec<u16>;

pub(crate) const BLOCK_BYTES: u64 = 16 << 10;
pub(crate) const NEW_MODE: u32 = 0o755;

/// Neighbours differ only in case, so that they share a hash. Some are long, and none is UTF-8.
pub(crate) fn name(number: u16) -> Vec<u8> {
    let stem = format!("{}{}", if number.is_multiple_of(2) { 'n' } else { 'N' }, number / 2);
    [stem.as_bytes(), &vec![0xff; 1 + usize::from(number / 2 % 6).pow(3) * 2 % 249]].concat()
}

pub(crate) fn name_number(name: &[u8]) -> Option<u16> {
    let half: u16 = name.utf8_chunks().next()?.valid().get(1..)?.parse().ok()?;
    [half * 2, half * 2 + 1].into_iter().find(|&number| self::name(number) == name)
}

/// Shows only its length.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Data(pub Bytes);

impl fmt::Debug for Data {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bytes", self.0.len())
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    /// The data is the target of a symbolic link.
    Make(Kind, Data),
    /// Gives it a second name.
    Link(Path),
    Rename(Path),
    Remove,
    RemoveDirectory,
    Write(u64, Data, Stability),
    Truncate(u64),
    ChangeMode(u32),
    Commit,
}

impl Action {
    pub fn is_unstable(&self) -> bool {
        matches!(self, Self::Write(.., Stability::Unstable))
    }

    /// The offset and count of the bytes that it changes, or of the first of them.
    pub fn range(&self) -> Option<(u64, u64)> {
        match self {
            Self::Write(offset, data, _) => Some((*offset, data.0.len() as u64)),
            Self::Truncate(size_bytes) => Some((*size_bytes, BLOCK_BYTES)),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Node {
    pub kind: Kind,
    pub mode: u32,
    pub size_bytes: u64,
    /// By index. Those that hold only zeros are absent.
    pub blocks: BTreeMap<u64, Bytes>,
}

impl Node {
    pub fn new(kind: Kind, mode: u32) -> Self {
        Self { kind, mode, size_bytes: 0, blocks: BTreeMap::new() }
    }

    pub fn write(&mut self, mut offset: u64, mut bytes: &[u8]) {
        self.size_bytes = self.size_bytes.max(offset + bytes.len() as u64);
        while !bytes.is_empty() {
            let (index, start) = (offset / BLOCK_BYTES, (offset % BLOCK_BYTES) as usize);
            let (part, rest) = bytes.split_at(bytes.len().min(BLOCK_BYTES as usize - start));
            let mut block = self.blocks.remove(&index).map_or_else(|| vec![0; BLOCK_BYTES as usize], Vec::from);
            block[start..start + part.len()].copy_from_slice(part);
            if block != [0; BLOCK_BYTES as usize] {
                self.blocks.insert(index, block.into());
            }
            (offset, bytes) = (offset + part.len() as u64, rest);
        }
    }

    pub fn read(&self, offset: u64, count: u64) -> Vec<u8> {
        let end = self.size_bytes.min(offset + count).max(offset);
        let mut bytes = vec![0; (end - offset) as usize];
        for (index, block) in self.blocks.range(offset / BLOCK_BYTES..=end / BLOCK_BYTES) {
            let base = index * BLOCK_BYTES;
            let (from, to) = (offset.max(base), end.min(base + BLOCK_BYTES));
            bytes[(from - offset) as usize..(to - offset) as usize]
                .copy_from_slice(&block[(from - base) as usize..(to - base) as usize]);
        }
        bytes
    }

    fn truncate(&mut self, size_bytes: u64) {
        self.write(size_bytes, &vec![0; (BLOCK_BYTES - size_bytes % BLOCK_BYTES) as usize]);
        self.blocks.split_off(&size_bytes.div_ceil(BLOCK_BYTES));
        self.size_bytes = size_bytes;
    }
}

/// A clone shares the nodes that neither changes.
#[derive(Clone, Default)]
pub(crate) struct Tree {
    /// Without the top. Two paths with one number are hard links.
    pub names: BTreeMap<Path, u64>,
    pub nodes: BTreeMap<u64, Rc<Node>>,
}

impl Tree {
    pub fn node(&self, path: &[u16]) -> Option<&Node> {
        Some(&self.nodes[self.names.get(path)?])
    }

    pub fn kind(&self, path: &[u16]) -> Option<Kind> {
        if path.is_empty() { Some(Kind::Directory) } else { Some(self.node(path)?.kind) }
    }

    pub fn stored_bytes(&self) -> u64 {
        self.nodes.values().map(|node| node.blocks.len() as u64 * BLOCK_BYTES).sum()
    }

    /// The path itself and all below it.
    fn subtree<'a>(&'a self, top: &'a Path) -> impl Iterator<Item = &'a Path> {
        self.names.range(top.clone()..).map(|(path, _)| path).take_while(|path| path.starts_with(top))
    }

    /// Whether POSIX lets root do this. The directories above both paths exist.
    pub fn allows(&self, path: &Path, action: &Action) -> bool {
        let is_directory = |path: &Path| self.kind(path) == Some(Kind::Directory);
        let is_empty = |path: &Path| self.subtree(path).nth(1).is_none();
        let Some(kind) = self.kind(path) else { return matches!(action, Action::Make(..)) };
        match action {
            Action::Make(..) => false,
            Action::Link(to) => !is_directory(path) && self.kind(to).is_none(),
            Action::Rename(to) if self.names.get(path) == self.names.get(to) => true,
            Action::Rename(to) => {
                let fits = self.kind(to).is_none() || (is_directory(to) == is_directory(path) && is_empty(to));
                fits && !to.starts_with(path)
            }
            Action::Remove => !is_directory(path),
            Action::RemoveDirectory => is_directory(path) && is_empty(path),
            Action::Write(..) | Action::Truncate(_) => kind == Kind::File,
            Action::ChangeMode(_) | Action::Commit => true,
        }
    }

    /// For an action that it [`allows`](Self::allows).
    pub fn apply(&mut self, path: &Path, action: &Action) {
        match action {
            Action::Make(kind, target) => {
                let mut node = Node::new(*kind, if *kind == Kind::Symlink { 0o777 } else { NEW_MODE });
                node.write(0, &target.0);
                let number = self.nodes.last_key_value().map_or(0, |(last, _)| last + 1);
                self.nodes.insert(number, node.into());
                self.names.insert(path.clone(), number);
            }
            Action::Link(to) => drop(self.names.insert(to.clone(), self.names[path])),
            Action::Rename(to) if self.names.get(path) == self.names.get(to) => {}
            Action::Rename(to) => {
                self.unlink(to);
                for from in self.subtree(path).cloned().collect::<Vec<_>>() {
                    let number = self.names.remove(&from).expect("it was just listed");
                    self.names.insert([to, &from[path.len()..]].concat(), number);
                }
            }
            Action::Remove | Action::RemoveDirectory => self.unlink(path),
            Action::Write(offset, data, _) => self.edit(path).write(*offset, &data.0),
            Action::Truncate(size_bytes) => self.edit(path).truncate(*size_bytes),
            Action::ChangeMode(mode) if self.kind(path) != Some(Kind::Symlink) => self.edit(path).mode = *mode,
            Action::ChangeMode(_) | Action::Commit => {}
        }
    }

    fn edit(&mut self, path: &Path) -> &mut Node {
        Rc::make_mut(self.nodes.get_mut(&self.names[path]).expect("every name has a node"))
    }

    fn unlink(&mut self, path: &Path) {
        if let Some(number) = self.names.remove(path).filter(|number| self.names.values().all(|other| other != number))
        {
            self.nodes.remove(&number);
        }
    }

    /// The first way in which `found` is not this tree. Node numbers may differ, but not which paths share one.
    pub fn difference(&self, found: &Self) -> Option<String> {
        if let Some(path) = found.names.keys().find(|path| !self.names.contains_key(*path)) {
            return Some(format!("{path:?} should not exist"));
        }
        let (mut our_first_names, mut their_first_names) = (BTreeMap::new(), BTreeMap::new());
        self.names.iter().find_map(|(path, number)| {
            let Some(their_number) = found.names.get(path) else { return Some(format!("{path:?} is missing")) };
            if our_first_names.entry(number).or_insert(path) != their_first_names.entry(their_number).or_insert(path) {
                return Some(format!("{path:?} has the wrong hard links"));
            }
            let (ours, theirs) = (&self.nodes[number], &found.nodes[their_number]);
            let [expected, actual] = [ours, theirs].map(|node| (node.kind, node.mode, node.size_bytes));
            if expected != actual {
                return Some(format!("{path:?} is {actual:?}, not {expected:?}"));
            }
            let mut indexes = ours.blocks.keys().chain(theirs.blocks.keys());
            let index = indexes.find(|index| ours.blocks.get(index) != theirs.blocks.get(index))?;
            Some(format!("{path:?} has wrong bytes in the {BLOCK_BYTES} from {}", index * BLOCK_BYTES))
        })
    }
}
