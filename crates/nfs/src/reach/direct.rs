//! Large reads of another node's share, whose bytes this node takes from the replicas and not from the owner.

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use weft_fs::{self as fs, Attributes, Directions, Error, Handle, Inquiry};

use super::steps::{self, Data};
use super::{Reach, Site, Visitor};
use crate::limits::DIRECT_READ_BYTES_MIN;
use crate::wire::Chunks;

/// What an owner has to say about a large read.
#[derive(Serialize, Deserialize)]
pub enum Guidance {
    Directions(Directions),
    /// Where it has no directions to give, which saves asking twice.
    Data(Attributes, Data),
}

impl Guidance {
    pub async fn give(at: &Site<'_>, asked: &Inquiry) -> Result<Self, Error> {
        if let Some(directions) = at.fs.directions(&at.caller, at.inode, asked, DIRECT_READ_BYTES_MIN).await? {
            return Ok(Self::Directions(directions));
        }
        let read = at.fs.read(&at.caller, at.inode, asked.offset, asked.count).await?;
        Ok(Self::Data(read.attributes, read.into()))
    }

    pub fn chunks(&mut self) -> Option<&mut Chunks> {
        if let Self::Data(_, data) = self { Some(&mut data.chunks) } else { None }
    }
}

impl Reach {
    /// As [`Reach::run`].
    pub async fn read(&self, visitor: &Visitor<'_>, file: Handle, step: &steps::Read) -> Result<Data, Error> {
        match self.run_here(visitor, file, step).await {
            Err(Error::Unavailable(_)) => {}
            outcome => return outcome,
        }
        match Box::pin(self.read_directly(visitor, file, step)).await {
            Some(read) => Ok(read.into()),
            None => Box::pin(self.run_anywhere(visitor, file, step)).await,
        }
    }

    /// One attempt. After `None` the read must be forwarded, which also waits for an owner and tells of any error.
    pub async fn read_directly(&self, visitor: &Visitor<'_>, file: Handle, read: &steps::Read) -> Option<fs::Read> {
        let cluster = self.cluster.get().filter(|_| read.count >= DIRECT_READ_BYTES_MIN)?;
        let engine = cluster.routes.engine()?;
        let step = steps::Guide { asked: Inquiry::new(engine, file.share, file.inode, read.offset, read.count) };
        let deadline = Instant::now() + self.limits.reopen_timeout;
        match super::send(cluster, file.share, deadline, visitor, file, &step).await?.ok()? {
            Guidance::Directions(directions) => directions.follow(engine).await,
            Guidance::Data(attributes, Data { count, end, chunks }) => {
                Some(fs::Read { attributes, chunks, count, end })
            }
        }
    }
}
