#!/bin/bash
# Linux's nbd driver on three nodes: connected straight to one of them, and through qemu-nbd, which reconnects.
source "$(dirname "$0")/volumes.bash"

# attach VOLUME DEVICE
attach() {
    modprobe nbd
    nbd-client "$server" "$2" -name "$1" -connections 2
}

# attach_for_good ADDRESS VOLUME DEVICE
attach_for_good() {
    qemu-nbd --connect "$3" --discard unmap --image-opts "driver=nbd,host=$1,export=$2,reconnect-delay=600" &>/dev/null
}

mount_the_volume() {
    serve_volume disk 256MiB --copies 3
    "$WEFT" volume move disk second
    boot a
    on a attach disk /dev/nbd0
    on a new_ext4 /dev/nbd0
}

two_clients_see_each_others_data_through_two_nodes() {
    local writer reader pattern=0
    new_volume shared 8MiB
    "$WEFT" volume move shared second
    for writer in front second third; do
        qemu-io -f raw -c "write -P $((++pattern)) 512 3M" -c 'discard 1M 4k' "nbd://${node_addresses[$writer]}/shared"
        for reader in "${node_addresses[@]}"; do
            qemu-io -f raw -c "read -P $pattern 512 1048064" -c 'read -P 0 1M 4k' -c "read -P $pattern 1028k 2044k" \
                "nbd://$reader/shared"
        done
    done
}

resident_mib() { awk '$1 == "VmRSS:" { print int($2 / 1024) }' "/proc/$(<"$WEFT_DATA.pid")/status"; }

a_volume_of_4_tib_is_discarded_and_formatted_in_seconds_and_little_space() {
    local start before
    new_volume large 4TiB
    on a attach large /dev/nbd1
    start=$SECONDS before=$(resident_mib)
    on a blkdiscard /dev/nbd1
    on a mkfs.ext4 -q /dev/nbd1
    echo "4 TiB: $((SECONDS - start)) s, $(volume_says large .stored_bytes) bytes stored," \
        "memory from $before to $(resident_mib) MiB" >"$work/figures"
    between 0 $((SECONDS - start)) 120
    between 1 "$(volume_says large .stored_bytes)" $((128 << 20))
    between 0 "$(resident_mib)" $((before + 192))
    on a nbd-client -d /dev/nbd1
}

others_fail() {
    freeze_of third
    eventually is_healthy
    loss_of second
}

ext4_goes_on_while_a_replica_is_frozen_and_when_the_owner_is_lost() { verifies_across others_fail; }

mount_through_the_floating_address() {
    on a ext4_is_sound /dev/nbd0
    on a nbd-client -d /dev/nbd0
    on a attach_for_good "$floating" disk /dev/nbd2
    on a mount_ext4 /dev/nbd2
}

# Each time it has both the client's connection and the volume.
its_node_fails() {
    local disruption node
    for disruption in restart_of loss_of; do
        eventually is_healthy
        node=$(holder)
        "$WEFT" volume move disk "$node"
        "$disruption" "$node"
    done
}

ext4_goes_on_when_its_node_restarts_and_when_it_is_lost() { verifies_across its_node_fails; }
ext4_has_come_to_no_harm() { ext4_is_sound /dev/nbd2; }

prepare mount_the_volume
check two_clients_see_each_others_data_through_two_nodes
check a_volume_of_4_tib_is_discarded_and_formatted_in_seconds_and_little_space
check ext4_goes_on_while_a_replica_is_frozen_and_when_the_owner_is_lost
prepare mount_through_the_floating_address
check ext4_goes_on_when_its_node_restarts_and_when_it_is_lost
check_on a ext4_has_come_to_no_harm
cat "$work/figures"
