#!/bin/bash
# Locks between two clients, a and b, which have the share at /mnt/VERSION for each version.
source "$(dirname "$0")/harness.bash"

# That each client makes in a SQLite check. The emulated clients are slow, so only the default version gets 500,
# unless FULL is set.
additions=25
[[ -z ${FULL-} ]] || additions=500

# mount_at DIRECTORY VERSION [SERVER]: with no other option.
mount_at() {
    mkdir -p "$1"
    timeout 60 mount -t nfs -o "vers=$2" "${3:-$server}:/files" "$1"
}

# The daemons are those that a distribution starts for NFSv3.
mount_every_version() {
    local version
    rpcbind &>/dev/null
    rpc.statd --no-notify &>/dev/null
    for version in 3 4.{0..2}; do mount_at "/mnt/$version" "$version"; done
}

# both COMMAND...
both() {
    on a "$@" &
    on b "$@"
    wait $!
}

# hold FILE: locks it until `let_go`.
hold() {
    exec 9>>"$1"
    flock --nonblock 9
    # With any other descriptor it would keep the connection of `on` open.
    (for fd in {0..8} {10..255}; do exec {fd}>&-; done && exec sleep 900) &
    echo $! >>/tmp/holders
}

let_go() {
    xargs kill </tmp/holders
    rm /tmp/holders
}

# is_taken FILE [OPTION]...
is_taken() {
    local status=0
    flock --conflict-exit-code 9 "${@:2}" "$1" true || status=$?
    same "$status" 9
}

# In less than the 30 s after which Linux would ask again by itself.
gets() { flock --timeout 20 "$1" true; }

# add FILE COUNT: one transaction each.
add() { { echo .timeout 100000 && seq "$2" | sed 's/.*/update counter set n = n + 1;/'; } | sqlite3 -bail "$1"; }

# count_together VERSION_OF_A VERSION_OF_B
count_together() {
    local name=counter-$1-$2
    on a sqlite3 "/mnt/$1/$name" 'create table counter (n); insert into counter values (0)'
    on a add "/mnt/$1/$name" "$additions" &
    on b add "/mnt/$2/$name" "$additions"
    wait $!
    same "$(on a sqlite3 "/mnt/$1/$name" 'select n from counter; pragma integrity_check' | xargs)" "$((2 * additions)) ok"
}

sqlite_counts_right_on_version_3() { count_together 3 3; }
sqlite_counts_right_on_version_4_0() { count_together 4.0 4.0; }
sqlite_counts_right_on_version_4_1() { count_together 4.1 4.1; }
sqlite_counts_right_on_version_4_2() { additions=500 count_together 4.2 4.2; }
sqlite_counts_right_between_versions_3_and_4() { count_together 3 4.2; }

# each COMMAND NAME [ARGUMENT]...: on a file of its own for each version.
each() {
    local version jobs=() job
    for version in 3 4.{0..2}; do
        "$1" "/mnt/$version/$2-$version" "${@:3}" &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do wait "$job"; done
}

a_lock_is_free_after_its_waiter_gave_up() {
    on a each hold abandoned
    on b each is_taken abandoned --timeout 0.5
    on a let_go
    on a each gets abandoned
    on b each gets abandoned
}

# The server asks a client's portmapper for its lock manager as soon as it has told it to wait.
calls_to_b() { ss -Htn state all dst "${addresses[b]}:111" | awk '{ print $4 }' | sort; }
has_called_b_since() { [[ $(comm -13 <(echo "$1") <(calls_to_b)) ]]; }

a_waiter_on_version_3_is_granted_what_version_4_gives_up() {
    local before
    on a hold /mnt/4.2/awaited
    before=$(calls_to_b)
    on b gets /mnt/3/awaited &
    eventually has_called_b_since "$before"
    on a let_go
    wait $!
}

locks_are_kept_over_a_kill_of_the_server() {
    on a each hold kept
    restart_node KILL
    on a each write_to kept
    on b each is_taken kept --nonblock
    on a let_go
    on b each gets kept
}

write_to() { echo written | dd of="$1" conv=notrunc,fsync status=none; }

# The second has the same share name, and makes its files in the same order.
one_client_keeps_the_locks_of_two_servers_apart() {
    local version
    ip address add 10.77.0.11/24 dev bridge0
    WEFT_DATA=$work/second listen=10.77.0.11 start_node --api-port off
    WEFT_DATA=$work/second new_share files
    for version in 3 4.{0..2}; do on a mount_at "/mnt/$version-second" "$version" 10.77.0.11; done
    on b each hold apart
    for version in 3 4.{0..2}; do on a hold "/mnt/$version-second/apart-$version"; done
    on a each is_taken apart --nonblock
    on a is_taken /mnt/4.2-second/apart-3 --nonblock
    both let_go
}

# A client takes its name when it first mounts a server.
become_a_clone() {
    local version
    hostname clone
    for version in 4.{0..2}; do
        eventually umount "/mnt/$version"
        mount_at "/mnt/$version" "$version"
    done
}

two_clones_with_one_name_both_work() {
    local guest
    both become_a_clone
    for guest in a b; do on $guest each hold of-$guest; done
    same "$(grep -o 'same name.*NFSv4\..' "$WEFT_DATA.log" | sort -u | wc -l)" 3
    additions=25 count_together 4.1 4.0
    on a each is_taken of-b --nonblock
    on b each is_taken of-a --nonblock
    both let_go
}

the_administrator_frees_the_locks_of_one_client() {
    on a hold /mnt/3/freed
    on b hold /mnt/3/spared
    on b is_taken /mnt/3/freed --nonblock
    same "$("$WEFT" lock list files --json | jq ".locks[] | select(.address == \"${addresses[a]}\") | .inode")" \
        "$(on a stat -c %i /mnt/3/freed)"
    "$WEFT" lock free files "${addresses[a]}"
    on b gets /mnt/3/freed
    on a is_taken /mnt/3/spared --nonblock
    both let_go
}

# This is what a machine runs when it boots.
a_client_that_announces_a_reboot_loses_its_locks() {
    on a hold /mnt/3/rebooted
    on b is_taken /mnt/3/rebooted --nonblock
    on a eval 'sm-notify -f &>/dev/null'
    on b gets /mnt/3/rebooted
    on a let_go
}

prepare start_node
prepare new_share files
prepare boot a b
prepare both mount_every_version
check sqlite_counts_right_on_version_3
check sqlite_counts_right_on_version_4_0
check sqlite_counts_right_on_version_4_1
check sqlite_counts_right_on_version_4_2
check sqlite_counts_right_between_versions_3_and_4
check a_lock_is_free_after_its_waiter_gave_up
check a_waiter_on_version_3_is_granted_what_version_4_gives_up
check locks_are_kept_over_a_kill_of_the_server
check one_client_keeps_the_locks_of_two_servers_apart
check a_client_that_announces_a_reboot_loses_its_locks
check two_clones_with_one_name_both_work
check the_administrator_frees_the_locks_of_one_client
check stored_data_is_sound
