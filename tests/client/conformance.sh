#!/bin/bash
# Two outside suites: pjdfstest for POSIX behaviour, and fsx for data.
source "$(dirname "$0")/harness.bash"

# Linux's own server fails the same two over NFSv3: the client renames an open file instead of removing it, and the
# protocol's seconds have 32 bits.
pjdfstest_fails_only_where_the_kernel_server_does() {
    local configuration=$PWD/tests/client/pjdfstest.toml
    in_new_directory pjdfstest
    NO_COLOR=1 pjdfstest -c "$configuration" -p . &>/tmp/report || :
    grep -A 2 FAILED /tmp/report
    same "$(awk '/FAILED/ { print $1 }' /tmp/report | sed 's/.*tests:://' | sort | xargs)" \
        'unlink::open_file_not_freed utimensat::y2038'
    same "$(grep -o '[0-9]* passed' /tmp/report)" '375 passed'
}

fsx_finds_no_wrong_byte() { fsx -N 10000 -S 1 -P /tmp /mnt/files/fsx; }

# Here each write reaches the server at once, in pieces, over several connections.
fsx_finds_no_wrong_byte_with_small_synchronous_transfers() {
    umount /mnt/files
    mount_share files sync,noac,rsize=8192,wsize=8192,nconnect=4
    fsx -N 2000 -S 2 -P /tmp /mnt/files/fsx
}

prepare serve_to a
check_on a pjdfstest_fails_only_where_the_kernel_server_does
check_on a fsx_finds_no_wrong_byte
check_on a fsx_finds_no_wrong_byte_with_small_synchronous_transfers
check stored_data_is_sound
