//! The secret that admits a request on the TCP port.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use subtle::ConstantTimeEq;
use weft_node::TOKEN_NAME;

/// A file that holds less was cut short by a crash.
const TOKEN_BYTES_MIN: usize = 32;

#[derive(Clone)]
pub struct Token(Arc<[u8]>);

impl Token {
    /// Makes one if the file is missing.
    pub fn load(directory: &Path) -> io::Result<Self> {
        let path = directory.join(TOKEN_NAME);
        let user = rustix::process::geteuid().as_raw();
        if path.symlink_metadata().is_ok_and(|file| !file.is_file() || file.uid() != user || file.mode() & 0o077 != 0) {
            return Err(io::Error::other("it is not a file that only this user can use; delete it to get a new token"));
        }
        match fs::read(&path) {
            Ok(stored)
                if stored.trim_ascii().len() >= TOKEN_BYTES_MIN
                    && stored.trim_ascii().iter().all(u8::is_ascii_graphic) =>
            {
                return Ok(Self(stored.trim_ascii().into()));
            }
            Ok(_) => fs::remove_file(&path)?,
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        let token = format!("{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>());
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(format!("{token}\n").as_bytes())?;
        file.sync_all()?;
        Ok(Self(token.as_bytes().into()))
    }

    /// Takes the value of an `Authorization` header.
    pub fn admits(&self, authorization: &str) -> bool {
        authorization.split_once(' ').is_some_and(|(scheme, shown)| {
            scheme.eq_ignore_ascii_case("bearer") && shown.trim().as_bytes().ct_eq(&self.0).into()
        })
    }
}
