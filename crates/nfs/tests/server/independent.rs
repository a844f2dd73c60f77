//! Every procedure through a client that shares no code with the server, so a field in the wrong place shows.

use nfs3_client::Nfs3ConnectionBuilder;
use nfs3_client::nfs3_types::nfs3::*;
use nfs3_client::nfs3_types::rpc::{auth_unix, opaque_auth};
use nfs3_client::nfs3_types::xdr_codec::Opaque;
use nfs3_client::tokio::TokioConnector;

use crate::client::noise;
use crate::node::Node;

fn at(directory: &nfs_fh3, name: &'static str) -> diropargs3<'static> {
    diropargs3 { dir: directory.clone(), name: name.as_bytes().into() }
}

#[tokio::test]
async fn another_client_finds_mounts_and_uses_a_share() -> Result<(), Box<dyn std::error::Error>> {
    let node = Node::start();
    let user = auth_unix { stamp: 9, machinename: Opaque::borrowed(b"elsewhere"), uid: 0, gid: 44, gids: vec![5, 6] };
    let mut nfs = Nfs3ConnectionBuilder::new(TokioConnector, "127.0.0.1", "/default")
        .portmapper_port(node.portmap.port())
        .connect_from_privileged_port(false)
        .credential(opaque_auth::auth_unix(&user))
        .mount()
        .await?;
    let root = nfs.root_nfs_fh3();
    let mode = |mode| sattr3 { mode: Nfs3Option::Some(mode), ..sattr3::default() };
    nfs.null().await?;

    let info = nfs.fsinfo(&FSINFO3args { fsroot: root.clone() }).await?.unwrap();
    assert_eq!([info.rtmax, info.rtpref, info.wtmax, info.wtpref], [1 << 20; 4]);
    assert_eq!(
        (info.wtmult, info.maxfilesize, info.time_delta.nseconds, info.properties),
        (4096, i64::MAX as u64, 1, 27)
    );
    let path = nfs.pathconf(&PATHCONF3args { object: root.clone() }).await?.unwrap();
    assert!(path.name_max == 255 && path.no_trunc && !path.case_insensitive && path.case_preserving);
    let usage = nfs.fsstat(&FSSTAT3args { fsroot: root.clone() }).await?.unwrap();
    assert!(usage.tbytes <= 512 << 20 && usage.abytes > 256 << 20 && usage.tfiles > usage.ffiles);

    let directory =
        nfs.mkdir(&MKDIR3args { where_: at(&root, "d"), attributes: mode(0o750) }).await?.unwrap().obj.unwrap();
    let create = CREATE3args { where_: at(&directory, "f"), how: createhow3::GUARDED(mode(0o640)) };
    let file = nfs.create(&create).await?.unwrap().obj.unwrap();
    let data = noise(1, 100_001);
    let (stable, count) = (stable_how::UNSTABLE, data.len() as u32);
    let write = WRITE3args { file: file.clone(), offset: 7, count, stable, data: Opaque::borrowed(&data) };
    let written = nfs.write(&write).await?.unwrap();
    assert_eq!((written.count, written.committed, written.file_wcc.before.unwrap().size), (count, stable, 0));
    assert_eq!(nfs.commit(&COMMIT3args { file: file.clone(), offset: 0, count: 0 }).await?.unwrap().verf, written.verf);
    let read = nfs.read(&READ3args { file: file.clone(), offset: 7, count: 1 << 20 }).await?.unwrap();
    assert!(read.eof && read.count == count && read.data.as_ref() == data);

    let (atime, mtime) = (nfstime3 { seconds: 1, nseconds: 2 }, nfstime3 { seconds: u32::MAX, nseconds: 4 });
    let new_attributes = sattr3 {
        uid: Nfs3Option::Some(33),
        size: Nfs3Option::Some(1 << 40),
        atime: set_atime::SET_TO_CLIENT_TIME(atime),
        mtime: set_mtime::SET_TO_CLIENT_TIME(mtime),
        ..sattr3::default()
    };
    nfs.setattr(&SETATTR3args { object: file.clone(), new_attributes, guard: Nfs3Option::None }).await?.unwrap();
    nfs.link(&LINK3args { file: file.clone(), link: at(&root, "hard") }).await?.unwrap();
    let got = nfs.getattr(&GETATTR3args { object: file.clone() }).await?.unwrap().obj_attributes;
    assert_eq!((got.type_, got.mode, got.nlink, got.uid, got.gid), (ftype3::NF3REG, 0o640, 2, 33, 44));
    assert_eq!((got.size, got.fsid, got.atime, got.mtime), (1 << 40, 1, atime, mtime));
    let access = nfs.access(&ACCESS3args { object: file.clone(), access: 0x3f }).await?.unwrap().access;
    assert_eq!(access, ACCESS3_READ | ACCESS3_MODIFY | ACCESS3_EXTEND);

    let symlink = symlinkdata3 { symlink_attributes: mode(0o777), symlink_data: nfspath3(Opaque::borrowed(b"d/f")) };
    let symlink = nfs.symlink(&SYMLINK3args { where_: at(&root, "soft"), symlink }).await?.unwrap().obj.unwrap();
    assert_eq!(nfs.readlink(&READLINK3args { symlink }).await?.unwrap().data.0.as_ref(), b"d/f");
    let device = devicedata3 { dev_attributes: mode(0o600), spec: specdata3 { specdata1: 8, specdata2: 3 } };
    let made = nfs.mknod(&MKNOD3args { where_: at(&root, "disk"), what: mknoddata3::NF3BLK(device) }).await?.unwrap();
    let made = made.obj_attributes.unwrap();
    assert_eq!((made.type_, made.rdev.specdata1, made.rdev.specdata2), (ftype3::NF3BLK, 8, 3));

    nfs.rename(&RENAME3args { from: at(&directory, "f"), to: at(&root, "moved") }).await?.unwrap();
    nfs.rmdir(&RMDIR3args { object: at(&root, "d") }).await?.unwrap();
    nfs.remove(&REMOVE3args { object: at(&root, "hard") }).await?.unwrap();
    let found = nfs.lookup(&LOOKUP3args { what: at(&root, "moved") }).await?.unwrap();
    assert_eq!((&found.object, found.dir_attributes.unwrap().mode), (&file, 0o1777));
    let missing = nfs.lookup(&LOOKUP3args { what: at(&root, "hard") }).await?;
    assert!(matches!(missing, Nfs3Result::Err((nfsstat3::NFS3ERR_NOENT, _))));

    let (cookie, cookieverf) = (0, cookieverf3::default());
    let listed =
        nfs.readdir(&READDIR3args { dir: root.clone(), cookie, cookieverf, count: 4096 }).await?.unwrap().reply;
    let mut names: Vec<_> = listed.entries.0.iter().map(|entry| str::from_utf8(&entry.name.0).unwrap()).collect();
    names.sort_unstable();
    assert!(listed.eof && names == [".", "..", "disk", "moved", "soft"]);
    let plus = READDIRPLUS3args { dir: root, cookie, cookieverf, dircount: 4096, maxcount: 4096 };
    let entries = nfs.readdirplus(&plus).await?.unwrap().reply.entries.0;
    let moved = entries.into_iter().find(|entry| entry.fileid == got.fileid).unwrap();
    assert_eq!((moved.name_handle.unwrap(), moved.name_attributes.unwrap().nlink), (file, 1));

    assert_eq!(nfs.mount_client.dump().await?.0[0].ml_hostname.0.as_ref(), b"127.0.0.1");
    assert_eq!(nfs.mount_client.export().await?.0[1].ex_dir.0.as_ref(), b"/other");
    Ok(nfs.unmount().await?)
}
