#!/bin/bash
# Quotas, a full pool and damaged disks.
# shellcheck disable=SC2016 # Perl expands these
source "$(dirname "$0")/harness.bash"

pool_mib=256

has_free() { (($(space avail "$1") >= $2)); }

df_shows_a_quota_and_what_is_left_of_it() {
    start_node
    new_share limited --quota 1088MiB
    on a mount_share limited
    same "$(on a space size /mnt/limited)" 1088
    between 1087 "$(on a space avail /mnt/limited)" 1088
    on a write_noise /mnt/limited/gibibyte 1024
    between 63 "$(on a space avail /mnt/limited)" 64
    on a refused 'Disk quota exceeded' write_noise /mnt/limited/more 128
    on a umount /mnt/limited
    stored_data_is_sound
}

fill_with_data_then_tiny_files() {
    in_new_directory full
    write_noise kept 8
    refused 'No space left on device' write_noise large $((2 * $(space size .)))
    refused 'No space left on device' perl -e '
        for (1 .. 100_000) { open $file, ">", "tiny-$_" and print $file "x" x 100 and close $file or die $! }'
    between 0 "$(space avail .)" 8
}

read_delete_and_write_again() {
    local size
    cd /mnt/files/full || return
    size=$(space size .)
    cold
    cmp kept <(noise 8)
    refused 'No space left on device' write_noise another "$size"
    find . -mindepth 1 ! -name kept -delete
    eventually has_free . $((size * 8 / 10))
    write_noise again $((size * 7 / 10))
    cold
    cmp again <(noise $((size * 7 / 10)))
    cmp kept <(noise 8)
}

a_full_pool_refuses_writes_restarts_deletes_and_recovers() {
    local WEFT_DATA=$work/small options=(--disk "$work/pool,size=${pool_mib}MiB")
    mkdir "$work/pool"
    start_node "${options[@]}"
    new_share files
    on a mount_share files
    on a fill_with_data_then_tiny_files
    between $((pool_mib / 2)) "$(du -sm "$work/pool" | cut -f 1)" $pool_mib
    restart_node KILL "${options[@]}"
    on a read_delete_and_write_again
    on a umount /mnt/files
    stored_data_is_sound
}

# marked_files: three files of noise, each with a text of its own in the block at 1 MiB, by which we find it on disk.
marked_files() {
    local name
    { marked 1025K first && marked 4K second && head -c 1M /dev/urandom; } >/tmp/each
    { marked 1025K both && head -c 1M /dev/urandom; } >/tmp/both
    for name in each both; do dd if="/tmp/$name" of="/mnt/mirrored/$name" bs=1M conv=fsync status=none; done
}

# marked BYTES NAME
marked() { head -c "$1" /dev/urandom && echo "the marker of $2"; }

# damage DISK NAME: changes a byte in each stored copy of the marker. There must be one.
damage() {
    local file offset places
    places=$(grep -rabo "the marker of $2" "$work/$1")
    while IFS=: read -r file offset _; do
        printf T | dd of="$file" bs=1 seek="$offset" conv=notrunc status=none
    done <<<"$places"
}

read_damaged_files() {
    cold
    cmp /tmp/each /mnt/mirrored/each
}

read_beside_a_lost_block() {
    refused 'Input/output error' cmp /tmp/both /mnt/mirrored/both
    dd if=/mnt/mirrored/both bs=256K skip=5 iflag=direct status=none | cmp -i 0:1280K - /tmp/both
    dd if=/mnt/mirrored/both bs=256K count=3 iflag=direct status=none | cmp -n 768K - /tmp/both
}

is_intact_twice() { grep -rqa "the marker of $1" "$work/one" && grep -rqa "the marker of $1" "$work/two"; }

# Either copy may be the one that is read first, and each extent has its own order. So of two neighbouring blocks, one is
# damaged on each disk. At least the copy that is read is repaired.
is_repaired() { is_intact_twice first || is_intact_twice second; }

one_damaged_copy_is_repaired_and_two_give_an_io_error() {
    local disk WEFT_DATA=$work/mirror options=(--disk "$work/one" --disk "$work/two")
    # Two copies need two devices.
    for disk in one two; do mkdir "$work/$disk" && mount -t tmpfs -o size=1G,mode=700 tmpfs "$work/$disk"; done
    start_node "${options[@]}"
    new_share mirrored
    on a mount_share mirrored
    on a marked_files
    stop_node
    damage one first
    damage two second
    start_node "${options[@]}"
    on a read_damaged_files
    same "$(node_says '[.healthy, .healed_reads > 0, .damaged_reads] | @csv')" false,true,0
    eventually is_repaired
    stop_node
    damage one both
    damage two both
    start_node "${options[@]}"
    on a read_beside_a_lost_block
    on a read_damaged_files
    stop_node
    refused 'is damaged; bring back' "$WEFT" check
}

prepare boot a
check df_shows_a_quota_and_what_is_left_of_it
check a_full_pool_refuses_writes_restarts_deletes_and_recovers
check one_damaged_copy_is_repaired_and_two_give_an_io_error
