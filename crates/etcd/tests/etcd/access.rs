//! Certificates, users, and endpoints of the wrong cluster.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::join_all;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use weft_coordinator::{Coordinator, Leases};
use weft_etcd::{Etcd, LocalOptions, Options};

use crate::conformance::{conforms, put};
use crate::rig::{LIFETIME, Rig, run};

/// A new authority, and a certificate of its making for loopback with its key.
fn certificates(directory: &Path, name: &str) -> [PathBuf; 3] {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
    [("ca", authority.pem()), ("crt", certificate.pem()), ("key", key.serialize_pem())].map(|(extension, pem)| {
        let path = directory.join(name).with_extension(extension);
        fs::write(&path, pem).unwrap();
        path
    })
}

async fn assert_refused(cases: impl IntoIterator<Item = (Options, &str)>) {
    join_all(cases.into_iter().map(async |(options, expected)| {
        let error = Etcd::connect(options).await.err().expect(expected).to_string();
        assert!(error.contains(expected), "{error}");
    }))
    .await;
}

#[test]
fn over_tls_both_sides_prove_themselves() {
    let directory = tempfile::tempdir().unwrap();
    let [ca, certificate, key] = certificates(directory.path(), "ours");
    let [other_ca, other_certificate, other_key] = certificates(directory.path(), "theirs").map(Some);
    let arguments = vec!["--client-cert-auth".into(), format!("--trusted-ca-file={}", ca.display())];
    let tls_files = Some((certificate.clone(), key.clone()));
    let Some(rig) = Rig::with(LocalOptions { tls_files, arguments, ..LocalOptions::loopback(1) }) else { return };
    let [ca_file, certificate_file, key_file] = [ca, certificate, key].map(Some);
    let good = || Options {
        ca_file: ca_file.clone(),
        certificate_file: certificate_file.clone(),
        key_file: key_file.clone(),
        ..rig.cluster.options()
    };
    run(async {
        let etcd = Etcd::connect(good()).await.unwrap();
        conforms(&etcd).await;
        assert!(etcd.renew(etcd.grant(LIFETIME).await.unwrap().0).await.unwrap());
        let plain = vec![rig.cluster.endpoints()[0].replace("https", "http")];
        assert_refused([
            (Options { ca_file: other_ca, ..good() }, "check the CA file"),
            (Options { certificate_file: other_certificate, key_file: other_key.clone(), ..good() }, "certificate"),
            (Options { certificate_file: None, key_file: None, ..good() }, "certificate"),
            (Options { key_file: other_key, ..good() }, "cannot use the certificates"),
            (Options { key_file: None, ..good() }, "both or neither"),
            (Options { ca_file: key_file.clone(), ..good() }, "ours.key holds no certificate"),
            (Options { endpoints: plain, ..Options::default() }, "https"),
        ])
        .await;
    });
}

#[test]
fn a_user_logs_in_again_when_its_token_expires_or_roles_change() {
    let Some(rig) = Rig::with_arguments("--auth-token-ttl=1 --bcrypt-cost=4") else { return };
    let user = |user: &str, password: &str| Options {
        user: Some(user.into()),
        password: Some(password.into()),
        ..rig.cluster.options()
    };
    run(async {
        // While etcd still asks for no login.
        let etcd = Etcd::connect(user("weft", "secret\n")).await.unwrap();
        let setup = "user add root:root, user grant-role root root, user add weft:secret, role add weft, \
                     role grant-permission weft --prefix readwrite /weft/, user grant-role weft weft, auth enable";
        setup.split(", ").for_each(|words| drop(rig.etcdctl(words)));
        etcd.commit(put("0", "")).await.unwrap();
        // etcd looks for expired tokens once a second. It gives no sign of that, and asking would extend them.
        tokio::time::sleep(Duration::from_millis(2500)).await;
        conforms(&etcd).await;
        let (lease, _) = etcd.grant(10 * LIFETIME).await.unwrap();
        rig.etcdctl("--user root:root role add other");
        assert!(etcd.renew(lease).await.unwrap());
        etcd.commit(put("0", "")).await.unwrap();
        assert_refused([
            (user("weft", "wrong"), "password for etcd is wrong"),
            (user("nobody", "secret"), "password for etcd is wrong"),
            (rig.cluster.options(), "give a user"),
            (Options { prefix: "/other".into(), ..user("weft", "secret") }, "permission denied"),
        ])
        .await;
    });
}

#[test]
fn an_endpoint_of_another_cluster_is_never_used() {
    let (Some(mut ours), Some(mut theirs)) = (Rig::start(1), Rig::start(1)) else { return };
    run(async {
        let endpoints = [ours.cluster.endpoints(), theirs.cluster.endpoints()].concat();
        let etcd = Etcd::connect(Options { endpoints, ..Options::default() }).await.unwrap();
        etcd.commit(put("key", "")).await.unwrap();
        // Whichever answered first is the right one.
        if ours.etcdctl("get /weft/key").is_empty() {
            std::mem::swap(&mut ours, &mut theirs);
        }
        ours.cluster.kill(0);
        let error = etcd.commit(put("key", "")).await.unwrap_err();
        assert!(error.to_string().contains("another etcd cluster"), "{error}");
        assert_eq!(theirs.etcdctl("get /weft/key"), "");
    });
}
