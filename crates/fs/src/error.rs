//! Why an operation failed, in terms that every file protocol can translate.

/// After [`Error::Unavailable`] or [`Error::Io`] a change may or may not have happened. After any other it has not.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, thiserror::Error)]
pub enum Error {
    /// `EPERM`
    #[error("only the owner or root may do that")]
    NotPermitted,
    /// `EACCES`
    #[error("permission denied")]
    AccessDenied,
    /// `ENOENT`
    #[error("no such file or directory")]
    NotFound,
    /// `EEXIST`
    #[error("the name exists")]
    Exists,
    /// `ENOTDIR`
    #[error("not a directory")]
    NotDirectory,
    /// `EISDIR`
    #[error("is a directory")]
    IsDirectory,
    /// `ENOTEMPTY`
    #[error("the directory is not empty")]
    NotEmpty,
    /// `EINVAL`
    #[error("invalid argument")]
    Invalid,
    /// `ENAMETOOLONG`
    #[error("the name or path is too long")]
    NameTooLong,
    /// `EFBIG`
    #[error("the file would be too large")]
    TooLarge,
    /// `EMLINK`
    #[error("too many links")]
    TooManyLinks,
    /// `ENOSPC`
    #[error("no space is left; delete files or add a disk")]
    NoSpace,
    /// `EDQUOT`
    #[error("the share's quota is used up; delete files or raise it")]
    Quota,
    /// `ESTALE`
    #[error("the file no longer exists")]
    Stale,
    /// The guard of [`crate::Fs::setattr`] did not hold.
    #[error("the file has changed since the caller saw it")]
    Changed,
    /// `EAGAIN`
    #[error("the file is busy; try again")]
    Busy,
    /// Another client caches the file, and has been asked to stop. The client should try again.
    #[error("the file is delegated to another client; try again")]
    Delegated,
    /// An open of the file denies it.
    #[error("the file is reserved by another open")]
    Reserved,
    /// Clients may have opens that this owner does not know yet. The client should try again.
    #[error("clients are still reclaiming their opens; try again")]
    Grace,
    /// The holder is not known in that term, so it holds nothing.
    #[error("the client's lease has ended")]
    Expired,
    /// `ENOLCK`
    #[error("too many opens and locks")]
    TooManyHolds,
    /// `EROFS`
    #[error("the share is read-only for this client")]
    ReadOnly,
    /// `ENODATA`
    #[error("no such extended attribute")]
    NoAttribute,
    /// `E2BIG`
    #[error("the extended attributes or the ACL would be too large")]
    AttributeTooLarge,
    /// `ENXIO`
    #[error("nothing of that kind follows in the file")]
    PastEnd,
    /// The shard is closed or has lost its disks. The client should send the same request again.
    #[error("the share is unavailable: {0}")]
    Unavailable(String),
    /// `EIO`
    #[error("{0}")]
    Io(String),
}

impl From<weft_shard::Error> for Error {
    fn from(error: weft_shard::Error) -> Self {
        match error {
            weft_shard::Error::NoSpace => Self::NoSpace,
            weft_shard::Error::Miss => Self::Busy,
            weft_shard::Error::Closed | weft_shard::Error::Unavailable(_) => Self::Unavailable(error.to_string()),
            _ => Self::Io(error.to_string()),
        }
    }
}

impl From<weft_coordinator::record::Error> for Error {
    fn from(error: weft_coordinator::record::Error) -> Self {
        Self::Io(error.to_string())
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
