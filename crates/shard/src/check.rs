//! Checking a shard: every copy of every page and of all live data, the trees' order, and the counts of live bytes.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use futures_util::StreamExt;
use futures_util::stream::iter;
use weft_fabric::{Address, checksum};

use crate::index::{Child, Ledger, Pager, Pins};
use crate::key::Span;
use crate::manifest::Manifest;
use crate::{Error, Shard};

/// Further findings are only counted.
const FINDINGS_MAX: usize = 100;
const PIECES_AT_ONCE: usize = 1024;
const READS_AT_ONCE: usize = 32;

#[derive(Clone, Debug, Default)]
pub struct Report {
    /// Something is lost, or the structure is wrong.
    pub problems: Vec<String>,
    /// One copy is bad or absent, and another is good.
    pub warnings: Vec<String>,
    pub checked_bytes: u64,
}

impl Report {
    fn absorb(&mut self, other: Self) {
        self.checked_bytes += other.checked_bytes;
        other.problems.into_iter().for_each(|problem| note(&mut self.problems, problem));
        other.warnings.into_iter().for_each(|warning| note(&mut self.warnings, warning));
    }
}

fn note(findings: &mut Vec<String>, finding: String) {
    match findings.len() {
        ..FINDINGS_MAX => findings.push(finding),
        FINDINGS_MAX => findings.push("and more".into()),
        _ => {}
    }
}

impl Shard {
    /// Holds back the dropping of extents while it runs.
    pub async fn check(&self) -> Report {
        let (manifest, _token) = {
            let state = self.state.lock();
            (state.manifest.clone(), state.in_flight.token())
        };
        let mut report = Report::default();
        for result in [self.check_trees(&manifest, &mut report).await, self.check_data(&mut report).await] {
            report.problems.extend(result.err().map(|error| error.to_string()));
        }
        report
    }

    async fn check_trees(&self, manifest: &Manifest, report: &mut Report) -> Result<(), Error> {
        if let Some(root) = manifest.root {
            report.absorb(
                self.check_copies(
                    "the checkpoint".into(),
                    root.address,
                    root.bytes,
                    vec![(0..root.bytes as usize, root.checksum)],
                )
                .await,
            );
        }
        let (mut counted, mut pins) = (Ledger::default(), Pins::default());
        let mut pager = Pager::new(self, &mut pins);
        for root in manifest.trees() {
            let pages = pager.list_pages(root).await?;
            let check = async |&(page, owned): &(Child, Span)| {
                let what = format!("the index page for {owned:?}");
                self.check_copies(what, page.address, page.bytes, vec![(0..page.bytes as usize, page.checksum)]).await
            };
            let mut checks = iter(&pages).map(check).buffered(READS_AT_ONCE);
            while let Some(checked) = checks.next().await {
                report.absorb(checked);
            }
            for &(child, owned) in &pages {
                counted.add(child.address, child.bytes.into());
                pager.release_pages();
                let (page, mut rest) = (pager.fetch(child, owned).await?, owned);
                for index in (0..page.count()).filter(|_| page.is_leaf()) {
                    let entry = page.entry(index)?;
                    if entry.span.and(rest) != entry.span || entry.generation > child.generation {
                        note(&mut report.problems, format!("the entry for {:?} is out of place", entry.span));
                    }
                    rest.start = entry.span.end;
                    counted.count(&entry, (Some(root) == manifest.base).into());
                }
            }
        }
        let counted: BTreeMap<_, _> = counted
            .live_bytes
            .into_iter()
            .filter(|&(_, bytes)| bytes != 0)
            .map(|(extent, bytes)| (extent, bytes as u64))
            .collect();
        if counted != manifest.live_bytes {
            note(
                &mut report.problems,
                "the checkpoint's counts of live bytes differ from what the index points to".into(),
            );
        }
        Ok(())
    }

    async fn check_data(&self, report: &mut Report) -> Result<(), Error> {
        let mut rest = Span::ALL;
        while !rest.is_empty() {
            let batch = self.read_durable(|view| {
                let mut entries = Vec::new();
                let visited = view.visit(rest, |entry, _| {
                    entries.push(entry);
                    if entries.len() < PIECES_AT_ONCE { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
                });
                if entries.is_empty() { visited.map(|()| entries) } else { Ok(entries) }
            });
            let entries = batch.await?;
            rest.start = entries.last().map_or(rest.end, |last| last.span.end);
            let data = entries.iter().filter_map(|entry| Some((entry.span, entry.pointer()?)));
            let checks = iter(data).map(|(span, pointer)| {
                self.check_copies(
                    format!("the data for {span:?}"),
                    pointer.stored.address,
                    pointer.stored.bytes,
                    pointer.units(span).collect(),
                )
            });
            let mut checks = checks.buffered(READS_AT_ONCE);
            while let Some(checked) = checks.next().await {
                report.absorb(checked);
            }
        }
        Ok(())
    }

    async fn check_copies(
        &self,
        what: String,
        address: Address,
        bytes: u32,
        mut units: Vec<(Range<usize>, u32)>,
    ) -> Report {
        let mut report = Report { checked_bytes: bytes.into(), ..Report::default() };
        let (copies, may_be_uneven) = match self.owner.extent(address.extent) {
            Ok(extent) => (extent.read_every_copy(address.offset, bytes).await, extent.may_be_uneven(address.offset)),
            Err(_) => (Vec::new(), false),
        };
        let is_right = |copy: &Option<bytes::Bytes>, (unit, expected): &(Range<usize>, u32)| {
            copy.as_ref().is_some_and(|copy| checksum(&copy[unit.clone()]) == *expected)
        };
        for (disk, _) in copies.iter().filter(|(_, copy)| !units.iter().all(|unit| is_right(copy, unit))) {
            report.warnings.push(format!("{what}, at {address}, is damaged or missing on disk {disk:?}"));
        }
        if !report.warnings.is_empty() || copies.is_empty() {
            units.retain(|unit| !copies.iter().any(|(_, copy)| is_right(copy, unit)));
            if may_be_uneven || !units.is_empty() {
                report.warnings.clear();
            }
            if !units.is_empty() {
                report.problems.push(format!("{what}, at {address}, has no good copy"));
            }
        }
        report
    }
}
