//! Reading a span of keys through all layers at once, in order.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Child, Overlay, Page, Pager};
use crate::Error;
use crate::entry::Entry;
use crate::key::Span;

/// Gives the visible part of each entry, holes included. After an error it can go on from where it was.
pub(crate) struct Scan<'a> {
    /// Newest first, and all newer than the trees.
    overlays: &'a [&'a Overlay],
    /// Newest first.
    trees: &'a [Child],
    rest: Span,
    /// Only for the layers that had to be asked so far.
    in_overlays: SmallVec<[Option<&'a Entry>; 4]>,
    in_trees: SmallVec<[TreeCursor; 2]>,
}

#[derive(Default)]
struct TreeCursor {
    leaf: Option<Arc<Page>>,
    /// Where the keys end that the leaf owns.
    leaf_end: u128,
    index: usize,
    /// Of the entry at `index`.
    span: Option<Span>,
}

impl<'a> Scan<'a> {
    pub fn new(overlays: &'a [&'a Overlay], trees: &'a [Child], span: Span) -> Self {
        Self { overlays, trees, rest: span, in_overlays: SmallVec::new(), in_trees: SmallVec::new() }
    }

    /// The next entry, and the number of its layer.
    pub fn next(&mut self, pager: &mut Pager<'_>) -> Result<Option<(Entry, usize)>, Error> {
        // Each layer is asked only about the keys that come before anything in the newer ones.
        let (mut open, mut first) = (self.rest, None);
        for layer in 0..self.overlays.len() + self.trees.len() {
            if open.is_empty() {
                break;
            }
            if let Some(visible) =
                self.seek(layer, open, pager)?.map(|span| span.and(open)).filter(|span| !span.is_empty())
            {
                first = Some((visible, layer));
                open.end = visible.start;
            }
        }
        let Some((visible, layer)) = first else { return Ok(None) };
        let entry = match layer.checked_sub(self.overlays.len()) {
            None => self.in_overlays[layer].expect("the layer has an entry").clipped(visible),
            Some(tree) => self.in_trees[tree].entry()?.into_clipped(visible),
        };
        self.rest.start = visible.end;
        Ok(Some((entry, layer)))
    }

    /// The layer's first span that ends after the start of `open`. It may be left out if it lies beyond `open`.
    fn seek(&mut self, layer: usize, open: Span, pager: &mut Pager<'_>) -> Result<Option<Span>, Error> {
        if let Some(tree) = layer.checked_sub(self.overlays.len()) {
            if tree == self.in_trees.len() {
                self.in_trees.push(TreeCursor::default());
            }
            return self.in_trees[tree].seek(self.trees[tree], open, pager);
        }
        let search = || self.overlays[layer].at_or_after(open.start);
        match self.in_overlays.get_mut(layer) {
            None => self.in_overlays.push(search()),
            Some(current) if current.is_some_and(|entry| entry.span.end <= open.start) => *current = search(),
            Some(_) => {}
        }
        Ok(self.in_overlays[layer].map(|entry| entry.span))
    }
}

impl TreeCursor {
    fn entry(&self) -> Result<Entry, Error> {
        self.leaf.as_ref().expect("the layer has an entry").entry(self.index)
    }

    fn seek(&mut self, root: Child, open: Span, pager: &mut Pager<'_>) -> Result<Option<Span>, Error> {
        loop {
            match (&self.leaf, self.span) {
                (_, Some(span)) if span.end > open.start => return Ok(Some(span)),
                (Some(leaf), Some(_)) if open.start < self.leaf_end => {
                    let next = self.index + 1;
                    let is_far = next + 1 < leaf.count() && leaf.key(next + 1) <= open.start;
                    self.move_to(if is_far { leaf.floor(open.start) } else { next })?;
                }
                _ if self.leaf_end >= open.end => return Ok(None),
                _ => self.descend(root, open.start.max(self.leaf_end), pager)?,
            }
        }
    }

    fn move_to(&mut self, index: usize) -> Result<(), Error> {
        let leaf = self.leaf.as_ref().filter(|leaf| index < leaf.count());
        (self.index, self.span) = (index, leaf.map(|leaf| leaf.span(index)).transpose()?);
        Ok(())
    }

    fn descend(&mut self, root: Child, key: u128, pager: &mut Pager<'_>) -> Result<(), Error> {
        let (mut child, mut bounds) = (root, Span::ALL);
        loop {
            let page = pager.get(child, bounds)?;
            let index = page.floor(key);
            if page.is_leaf() {
                (self.leaf, self.leaf_end) = (Some(page), bounds.end);
                return self.move_to(index);
            }
            (child, bounds) = page.child(index, bounds)?;
        }
    }
}
