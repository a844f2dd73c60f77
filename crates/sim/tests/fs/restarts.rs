use weft_fs::{RETRY_LIFETIME, ROOT};

use crate::*;

#[test]
fn a_late_retry_changes_nothing_also_after_a_power_loss() {
    let mut machine = machine();
    let calls = async |root: &User| {
        let file = root.create(&root.caller, request(1), ROOT, b"f", CreateMode::Guarded, &mode(0o644)).await?.inode;
        root.write(&root.caller, request(2), file, 0, Bytes::from_static(b"old"), Stability::Stable).await?;
        root.setattr(&root.caller, request(3), file, &size(1), None).await?;
        root.rename(&root.caller, request(4), (ROOT, b"f"), (ROOT, b"g")).await?;
        anyhow::Ok(file)
    };
    let newest = sound_life(&mut machine, async |root| Ok(root.put(calls(&root).await?, 0, b"new").await?));
    sound_life(&mut machine, async |root| {
        assert_eq!(root.getattr(calls(&root).await?).await?, newest);
        assert_eq!(
            (root.find(ROOT, "f").await, root.get(newest.inode, 0, 9).await?),
            (Err(Error::NotFound), b"new".into())
        );
        root.unlink(ROOT, "g").await?;
        assert_eq!(calls(&root).await?, newest.inode);
        let stranger = Some(Request { client: 2, hash: 3 });
        assert_eq!(root.setattr(&root.caller, stranger, newest.inode, &size(1), None).await, Err(Error::Stale));
        Ok(())
    });
}

#[test]
fn a_retry_beside_its_original_runs_once() {
    on_new_share(async |root| {
        let new = mode(0o755);
        let send = || root.mkdir(&root.caller, request(1), ROOT, b"d", &new);
        let (first, second) = futures_util::future::try_join(send(), send()).await?;
        assert_eq!(first.inode, second.inode);
        Ok(())
    });
}

#[test]
fn an_expired_request_is_forgotten_for_good() {
    let mut machine = machine();
    let send = async |root: &User| root.mkdir(&root.caller, request(1), ROOT, b"d", &mode(0o755)).await.err();
    sound_life(&mut machine, async |root| {
        assert_eq!(send(&root).await, None);
        root.shard().world().sleep(RETRY_LIFETIME * 9 / 10).await;
        assert_eq!(send(&root).await, None);
        root.shard().world().sleep(RETRY_LIFETIME / 4).await;
        assert_eq!(send(&root).await, Some(Error::Exists));
        Ok(())
    });
    assert_eq!(sound_life(&mut machine, async |root| Ok(send(&root).await)), Some(Error::Exists));
}

#[test]
fn a_restart_keeps_cookies_and_the_description_and_changes_the_verifier_and_counters() {
    let mut machine = machine();
    let look = async |root: &User| {
        let cookie = root.readdir(&root.caller, ROOT, WHOLE).await?.entries[2].cookie;
        let written = root.put(root.find(ROOT, "f").await?, 0, b"x").await?;
        anyhow::Ok((cookie, root.verifier(), written.change))
    };
    let before = sound_life(&mut machine, async |root| {
        assert_eq!(root.description().await?, None);
        root.set_description(b"record").await?;
        root.file(ROOT, "f", 0o644).await?;
        look(&root).await
    });
    sound_life(&mut machine, async |root| {
        let after = look(&root).await?;
        assert!(after.0 == before.0 && after.1 != before.1 && after.2 > before.2 + (1 << 32));
        assert_eq!(root.description().await?, Some(b"record".into()));
        Ok(())
    });
}
