//! The attributes that a client may set, and SETATTR.

use bytes::Bytes;
use weft_fs::{self as fs, ACES_MAX, Error, NewAttributes, NewTime, Sharing, Who};

use super::compound::Compound;
use super::fault::{Outcome, require};
use crate::reach::steps;
use crate::wire::Decoder;
use crate::wire::nfs4::attribute::*;
use crate::wire::nfs4::{SetAttr, Status};

pub const WRITE_ONLY: Bitmap = Bitmap::of(&[SET_ATIME, SET_MTIME, MODE_AND_UMASK]);
pub const SETTABLE: Bitmap = Bitmap(Bitmap::of(&[SIZE, ACL, MODE, OWNER, GROUP]).0 | WRITE_ONLY.0);
const NANOS_PER_SECOND: u32 = 1_000_000_000;

impl Compound<'_> {
    pub fn new_attributes(&self, Attributes { present, values }: &Attributes) -> Outcome<NewAttributes> {
        require(present.is_within(self.supported()), Status::AttrNotSupp)?;
        require(present.is_within(SETTABLE) && !(present.has(MODE) && present.has(MODE_AND_UMASK)), Status::Inval)?;
        let (mut new, input) = (NewAttributes::default(), &mut Decoder::new(values));
        for number in present.numbers() {
            match number {
                SIZE => new.size_bytes = Some(input.read()?),
                ACL => new.acl = Some(acl(input)?),
                MODE => new.mode = Some(input.read()?),
                OWNER => new.uid = Some(id(&input.read()?)?),
                GROUP => new.gid = Some(id(&input.read()?)?),
                SET_ATIME => new.atime = Some(time(input.read()?)?),
                SET_MTIME => new.mtime = Some(time(input.read()?)?),
                _ => (new.mode, new.umask) = (Some(input.read()?), Some(input.read()?)),
            }
        }
        require(input.rest().is_empty(), Status::BadXdr).map(|()| new)
    }

    pub async fn set_attributes(&mut self, set: &SetAttr) -> Outcome {
        let (object, new) = (self.shared(Status::RoFs)?, self.new_attributes(&set.attributes)?);
        require(new.umask.is_none(), Status::Inval)?;
        if new.size_bytes.is_some() {
            self.file_for(set.stateid, Sharing::WRITE).await?;
        }
        self.attributes = match self.change(object, &steps::SetAttr { new }, Bytes::new()).await {
            Err(Error::AttributeTooLarge) => return Err(Status::FBig.into()),
            changed => changed?.after,
        };
        self.reply(&set.attributes.present)
    }
}

fn id(text: &Bytes) -> Outcome<u32> {
    require(!text.is_empty(), Status::Inval)?;
    Ok(str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or(Status::BadOwner)?)
}

fn time(time: SetTime) -> Outcome<NewTime> {
    let SetTime::ClientTime(Time { seconds, nanos }) = time else { return Ok(NewTime::Now) };
    require(nanos < NANOS_PER_SECOND, Status::Inval).map(|()| NewTime::At(fs::Time { seconds: seconds as i64, nanos }))
}

fn acl(input: &mut Decoder) -> Outcome<Vec<fs::Ace>> {
    let count = input.read::<u32>()?;
    require(count as usize <= ACES_MAX, Status::FBig)?;
    let entry = |Ace { kind, flags, mask, who }| {
        // Audit and alarm entries.
        require(kind <= 1, Status::AttrNotSupp)?;
        let who = match &who[..] {
            b"OWNER@" => Who::Owner,
            b"GROUP@" => Who::OwningGroup,
            b"EVERYONE@" => Who::Everyone,
            _ if flags & ACE_OF_GROUP != 0 => Who::Group(id(&who)?),
            _ => Who::User(id(&who)?),
        };
        Ok(fs::Ace { allows: kind == 0, flags: flags & !ACE_OF_GROUP, mask, who })
    };
    (0..count).map(|_| entry(input.read()?)).collect()
}
