# shellcheck shell=bash
# Three nodes on etcd, each in a network namespace of its own that is joined to the guests' bridge.
source "$(dirname "${BASH_SOURCE[0]}")/harness.bash"

etcd_url=http://$server:2379
declare -A node_addresses=([front]=10.77.0.10 [second]=10.77.0.11 [third]=10.77.0.12)
# The first is the harness's usual node, which the guests mount and whose log a failed check shows.
server=${node_addresses[front]} WEFT_DATA=$work/front

# at NODE COMMAND...
at() { WEFT_DATA=$work/$1 listen=${node_addresses[$1]} "${@:2}"; }

join() {
    local launcher=(ip netns exec "$1")
    ip link set "$1" up
    at "$1" start_node --name "$1" --etcd "$etcd_url" --cluster-key "$work/key" --disk "$work/$1.disk,size=1GiB" \
        --api-port off
}

form_cluster() {
    local node
    etcd --data-dir "$work/etcd" --listen-client-urls "$etcd_url" --advertise-client-urls "$etcd_url" \
        --listen-peer-urls http://127.0.0.1:2380 &>"$work/etcd.log" </dev/null &
    disown
    "$WEFT" cluster keygen "$work/key"
    eventually grep -q 'ready to serve client requests' "$work/etcd.log"
    for node in front second third; do
        ip netns add "$node"
        ip link add "$node" master bridge0 type veth peer name eth0 netns "$node"
        ip -n "$node" address add "${node_addresses[$node]}/24" dev eth0
        ip -n "$node" link set lo up
        ip -n "$node" link set eth0 up
        join "$node"
    done
    eventually is_healthy
}

is_healthy() { [[ $(node_says '.healthy and ([.disks[] | select(.state == "healthy")] | length == 3)') == true ]]; }
owner() { "$WEFT" share show files --json | jq -r .owner; }
