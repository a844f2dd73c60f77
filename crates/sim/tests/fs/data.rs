use futures_util::future::try_join;
use weft_fs::{FILE_BYTES_MAX, IO_BYTES_MAX, NAME_CHARGE_BYTES, ROOT};

use crate::*;

#[test]
fn holes_read_as_zeros_and_take_no_space() {
    on_new_share(async |root| {
        let file = root.file(ROOT, "f", 0o644).await?;
        let sparse = root.put(file, 1 << 40, b"abc").await?;
        assert_eq!((sparse.size_bytes, sparse.used_bytes), ((1 << 40) + 3, 3));
        assert_eq!(root.get(file, (1 << 40) - 2, 100).await?, b"\0\0abc");
        assert_eq!(root.put(file, 0, &[7; 65_536]).await?.used_bytes, 65_539);
        assert_eq!(root.put(file, 0, &[0; 65_536]).await?.used_bytes, 3);
        root.set(file, size((1 << 40) + 1)).await?;
        assert_eq!(root.set(file, size(1 << 41)).await?.used_bytes, 1);
        assert_eq!(root.get(file, 1 << 40, 3).await?, b"a\0\0");
        Ok(())
    });
}

#[test]
fn reads_and_writes_stop_at_their_limits() {
    on_new_share(async |root| {
        let file = root.file(ROOT, "f", 0o644).await?;
        assert_eq!(root.put(file, 9, b"").await?.size_bytes, 0);
        assert_eq!(root.put(file, 0, &vec![1; IO_BYTES_MAX + 1]).await?.size_bytes, IO_BYTES_MAX as u64);
        assert_eq!(root.put(file, FILE_BYTES_MAX - 1, b"x").await?.size_bytes, FILE_BYTES_MAX);
        for offset in [FILE_BYTES_MAX, u64::MAX] {
            assert_eq!(root.put(file, offset, b"x").await, Err(Error::TooLarge));
            assert!(root.read(&root.caller, file, offset, 1).await.is_ok_and(|read| read.count == 0 && read.end));
        }
        assert!(
            root.read(&root.caller, file, 0, u32::MAX)
                .await
                .is_ok_and(|read| read.count as usize == IO_BYTES_MAX && !read.end)
        );
        assert_eq!(root.set(file, size(FILE_BYTES_MAX + 1)).await, Err(Error::TooLarge));
        assert_eq!(
            (root.set(ROOT, size(0)).await, root.put(ROOT, 0, b"x").await),
            (Err(Error::IsDirectory), Err(Error::IsDirectory))
        );
        Ok(())
    });
}

#[test]
fn a_huge_sparse_file_is_cut_exactly_while_it_is_being_written() {
    on_new_share(async |root| {
        let file = root.file(ROOT, "f", 0o644).await?;
        for island in 0..200 {
            root.put(file, island << 30, b"island").await?;
        }
        let write = async {
            for island in 0..50 {
                let bytes = Bytes::from_static(b"more");
                root.write(&root.caller, None, file, (island << 30) + 100, bytes, Stability::Unstable).await?;
                root.shard().world().yield_now().await;
            }
            Ok(())
        };
        try_join(root.set(file, size(90 << 30)), write).await?;
        assert_eq!(root.getattr(file).await?.used_bytes, 90 * 6 + 50 * 4);
        assert_eq!(root.set(file, size(60 << 30)).await?.used_bytes, 60 * 6 + 50 * 4);
        Ok(())
    });
}

#[test]
fn every_write_is_visible_in_the_attributes_although_the_clock_goes_back() {
    let mut machine = machine();
    let world = machine.world.clone();
    sound_life(&mut machine, async |root| {
        let file = root.file(ROOT, "f", 0o644).await?;
        let mut last = root.getattr(file).await?;
        for _ in 0..10 {
            world.shift_clock(-60);
            let next = root.put(file, 0, b"1").await?;
            assert!(next.mtime > last.mtime && next.ctime > last.ctime && next.change > last.change);
            root.get(file, 0, 1).await?;
            assert_eq!(root.getattr(file).await?, next);
            last = next;
        }
        Ok(())
    });
}

#[test]
fn a_quota_bounds_bytes_and_names_but_never_what_frees_or_overwrites() {
    on_new_share(async |root| {
        let file = root.file(ROOT, "f", 0o644).await?;
        assert!(root.statfs().await?.total_bytes > 1 << 30);
        root.set_quota(Some(1 << 60));
        let usage = root.statfs().await?;
        assert_eq!(usage.total_bytes, usage.used_bytes + usage.free_bytes);
        root.set_quota(Some(10_000));
        let room_bytes = 10_000 - NAME_CHARGE_BYTES;
        assert_eq!(root.statfs().await.map(|usage| (usage.total_bytes, usage.free_bytes)), Ok((10_000, room_bytes)));
        root.put(file, 0, &vec![1; room_bytes as usize]).await?;
        assert_eq!(root.put(file, room_bytes, b"x").await, Err(Error::Quota));
        assert_eq!(root.file(ROOT, "g", 0).await, Err(Error::Quota));
        assert_eq!(root.link(&root.caller, None, file, ROOT, b"g").await.err(), Some(Error::Quota));
        root.set_quota(Some(1000));
        assert_eq!(root.statfs().await?.free_bytes, 0);
        root.put(file, 0, b"overwritten").await?;
        root.set(file, size(5000)).await?;
        root.move_name((ROOT, "f"), (ROOT, "g")).await?;
        root.unlink(ROOT, "g").await?;
        assert_eq!(root.statfs().await.map(|usage| (usage.free_bytes, usage.files)), Ok((1000, 1)));
        Ok(())
    });
}
