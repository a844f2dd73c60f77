#!/bin/bash
# Linux's iSCSI initiator on three nodes: on one path with CHAP and digests, and then on all three with multipathd.
source "$(dirname "$0")/volumes.bash"

# --- In the guest.

log_in_to_one_node() {
    modprobe -a iscsi_tcp sd_mod dm_multipath dm_service_time
    echo InitiatorName=iqn.2026-01.internal.test:a >/etc/iscsi/initiatorname.iscsi
    iscsid
    same "$(iscsiadm -m discovery -t sendtargets -p "$server" | wc -l)" 3
    iscsiadm -m node -o update -n node.session.auth.authmethod -v CHAP -n node.session.auth.username -v guest \
        -n node.session.auth.password -v 'twelve letters' -n 'node.conn[0].iscsi.HeaderDigest' -v CRC32C \
        -n 'node.conn[0].timeo.noop_out_interval' -v 2 -n 'node.conn[0].timeo.noop_out_timeout' -v 3
    iscsiadm -m node -p "$server" --login
    eventually test -b /dev/sda
}

the_disk_is_thin_and_has_no_write_cache() {
    same "$(cd /sys/block/sda/queue && cat {logical,physical}_block_size rotational discard_granularity write_cache | xargs)" \
        '512 4096 0 4096 write through'
    same "$(cat /sys/class/iscsi_connection/*/header_digest)" 1
}

grow_ext4() {
    echo 1 >/sys/block/sda/device/rescan
    same "$(blockdev --getsize64 /dev/sda)" $((320 << 20))
    resize2fs /dev/sda
    between 270 "$(space size /mnt/ext4)" 320
}

# It looks seldom, since guests are slow.
has_paths() { sleep 1 && [[ $(multipathd show paths raw format '%m %t %T' | grep -c 'disk active ready') == "$1" ]]; }

# The settings are those of docs/iscsi.md.
multipathd_finds_a_path_through_each_node() {
    /lib/systemd/systemd-udevd --daemon
    cat >/etc/multipath.conf <<END
defaults {
    polling_interval 1
}
devices {
    device {
        vendor WEFT
        product Volume
        no_path_retry queue
        fast_io_fail_tmo 5
    }
}
multipaths {
    multipath {
        wwid $(/lib/udev/scsi_id -g /dev/sda)
        alias disk
    }
}
END
    udevadm trigger --settle /sys/block/sda
    # The node that has a session already is an error.
    iscsiadm -m node --login || true
    multipath -a /dev/sda
    multipathd
    eventually has_paths 3
    eventually test -b /dev/mapper/disk
    mount_ext4 /dev/mapper/disk
}

active_path() { multipathd show map disk json | jq -r '.map.path_groups[] | select(.dm_st == "active") | .paths[0].dev'; }
address_of() { cat "/sys/block/$1/device/../../connection"*/iscsi_connection/*/persistent_address; }

a_reservation_through_one_node_keeps_out_the_other_paths() {
    sg_persist --out --register --param-sark 1 /dev/sda
    sg_persist --out --reserve --param-rk 1 --prout-type 3 /dev/sda
    [[ $(sg_persist --read-full-status /dev/sdb) == *'Reservation holder'*'iqn.'*',i,0x'* ]]
    refused 'Invalid exchange' dd if=/dev/sdc of=/dev/null count=1 iflag=direct
    sg_persist --out --clear --param-rk 1 /dev/sda
}

# --- Here.

mount_the_volume() {
    form_cluster
    new_volume disk 256MiB --copies 2 --chap-user guest --chap-secret-stdin <<<'twelve letters'
    "$WEFT" volume move disk front
    boot a
    on a log_in_to_one_node
    on a new_ext4 /dev/sda
}

restart_and_growth() {
    restart_of front
    "$WEFT" volume resize disk 320MiB
    on a grow_ext4
    goes_on 1
}

ext4_goes_on_while_its_node_restarts_and_while_it_grows() { verifies_across restart_and_growth; }

fstrim_makes_holes_of_a_removed_file() {
    local start
    start=$(on a eval 'write_noise /mnt/ext4/file 4; filefrag -b512 -e /mnt/ext4/file' | awk '$1 == "0:" { print $4 + 0 }')
    [[ $(on a sg_get_lba_status -bb --lba "$start" /dev/sda) == 0 ]]
    on a eval 'rm /mnt/ext4/file; sync; fstrim /mnt/ext4'
    [[ $(on a sg_get_lba_status -bb --lba "$start" /dev/sda) == 1 ]]
    on a ext4_is_sound /dev/sda
}

multipath_goes_on_when_the_node_in_use_is_lost() {
    local node path address
    path=$(on a active_path)
    address=$(on a address_of "$path")
    for node in "${!node_addresses[@]}"; do [[ ${node_addresses[$node]} != "$address" ]] || break; done
    "$WEFT" volume move disk "$node"
    verifies_across loss_of "$node"
    eventually on a has_paths 3
    on a ext4_is_sound /dev/mapper/disk "$path"
}

prepare mount_the_volume
check_on a the_disk_is_thin_and_has_no_write_cache
check ext4_goes_on_while_its_node_restarts_and_while_it_grows
check fstrim_makes_holes_of_a_removed_file
check_on a multipathd_finds_a_path_through_each_node
check multipath_goes_on_when_the_node_in_use_is_lost
check_on a a_reservation_through_one_node_keeps_out_the_other_paths
