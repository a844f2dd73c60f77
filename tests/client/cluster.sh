#!/bin/bash
# Three nodes on etcd. The client has mounted one of them, and the others die under it.
source "$(dirname "$0")/harness.bash"

etcd_url=http://127.0.0.1:2379
declare -A node_addresses=([front]=$server [second]=10.77.0.11 [third]=10.77.0.12)

# at NODE COMMAND...
at() { WEFT_DATA=$work/$1 listen=${node_addresses[$1]} "${@:2}"; }

# The first is the harness's usual node, whose log a failed check shows.
WEFT_DATA=$work/front

join() {
    at "$1" start_node --name "$1" --etcd "$etcd_url" --cluster-key "$work/key" --disk "$work/$1.disk,size=1GiB" \
        --api-port off
}

form_cluster() {
    local node
    etcd --data-dir "$work/etcd" --listen-client-urls "$etcd_url" --advertise-client-urls "$etcd_url" \
        --listen-peer-urls http://127.0.0.1:2380 &>"$work/etcd.log" </dev/null &
    disown
    eventually grep -q 'ready to serve client requests' "$work/etcd.log"
    "$WEFT" cluster keygen "$work/key"
    for node in second third; do ip address add "${node_addresses[$node]}/24" dev bridge0; done
    for node in front second third; do join "$node"; done
    at second new_share files --copies 2
    boot a
    on a mount_share files
    on a eval 'connections_made >/tmp/connections'
}

owner() { "$WEFT" share show files --json | jq -r .owner; }
is_healthy() { [[ $(node_says .healthy) == true ]]; }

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

prepare form_cluster
check a_mount_keeps_working_while_the_owner_is_killed
check a_mount_keeps_working_while_the_owner_is_frozen
check_on a the_client_never_had_to_reconnect
