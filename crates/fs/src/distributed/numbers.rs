//! Which member an id or an inode number belongs to.
//!
//! A member's id is the top's plus its index. That index is also the low four bits of each of its inode numbers, so no
//! two members use the same. The next bit is set in top-level directories, whose numbers the top gives out.

use std::ops::RangeInclusive;

use crate::ROOT;
use crate::limits::{INODE_NUMBER_END, PARTS};

const INDEX_END: u64 = 16;
const STRIDE: u64 = 2 * INDEX_END;

/// The id of the top that goes with a member's.
pub fn top_of(id: u64) -> u64 {
    id - id % INDEX_END
}

/// The ids of a top and its parts.
pub fn members(top: u64) -> RangeInclusive<u64> {
    top..=top + PARTS
}

/// The index of the member that holds it.
pub fn member_of(inode: u64) -> u64 {
    if inode == ROOT { 0 } else { inode % INDEX_END }
}

pub fn is_top_level(inode: u64) -> bool {
    (INDEX_END + 1..=INDEX_END + PARTS).contains(&(inode % STRIDE))
}

/// The first number after `last` for an inode of that member.
pub fn next(last: u64, index: u64, is_top_level: bool) -> u64 {
    let number = last - last % STRIDE + index + if is_top_level { INDEX_END } else { 0 };
    if number > last { number } else { number + STRIDE }
}

/// Where a part starts that replaces a lost one, so that no old handle reaches a new file. The lost one may have started
/// so too, and this grows by the numbers of 120,000 files a second.
pub fn past_all_used(unix_nanos: i64) -> u64 {
    ROOT + unix_nanos.unsigned_abs() / (u64::MAX / INODE_NUMBER_END + 1)
}

/// Whether a handle can have these three. It keeps clients from junctions, and from the top directory of a part.
pub fn are_consistent(id: u64, top: u64, inode: u64) -> bool {
    let index = id % INDEX_END;
    let is_top_right = if index == 0 { top == ROOT } else { is_top_level(top) && member_of(top) == index };
    is_top_right && (inode == top || (inode != ROOT && inode % STRIDE == index))
}
