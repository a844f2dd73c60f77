//! The encoding of small stored structures: a version byte, then the fields in postcard's format.

use serde::Serialize;
use serde::de::DeserializeOwned;

pub trait Record: Serialize + DeserializeOwned {
    /// What error messages call it.
    const NAME: &'static str;
    const VERSION: u8;

    fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![Self::VERSION]).expect("a vector takes any record")
    }

    /// Ignores bytes after the record.
    fn decode(bytes: &[u8]) -> Result<Self, Error> {
        match bytes.split_first() {
            Some((&version, fields)) if version == Self::VERSION => {
                postcard::from_bytes(fields).map_err(|_| Error::Malformed(Self::NAME))
            }
            Some((&version, _)) if version > Self::VERSION => Err(Error::Newer { name: Self::NAME, version }),
            _ => Err(Error::Malformed(Self::NAME)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("a newer release of Weft wrote this {name} (format {version}); run that release or a later one")]
    Newer { name: &'static str, version: u8 },
    #[error("a stored {0} is malformed")]
    Malformed(&'static str),
}
