#!/bin/bash
# Everyday work of one client that has gone wrong on other servers.
# shellcheck disable=SC2016 # Perl and inner shells expand these
source "$(dirname "$0")/harness.bash"

an_empty_share_lists_at_once() {
    same "$(timeout 10 ls -la /mnt/files | awk 'NR > 1 { print $1, $NF }' | head -n 1)" 'drwxrwxrwt .'
    same "$(ls -A /mnt/files)" ''
}

a_directory_that_is_not_empty_stays() {
    in_new_directory occupied
    touch file
    refused 'Directory not empty' rmdir ../occupied
}

a_name_that_is_not_utf8_round_trips() {
    in_new_directory bytes
    echo content >$'caf\xe9\xff'
    cold
    same "$(echo *)" $'caf\xe9\xff'
    mv $'caf\xe9\xff' $'\xfe\x80'
    cold
    same "$(echo *) $(<$'\xfe\x80')" $'\xfe\x80 content'
    rm $'\xfe\x80'
    rmdir ../bytes
}

names_that_differ_in_composition_or_case_are_different_files() {
    local name names=($'caf\xc3\xa9' $'cafe\xcc\x81' $'CAF\xc3\x89')
    in_new_directory accents
    for name in "${names[@]}"; do echo "$name" >"$name"; done
    cold
    for name in "${names[@]}"; do same "$(<"$name")" "$name"; done
    same "$(find . -type f | wc -l)" 3
}

a_32_bit_program_lists_a_directory() {
    in_new_directory narrow
    touch {1..300}
    cold
    same "$("$work/list32")" 302
}

an_owner_fills_a_file_created_read_only() {
    in_new_directory read-only
    as_nobody bash -c 'umask 222 && head -c 3M /dev/urandom | tee "$0" >file' "/tmp/read-only-$version"
    cold
    same "$(stat -c '%a %U' file)" '444 nobody'
    cmp file "/tmp/read-only-$version"
    refused 'Permission denied' as_nobody bash -c 'echo more >>file'
}

git_clones_collects_and_checks() {
    in_new_directory git
    as_nobody bash -euc '
        rm -rf /tmp/origin && git init -q /tmp/origin && cp -r /usr/include/netinet /usr/include/arpa /tmp/origin
        git -C /tmp/origin add .
        git -C /tmp/origin -c user.name=Test -c user.email=test@example.org commit -qm First
        git clone -q /tmp/origin clone
        git -C clone gc -q'
    cold
    as_nobody git -C clone fsck --strict
    same "$(as_nobody git -C clone status --porcelain)" ''
}

sed_in_place_and_exclusive_creates_leave_sane_times_and_modes() {
    local file now
    in_new_directory sed
    echo old >edited
    chmod 640 edited
    sed -i s/old/new/ edited
    (umask 027 && set -o noclobber && : >exclusive)
    cold
    same "$(<edited) $(stat -c %a edited exclusive | xargs)" 'new 640 640'
    now=$(date +%s)
    for file in edited exclusive; do
        between $((now - 300)) "$(stat -c %X $file)" $((now + 300))
        between $((now - 300)) "$(stat -c %Y $file)" $((now + 300))
    done
}

describe_tree() { (cd "$1" && find . -printf '%p %y %m %U:%G %T@ %l\n' -type f -printf '%p %n %s\n' | sort); }


cp_and_rsync_preserve_a_tree_on_a_mount_without_options() {
    mkdir -p /run/tree/{empty,deep/er} /mnt/plain
    cp /usr/include/netinet/* /run/tree/deep/er
    cd /run/tree || return
    echo linked >one && ln one deep/two && ln -s ../one deep/symbolic
    chown 1234:5678 one && chmod 2750 empty && chmod 4711 one
    timeout 60 mount "$server:/plain" /mnt/plain
    grep -q '/mnt/plain nfs4 .*vers=4.2' /proc/mounts
    same "$(cp -a /run/tree /mnt/plain/cp 2>&1 && cp -p one /mnt/plain 2>&1 && echo quiet)" quiet
    same "$(rsync -aHX /run/tree/ /mnt/plain/rsync 2>&1 && echo quiet)" quiet
    cold
    for copy in cp rsync; do
        diff -r /run/tree /mnt/plain/$copy
        diff <(describe_tree /run/tree) <(describe_tree /mnt/plain/$copy)
    done
}

a_name_that_is_not_utf8_is_the_same_on_both_versions() {
    mkdir -p /mnt/three
    mount -t nfs -o vers=3,nolock "$server:/files-$version" /mnt/three
    mkdir /mnt/three/bytes
    echo content >/mnt/three/bytes/$'caf\xe9\xff'
    cd /mnt/files/bytes || return
    same "$(echo *)" $'caf\xe9\xff'
    mv $'caf\xe9\xff' $'\xfe\x80'
    same "$(</mnt/three/bytes/$'\xfe\x80')" content
    rm $'\xfe\x80'
    rmdir /mnt/three/bytes
    umount /mnt/three
    cold
}

owners_are_numbers_that_survive_a_restart() {
    on a install -o 43210 -g 43211 /dev/null /mnt/files/owned
    restart_node KILL
    on a cold
    same "$(on a stat -c %u:%g /mnt/files/owned)" 43210:43211
}

# AUTH_SYS carries 16 groups, and the client sends the lowest.
the_16th_group_grants_access_and_the_20th_does_not() {
    local member=(setpriv --reuid 4000 --regid 4000 --groups "$(seq -s, 5001 5020)")
    in_new_directory groups
    install -m 040 -g 5016 /etc/hosts sixteenth
    install -m 040 -g 5020 /etc/hosts twentieth
    "${member[@]}" cmp sixteenth /etc/hosts
    refused 'Permission denied' "${member[@]}" cat twentieth
}

pipes_sockets_and_devices_exist() {
    in_new_directory special
    mkfifo pipe
    mknod device c 1 3
    perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(Local => "socket", Listen => 1) or die $!'
    cold
    same "$(stat -c '%F %t:%T,' pipe socket device | xargs)" 'fifo 0:0, socket 0:0, character special file 1:3,'
}

a_sparse_file_takes_about_nothing() {
    in_new_directory sparse
    echo end | dd of=file bs=1M seek=$((100 << 10)) status=none
    cold
    between 1 "$(du -k file | cut -f 1)" 64
    cmp -n 2M -i 50G:0 file /dev/zero
    same "$(tail -c 4 file)" end
}

# Built without large-file support, so readdir and stat fail on any number that does not fit.
build_32_bit_program() {
    gcc -m32 -static -Wall -Werror -x c -o "$work/list32" - <<'END'
#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
_Static_assert(sizeof(ino_t) == 4 && sizeof(off_t) == 4, "narrow types are the point");
int main(void) {
    DIR *directory = opendir(".");
    struct dirent *entry;
    struct stat status;
    int count = 0;
    while (directory && (errno = 0, entry = readdir(directory)) && stat(entry->d_name, &status) == 0) count++;
    if (errno) perror("list32"); else printf("%d\n", count);
    return errno != 0;
}
END
}

prepare build_32_bit_program
prepare serve_to a
prepare new_share plain
check_on a cp_and_rsync_preserve_a_tree_on_a_mount_without_options
for next in 4.0 4.1 4.2 ''; do
    check_on a an_empty_share_lists_at_once
    check_on a a_directory_that_is_not_empty_stays
    check_on a a_name_that_is_not_utf8_round_trips
    check_on a names_that_differ_in_composition_or_case_are_different_files
    check_on a a_32_bit_program_lists_a_directory
    check_on a an_owner_fills_a_file_created_read_only
    check_on a git_clones_collects_and_checks
    check_on a sed_in_place_and_exclusive_creates_leave_sane_times_and_modes
    check owners_are_numbers_that_survive_a_restart
    check_on a the_16th_group_grants_access_and_the_20th_does_not
    check_on a pipes_sockets_and_devices_exist
    check_on a a_sparse_file_takes_about_nothing
    [[ $version == 3 ]] || check_on a a_name_that_is_not_utf8_is_the_same_on_both_versions
    [[ -z $next ]] || switch_to "$next" a
done
suffix='' check stored_data_is_sound
