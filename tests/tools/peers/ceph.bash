# shellcheck shell=bash disable=SC2034
# What cephfs and rbd share: a monitor, a manager and three BlueStore OSDs on files, with three copies.
packages=(ceph-common ceph-mon ceph-mgr ceph-osd)

pool() { ceph osd pool create "$1" "$2" "$2"; }

# Wait until every placement group of every pool is active and clean.
await_clean() {
    local total
    total=$(ceph osd pool ls detail | grep -oP ' pg_num \K\d+' | paste -sd+)
    await sh -c "ceph pg stat | grep ' $((total)) active+clean;'"
}

cluster() {
    local i uuid fsid
    export CEPH_CONF=$PEER_DIR/ceph.conf
    fsid=$(</proc/sys/kernel/random/uuid)
    private /var/lib/ceph
    mkdir -p /run/ceph /var/log/ceph /var/lib/ceph/{mon/ceph-a,mgr/ceph-a,osd/ceph-{0,1,2}}
    cat >"$CEPH_CONF" <<END
[global]
fsid = $fsid
mon_host = v2:127.0.0.1:3300
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
auth_allow_insecure_global_id_reclaim = false
ms_bind_msgr1 = false
mon_warn_on_msgr2_not_enabled = false
mon_data_avail_warn = 5
mon_data_avail_crit = 1
mgr_initial_modules = iostat
osd_crush_chooseleaf_type = 0
osd_pool_default_size = 3
osd_pool_default_pg_autoscale_mode = off
rbd_cache = false
# The settings for flash, even where a virtual disk claims to rotate.
bluestore_debug_enforce_settings = ssd
osd_op_num_shards = 8
osd_op_num_threads_per_shard = 2
# No debug logging on the data path, not even to memory.
$(printf 'debug_%s = 0/0\n' ms osd optracker bluestore bluefs bdev rocksdb objecter rbd client mds auth)
[mon]
public_addr = v2:127.0.0.1:3300
[osd]
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
END
    monmaptool --create --fsid "$fsid" --addv a "[v2:127.0.0.1:3300]" /run/ceph/monmap
    ceph-mon --mkfs -i a --monmap /run/ceph/monmap
    daemon ceph-mon -f -i a
    await ceph osd set noscrub
    ceph osd set nodeep-scrub
    daemon ceph-mgr -f -i a
    for i in 0 1 2; do
        uuid=$(</proc/sys/kernel/random/uuid)
        ceph osd new "$uuid" $i
        truncate -s 6G /var/lib/ceph/osd/ceph-$i/block
        ceph-osd --mkfs -i $i --osd-uuid "$uuid"
        daemon ceph-osd -f -i $i
    done
    await sh -c "ceph osd stat | grep ' 3 up'"
}
