#!/bin/bash
# `weft bench` against a node, with a real client to see what it leaves behind.
source "$(dirname "$0")/harness.bash"

target=nfs://$server/files

bench() { "$WEFT" bench "$1" "$target" --size 8MiB "${@:2}"; }
list_share() { cold && ls -A /mnt/files; }
is_empty() { same "$(on a list_share)" ''; }

every_profile_completes_and_cleans_up() {
    same "$(bench all --seconds 0.2 --json | jq '[.results[] | select(.operations > 0) | .case] | unique | length')" 9
    same "$(bench fill-random --json | jq '.results[0].written_bytes')" $((8 << 20))
    bench many-files --files 3000 --seconds 0.2
    bench open-read-close --seconds 0.2
    is_empty
}

so_does_every_profile_on_version_4_1() {
    bench() { "$WEFT" bench "$1" "$target" --size 8MiB --nfs-version 4.1 "${@:2}"; }
    every_profile_completes_and_cleans_up
}

an_interrupted_run_cleans_up() {
    "$WEFT" bench small-files "$target" --seconds 600 2>"$work/progress" &
    eventually grep -q Timing "$work/progress"
    kill -INT $!
    if wait $!; then return 1; fi
    grep -q interrupted "$work/progress"
    is_empty
}

change_one_byte() { perl -e 'open F, "+<", shift; seek F, 5e6, 0; $_ = getc F; seek F, -1, 1; print F ~$_' /mnt/files/*/data-*; }

one_wrong_byte_fails_a_run() {
    bench fill --keep checked
    bench read-1m --keep checked --operations 8
    on a cold
    on a change_one_byte
    refused 'wrong data: the block at 4997120' bench read-1m --keep checked --operations 8
    refused 'wrong data: the block at 4997120' bench read-1m --keep checked --operations 8 --nfs-version 4.1
}

prepare serve_to a
check every_profile_completes_and_cleans_up
check so_does_every_profile_on_version_4_1
check an_interrupted_run_cleans_up
check one_wrong_byte_fails_a_run
