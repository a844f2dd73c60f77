//! The offline check of a whole file system. It keeps 8 bytes per name and 24 per directory in memory.

mod extras;
mod holds;

use std::ops::Range;

use weft_shard::View;

use crate::entry::{Entry, SLOTS};
use crate::error::Result;
use crate::inode::{Body, Inode};
use crate::layout::{self, OFFSET_END, Space, Totals};
use crate::limits::{INODE_NUMBER_END, STEP_ITEMS};
use crate::{Fs, Kind, ROOT};

/// More would not help the reader.
const PROBLEMS_MAX: usize = 100;

struct Checker<'a> {
    fs: &'a Fs,
    problems: Vec<String>,
    counted: Totals,
    /// One [`reference`] per name, in order.
    references: Vec<u64>,
    /// Each named directory and the directory that names it, in order.
    parents: Vec<(u64, u64)>,
    /// In order.
    orphans: Vec<u64>,
}

fn reference(inode: u64, kind: Kind) -> u64 {
    inode << 8 | kind as u64
}

impl Fs {
    /// What is wrong with the names, inodes, holds and totals of a file system that nobody is changing.
    pub async fn check(&self) -> Vec<String> {
        let mut checker = Checker {
            fs: self,
            problems: Vec::new(),
            counted: Totals::default(),
            references: Vec::new(),
            parents: vec![(ROOT, ROOT)],
            orphans: Vec::new(),
        };
        if let Err(error) = checker.run().await {
            checker.problems.push(format!("the check could not finish: {error}"));
        }
        checker.problems
    }
}

impl Checker<'_> {
    fn require(&mut self, holds: bool, inode: u64, problem: &str) {
        if !holds {
            self.report(format!("inode {inode} {problem}"));
        }
    }

    fn report(&mut self, problem: String) {
        if self.problems.len() < PROBLEMS_MAX {
            self.problems.push(problem);
        }
    }

    async fn run(&mut self) -> Result<()> {
        let totals = self.fs.view(Totals::load).await?;
        let mut next = 0;
        while let Some(directory) = self.next_object(Space::Entries, next).await? {
            self.check_entries(directory).await?;
            next = directory + 1;
        }
        self.counted.names = self.references.len() as u64;
        self.references.push(reference(ROOT, Kind::Directory));
        self.references.sort_unstable();
        self.parents.sort_unstable();
        self.check_reachability();
        self.list_orphans().await?;
        self.check_inodes(totals.last_inode).await?;
        self.check_stray_extras().await?;
        self.check_holds().await?;
        let counted = Totals { last_inode: totals.last_inode, ..self.counted };
        if counted != totals {
            self.problems.push(format!("the share records {totals:?}, but holds {counted:?}"));
        }
        Ok(())
    }

    /// The first object of a space, from `from` on, that holds anything.
    async fn next_object(&self, space: Space, from: u64) -> Result<Option<u64>> {
        if from >= INODE_NUMBER_END {
            return Ok(None);
        }
        let key = self.fs.view(|view| Ok(view.next_key(space.key(from, 0))?)).await?;
        Ok(key.filter(|key| key.space() == space as u8).map(|key| key.object()))
    }

    async fn check_entries(&mut self, directory: u64) -> Result<()> {
        let (fs, mut entries, mut subdirectories) = (self.fs, 0, 0);
        let (mut bucket, mut bucket_names) = (0, Vec::<Vec<u8>>::new());
        fs.walk(Space::Entries, directory, |cookie, item| {
            let entry: Entry = layout::decode(item)?;
            if bucket != cookie / SLOTS {
                bucket = cookie / SLOTS;
                bucket_names.clear();
            }
            let placed = fs.name(entry.name).is_ok_and(|name| !name.is_dots() && name.first_slot / SLOTS == bucket);
            self.require(placed, directory, "has a name that cannot be looked up");
            self.require(bucket_names.iter().all(|name| name != entry.name), directory, "has a name twice");
            bucket_names.push(entry.name.to_vec());
            self.references.push(reference(entry.inode, entry.kind));
            entries += 1;
            if entry.kind == Kind::Directory {
                subdirectories += 1;
                self.parents.push((entry.inode, directory));
            }
            Ok(())
        })
        .await?;
        match fs.view(|view| Inode::find(view, directory)).await? {
            Some(Inode { body: Body::Directory(body), links, .. }) => {
                self.require(body.entries == entries, directory, "miscounts its entries");
                self.require(u64::from(links) == 2 + subdirectories, directory, "miscounts its subdirectories");
            }
            _ => self.require(false, directory, "has entries, but is not a directory"),
        }
        Ok(())
    }

    fn parent_index(&self, directory: u64) -> Option<usize> {
        self.parents.binary_search_by_key(&directory, |&(directory, _)| directory).ok()
    }

    /// Climbs from each directory until it meets one that was passed before. If that was on the same climb, it has
    /// gone round a loop. A climb that ends at a directory without a name is reported with that directory.
    fn check_reachability(&mut self) {
        let mut passed_on = vec![usize::MAX; self.parents.len()];
        for climb in 0..self.parents.len() {
            let mut at = Some(climb);
            while let Some(index) = at.filter(|&index| passed_on[index] == usize::MAX) {
                passed_on[index] = climb;
                let (directory, parent) = self.parents[index];
                at = self.parent_index(parent).filter(|_| directory != ROOT);
            }
            if let Some(index) = at {
                self.require(passed_on[index] != climb, self.parents[index].0, "is its own ancestor");
            }
        }
    }

    async fn check_inodes(&mut self, last_inode: u64) -> Result<()> {
        let (mut next, mut named) = (0, 0);
        let mut next_data = self.next_object(Space::Data, 0).await?;
        loop {
            let inodes = self.fs.view(|view| load_inodes(view, next)).await?;
            for inode in &inodes {
                self.require(inode.number <= last_inode, inode.number, "has a number that is yet to be given out");
                named = self.check_names(inode, named);
                next_data = self.check_unowned(next..inode.number, next_data).await?;
                let mut mapped_bytes = 0;
                if next_data == Some(inode.number) {
                    mapped_bytes = self.check_data(inode).await?;
                    next_data = self.next_object(Space::Data, inode.number + 1).await?;
                }
                self.check_body(inode, mapped_bytes).await?;
                if inode.has_extras() {
                    self.check_extras(inode).await?;
                }
                next = inode.number + 1;
            }
            if inodes.len() < STEP_ITEMS {
                break;
            }
        }
        self.skip_dangling(named, u64::MAX);
        self.check_unowned(next..INODE_NUMBER_END, next_data).await?;
        self.check_targets().await
    }

    /// Reports the references from index `named` on that are below `end`, and gives the index after them.
    fn skip_dangling(&mut self, mut named: usize, end: u64) -> usize {
        while let Some(&dangling) = self.references.get(named).filter(|&&reference| reference < end) {
            self.require(false, dangling >> 8, "has a name, but is missing or of another type");
            named += 1;
        }
        named
    }

    fn check_names(&mut self, inode: &Inode, named: usize) -> usize {
        let own = reference(inode.number, inode.kind());
        let named = self.skip_dangling(named, own);
        let names = self.references[named..].iter().take_while(|&&reference| reference == own).count();
        let expected = if inode.kind() == Kind::Directory { 1 } else { inode.links as usize };
        let is_orphan = self.orphans.binary_search(&inode.number).is_ok();
        self.require(names > 0 || is_orphan, inode.number, "has no name");
        self.require(!is_orphan || (names, inode.links) == (0, 0), inode.number, "is an orphan with a name");
        self.require(names == 0 || names == expected, inode.number, "miscounts its names");
        named + names
    }

    /// Reports data under numbers that no inode has, and gives the first object with data after them.
    async fn check_unowned(&mut self, numbers: Range<u64>, mut next_data: Option<u64>) -> Result<Option<u64>> {
        while let Some(object) = next_data.filter(|object| numbers.contains(object)) {
            self.require(false, object, "is missing, but has data");
            next_data = self.next_object(Space::Data, object + 1).await?;
        }
        Ok(next_data)
    }

    async fn check_data(&mut self, inode: &Inode) -> Result<u64> {
        let size_bytes = inode.file().map_or(0, |file| file.size_bytes.min(OFFSET_END));
        let past_bytes = self.fs.count_mapped(inode.number, size_bytes, OFFSET_END).await?;
        self.require(past_bytes == 0, inode.number, "has data past its end");
        self.fs.count_mapped(inode.number, 0, size_bytes).await
    }

    async fn check_body(&mut self, inode: &Inode, mapped_bytes: u64) -> Result<()> {
        let number = inode.number;
        self.counted.inodes += 1;
        self.counted.bytes = self.counted.bytes.saturating_add(inode.charged_bytes());
        match inode.body {
            Body::File(file) => self.require(file.mapped_bytes() == mapped_bytes, number, "miscounts its data"),
            Body::Directory(directory) => {
                let parent = self.parent_index(number).map(|index| self.parents[index].1);
                self.require(parent.is_none_or(|parent| parent == directory.parent), number, "has the wrong parent");
                if self.next_object(Space::Entries, number).await? != Some(number) {
                    self.require(directory.entries == 0 && inode.links == 2, number, "has lost its entries");
                }
            }
            Body::Symlink { target_bytes } => {
                let target = self.fs.view(|view| Ok(view.get(Space::Targets.key(0, number))?)).await?;
                let whole = target.is_some_and(|target| target.len() == target_bytes.into());
                self.require(whole, number, "has lost its target");
            }
            _ => {}
        }
        Ok(())
    }

    async fn check_targets(&mut self) -> Result<()> {
        let fs = self.fs;
        fs.walk(Space::Targets, 0, |number, _| {
            let is_link = self.references.binary_search(&reference(number, Kind::Symlink)).is_ok();
            self.require(is_link, number, "has a target, but is not a symbolic link");
            Ok(())
        })
        .await
    }
}

fn load_inodes(view: &mut View, from: u64) -> Result<Vec<Inode>> {
    let mut inodes = Vec::new();
    layout::scan(view, Space::Inodes.key(0, from), INODE_NUMBER_END - from, |number, item| {
        inodes.push(Inode::decode(number, item)?);
        Ok(inodes.len() < STEP_ITEMS)
    })?;
    Ok(inodes)
}
