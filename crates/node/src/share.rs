//! A share as administrators change and see it.

use std::num::NonZeroU64;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use weft_fs::Settings;

use crate::store::{Contents, Kind, StoreRecord, networks, present, require_few};
use crate::{Distribution, Error, NfsAccess, Placement, StoreName};

/// What is absent stays as it is. In JSON, `null` is the inner `None`: no quota, or automatic copies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ShareChange {
    /// Replaces the list. An empty one admits only loopback.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<Vec<IpNet>>,
    /// Replaces the list.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<Vec<IpNet>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root_squash: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub squash_all: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub anonymous_uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub anonymous_gid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved_port: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    pub quota_bytes: Option<Option<NonZeroU64>>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    pub copies: Option<Option<u8>>,
    /// Only for a new share.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub distributed: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShareInfo {
    pub name: StoreName,
    pub id: String,
    /// Why it is not being served.
    pub problem: Option<String>,
    #[serde(flatten)]
    pub placement: Placement,
    #[serde(flatten)]
    pub settings: Settings,
    /// These three are `None` while the share does not answer.
    pub used_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub files: Option<u64>,
    pub nfs: NfsAccess,
    /// Only of a distributed share, and not in lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub distribution: Option<Distribution>,
}

impl ShareChange {
    pub(crate) fn apply(self, mut record: StoreRecord) -> Result<StoreRecord, Error> {
        let Contents::Share(settings) = &mut record.contents else { return Err(record.is_no(Kind::Share)) };
        if self.distributed.is_some_and(|distributed| distributed != settings.distributed) {
            return Err(Error::Invalid(
                "only a new share can be distributed, and stays so; copy the files to one".into(),
            ));
        }
        for (list, given) in [(&mut settings.allow, self.allow), (&mut settings.read_only, self.read_only)] {
            if let Some(given) = given {
                *list = networks(&given);
            }
        }
        require_few(Kind::Share, settings.allow.len() + settings.read_only.len())?;
        if [self.anonymous_uid, self.anonymous_gid].contains(&Some(u32::MAX)) {
            return Err(Error::Invalid(format!("an anonymous id is 0 to {}", u32::MAX - 1)));
        }
        settings.anonymous_uid = self.anonymous_uid.unwrap_or(settings.anonymous_uid);
        settings.anonymous_gid = self.anonymous_gid.unwrap_or(settings.anonymous_gid);
        settings.squash_all = self.squash_all.unwrap_or(settings.squash_all);
        settings.root_squash = self.root_squash.unwrap_or(settings.root_squash);
        settings.reserved_port = self.reserved_port.unwrap_or(settings.reserved_port);
        settings.quota_bytes = self.quota_bytes.map_or(settings.quota_bytes, |quota| quota.map(u64::from));
        record.with_copies(self.copies)
    }
}
