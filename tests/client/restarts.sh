#!/bin/bash
# The server or the connection goes away under a working client.
source "$(dirname "$0")/harness.bash"

# during GUEST_FUNCTION HOST_FUNCTION: runs the second while the first, in guest a, is inside `pause`.
during() {
    on a rm -f /tmp/paused /tmp/resume
    on a "$1" &
    local guest=$!
    on a eventually test -e /tmp/paused
    "$2"
    on a touch /tmp/resume
    wait $guest
}

pause() {
    touch /tmp/paused
    eventually test -e /tmp/resume
}

stop_and_kill() {
    restart_node TERM
    restart_node KILL
}

hold_file_and_directory() {
    in_new_directory held
    exec 3>file
    echo before >&3
    sync file
    pause
    echo after >&3
    mv file renamed
    exec 3>&-
    cold
    same "$(echo *) $(xargs <renamed)" 'renamed before after'
}

an_open_file_and_a_working_directory_outlive_restarts() { during hold_file_and_directory stop_and_kill; }

# The second mount shares no cache with the first, so the client does not know that the file it removes is open.
hold_deleted_file() {
    local other=/mnt/other-$version
    mkdir "$other"
    mount -t nfs -o vers=3,nolock,nosharecache "$(findmnt -no SOURCE /mnt/files)" "$other"
    in_new_directory deleted
    echo old >file
    exec 3<file
    rm "$other"/deleted/file
    pause
    echo new | tee "$other"/deleted/{file,{1..200}} >/dev/null
    cold
    # Version 4 has told the server of the open, so the file is kept.
    if [[ $version == 3 ]]; then refused 'Stale file handle' cat <&3; else same "$(cat <&3)" old; fi
}

a_deleted_files_handle_never_reaches_a_newer_file() { during hold_deleted_file stop_and_kill; }

holds_noise() { cold && cmp /mnt/files/large <(noise 192); }
has_stored() { (($(node_says .used_bytes) > $1)); }

# Each burst kills the node three times in quick succession, the later ones while it starts or recovers.
dd_survives_bursts_of_kills() {
    local writer delay
    on a write_noise /mnt/files/large 192 &
    writer=$!
    for _ in 1 2 3; do
        eventually has_stored $(($(node_says .used_bytes) + (8 << 20)))
        kill -0 $writer
        for delay in 0.02 0.2; do
            stop_node KILL
            launch_node
            sleep $delay
        done
        restart_node KILL
    done
    wait $writer
    # Whatever the client was told is durable must outlast this too.
    restart_node KILL
    on a holds_noise
}

make_rename_and_remove() {
    local mount_options=,mountport=2049,mountproto=tcp
    [[ $version == 3 ]] || mount_options=
    mount_share "relayed-$version" "proto=tcp,port=3049$mount_options"
    cd "/mnt/relayed-$version" || return
    for _ in {1..9}; do
        mkdir one
        mv -T one two
        rmdir two
    done
    same "$(ls -A)" ''
    cd / && umount "/mnt/relayed-$version"
}

# After every second lost reply the node is killed too, so the answer to the retry must come from the disk.
no_retry_through_a_restarting_relay_runs_twice() {
    new_share "relayed-$version" --any-port
    : >"$work/lost"
    for round in {1..7}; do
        perl tests/client/relay.pl "$server" >>"$work/lost"
        ((round % 2)) || restart_node KILL
    done &
    local relays=$!
    on a make_rename_and_remove
    wait $relays
    same "$(sort "$work/lost" | xargs)" 'MKDIR MKDIR RENAME RENAME RMDIR RMDIR'
}

prepare serve_to a
for next in 4.0 4.1 4.2 ''; do
    check an_open_file_and_a_working_directory_outlive_restarts
    check a_deleted_files_handle_never_reaches_a_newer_file
    check dd_survives_bursts_of_kills
    check no_retry_through_a_restarting_relay_runs_twice
    [[ -z $next ]] || switch_to "$next" a
done
suffix='' check stored_data_is_sound
