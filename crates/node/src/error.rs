//! Why a node did not start or did not do what was asked. Every message names the cause and, if there is one, the remedy.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    /// The request or an option must change.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// A name, port or directory is taken, or a volume is in use.
    #[error("{0}")]
    Taken(String),
    #[error("the pool is full; delete files, a share or a volume, or add a disk with weft disk add")]
    NoSpace,
    /// A change may or may not have happened.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// For `map_err`: `step` completes "cannot".
    pub fn cannot(step: impl Display) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Failed(format!("cannot {step}: {error}"))
    }
}

impl From<weft_coordinator::Error> for Error {
    fn from(error: weft_coordinator::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<weft_coordinator::record::Error> for Error {
    fn from(error: weft_coordinator::record::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<weft_fabric::Error> for Error {
    fn from(error: weft_fabric::Error) -> Self {
        match error {
            weft_fabric::Error::Refused(reason) => Self::Invalid(reason),
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<weft_shard::Error> for Error {
    fn from(error: weft_shard::Error) -> Self {
        weft_fs::Error::from(error).into()
    }
}

impl From<weft_volume::OpenError> for Error {
    fn from(error: weft_volume::OpenError) -> Self {
        match error {
            weft_volume::OpenError::Shard(error) => error.into(),
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<weft_fs::Error> for Error {
    fn from(error: weft_fs::Error) -> Self {
        match error {
            weft_fs::Error::NoSpace => Self::NoSpace,
            weft_fs::Error::Unavailable(reason) => Self::Failed(reason),
            _ => Self::Failed(error.to_string()),
        }
    }
}
