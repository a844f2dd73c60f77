//! The file by which a data directory is a node of a cluster. A single node has an embedded coordinator instead.
//!
//! Losing it loses no data: the disks join again under a new node.

use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_fabric::NodeId;

use crate::Error;
use crate::disks::Remembered;

const NAME: &str = "membership";

#[derive(Serialize, Deserialize)]
pub struct Membership {
    pub node: NodeId,
    pub disks: Remembered,
}

impl Record for Membership {
    const NAME: &'static str = "membership file";
    const VERSION: u8 = 1;
}

impl Membership {
    pub fn exists(data: &Path) -> bool {
        data.join(NAME).exists()
    }

    pub fn load(data: &Path) -> Result<Option<Self>, Error> {
        let path = data.join(NAME);
        match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => Self::decode(&read.map_err(Error::cannot(format!("read {path:?}")))?).map(Some).map_err(|error| {
                Error::Invalid(format!("{path:?}: {error}; move it away, and name the node's disks with --disk"))
            }),
        }
    }

    pub fn store(&self, data: &Path) -> Result<(), Error> {
        let store = || {
            let mut draft = tempfile::NamedTempFile::new_in(data)?;
            draft.write_all(&self.encode())?;
            draft.as_file().sync_all()?;
            draft.persist(data.join(NAME))?;
            std::fs::File::open(data)?.sync_all()
        };
        store().map_err(Error::cannot(format!("write {:?}", data.join(NAME))))
    }
}
