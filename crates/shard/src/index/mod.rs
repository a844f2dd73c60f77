//! The index: layers of entries, of which the newest that covers a key decides it.
//!
//! Changes enter an [`Overlay`] in memory without reading anything. A checkpoint stores an overlay as a run, which is
//! a tree of immutable pages. Runs are merged in bulk into the base tree, which has the same format and no holes.

mod merge;
mod overlay;
mod page;
mod pager;
mod scan;
mod writer;

pub(crate) use merge::merge;
pub(crate) use overlay::Overlay;
pub(crate) use page::{Child, Page};
pub(crate) use pager::{PageCache, Pager, Pins};
pub(crate) use scan::Scan;
pub(crate) use writer::{Ledger, Purpose, TreeWriter};
