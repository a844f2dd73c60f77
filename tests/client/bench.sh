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

# --- Volumes. Each of these checks runs once for every $address, which is a field of `weft volume show`.

aim_at_new_volume() {
    volume=disk-$RANDOM$RANDOM
    "$WEFT" volume create "$volume" 16MiB --allow "$network" "$@"
    target=$("$WEFT" volume show "$volume" --json | jq -r ".$address")
    image=$("$WEFT" volume show "$volume" --json | jq -r .nbd_uri)
}

sectors() { qemu-io -f raw -c "$1" "$image"; }
stored_bytes() { qemu-img map -f raw --output json "$image" | jq '[.[] | select(.data) | .length] | add // 0'; }

a_device_completes_every_profile_and_gets_its_space_back() {
    aim_at_new_volume
    same "$(bench all --seconds 0.1 --json | jq '[.results[] | select(.operations > 0) | .case] | unique | length')" 8
    same "$(stored_bytes)" 0
    bench fill-random --keep it
    same "$(stored_bytes)" $((8 << 20))
    same "$(bench read-8k --operations 100 --stamps-only 2>&1 | grep -c Timing)" 1
    same "$(stored_bytes)" 0
    refused 'needs files' bench getattr
    refused 'has only' "$WEFT" bench read-4k "$target" --size 17MiB
}

a_device_with_data_is_refused() {
    aim_at_new_volume
    for offset in 8388607 16777215; do
        sectors "write -P 7 $offset 1"
        refused "the block at $((offset - 4095))" bench write-1m --operations 1
        sectors "read -P 7 $offset 1"
        bench write-1m --operations 1 --overwrite
    done
    sectors 'read -P 7 16777215 1'
}

one_wrong_byte_on_a_device_fails_a_run() {
    aim_at_new_volume
    : >"$work/progress"
    bench read-1m --seconds 100 2>>"$work/progress" &
    eventually grep -q 'Timing read-1m' "$work/progress"
    sectors 'write -P 7 5000000 1'
    if wait $!; then return 1; fi
    grep 'wrong data: the block at 4997120' "$work/progress"
}

an_interrupted_run_gives_the_space_back() {
    aim_at_new_volume
    : >"$work/progress"
    "$WEFT" bench mixed-8k "$target" --seconds 600 2>>"$work/progress" &
    eventually grep -q 'Timing mixed-8k' "$work/progress"
    kill -INT $!
    if wait $!; then return 1; fi
    same "$(stored_bytes)" 0
}

chap_needs_the_right_secret() {
    address=iscsi_url aim_at_new_volume --chap-user tester --chap-secret-stdin <<<a-secret-of-ours
    local portal=${target#iscsi://}
    portal=${portal#*@}
    target=iscsi://tester%a-secret-of-ours@$portal bench read-4k --operations 10
    target=iscsi://tester@$portal LIBISCSI_CHAP_PASSWORD=a-secret-of-ours bench read-4k --operations 10
    target=iscsi://tester%some-other-secret@$portal refused CHAP bench read-4k
    target=iscsi://$portal refused CHAP bench read-4k
}

prepare serve_to a
check every_profile_completes_and_cleans_up
check so_does_every_profile_on_version_4_1
check an_interrupted_run_cleans_up
check one_wrong_byte_fails_a_run
for address in nbd_uri iscsi_url vhost_socket; do
    suffix=" at its $address"
    check a_device_completes_every_profile_and_gets_its_space_back
    check a_device_with_data_is_refused
    check one_wrong_byte_on_a_device_fails_a_run
    check an_interrupted_run_gives_the_space_back
done
suffix=''
check chap_needs_the_right_secret
