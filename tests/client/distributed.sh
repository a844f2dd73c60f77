#!/bin/bash
# A distributed share on three nodes. The client mounts one of them, with no options.
source "$(dirname "$0")/cluster.bash"

make_the_share() {
    form_cluster
    new_share wide --distributed --quota 500MiB
    boot a
}

# Bytes that each server has sent this client for reads, over version 4.
read_bytes() {
    awk '$1 == "device" { is_v4 = / fstype nfs4 / }
        is_v4 && $1 == "device" { split($2, source, ":"); host = source[1] }
        is_v4 && $1 == "bytes:" { sums[host] += $6 }
        END { for (host in sums) print host, sums[host] }' /proc/self/mountstats | sort
}

one_mount_reaches_all_three_nodes_and_each_carries_a_third_of_the_reads() {
    local name bytes
    mkdir /mnt/wide
    timeout 60 mount "$server:/wide" /mnt/wide
    mkdir /mnt/wide/d{1..6}
    for name in /mnt/wide/d{1..6}; do write_noise "$name/file" 4; done
    cold
    for name in /mnt/wide/d{1..6}; do cmp "$name/file" /tmp/noise --ignore-initial 4; done
    read_bytes
    same "$(read_bytes | cut -d ' ' -f 1 | xargs)" "$server 10.77.0.11 10.77.0.12"
    for bytes in $(read_bytes | cut -d ' ' -f 2); do between $((8 * 85 << 20)) $((bytes * 100)) $((8 * 115 << 20)); done
}

owners() { "$WEFT" share show wide --json | jq -r '.distribution.directories[] | "\(.name) \(.owner)"'; }

each_directory_is_read_from_the_node_that_the_share_shows() {
    local name owner source
    while read -r name owner; do
        source=$(on a findmnt -no SOURCE "/mnt/wide/$name")
        same "${source%%:*}" "${node_addresses[$owner]}"
    done < <(owners)
}

tree() { (cd "$1" && find . -printf '%p %y %m %s %i\n' | sort); }

version_3_sees_the_same_tree_and_one_quota() {
    local name
    mkdir /mnt/three
    timeout 60 mount -o vers=3,nolock "$server:/wide" /mnt/three
    echo top >/mnt/three/note
    mkdir -p /mnt/three/{gone,old/inner}
    mv -T /mnt/three/old /mnt/three/gone
    mv /mnt/three/gone /mnt/three/new
    cold
    ls /mnt/wide/new/inner
    same "$(tree /mnt/three)" "$(tree /mnt/wide)"
    same "$(find /mnt/three -printf '%i\n' | sort | uniq -d)" ''
    cmp /mnt/three/d2/file /mnt/wide/d2/file
    for name in /mnt/three /mnt/wide /mnt/wide/d{1..3}; do
        same "$(space size "$name")" 500
        between 24 "$(space used "$name")" 25
    done
}

rename() { perl -e 'rename $ARGV[0], $ARGV[1] or die "$!\n"' "$@"; }

nothing_is_renamed_or_linked_between_top_level_directories() {
    local top
    for top in /mnt/wide /mnt/three; do
        refused 'cross-device' rename "$top/d1/file" "$top/d2/other"
        refused 'cross-device' rename "$top/note" "$top/d1/note"
        refused 'cross-device' rename "$top/d3" "$top/d1/d3"
        refused 'cross-device' ln "$top/d2/file" "$top/other"
        ln "$top/d2/file" "$top/d2/linked"
        mv "$top/d2/linked" "$top/d3/copied"
        rm "$top/d3/copied"
    done
}

a_new_directory_stays_mounted_while_another_client_changes_the_top() {
    local name
    for name in /mnt/wide/fresh{1..3}; do
        mkdir "$name"
        cd "$name" || return
        touch /mnt/three/passing
        ls -l /mnt/wide "$name"
        rm /mnt/three/passing
        same "$(env pwd -P)" "$name"
    done
}

a_top_level_directory_can_be_renamed_and_removed_once_it_is_unmounted() {
    local name
    for name in /mnt/wide/d{1..3}; do
        rm "$name/file"
        umount "$name"
        mv "$name" "$name-renamed"
        rmdir "$name-renamed"
    done
    same "$(cd /mnt/wide && echo *)" 'd4 d5 d6 fresh1 fresh2 fresh3 new note'
}

source_of() { ls "$1" >/dev/null && findmnt -no SOURCE "$1"; }

a_referral_names_a_floating_address_of_the_owner_also_in_version_4_0() {
    local name owner source
    "$WEFT" address add 10.77.0.5{1..3}
    on a mkdir /mnt/old
    on a timeout 60 mount -o vers=4.0 10.77.0.51:/wide /mnt/old
    while read -r name owner; do
        source=$(on a source_of "/mnt/old/$name")
        same "$("$WEFT" address list --json | jq -r ".[] | select(.address == \"${source%%:*}\") | .node")" "$owner"
    done < <(owners | grep '^d')
}

# The first and the last are in one part.
a_delegation_is_recalled_in_each_directory_of_a_part() {
    local name returned
    returns() { awk '$1 == "DELEGRETURN:" { sum += $2 } END { print sum }' /proc/self/mountstats; }
    mkdir /mnt/three/many{1..13}
    for name in many1 many13; do
        echo old >"/mnt/three/$name/file"
        ls -l /mnt/wide >/dev/null
        cat "/mnt/wide/$name/file"{,,}
        returned=$(returns)
        echo new | timeout 20 dd of="/mnt/three/$name/file" conv=fsync status=none
        same "$(<"/mnt/wide/$name/file")" new
        (($(returns) > returned))
    done
}

a_referred_client_carries_on_when_the_owner_dies() {
    local name
    name=$(owners | awk '/^d.* second$/ { print $1 }')
    on a write_noise "/mnt/old/$name/before" 4
    at second stop_node KILL
    ip link set second down
    on a timeout 60 cp "/mnt/old/$name/before" "/mnt/old/$name/after"
    on a cmp "/mnt/old/$name/after" "/mnt/three/$name/before"
}

prepare make_the_share
check_on a one_mount_reaches_all_three_nodes_and_each_carries_a_third_of_the_reads
check each_directory_is_read_from_the_node_that_the_share_shows
check_on a version_3_sees_the_same_tree_and_one_quota
check_on a nothing_is_renamed_or_linked_between_top_level_directories
check_on a a_new_directory_stays_mounted_while_another_client_changes_the_top
check_on a a_top_level_directory_can_be_renamed_and_removed_once_it_is_unmounted
check_on a a_delegation_is_recalled_in_each_directory_of_a_part
check a_referral_names_a_floating_address_of_the_owner_also_in_version_4_0
check a_referred_client_carries_on_when_the_owner_dies
