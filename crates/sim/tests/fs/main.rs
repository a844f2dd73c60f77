//! What a file system does, call by call, on the simulated machine.

mod acls;
mod checker;
mod data;
mod distributed;
mod holds;
mod locks;
mod names;
mod permissions;
mod restarts;
mod sharing;
mod sparse;
mod xattrs;

use std::ops::Deref;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use weft_fabric::Access;
use weft_fs::{Attributes, Caller, CreateMode, Error, Fs, NewAttributes, Page, Request, Stability};
use weft_sim::{Machine, Setup, SimWorld};

const WHOLE: Page = Page { cookie: 0, bytes_max: usize::MAX, bytes_per_entry: 0, attributes: true };

/// One user's view of a share.
struct User {
    fs: Arc<Fs>,
    caller: Caller,
}

impl Deref for User {
    type Target = Fs;

    fn deref(&self) -> &Fs {
        &self.fs
    }
}

fn mode(mode: u32) -> NewAttributes {
    NewAttributes { mode: Some(mode), ..NewAttributes::default() }
}

fn size(bytes: u64) -> NewAttributes {
    NewAttributes { size_bytes: Some(bytes), ..NewAttributes::default() }
}

fn request(hash: u64) -> Option<Request> {
    Some(Request { client: 1, hash })
}

impl User {
    /// With a group of the same number.
    fn other(&self, uid: u32) -> Self {
        Self { fs: self.fs.clone(), caller: Caller::new(uid, uid) }
    }

    async fn file(&self, directory: u64, name: &str, bits: u32) -> Result<u64, Error> {
        Ok(self.create(&self.caller, None, directory, name.as_bytes(), CreateMode::Guarded, &mode(bits)).await?.inode)
    }

    async fn directory(&self, directory: u64, name: &str, bits: u32) -> Result<u64, Error> {
        Ok(self.mkdir(&self.caller, None, directory, name.as_bytes(), &mode(bits)).await?.inode)
    }

    async fn find(&self, directory: u64, name: &str) -> Result<u64, Error> {
        Ok(self.lookup(&self.caller, directory, name.as_bytes()).await?.attributes.inode)
    }

    async fn set(&self, inode: u64, new: NewAttributes) -> Result<Attributes, Error> {
        self.setattr(&self.caller, None, inode, &new, None).await?;
        self.getattr(inode).await
    }

    async fn put(&self, inode: u64, offset: u64, bytes: &[u8]) -> Result<Attributes, Error> {
        self.write(&self.caller, None, inode, offset, Bytes::copy_from_slice(bytes), Stability::Stable).await?;
        self.getattr(inode).await
    }

    async fn get(&self, inode: u64, offset: u64, count: u32) -> Result<Vec<u8>, Error> {
        Ok(self.read(&self.caller, inode, offset, count).await?.chunks.concat())
    }

    async fn unlink(&self, directory: u64, name: &str) -> Result<(), Error> {
        self.remove(&self.caller, None, directory, name.as_bytes()).await.map(drop)
    }

    async fn move_name(&self, from: (u64, &str), to: (u64, &str)) -> Result<(), Error> {
        self.rename(&self.caller, None, (from.0, from.1.as_bytes()), (to.0, to.1.as_bytes())).await.map(drop)
    }
}

fn machine() -> Machine {
    Machine::new(SimWorld::new(1), Setup::plain())
}

/// Starts the machine, runs `test` as root, gives the checker's problems too, and cuts the power.
fn life<T>(machine: &mut Machine, test: impl AsyncFnOnce(User) -> Result<T>) -> (T, Vec<String>) {
    let boot = machine.boot(Access::ReadWrite);
    let outcome = machine.run(async {
        let node = boot.await?;
        let outcome = test(User { fs: node.shares[0].clone(), caller: Caller::new(0, 0) }).await?;
        Ok((outcome, node.shares[0].check().await))
    });
    machine.lose_power();
    outcome.unwrap()
}

fn sound_life<T>(machine: &mut Machine, test: impl AsyncFnOnce(User) -> Result<T>) -> T {
    let (outcome, problems) = life(machine, test);
    assert_eq!(problems, [""; 0]);
    outcome
}

fn on_new_share(test: impl AsyncFnOnce(User) -> Result<()>) {
    sound_life(&mut machine(), test);
}
