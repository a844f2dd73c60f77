//! What `weft share show` says of a distributed share's parts and directories.

use std::collections::BTreeMap;

use weft_node::Distribution;

use crate::text::{printable, table};

/// What fits a screen. JSON has the rest.
const DIRECTORIES_MAX: usize = 24;

pub fn in_words(Distribution { parts, directories, is_partial }: &Distribution) -> String {
    let name = |owner: &Option<String>| owner.clone().unwrap_or("-".into());
    let load = |operations: Option<u64>| operations.map_or("no answer".into(), |count| count.to_string());
    let mut owners = BTreeMap::<_, Vec<_>>::new();
    parts.iter().for_each(|part| owners.entry(name(&part.owner)).or_default().push(part));
    let rows = owners.into_iter().map(|(owner, parts)| {
        let numbers = Vec::from_iter(parts.iter().map(|part| part.part.to_string()));
        [owner, numbers.join(", "), load(parts.iter().map(|part| part.operations_per_second).sum())]
    });
    let mut text = table(Some(["NODE", "PARTS", "OPERATIONS/S"]), rows);
    if !directories.is_empty() {
        let rows = directories.iter().take(DIRECTORIES_MAX);
        let rows =
            rows.map(|it| [printable(&it.name), name(&it.owner), it.part.to_string(), load(it.operations_per_second)]);
        text += &format!("\n\n{}", table(Some(["DIRECTORY", "NODE", "PART", "OPERATIONS/S"]), rows));
    }
    if let Some(more @ 1..) = directories.len().checked_sub(DIRECTORIES_MAX) {
        text += &format!("\nand {}{more} more; --json lists them", if *is_partial { "over " } else { "" });
    }
    text
}
