//! What a user says about etcd, checked and turned into endpoints. Nothing here touches the network.

use std::fs;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Uri};

use crate::ConnectError;
use crate::member::root_cause;
use crate::wire::AuthenticateRequest;

const PORT: u16 = 2379;
const PREFIX: &str = "/weft/";
/// So that the largest transaction, with this before each key, is still within etcd's limit.
const PREFIX_BYTES_MAX: usize = 128;
/// Far more than a stream's window, so that watchers that are behind cannot hold up other calls.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
/// Allows for one lost packet.
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Options {
    /// Each is `[http[s]://]HOST[:PORT]`, or several of those. With any of the files below, the default is https.
    pub endpoints: Vec<String>,
    /// All keys live under it. It is made to end with a slash.
    pub prefix: String,
    /// PEM, as are the next two. Without it, the system's authorities are trusted.
    pub ca_file: Option<PathBuf>,
    pub certificate_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub user: Option<String>,
    pub password: Option<String>,
    /// How much of etcd's history is kept. Compaction is for the whole of etcd, not only for the prefix.
    pub history: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            endpoints: Vec::new(),
            prefix: PREFIX.into(),
            ca_file: None,
            certificate_file: None,
            key_file: None,
            user: None,
            password: None,
            history: Duration::from_secs(300),
        }
    }
}

impl Options {
    pub(crate) fn prefix(&self) -> Result<String, ConnectError> {
        match self.prefix.trim() {
            "" => Ok(PREFIX.into()),
            long if long.len() > PREFIX_BYTES_MAX => {
                Err(invalid(format!("the etcd prefix is longer than {PREFIX_BYTES_MAX} bytes")))
            }
            prefix => Ok(format!("{}/", prefix.strip_suffix('/').unwrap_or(prefix))),
        }
    }

    pub(crate) fn credentials(&self) -> Result<Option<AuthenticateRequest>, ConnectError> {
        match (&self.user, &self.password) {
            (Some(user), Some(password)) => {
                let password = password.trim_end_matches(['\r', '\n']).into();
                Ok(Some(AuthenticateRequest { name: user.trim().into(), password }))
            }
            (None, None) => Ok(None),
            _ => Err(invalid("an etcd user and its password go together; give both or neither")),
        }
    }

    pub(crate) fn endpoints(&self) -> Result<Vec<Endpoint>, ConnectError> {
        let words = self.endpoints.iter().flat_map(|list| list.split(|c: char| c == ',' || c.is_whitespace()));
        let endpoints: Vec<_> = words.filter(|word| !word.is_empty()).map(|word| self.endpoint(word)).collect();
        if endpoints.is_empty() {
            return Err(invalid(format!("no etcd endpoint was given; name one as HOST or HOST:{PORT}")));
        }
        endpoints.into_iter().collect()
    }

    fn endpoint(&self, word: &str) -> Result<Endpoint, ConnectError> {
        let has_files = self.ca_file.is_some() || self.certificate_file.is_some() || self.key_file.is_some();
        let uri = uri(word, has_files).ok_or_else(|| {
            invalid(format!("{word:?} is not an etcd endpoint; write HOST, HOST:PORT or https://HOST:PORT"))
        })?;
        let endpoint = Endpoint::from(uri.clone())
            .connect_timeout(CONNECT_PATIENCE)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        if uri.scheme_str() == Some("https") {
            let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
            endpoint.tls_config(self.tls()?.domain_name(host)).map_err(|error| {
                invalid(format!("cannot use the certificates for etcd ({}); check their files", root_cause(&error)))
            })
        } else if has_files {
            Err(invalid(format!("{word} would not use the certificates that were given; write https://")))
        } else {
            Ok(endpoint)
        }
    }

    fn tls(&self) -> Result<ClientTlsConfig, ConnectError> {
        let tls = match &self.ca_file {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem(path, "CERTIFICATE")?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        match (&self.certificate_file, &self.key_file) {
            (Some(certificate), Some(key)) => {
                Ok(tls.identity(Identity::from_pem(pem(certificate, "CERTIFICATE")?, pem(key, "PRIVATE KEY")?)))
            }
            (None, None) => Ok(tls),
            _ => Err(invalid("a client certificate for etcd and its key go together; give both or neither")),
        }
    }
}

fn uri(word: &str, prefers_tls: bool) -> Option<Uri> {
    let word = word.to_ascii_lowercase();
    let (scheme, address) = word.split_once("://").unwrap_or((if prefers_tls { "https" } else { "http" }, &word));
    let address = address.trim_end_matches('/');
    let (host, port) = match address.rsplit_once(':') {
        _ if address.parse::<Ipv6Addr>().is_ok() => (format!("[{address}]"), PORT),
        Some((host, port)) if !address.ends_with(']') => (host.into(), port.parse().ok()?),
        _ => (address.into(), PORT),
    };
    let uri: Uri = format!("{scheme}://{host}:{port}").parse().ok()?;
    (matches!(scheme, "http" | "https") && !host.is_empty() && uri.host() == Some(&host)).then_some(uri)
}

fn pem(path: &Path, label: &str) -> Result<Vec<u8>, ConnectError> {
    let bytes = fs::read(path).map_err(|error| invalid(format!("cannot read {}: {error}", path.display())))?;
    if !String::from_utf8_lossy(&bytes).contains(&format!(" {label}-----")) {
        return Err(invalid(format!("{} holds no {} in PEM format", path.display(), label.to_lowercase())));
    }
    Ok(bytes)
}

fn invalid(message: impl Into<String>) -> ConnectError {
    ConnectError::Options(message.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(typed: &str) -> Result<Vec<String>, ConnectError> {
        let endpoints = Options { endpoints: vec![typed.into()], ..Options::default() }.endpoints()?;
        Ok(endpoints.iter().map(|endpoint| endpoint.uri().to_string()).collect())
    }

    #[test]
    fn endpoints_are_taken_as_people_type_them() {
        assert_eq!(
            parse(" a, b:1 HTTP://C/,,::1\t[::1] [::1]:2\r\n").unwrap(),
            ["a:2379", "b:1", "c:2379", "[::1]:2379", "[::1]:2379", "[::1]:2"].map(|host| format!("http://{host}/"))
        );
        for typed in [" , ", "a:", "a:b", "a:70000", ":1", "ftp://a", "http://", "a/path", "user@a", "a:1:2", "é"] {
            assert!(parse(typed).is_err(), "{typed}");
        }
    }

    #[test]
    fn certificates_are_never_silently_left_out() {
        assert_eq!(uri("a", true).unwrap(), "https://a:2379/");
        let options = Options { endpoints: vec!["http://a".into()], ca_file: Some("ca".into()), ..Options::default() };
        assert!(options.endpoints().unwrap_err().to_string().contains("write https://"));
    }
}
