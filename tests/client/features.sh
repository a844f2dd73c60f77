#!/bin/bash
# What only NFSv4 has: the pseudo root, delegations, ACLs, extended attributes, holes and copies.
# shellcheck disable=SC2016 # Perl and inner shells expand these
source "$(dirname "$0")/harness.bash"

# sent OPERATION: how often the guest has sent it to the share at /mnt/files.
sent() { awk -v wanted="$1:" '$1 == "device" { here = $5 == "/mnt/files" } here && $1 == wanted { print $2 }' /proc/self/mountstats; }

the_root_lists_the_shares_that_admit_the_client() {
    mkdir /mnt/all
    timeout 60 mount -t nfs "$server:/" /mnt/all
    same "$(echo /mnt/all/*)" /mnt/all/files
    echo below >/mnt/all/files/below
    same "$(</mnt/files/below)" below
    refused 'Read-only file system' mkdir /mnt/all/new
    refused 'access denied' mount_share default
    refused 'No such file' mount_share absent
    umount -R /mnt/all
}

# Opens that reach the server no more show that the client holds a delegation.
is_delegated() {
    local before
    before=$(($(sent OPEN) + $(sent OPEN_NOATTR)))
    cat "$1" >/dev/null
    (($(sent OPEN) + $(sent OPEN_NOATTR) == before))
}

a_delegation_is_recalled_when_another_client_writes() {
    local file=/mnt/files/delegated-$version returned
    on b bash -c 'echo old >"$0"' "$file"
    on a eventually is_delegated "$file"
    returned=$(on a sent DELEGRETURN)
    on b bash -c 'echo new >"$0"' "$file"
    same "$(on a cat "$file") $(on a sent DELEGRETURN)" "new $((returned + 1))"
}

an_inherited_deny_entry_is_enforced() {
    in_new_directory acl
    nfs4_setfacl -s 'D:fd:65534:r,A:fd:OWNER@:rwaDxtTcCy,A:fd:EVERYONE@:rxtcy' .
    mkdir below
    echo secret >below/file
    cold
    nfs4_getfacl below/file | grep -q '^D::65534:r'
    refused 'Permission denied' as_nobody cat below/file
    same "$(setpriv --reuid 4000 --regid 4000 --clear-groups cat below/file)" secret
    mkdir /mnt/three
    mount -t nfs -o vers=3,nolock "$server:/files" /mnt/three
    refused 'Permission denied' as_nobody cat /mnt/three/acl/below/file
}

the_mode_and_the_acl_follow_each_other() {
    in_new_directory modes
    touch file
    nfs4_setfacl -s 'A::OWNER@:rwax,A::GROUP@:rx,A::EVERYONE@:r' file
    same "$(stat -c %a file)" 754
    chmod 600 file
    refused 'Permission denied' as_nobody cat file
    same "$(nfs4_getfacl file | grep -c '^A:.*:EVERYONE@:r')" 0
}

extended_attributes_are_kept_and_copied() {
    in_new_directory xattrs
    touch file
    setfattr -n user.colour -v blue file
    setfattr -n user.large -v "0s$(head -c 60000 /dev/urandom | tee /tmp/large | base64 -w 0)" file
    cp -a file copy
    setfattr -x user.colour file
    cold
    same "$(getfattr -m - copy | grep -c ^user) $(getfattr --only-values -n user.colour copy)" '2 blue'
    cmp <(getfattr --only-values -n user.large copy) /tmp/large
    refused 'No such attribute' getfattr -n user.colour file
}

holes_are_punched_found_and_copied_on_the_server() {
    in_new_directory holes
    write_noise file 8
    fallocate --punch-hole --offset 1M --length 4M file
    cold
    same "$(perl -e 'open F, "file"; print join " ", sysseek(F, 0, 4), sysseek(F, 1 << 20, 3)')" '1048576 5242880'
    same "$(du -m file | cut -f 1)" 4
    local read_before
    read_before=$(sent READ)
    cp --sparse=never file copy
    same "$(sent READ)" "$read_before"
    cmp file copy
    fallocate --length 20M copy
    same "$(stat -c %s copy)" $((20 << 20))
}

several_connections_share_one_session() {
    umount /mnt/files
    mount_share files nconnect=4
    write_noise /mnt/files/wide 32
    cold
    cmp /mnt/files/wide <(noise 32)
    same "$(ss -Htn state established "dst $server:2049" | wc -l)" 4
}

df_follows_a_quota_on_each_minor_version() {
    local version
    for version in 4.{0..2}; do
        new_share "limited-$version" --quota 64MiB
        on a mount_share "limited-$version"
        same "$(on a space size "/mnt/limited-$version")" 64
        on a write_noise "/mnt/limited-$version/file" 8
        between 55 "$(on a space avail "/mnt/limited-$version")" 56
    done
}

version=4.2
prepare serve_to a b
check_on a several_connections_share_one_session
check_on a the_root_lists_the_shares_that_admit_the_client
check a_delegation_is_recalled_when_another_client_writes
check_on a an_inherited_deny_entry_is_enforced
check_on a the_mode_and_the_acl_follow_each_other
check_on a extended_attributes_are_kept_and_copied
check_on a holes_are_punched_found_and_copied_on_the_server
check df_follows_a_quota_on_each_minor_version
switch_to 4.0 a b
check a_delegation_is_recalled_when_another_client_writes
suffix='' check stored_data_is_sound
