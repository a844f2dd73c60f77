//! What a run is pointed at, and the parts that all kinds of address share.

use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::nfs;

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Nfs(nfs::Target),
    Nbd { server: Server, name: String },
    Iscsi(Unit),
    Vhost(PathBuf),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Server {
    Tcp(String, u16),
    Unix(PathBuf),
}

/// A logical unit of an iSCSI target.
#[derive(Clone, Debug, PartialEq)]
pub struct Unit {
    pub server: Server,
    pub target: String,
    pub number: u16,
    /// The user and the secret.
    pub chap: Option<(String, String)>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}; `weft bench --help` shows the forms of a target")]
pub struct BadTarget(pub(crate) &'static str);

const ISCSI_PORT: u16 = 3260;
/// What SCSI's flat addressing can name.
const UNITS_MAX: u16 = 1 << 14;
/// As for libiscsi's tools. It keeps the secret out of the list of processes.
const SECRET_VARIABLE: &str = "LIBISCSI_CHAP_PASSWORD";

impl FromStr for Target {
    type Err = BadTarget;

    fn from_str(text: &str) -> Result<Self, BadTarget> {
        let text = text.trim();
        let (scheme, rest) = text.split_once(':').unwrap_or(("", text));
        match (&*scheme.to_ascii_lowercase(), rest.strip_prefix("//")) {
            ("nbd", Some(rest)) => {
                let (authority, name) = rest.split_once('/').unwrap_or((rest, ""));
                Ok(Self::Nbd { server: tcp(authority, weft_nbd::PORT)?, name: decoded(name)? })
            }
            ("nbd+unix", Some(rest)) => {
                let (name, socket) = rest.split_once("?socket=").ok_or(BadTarget("?socket=PATH is missing"))?;
                let name = decoded(name.strip_prefix('/').unwrap_or(name))?;
                Ok(Self::Nbd { server: Server::Unix(decoded(socket)?.into()), name })
            }
            ("iscsi", Some(rest)) => unit(rest).map(Self::Iscsi),
            ("vhost-user", _) => Ok(Self::Vhost(rest.into())),
            _ if text.starts_with(['/', '.']) || !text.contains(':') => Ok(Self::Vhost(text.into())),
            _ => text.parse().map(Self::Nfs),
        }
    }
}

fn unit(text: &str) -> Result<Unit, BadTarget> {
    let (user, rest) = text.rsplit_once('@').map_or((None, text), |(user, rest)| (Some(user), rest));
    let [authority, target, number] = rest.split('/').collect::<Vec<_>>()[..] else {
        return Err(BadTarget("the target's name or the LUN is missing"));
    };
    let chap = user.map(|user| match user.split_once('%') {
        Some((user, secret)) => Ok((user.to_owned(), secret.to_owned())),
        None => match std::env::var(SECRET_VARIABLE) {
            Ok(secret) => Ok((user.to_owned(), secret)),
            Err(_) => Err(BadTarget("the CHAP secret is missing")),
        },
    });
    let number = number.parse().ok().filter(|&number| number < UNITS_MAX);
    Ok(Unit {
        server: tcp(authority, ISCSI_PORT)?,
        target: decoded(target)?,
        number: number.ok_or(BadTarget("a LUN is a number below 16384"))?,
        chap: chap.transpose()?,
    })
}

fn tcp(authority: &str, usual_port: u16) -> Result<Server, BadTarget> {
    host_and_port(authority).map(|(host, port)| Server::Tcp(host, port.unwrap_or(usual_port)))
}

fn decoded(text: &str) -> Result<String, BadTarget> {
    Ok(percent_decode_str(text).decode_utf8().map_err(|_| BadTarget("a name is not UTF-8"))?.into())
}

pub fn port(text: &str) -> Result<u16, BadTarget> {
    text.parse().map_err(|_| BadTarget("a port is a number up to 65535"))
}

/// Gives an IPv6 address without its brackets.
pub fn host_and_port(authority: &str) -> Result<(String, Option<u16>), BadTarget> {
    let (host, number) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => (host, Some(port).filter(|port| !port.is_empty())),
        _ => (authority, None),
    };
    let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address,
        None if host.is_empty() => return Err(BadTarget("the host is missing")),
        None if host.contains(':') => return Err(BadTarget("an IPv6 address needs brackets")),
        None => host,
    };
    Ok((host.to_owned(), number.map(port).transpose()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_names_its_protocol() {
        let tcp = |host: &str, port| Server::Tcp(host.to_owned(), port);
        let nbd = |server, name: &str| Target::Nbd { server, name: name.to_owned() };
        let chap = Some(("me".to_owned(), "a/b%@c".to_owned()));
        let unit = Unit { server: tcp("::1", 3260), target: "iqn.2001-04.org:x".to_owned(), number: 3, chap };
        for (text, expected) in [
            ("NBD://host", nbd(tcp("host", 10809), "")),
            ("nbd://host:7/my%20disk", nbd(tcp("host", 7), "my disk")),
            ("nbd+unix:///disk?socket=/a%20b", nbd(Server::Unix("/a b".into()), "disk")),
            ("iscsi://me%a/b%@c@[::1]/iqn.2001-04.org:x/3", Target::Iscsi(unit)),
            ("vhost-user:a:b", Target::Vhost("a:b".into())),
            ("/run/a:b.sock", Target::Vhost("/run/a:b.sock".into())),
            ("disk.sock", Target::Vhost("disk.sock".into())),
            ("nbd:/share", Target::Nfs("nbd:/share".parse().unwrap())),
        ] {
            assert_eq!(text.parse::<Target>().unwrap(), expected);
        }
    }

    #[test]
    fn a_bad_target_is_told_its_fault() {
        for (text, fault) in [
            ("nbds://host/disk", "not known"),
            ("nbd:///disk", "host is missing"),
            ("nbd+unix:///disk", "socket"),
            ("iscsi://host/iqn.2001-04.org:x", "LUN is missing"),
            ("iscsi://host/iqn.2001-04.org:x/16384", "below"),
        ] {
            assert!(text.parse::<Target>().unwrap_err().0.contains(fault), "{text}");
        }
    }
}
