//! NFS, MOUNT and the portmapper
