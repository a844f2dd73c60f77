# shellcheck shell=bash disable=SC2034,SC2154 source=/dev/null
# CephFS with three copies and one metadata server, behind NFS-Ganesha.
source "$peers/ganesha.sh"
source "$peers/ceph.bash"
packages+=(ceph-mds nfs-ganesha nfs-ganesha-ceph rpcbind libnfs-utils)

start() {
    cluster
    pool metadata 16
    pool data 64
    ceph fs new bench metadata data
    mkdir -p /var/lib/ceph/mds/ceph-a
    daemon ceph-mds -f -i a
    await sh -c 'ceph mds stat | grep up:active'
    await_clean
    # As in Ganesha's sample for Ceph: libcephfs caches, so Ganesha does not.
    ganesha 'Path = /; Attr_Expiration_Time = 0; FSAL { Name = CEPH; }' \
        "MDCACHE { Dir_Chunk = 0; } CEPH { Ceph_Conf = $CEPH_CONF; }"
}
