#!/bin/bash
# Two outside suites: pjdfstest for POSIX behaviour, and fsx for data.
source "$(dirname "$0")/harness.bash"

# Linux's own server fails the same: the client renames an open file instead of removing it, and the seconds of version 3
# have 32 bits.
pjdfstest_fails_only_where_the_kernel_server_does() {
    local configuration=$PWD/tests/client/pjdfstest.toml failures=(unlink::open_file_not_freed)
    [[ $version != 3 ]] || failures+=(utimensat::y2038)
    in_new_directory pjdfstest
    NO_COLOR=1 pjdfstest -c "$configuration" -p . &>/tmp/report || :
    grep -A 2 FAILED /tmp/report
    same "$(awk '/FAILED/ { print $1 }' /tmp/report | sed 's/.*tests:://' | sort | xargs)" "${failures[*]}"
    same "$(grep -o '[0-9]* passed' /tmp/report)" "$((377 - ${#failures[@]})) passed"
}

fsx_finds_no_wrong_byte() { fsx -N 5000 -S "${version/./}" -P /tmp /mnt/files/fsx; }

# Here each write reaches the server at once, in pieces, over several connections.
fsx_finds_no_wrong_byte_with_small_synchronous_transfers() {
    umount /mnt/files
    mount_share files sync,noac,rsize=8192,wsize=8192,nconnect=4
    fsx -N 2000 -S 2 -P /tmp /mnt/files/fsx
}

fsx_finds_no_wrong_byte_with_holes_and_copies() {
    printf '%s\n' '[weights]' {posix_fallocate,punch_hole,copy_file_range,fsync,close_open}' = 3' >/tmp/fsx.toml
    fsx -f /tmp/fsx.toml -N 3000 -S 3 -P /tmp /mnt/files/holes
}

prepare serve_to a
check_on a pjdfstest_fails_only_where_the_kernel_server_does
check_on a fsx_finds_no_wrong_byte
check_on a fsx_finds_no_wrong_byte_with_small_synchronous_transfers
for minor in 0 1 2; do
    switch_to 4.$minor a
    check_on a pjdfstest_fails_only_where_the_kernel_server_does
    check_on a fsx_finds_no_wrong_byte
done
check_on a fsx_finds_no_wrong_byte_with_holes_and_copies
suffix='' check stored_data_is_sound
