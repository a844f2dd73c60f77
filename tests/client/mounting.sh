#!/bin/bash
# Finding a share and being admitted to it.
# shellcheck disable=SC2016 # inner shells expand these
source "$(dirname "$0")/harness.bash"

# write_and_read DIRECTORY [PREFIX]...
write_and_read() {
    "${@:2}" cp /bin/ls "$1/written-$#"
    cold
    "${@:2}" cmp /bin/ls "$1/written-$#"
}

discover_and_mount() {
    local transport
    same "$(showmount --no-headers -e "$server" | awk '$1 == "/files" { print $2 }')" "$network"
    same "$(rpcinfo -p "$server" | awk '$2 == 3 && $1 != 100000 { print $5, $3, $4 }' | sort | xargs)" \
        'mountd tcp 2049 mountd udp 2049 nfs tcp 2049'
    rpcinfo -T tcp "$server" nfs 3
    for transport in '' mountproto=tcp mountproto=udp; do
        mount_share files "$transport"
        write_and_read /mnt/files
        umount /mnt/files
    done
}

mount_over_ipv6() {
    ip address replace fd77::2/64 dev eth0 nodad
    mkdir -p /mnt/six
    timeout 60 mount -t nfs -o vers=3,nolock '[fd77::1]:/six' /mnt/six
    write_and_read /mnt/six
    umount /mnt/six
}

our_portmapper_serves_showmount_rpcinfo_and_mount() { discover_and_mount; }
an_ipv6_mount_works() { mount_over_ipv6; }

a_running_rpcbind_serves_them_in_its_place() {
    stop_node
    rpcbind -f &
    local rpcbind=$!
    eventually rpcinfo -p 127.0.0.1
    start_node
    # A killed node leaves its entries behind, and the next must replace them.
    restart_node KILL
    on a discover_and_mount
    on a mount_over_ipv6
    stop_node
    same "$(rpcinfo 127.0.0.1 | grep -cE 'nfs|mountd')" 0
    kill $rpcbind
    wait $rpcbind || :
    start_node
}

a_share_admits_only_its_networks_and_squashes_root() {
    "$WEFT" share create guarded
    on a refused 'access denied' mount_share guarded
    "$WEFT" share set guarded --allow "$network"
    on a refused 'access denied' mount_share guarded noresvport
    on a mount_share guarded
    on a touch /mnt/guarded/file
    same "$(on a stat -c %u:%g /mnt/guarded/file)" 65534:65534
    "$WEFT" share set guarded --allow 192.0.2.0/24
    on a refused 'Permission denied' touch /mnt/guarded/another
}

mount_both_nodes() {
    mount_share files
    mkdir /mnt/second
    mount -t nfs -o vers=3,nolock,proto=tcp,port=2050,mountproto=tcp,mountport=2050 "$server:/files" /mnt/second
    echo first >/mnt/files/whose
    echo second >/mnt/second/whose
    cold
    same "$(cat /mnt/{files,second}/whose | xargs)" 'first second'
}

start_second_node() {
    local WEFT_DATA=$work/$1
    start_node --nfs-port 2050 --portmap-port off --api-port off
    new_share files
}

# The nodes have the same address and the same share name, and make their files in the same order.
one_client_keeps_two_nodes_apart() {
    start_second_node second
    on a mount_both_nodes
    WEFT_DATA=$work/second stop_node
    start_second_node third
    on a refused 'Stale file handle' touch /mnt/second/whose
}

# serve_and_follow_instructions [PREFIX]...: the node runs in the guest, with no options, in a new home directory.
serve_and_follow_instructions() {
    local command node
    "$@" env HOME=/tmp/home /tmp/weft serve >/tmp/printed 2>/tmp/log &
    node=$!
    eventually grep -q 'mount -t nfs' /tmp/printed /tmp/log
    command=$(grep -A 1 '^Weft is ready' /tmp/printed | tail -n 1)
    bash -c "$command"
    same "$(stat -f -c %T "${command##* }")" nfs
    write_and_read "${command##* }"
    write_and_read "${command##* }" as_nobody
    "$@" env HOME=/tmp/home /tmp/weft status --json >/tmp/status
    umount "${command##* }"
    kill "$(jq .pid /tmp/status)"
    wait $node
}

# new_home MOUNT_ARGUMENT...
new_home() {
    mkdir -p /tmp/home
    mount "$@" /tmp/home
    chmod 777 /tmp/home
    # Others may not be able to reach the program where it was built.
    [[ -e /tmp/weft ]] || { touch /tmp/weft && mount --bind "$WEFT" /tmp/weft; }
}

the_printed_command_works_for_a_node_started_as_root() {
    modprobe -a loop ext4 crc32c_generic
    truncate -s 1G /tmp/image
    mkfs.ext4 -q /tmp/image
    new_home -o loop /tmp/image
    serve_and_follow_instructions
    same "$(jq -r '.disks[0].io_mode' /tmp/status)" ring
}

# This kernel's tmpfs has no direct I/O.
the_printed_command_works_for_a_node_started_without_root() {
    new_home -t tmpfs tmpfs
    serve_and_follow_instructions as_nobody
    same "$(jq .portmap.port /tmp/status)" null
}

listen=::
prepare start_node
prepare new_share files
prepare "$WEFT" share create six --allow fd77::/64
prepare boot a
check_on a our_portmapper_serves_showmount_rpcinfo_and_mount
check_on a an_ipv6_mount_works
check a_running_rpcbind_serves_them_in_its_place
check a_share_admits_only_its_networks_and_squashes_root
check one_client_keeps_two_nodes_apart
check_on a the_printed_command_works_for_a_node_started_as_root
check_on a the_printed_command_works_for_a_node_started_without_root
