//! A disk as an administrator gives it.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use weft_coordinator::Embedded;
use weft_fabric::Class;

use crate::limits::DISK_MIN;
use crate::{Error, parse_size};

/// `DIR[,class=fast|capacity][,size=SIZE]`
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskOption {
    pub(crate) path: PathBuf,
    pub(crate) class: Class,
    pub(crate) size_bytes: Option<u64>,
}

impl DiskOption {
    fn new(path: PathBuf, class: Option<Class>, size_bytes: Option<u64>) -> Result<Self, Error> {
        if let Some(size) = size_bytes.map(ByteSize).filter(|&size| size < DISK_MIN) {
            return Err(Error::Invalid(format!("{size} is too small; give at least {}", DISK_MIN.display().si())));
        }
        Ok(Self { path, class: class.unwrap_or(Class::Fast), size_bytes })
    }

    /// As it is remembered: relative to the data directory if it is inside.
    pub(crate) fn within(&self, data: &Path) -> Self {
        Self { path: self.path.strip_prefix(data).unwrap_or(&self.path).to_owned(), ..*self }
    }

    pub(crate) fn has_coordinator(&self) -> bool {
        Embedded::exists(&self.path)
    }
}

impl FromStr for DiskOption {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |fault: String| Error::Invalid(format!("{fault}; write DIR[,class=fast|capacity][,size=SIZE]"));
        let mut parts = text.split(',');
        let path = parts.next().filter(|path| !path.is_empty()).ok_or_else(|| invalid("no directory".into()))?;
        let (mut class, mut size_bytes) = (None, None);
        for part in parts {
            let (key, value) = part.split_once('=').unwrap_or((part, ""));
            let is_repeated = match key.trim().to_lowercase().as_str() {
                "class" => class.replace(parse_class(value)?).is_some(),
                "size" => size_bytes.replace(parse_size(value)?).is_some(),
                _ => return Err(invalid(format!("{part:?} is not an option of a disk"))),
            };
            if is_repeated {
                return Err(invalid(format!("{} is given twice", key.trim())));
            }
        }
        Self::new(path.into(), class, size_bytes)
    }
}

/// The same in JSON, for a node whose working directory the caller does not know.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewDisk {
    pub path: PathBuf,
    pub class: Option<String>,
    pub size_bytes: Option<u64>,
}

impl TryFrom<DiskOption> for NewDisk {
    type Error = Error;

    /// Links are left to the node, which may be on another machine.
    fn try_from(DiskOption { path, class, size_bytes }: DiskOption) -> Result<Self, Error> {
        let path = std::path::absolute(&path).map_err(Error::cannot(format!("find {path:?}")))?;
        Ok(Self { path: in_utf8(path)?, class: Some(class_name(class).into()), size_bytes })
    }
}

impl TryFrom<NewDisk> for DiskOption {
    type Error = Error;

    fn try_from(NewDisk { path, class, size_bytes }: NewDisk) -> Result<Self, Error> {
        if path.is_relative() {
            return Err(Error::Invalid(format!("the path {path:?} is relative; give it from the root")));
        }
        Self::new(path, class.as_deref().map(parse_class).transpose()?, size_bytes)
    }
}

pub fn class_name(class: Class) -> &'static str {
    match class {
        Class::Fast => "fast",
        Class::Capacity => "capacity",
    }
}

fn parse_class(text: &str) -> Result<Class, Error> {
    let class = [Class::Fast, Class::Capacity].into_iter().find(|&it| text.trim().eq_ignore_ascii_case(class_name(it)));
    class.ok_or_else(|| Error::Invalid(format!("{text:?} is not a class; write class=fast|capacity")))
}

/// One spelling for each directory, also for one that is not there.
pub fn resolve(path: &Path) -> Result<PathBuf, Error> {
    let absolute = std::path::absolute(path).map_err(Error::cannot(format!("find {path:?}")))?;
    let resolved = absolute.ancestors().find_map(|ancestor| {
        let rest = absolute.strip_prefix(ancestor).ok()?;
        Some(ancestor.canonicalize().ok()?.components().chain(rest.components()).collect::<PathBuf>())
    });
    in_utf8(resolved.unwrap_or(absolute))
}

fn in_utf8(path: PathBuf) -> Result<PathBuf, Error> {
    match path.to_str() {
        Some(_) => Ok(path),
        None => Err(Error::Invalid(format!("the path {path:?} is not UTF-8; rename it"))),
    }
}
