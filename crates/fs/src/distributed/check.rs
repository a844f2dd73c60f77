//! The offline check that a top's junctions and a part's directories match.

use std::collections::BTreeSet;

use super::intents::Ledger;
use super::member_of;
use crate::Fs;
use crate::error::Result;

impl Fs {
    /// For a top and its part with this index, while nobody changes them. An intent may be half carried out.
    pub async fn check_part(&self, index: u64, part: &Self) -> Vec<String> {
        let compare = async || -> Result<_> {
            let (junctions, pending) = (self.subdirectories(usize::MAX).await?, self.view(Ledger::load).await?.pending);
            let named: BTreeSet<_> = junctions.iter().map(|it| it.1).filter(|&it| member_of(it) == index).collect();
            let held: BTreeSet<_> = part.subdirectories(usize::MAX).await?.iter().map(|it| it.1).collect();
            let is_pending = |inode| pending.iter().any(|intent| intent.concerns(inode));
            let missing = named.difference(&held).filter(|&&inode| !is_pending(inode));
            let missing = missing.map(|inode| format!("the top-level directory with inode {inode} is missing"));
            let nameless =
                held.difference(&named).map(|inode| format!("inode {inode} has no name in the top directory"));
            Ok(missing.chain(nameless).collect())
        };
        compare().await.unwrap_or_else(|error| vec![format!("the check could not finish: {error}")])
    }
}
