//! The certificate under which the API is served beyond loopback. The node signs its own, unless it finds one.

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use rcgen::{CertificateParams, DnType, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

pub const CERTIFICATE_NAME: &str = "api-certificate.pem";
pub const KEY_NAME: &str = "api-key.pem";

pub struct Tls {
    pub acceptor: TlsAcceptor,
    /// The certificate's SHA-256, as `openssl x509 -fingerprint -sha256` prints it.
    pub fingerprint: String,
}

impl Tls {
    /// A new certificate is for `addresses` and the machine's name.
    pub fn load(directory: &Path, addresses: impl Iterator<Item = IpAddr>) -> Result<Self, Box<dyn Error>> {
        let (certificate, key) = (directory.join(CERTIFICATE_NAME), directory.join(KEY_NAME));
        if !certificate.exists() {
            if !key.exists() {
                store(directory, KEY_NAME, &KeyPair::generate()?.serialize_pem())?;
            }
            let host = rustix::system::uname().nodename().to_str().ok().filter(|it| it.is_ascii()).map(String::from);
            let names = addresses.map(|address| address.to_string()).chain(host).chain(["localhost".into()]);
            let mut subject = CertificateParams::new(Vec::from_iter(names))?;
            subject.distinguished_name.push(DnType::CommonName, "Weft admin API");
            let key = KeyPair::from_pem(&std::fs::read_to_string(&key)?)?;
            store(directory, CERTIFICATE_NAME, &subject.self_signed(&key)?.pem())?;
        }
        let chain = CertificateDer::pem_file_iter(certificate)?.collect::<Result<Vec<_>, _>>()?;
        let digest = ring::digest::digest(&ring::digest::SHA256, chain.first().ok_or("there is no certificate")?);
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is a long C build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?;
        let fingerprint = Vec::from_iter(digest.as_ref().iter().map(|byte| format!("{byte:02X}"))).join(":");
        Ok(Self { acceptor: Arc::new(config).into(), fingerprint })
    }
}

/// Private, and whole or not at all.
fn store(directory: &Path, name: &str, text: &str) -> std::io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist(directory.join(name))?;
    File::open(directory)?.sync_all()
}
