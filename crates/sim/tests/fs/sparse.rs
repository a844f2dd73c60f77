use futures_util::future::try_join;
use weft_fs::{COPY_BYTES_MAX, FILE_BYTES_MAX, NAME_CHARGE_BYTES, ROOT};

use crate::*;

const MIB: u64 = 1 << 20;

/// No data is a zero here, so a zero is a hole.
fn overwrite(model: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    model.resize(model.len().max(offset + bytes.len()), 0);
    model[offset..][..bytes.len()].copy_from_slice(bytes);
}

#[test]
fn holes_follow_a_model_to_the_byte_through_power_losses() {
    let (mut machine, mut models) = (machine(), [vec![1], vec![1]]);
    let world = machine.world.clone();
    let files = sound_life(&mut machine, async |root| {
        let files = [root.file(ROOT, "a", 0).await?, root.file(ROOT, "b", 0).await?];
        try_join(root.put(files[0], 0, &[1]), root.put(files[1], 0, &[1])).await?;
        Ok(files)
    });
    for _ in 0..20 {
        sound_life(&mut machine, async |root| {
            for _ in 0..25 {
                let side = world.within(0..2) as usize;
                let (file, other, source) = (files[side], files[1 - side], models[1 - side].clone());
                let model = &mut models[side];
                assert!(root.get(file, 0, u32::MAX).await? == *model);
                assert_eq!(
                    root.getattr(file).await?.used_bytes,
                    model.iter().filter(|&&byte| byte != 0).count() as u64
                );
                let (offset, bytes) = (world.within(0..300_000), world.scaled(1..200_000));
                let (start, end) = (offset as usize, (offset + bytes) as usize);
                for to_data in [true, false] {
                    let found = (start..model.len()).find(|&at| (model[at] != 0) == to_data);
                    let expected = (found.unwrap_or(model.len()) as u64, found.is_none());
                    let expected = if start < model.len() { Ok(expected) } else { Err(Error::PastEnd) };
                    assert_eq!(root.seek(&root.caller, file, offset, to_data).await, expected);
                }
                match world.within(0..6) {
                    0 => {
                        root.allocate(&root.caller, None, file, offset, bytes).await?;
                        model.resize(model.len().max(end), 0);
                    }
                    1 => {
                        root.deallocate(&root.caller, None, file, offset, bytes).await?;
                        model.iter_mut().take(end).skip(start).for_each(|byte| *byte = 0);
                    }
                    2 | 3 => {
                        let (from, bytes) = (world.within(0..source.len() as u64), world.pick(&[0, bytes]));
                        let rest = &source[from as usize..];
                        let part = if bytes == 0 { rest } else { &rest[..rest.len().min(bytes as usize)] };
                        assert_eq!(
                            root.copy(&root.caller, (other, from), (file, offset), bytes).await?,
                            part.len() as u64
                        );
                        overwrite(model, start, part);
                    }
                    _ => {
                        let data: Vec<_> = (start..end).map(|at| (at % 251) as u8 + 1).collect();
                        root.write(&root.caller, None, file, offset, data.clone().into(), Stability::Unstable).await?;
                        assert_eq!(root.seek(&root.caller, file, offset, true).await?, (offset, false));
                        root.commit(file).await?;
                        overwrite(model, start, &data);
                    }
                }
            }
            Ok(())
        });
    }
}

#[test]
fn a_huge_range_is_searched_and_freed_exactly_while_the_file_is_being_written() {
    on_new_share(async |root| {
        let file = root.file(ROOT, "f", 0o644).await?;
        for part in 0..10 {
            root.put(file, part * 4 * MIB, &vec![1; 4 << 20]).await?;
        }
        for island in 1..=200 {
            root.put(file, island << 30, b"island").await?;
        }
        for start in [0, 8 * MIB] {
            assert_eq!(root.seek(&root.caller, file, start, false).await?, (40 * MIB, false));
        }
        assert_eq!(root.seek(&root.caller, file, 40 * MIB, true).await?, (1 << 30, false));
        let write = async {
            for island in 151..=200 {
                let bytes = Bytes::from_static(b"more");
                root.write(&root.caller, None, file, (island << 30) + 100, bytes, Stability::Unstable).await?;
                root.allocate(&root.caller, None, file, (island + 50) << 30, 1).await?;
            }
            Ok(())
        };
        try_join(root.deallocate(&root.caller, request(1), file, 1, (150 << 30) + 2), write).await?;
        assert_eq!(root.getattr(file).await?.used_bytes, 1 + 3 + 50 * 10);
        root.put(file, 5, b"new").await?;
        root.deallocate(&root.caller, request(1), file, 1, (150 << 30) + 2).await?;
        let rest = root.deallocate(&root.caller, None, file, 7, u64::MAX).await?.after.unwrap();
        assert_eq!((rest.size_bytes, rest.used_bytes), ((250 << 30) + 1, 3));
        Ok(())
    });
}

#[test]
fn allocating_is_refused_if_the_holes_would_not_fit() {
    on_new_share(async |root| {
        let file = root.file(ROOT, "f", 0o644).await?;
        let allocate = async |offset, bytes| root.allocate(&root.caller, None, file, offset, bytes).await.err();
        assert_eq!(allocate(0, 1 << 40).await, Some(Error::NoSpace));
        assert_eq!(
            [allocate(FILE_BYTES_MAX, 1).await, allocate(0, 0).await],
            [Some(Error::TooLarge), Some(Error::Invalid)]
        );
        root.put(file, 1000, &[1; 6000]).await?;
        root.set_quota(Some(NAME_CHARGE_BYTES + 10_000));
        assert_eq!([allocate(0, 10_001).await, allocate(0, 10_000).await], [Some(Error::Quota), None]);
        assert_eq!(root.getattr(file).await.map(|file| (file.size_bytes, file.used_bytes)), Ok((10_000, 6000)));
        Ok(())
    });
}

#[test]
fn a_copy_is_bounded_guarded_and_short_when_room_ends() {
    on_new_share(async |root| {
        let (from, to) = (root.file(ROOT, "from", 0o600).await?, root.file(ROOT, "to", 0o666).await?);
        root.put(from, 0, &vec![1; 3 << 20]).await?;
        root.put(from, 1 << 30, b"end").await?;
        let copy = async |from, to, bytes| root.copy(&root.caller, from, to, bytes).await;
        root.set_quota(Some(5 * MIB));
        assert_eq!(
            [copy((from, 0), (to, 0), 0).await, copy((from, MIB), (to, MIB), 0).await],
            [Ok(MIB), Err(Error::Quota)]
        );
        root.set_quota(None);
        assert_eq!(copy((from, 0), (to, 0), 0).await?, COPY_BYTES_MAX);
        assert_eq!(root.getattr(to).await.map(|to| (to.size_bytes, to.used_bytes)), Ok((COPY_BYTES_MAX, 3 * MIB)));
        assert_eq!(
            [copy((to, 0), (to, 9), 10).await, copy((to, 0), (to, 10), 10).await],
            [Err(Error::Invalid), Ok(10)]
        );
        assert_eq!(copy((to, COPY_BYTES_MAX), (from, 0), 0).await, Ok(0));
        assert_eq!(copy((to, COPY_BYTES_MAX + 1), (from, 0), 0).await, Err(Error::Invalid));
        assert_eq!(copy((from, 0), (to, u64::MAX), 1).await, Err(Error::TooLarge));
        assert_eq!(copy((from, 0), (ROOT, 0), 1).await, Err(Error::IsDirectory));

        let (bob, denied) = (Caller::new(2, 2), Some(Error::AccessDenied));
        assert_eq!(root.copy(&bob, (from, 0), (to, 0), 1).await.err(), denied);
        assert_eq!(root.copy(&bob, (to, 0), (from, 0), 1).await.err(), denied);
        assert_eq!(root.seek(&bob, from, 0, true).await.err(), denied);
        assert_eq!(root.allocate(&bob, None, from, 0, 1).await.err(), denied);
        assert_eq!(root.deallocate(&bob, None, from, 0, 1).await.err(), denied);
        Ok(())
    });
}
