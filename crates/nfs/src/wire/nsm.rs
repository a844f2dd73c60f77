//! The network status monitor (X/Open XNFS), as far as one host calls it on another.

use super::nlm::Object;

pub const PROGRAM: u32 = 100_024;
pub const VERSION: u32 = 1;

procedures! { PROGRAM, VERSION;
    0: Null => (),
    1: Stat => StatAnswer,
    6: Notify => (),
}

structs! {
    Null {}
    Stat { host: Object }
    StatAnswer { has_failed: bool, state: u32 }
    /// The host has started anew, and this is its state now.
    Notify { host: Object, state: u32 }
}
