//! The operations on the contents of files and symbolic links.

use bytes::Bytes;
use weft_fs::{self as fs, Error, Handle, Kind, Sharing};

use super::compound::{Compound, Position};
use super::fault::{Outcome, require};
use crate::limits::TRANSFER_BYTES_MAX;
use crate::reach::{Step, Visitor, steps};
use crate::wire::nfs4::*;

const CONTENT_DATA: u32 = 0;
const CONTENT_HOLE: u32 = 1;

impl Compound<'_> {
    /// The current file, if `stateid` allows that access to it.
    pub async fn file_for(&self, stateid: Stateid, access: u8) -> Outcome<Handle> {
        let (file, position) = (self.shared(Status::IsDir)?, self.current.ok_or(Status::NoFileHandle)?);
        self.permit(position, stateid, access).await.map(|()| file)
    }

    /// From 4.1 on, a client is told why an object is no regular file.
    pub async fn of_a_file<T>(&self, object: Handle, outcome: Result<T, Error>) -> Outcome<T> {
        if self.minor > 0 && matches!(outcome, Err(Error::Invalid)) {
            let kind = Box::pin(self.ask(object, &steps::GetAttr {})).await?.kind;
            require(kind != Kind::Symlink, Status::Symlink)?;
            require(kind == Kind::File, Status::WrongType)?;
        }
        Ok(outcome?)
    }

    async fn change_file<S: Step>(&mut self, stateid: Stateid, step: &S, data: Bytes) -> Outcome<S::Output> {
        let file = self.file_for(stateid, Sharing::WRITE).await?;
        let outcome = self.change(file, step, data).await;
        self.of_a_file(file, outcome).await
    }

    pub async fn read(&mut self, read: &Read) -> Outcome {
        let file = self.file_for(read.stateid, Sharing::READ).await?;
        let count = TRANSFER_BYTES_MAX.min(self.room_bytes()?).min(read.count as usize) as u32;
        let step = steps::Read { offset: read.offset, count };
        let outcome = self.nfs.reach.read(&Visitor::of(self.exchange), file, &step).await;
        let data = self.of_a_file(file, outcome).await?;
        self.reply(&ReadOk { eof: data.end, data: data.chunks })
    }

    pub async fn write(&mut self, write: &Write) -> Outcome {
        let (stability, committed) = match write.stability {
            Stability::Unstable => (fs::Stability::Unstable, Stability::Unstable),
            Stability::DataSync | Stability::FileSync => (fs::Stability::Stable, Stability::FileSync),
        };
        let step = steps::Write { offset: write.offset, stability };
        let (written, verifier) = self.change_file(write.stateid, &step, write.data.clone()).await?;
        self.attributes = written.file.after;
        self.reply(&WriteOk { count: written.count, committed, verifier: verifier.to_be_bytes() })
    }

    /// Commits the whole share, whatever the range: it has one journal.
    pub async fn commit(&mut self, range: &Commit) -> Outcome {
        let file = self.shared(Status::IsDir)?;
        require(range.offset.checked_add(range.count.into()).is_some(), Status::Inval)?;
        let (attributes, verifier) = self.ask(file, &steps::Commit {}).await?;
        require(attributes.kind != Kind::Directory, Status::IsDir)?;
        self.of_a_file(file, if attributes.kind == Kind::File { Ok(()) } else { Err(Error::Invalid) }).await?;
        self.attributes = Some(attributes);
        self.reply(&verifier.to_be_bytes())
    }

    pub async fn read_link(&mut self) -> Outcome {
        let not_a_link = if self.minor == 0 { Status::Inval } else { Status::WrongType };
        match self.ask(self.shared(not_a_link)?, &steps::ReadLink {}).await {
            Err(Error::Invalid) => Err(not_a_link.into()),
            target => self.reply(&Bytes::from(target?)),
        }
    }

    pub async fn allocate(&mut self, &FileRange { stateid, offset, bytes }: &FileRange) -> Outcome {
        self.attributes = self.change_file(stateid, &steps::Allocate { offset, bytes }, Bytes::new()).await?.after;
        Ok(())
    }

    pub async fn deallocate(&mut self, &FileRange { stateid, offset, bytes }: &FileRange) -> Outcome {
        self.attributes = self.change_file(stateid, &steps::Deallocate { offset, bytes }, Bytes::new()).await?.after;
        Ok(())
    }

    pub async fn seek(&mut self, seek: &Seek) -> Outcome {
        let file = self.file_for(seek.stateid, Sharing::READ).await?;
        require(matches!(seek.content, CONTENT_DATA | CONTENT_HOLE), Status::UnionNotSupp)?;
        let outcome = self.ask(file, &steps::Seek { offset: seek.offset, to_data: seek.content == CONTENT_DATA }).await;
        let (offset, eof) = self.of_a_file(file, outcome).await?;
        self.reply(&SeekOk { eof, offset })
    }

    /// Within one file system, and always at once.
    pub async fn copy(&mut self, copy: &CopyRange) -> Outcome {
        require(copy.servers.0.is_empty(), Status::NotSupp)?;
        let (_, inode) = self.pair()?;
        let source: Position = self.saved.ok_or(Status::NoFileHandle)?;
        self.permit(source, copy.source, Sharing::READ).await?;
        let step = steps::CopyRange { from: (inode, copy.from), offset: copy.to, bytes: copy.bytes };
        let (bytes, verifier) = self.change_file(copy.target, &step, Bytes::new()).await?;
        let (committed, verifier) = (Stability::FileSync, verifier.to_be_bytes());
        self.reply(&CopyOk { callback: None, bytes, committed, verifier, is_consecutive: true, is_synchronous: true })
    }
}
