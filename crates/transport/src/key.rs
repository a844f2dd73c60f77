//! The secret that all nodes of a cluster share: the seed of an Ed25519 key, kept as one line of text.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::CertifiedKey;

const PREFIX: &str = "weft-cluster-key-1:";
const FILE_BYTES_MAX: u64 = 4096;
/// What stands before the seed in a PKCS #8 document (RFC 8410, section 7).
const PKCS8_START: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("there is no cluster key at {0}; copy it from another node, or make the first with `weft cluster keygen`")]
    Missing(PathBuf),
    #[error("{0} is not a cluster key that this release knows; copy the file that `weft cluster keygen` wrote")]
    Malformed(PathBuf),
    #[error("the cluster key {path} is open to other users (mode {mode:o}); run `chmod 600 {path}`")]
    Exposed { path: PathBuf, mode: u32 },
    #[error("{0} exists already, and a cluster key is never written over a file; choose another name")]
    Exists(PathBuf),
    #[error("cannot {action} the cluster key {path}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
}

#[derive(Clone)]
pub struct ClusterKey {
    seed: [u8; 32],
}

impl ClusterKey {
    pub fn generate() -> Self {
        Self { seed: ring::rand::generate(&SystemRandom::new()).expect("the kernel gives random bytes").expose() }
    }

    /// Writes a new file that only its owner can read, and flushes it.
    pub fn write(&self, path: &Path) -> Result<(), KeyError> {
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AlreadyExists => KeyError::Exists(path.into()),
            _ => KeyError::Io { action: "write", path: path.into(), cause },
        };
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path).map_err(failed)?;
        let directory = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
        writeln!(file, "{PREFIX}{}", hex::encode(self.seed))
            .and_then(|()| file.sync_all())
            .and_then(|()| File::open(directory)?.sync_all())
            .map_err(|cause| {
                // Half a key would stand in the way of the next attempt.
                let _ = fs::remove_file(path);
                failed(cause)
            })
    }

    pub fn read(path: &Path) -> Result<Self, KeyError> {
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::NotFound => KeyError::Missing(path.into()),
            _ => KeyError::Io { action: "read", path: path.into(), cause },
        };
        let file = File::open(path).map_err(failed)?;
        let mut contents = Vec::new();
        (&file).take(FILE_BYTES_MAX).read_to_end(&mut contents).map_err(failed)?;
        let key = Self::parse(&contents).ok_or_else(|| KeyError::Malformed(path.into()))?;
        match file.metadata().map_err(failed)?.permissions().mode() & 0o777 {
            mode if mode & 0o077 == 0 => Ok(key),
            mode => Err(KeyError::Exposed { path: path.into(), mode }),
        }
    }

    fn parse(contents: &[u8]) -> Option<Self> {
        let text = str::from_utf8(contents).ok()?.trim_start_matches('\u{feff}');
        let text = text.split_whitespace().collect::<String>().to_ascii_lowercase();
        Some(Self { seed: hex::FromHex::from_hex(text.strip_prefix(PREFIX)?).ok()? })
    }

    /// Sixteen hexadecimal digits that tell keys apart, and are safe to store and show.
    pub fn fingerprint(&self) -> String {
        let named = [b"weft cluster key fingerprint".as_slice(), &self.seed].concat();
        hex::encode(&digest(&SHA256, &named).as_ref()[..8])
    }

    /// The signing key, with its raw public key (RFC 7250) in place of a certificate.
    pub(crate) fn identity(&self) -> Arc<CertifiedKey> {
        let document = PrivatePkcs8KeyDer::from([PKCS8_START.as_slice(), &self.seed].concat());
        let signer = rustls::crypto::ring::sign::any_eddsa_type(&document).expect("every seed gives an Ed25519 key");
        let public = signer.public_key().expect("an Ed25519 key has a public half").to_vec();
        Arc::new(CertifiedKey::new(vec![public.into()], signer))
    }
}

impl std::fmt::Debug for ClusterKey {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "ClusterKey({})", self.fingerprint())
    }
}
