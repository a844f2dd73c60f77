use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::{ClusterKey, KeyError};

fn written() -> (ClusterKey, PathBuf, TempDir) {
    let (key, directory) = (ClusterKey::generate(), TempDir::new().unwrap());
    let path = directory.path().join("cluster.key");
    key.write(&path).unwrap();
    (key, path, directory)
}

#[test]
fn a_key_file_is_private_and_never_overwritten() {
    let (key, path, _directory) = written();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(matches!(ClusterKey::generate().write(&path), Err(KeyError::Exists(_))));
    assert_eq!(ClusterKey::read(&path).unwrap().fingerprint(), key.fingerprint());
    assert_ne!(ClusterKey::generate().fingerprint(), key.fingerprint());
}

/// Coordinators store it. The value is from `sha256sum`.
#[test]
fn the_fingerprint_of_a_key_never_changes() {
    let (_, path, _directory) = written();
    fs::write(&path, format!("weft-cluster-key-1:{}", "41".repeat(32))).unwrap();
    assert_eq!(format!("{:?}", ClusterKey::read(&path).unwrap()), "ClusterKey(10e07e12ddf0760c)");
}

#[test]
fn a_key_survives_editors_and_pasting() {
    let (key, path, _directory) = written();
    let text = fs::read_to_string(&path).unwrap();
    let (line, (front, back)) = (text.trim(), text.split_at(40));
    for text in [line.into(), format!("\u{feff}{line}\r\n\r\n"), format!(" \t{front}\n  {back} "), line.to_uppercase()]
    {
        fs::write(&path, &text).unwrap();
        assert_eq!(ClusterKey::read(&path).unwrap().fingerprint(), key.fingerprint(), "{text:?}");
    }
}

#[test]
fn a_missing_malformed_or_exposed_key_is_named() {
    let (_, path, directory) = written();
    let complaint = || ClusterKey::read(&path).unwrap_err().to_string();
    for mode in [0o640, 0o604, 0o620] {
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        assert!(complaint().contains(&format!("chmod 600 {}", path.display())));
    }
    let line = fs::read(&path).unwrap();
    for contents in [&[][..], &line[..line.len() - 3], &line[19..], &[&line[..], &line].concat(), &[0xff; 9000]] {
        fs::write(&path, contents).unwrap();
        assert!(complaint().contains("is not a cluster key"));
    }
    fs::remove_file(&path).unwrap();
    assert!(complaint().contains("weft cluster keygen") && complaint().starts_with("there is no"));
    assert!(matches!(ClusterKey::read(directory.path()), Err(KeyError::Io { .. })));
}
