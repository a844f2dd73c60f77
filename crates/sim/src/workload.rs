//! What a client does next. It is mostly allowed, and sometimes just not.

use weft_fs::{Kind, SYMLINK_BYTES_MAX, Stability};

use crate::SimWorld;
use crate::model::{Action, Data, Path, Tree};

/// Few enough that they often collide.
const NAMES: u64 = 24;
/// Most of a file lies below this, unless its client says otherwise.
pub(crate) const NEAR_BYTES: u64 = 1 << 20;
/// The rest lies just past these, so that truncation meets huge holes.
const FAR_OFFSETS: [u64; 3] = [100 << 20, 1 << 40, 1 << 62];

/// Keeps the tree's data near `budget_bytes`, and most of a file below `near_bytes`.
pub(crate) fn choose(world: &SimWorld, tree: &Tree, budget_bytes: u64, near_bytes: u64) -> (Path, Action) {
    let existing = |wanted: &dyn Fn(Kind) -> bool| {
        let paths: Vec<_> = tree.names.keys().filter(|path| tree.kind(path).is_some_and(wanted)).collect();
        (!paths.is_empty()).then(|| world.pick(&paths).clone())
    };
    let anywhere = || {
        let parent = existing(&|kind| kind == Kind::Directory).filter(|_| !world.one_in(3));
        [parent.unwrap_or_default(), vec![world.within(0..NAMES) as u16]].concat()
    };
    let (Some(file), Some(any)) = (existing(&|kind| kind == Kind::File), existing(&|_| true)) else {
        return (anywhere(), Action::Make(Kind::File, Data::default()));
    };
    let size_bytes = tree.node(&file).map_or(0, |node| node.size_bytes);
    if tree.stored_bytes() > budget_bytes {
        return (file, world.pick(&[Action::Remove, Action::Truncate(0), Action::Truncate(size_bytes / 2)]));
    }
    match world.within(0..100) {
        0..50 => {
            let (stability, grain) = (world.pick(&[Stability::Stable, Stability::Unstable]), world.pick(&[1, 4096]));
            let bytes = world.scaled(1..world.pick(&[16 << 10, near_bytes / 8 * 11])).next_multiple_of(grain);
            (file, Action::Write(offset(world, size_bytes, near_bytes) / grain * grain, data(world, bytes), stability))
        }
        50..54 => (file, Action::Commit),
        54..60 => (file, Action::Truncate(offset(world, 0, near_bytes))),
        60..75 => {
            let kind = world.pick(&[Kind::File, Kind::File, Kind::Directory, Kind::Fifo]);
            (anywhere(), Action::Make(kind, Data::default()))
        }
        75..78 => {
            let target = vec![b'a' + world.within(0..26) as u8; world.scaled(1..SYMLINK_BYTES_MAX as u64 + 1) as usize];
            (anywhere(), Action::Make(Kind::Symlink, Data(target.into())))
        }
        78..81 => (any, Action::Link(anywhere())),
        81..86 => (any, Action::Rename(anywhere())),
        86..89 => (any, Action::Rename(existing(&|_| true).unwrap_or(file))),
        89..94 => (any, Action::Remove),
        94..97 => (existing(&|kind| kind == Kind::Directory).unwrap_or(any), Action::RemoveDirectory),
        _ => (any, Action::ChangeMode(world.within(0..0o1000) as u32)),
    }
}

fn offset(world: &SimWorld, size_bytes: u64, near_bytes: u64) -> u64 {
    match world.within(0..20) {
        0 => world.pick(&FAR_OFFSETS) + world.within(0..100_000),
        1..6 => size_bytes,
        6..12 => world.within(0..size_bytes.clamp(1, near_bytes)),
        _ => world.scaled(1..near_bytes) - 1,
    }
}

/// Random, compressible, zero, or random with a run of zeros.
fn data(world: &SimWorld, count: u64) -> Data {
    let mut bytes = random_data(world, count).0.to_vec();
    match world.within(0..10) {
        0 => bytes.fill(0),
        1..3 => {
            let start = world.within(0..count);
            bytes[start as usize..=world.within(start..count) as usize].fill(0);
        }
        3..6 => {
            let period = world.within(1..200).min(count) as usize;
            bytes = bytes[..period].repeat(count as usize / period + 1);
            bytes.truncate(count as usize);
        }
        _ => {}
    }
    Data(bytes.into())
}

pub(crate) fn random_data(world: &SimWorld, count: u64) -> Data {
    let mut bytes = vec![0; count as usize];
    world.fill(&mut bytes);
    Data(bytes.into())
}
