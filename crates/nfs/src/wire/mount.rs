//! MOUNT version 3 (RFC 1813, appendix I).

use super::{Handle, List, Opaque, Words};

pub const PROGRAM: u32 = 100_005;
pub const VERSION: u32 = 3;

pub const PATH_BYTES_MAX: usize = 1024;

pub type Path = Opaque<PATH_BYTES_MAX>;
pub type Name = Opaque<255>;

procedures! { PROGRAM, VERSION;
    0: Null => (),
    1: Mount => Result<MountOk, Status>,
    2: Dump => List<Mounted>,
    3: Unmount => (),
    4: UnmountAll => (),
    5: Export => List<Exported>,
}

unions! {
    /// `mountstat3`, without `MNT3_OK`.
    #[derive(Copy)]
    Status {
        Perm = 1, NoEnt = 2, Io = 5, Access = 13, NotDir = 20, Inval = 22, NameTooLong = 63, NotSupp = 10004,
        ServerFault = 10006,
    }
}

structs! {
    Null {}
    Mount { path: Path }
    MountOk { root: Handle, auth_flavors: Words }
    Dump {}
    Mounted { host: Name, path: Path }
    Unmount { path: Path }
    UnmountAll {}
    Export {}
    Exported { path: Path, groups: List<Name> }
}
