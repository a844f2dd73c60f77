//! The address of an export: `HOST:/PATH` as for `mount`, or `nfs://HOST[:PORT]/PATH[?mountport=PORT]`.

use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::target::{BadTarget, host_and_port, port};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// A name or an IP address, without brackets.
    pub host: String,
    /// The portmapper is asked for a port that is not given.
    pub nfs_port: Option<u16>,
    pub mount_port: Option<u16>,
    pub path: Vec<u8>,
}

impl FromStr for Target {
    type Err = BadTarget;

    fn from_str(text: &str) -> Result<Self, BadTarget> {
        let text = text.trim();
        let (rest, mount_port, is_url) = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("nfs") => match rest.split_once('?') {
                Some((rest, query)) => {
                    (rest, Some(query.strip_prefix("mountport=").ok_or(BadTarget("unknown option"))?), true)
                }
                None => (rest, None, true),
            },
            Some(_) => return Err(BadTarget("its scheme is not known")),
            None => (text, None, false),
        };
        let (authority, path) = rest.split_at(rest.find('/').ok_or(BadTarget("the path is missing"))?);
        let (host, nfs_port) = host_and_port(authority)?;
        Ok(Self {
            host,
            nfs_port,
            mount_port: mount_port.map(port).transpose()?,
            path: if is_url { percent_decode_str(path).collect() } else { path.into() },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_optional_and_paths_are_decoded() {
        for (text, host, nfs_port, mount_port, path) in [
            ("nfs://filer/a/b", "filer", None, None, "/a/b"),
            (" NFS://10.0.0.1:2050/my%20files?mountport=7 ", "10.0.0.1", Some(2050), Some(7), "/my files"),
            ("filer:/a%20?b", "filer", None, None, "/a%20?b"),
            ("[::1]:/a", "::1", None, None, "/a"),
            ("nfs://[::1]/", "::1", None, None, "/"),
            ("nfs://[::1]:9/x", "::1", Some(9), None, "/x"),
        ] {
            let expected = Target { host: host.to_owned(), nfs_port, mount_port, path: path.into() };
            assert_eq!(text.parse::<Target>().unwrap(), expected);
        }
    }

    #[test]
    fn a_bad_target_is_told_its_fault() {
        for (text, fault) in [
            ("smb://filer/share", "not known"),
            ("nfs://filer", "path is missing"),
            ("nfs:///share", "host is missing"),
            ("nfs://filer:99999/share", "65535"),
            ("nfs://::1/share", "brackets"),
            ("nfs://filer/share?vers=4", "unknown option"),
        ] {
            assert!(text.parse::<Target>().unwrap_err().0.contains(fault), "{text}");
        }
    }
}
