# shellcheck shell=bash
# What the suites of the block protocols share: three nodes with volumes, and ext4 in guest a while the nodes fail.
source "$(dirname "${BASH_SOURCE[0]}")/cluster.bash"

floating=10.77.0.50

# new_volume NAME SIZE [OPTION]...: a volume for the guests.
new_volume() { "$WEFT" volume create "$@" --allow "$network"; }

# volume_says NAME FILTER: a jq filter on what is shown of it.
volume_says() { "$WEFT" volume show "$1" --json | jq -r "$2"; }

# serve_volume NAME SIZE [OPTION]...: the usual start of a suite. The volume is also at the floating address.
serve_volume() {
    form_cluster
    new_volume "$@"
    "$WEFT" address add "$floating"
}

holder() { "$WEFT" address list --json | jq -r '.[0].node'; }

# verifies_across DISRUPTION...: fio works in the guest's /mnt/ext4 before, while and after the command runs.
#
# A disruption calls `goes_on` where the guest must be at work, and leaves all three nodes running.
verifies_across() {
    eventually is_healthy
    on a eval 'rm -f /tmp/enough; echo 0 >/tmp/round'
    on a verify_until_told &
    verifier=$!
    goes_on 1
    "$@"
    on a touch /tmp/enough
    wait "$verifier"
}

# goes_on [ROUNDS]: by default, a round both begins and ends from now on.
goes_on() {
    local round
    round=$(on a cat /tmp/round)
    eventually has_reached $((round + ${1:-2}))
}

# has_reached ROUND: also true if fio has failed, which `wait` then reports. It looks seldom, since guests are slow.
has_reached() { sleep 1 && (($(on a cat /tmp/round) >= $1)) || ! kill -0 "$verifier"; }

# restart_of NODE [SIGNAL]
restart_of() {
    at "$1" stop_node "${2:-KILL}"
    join "$1"
    goes_on
}

# loss_of NODE: it loses power, so its connections just go silent.
loss_of() {
    ip link set "$1" down
    at "$1" stop_node KILL
    goes_on
    join "$1"
}

freeze_of() {
    kill -STOP "$(<"$work/$1.pid")"
    goes_on
    kill -CONT "$(<"$work/$1.pid")"
    goes_on
}

# --- In the guest.

# mount_ext4 DEVICE: at /mnt/ext4. Any error makes it read-only, which stops fio.
mount_ext4() {
    mkdir -p /mnt/ext4
    mount -t ext4 -o errors=remount-ro "$1" /mnt/ext4
}

# new_ext4 DEVICE
new_ext4() {
    mkfs.ext4 -qF "$1"
    mount_ext4 "$1"
}

# verify_round ROUND [OPTION]...: each round has a file and bytes of its own.
verify_round() {
    fio --name="round-$1" --directory=/mnt/ext4 --size=2M --bsrange=4k-256k --rw=randwrite --ioengine=libaio --iodepth=8 \
        --direct=1 --end_fsync=1 --verify=crc32c --verify_fatal=1 --verify_state_save=0 --randseed="$1" \
        --disable_lat=1 --clocksource=clock_gettime "${@:2}" >/tmp/fio.out || { cat /tmp/fio.out && return 1; }
}

# At the end the latest rounds are read again, since a write that lands late would have harmed one of those.
verify_until_told() {
    local round=0 kept
    until [[ -e /tmp/enough ]]; do
        verify_round $((++round))
        rm -f "/mnt/ext4/round-$((round - 4))".*
        echo "$round" >/tmp/next && mv /tmp/next /tmp/round
    done
    for ((kept = round; kept > 0 && kept > round - 3; kept--)); do verify_round "$kept" --verify_only; done
    rm /mnt/ext4/round-*
}

# ext4_is_sound DEVICE [PATH]: it is unmounted and checked, and the kernel has seen no error, except on a lost path.
ext4_is_sound() {
    umount /mnt/ext4
    cold
    e2fsck -fn "$1"
    same "$(dmesg | grep -E 'I/O error|EXT4-fs error' | grep -v "dev ${2-}," || true)" ''
}
