#!/bin/bash
# Three nodes on etcd. The client has mounted one of them, and the others die under it.
source "$(dirname "$0")/cluster.bash"

mount_the_front() {
    form_cluster
    at second new_share files --copies 2
    boot a
    on a mount_share files
    on a eval 'connections_made >/tmp/connections'
}

# Each round is read back from the server at once, and all of them at the end.
write_until_told() {
    local round=0
    in_new_directory "$1"
    until [[ -e /tmp/enough ]]; do
        write_noise new 4
        mv new "$((++round))"
        echo "$round" | dd of=log oflag=append,sync conv=notrunc status=none
        dd if="$round" bs=1M iflag=direct status=none | cmp - <(noise 4)
        echo "$round" >/tmp/next && mv /tmp/next /tmp/round
    done
    cold
    same "$(<log)" "$(seq "$round")"
    for round in $(<log); do cmp "$round" <(noise 4); done
}

# is_past ROUND WRITER: also true if the writer has failed, which `wait` then reports.
is_past() { (($(on a cat /tmp/round) > $1)) || ! kill -0 "$2"; }

# outlives NODE SIGNAL: the guest works before, while and after the share's owner gets the signal.
outlives() {
    eventually is_healthy
    "$WEFT" share move files "$1"
    same "$(owner)" "$1"
    on a eval 'rm -f /tmp/enough; echo 0 >/tmp/round'
    on a write_until_told "$1" &
    local writer=$!
    eventually is_past 1 $writer
    kill "-$2" "$(<"$work/$1.pid")"
    eventually is_past $(($(on a cat /tmp/round) + 2)) $writer
    on a touch /tmp/enough
    wait $writer
    [[ $(owner) != "$1" ]]
}

a_mount_keeps_working_while_the_owner_is_killed() {
    outlives second KILL
    join second
}

a_mount_keeps_working_while_the_owner_is_frozen() {
    outlives third STOP
    kill -CONT "$(<"$work/third.pid")"
    eventually is_healthy
}

connections_made() { awk '$1 == "xprt:" { print $5 }' /proc/self/mountstats; }
the_client_never_had_to_reconnect() { same "$(connections_made)" "$(</tmp/connections)"; }

prepare mount_the_front
check a_mount_keeps_working_while_the_owner_is_killed
check a_mount_keeps_working_while_the_owner_is_frozen
check_on a the_client_never_had_to_reconnect
