//! Names, permissions and quotas for every file protocol
