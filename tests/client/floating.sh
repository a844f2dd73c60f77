#!/bin/bash
# Two clients work through a floating address on NFSv4.2, while the node that they talk to dies, or the share's owner.
# They also hold locks on 4.0 and 4.1.
source "$(dirname "$0")/cluster.bash"

server=10.77.0.50 version=4.2

mount_every_minor_version() {
    local older
    mount_share files
    for older in 4.0 4.1; do
        mkdir "/mnt/$older"
        timeout 60 mount -o "vers=$older" "$server:/files" "/mnt/$older"
    done
}

mount_the_floating_address() {
    form_cluster
    new_share files --copies 2
    "$WEFT" address add "$server"
    boot a b
    on a mount_every_minor_version
    on b mount_every_minor_version
    on a sqlite3 /mnt/files/counter 'create table counter (n); insert into counter values (0)'
}

holder() { "$WEFT" address list --json | jq -r '.[0].node'; }

# repeat NAME: runs the function of that name in a directory of its own until told, and counts the rounds in /tmp/NAME.
repeat() {
    local round=0
    mkdir "$1"
    cd "$1" || return
    until [[ -e /tmp/enough ]]; do
        "$1" $((++round))
        echo $round >"/tmp/$1.next" && mv "/tmp/$1.next" "/tmp/$1"
    done
}

commit() {
    [[ -d .git ]] || git init -q
    echo "$1" >"file-$1"
    git add .
    git -c user.name=Test -c user.email=test@example.org commit -qm "$1"
}

unpack() {
    tar -C /usr/include -c netrom | tar -x
    diff -r netrom /usr/include/netrom
    rm -r netrom
}

count() { sqlite3 -bail -cmd '.timeout 100000' /mnt/files/counter 'update counter set n = n + 1'; }

verify() {
    fio --name=data --size=1M --bs=64k --rw=randwrite --direct=1 --verify=crc32c --verify_state_save=0 --randseed="$1" \
        --disable_lat=1 --clocksource=clock_gettime >/tmp/fio.out
}

# The longest that a stable write has taken goes to /tmp/pause, in milliseconds.
time_writes() {
    perl -MFcntl -MTime::HiRes=time,sleep -e 'sysopen F, "timed", O_WRONLY | O_CREAT | O_SYNC or die $!;
        until (-e "/tmp/enough") { $t = time; syswrite F, "x" or die $!; $t = time - $t; $most = $t if $t > $most; sleep 0.1 }
        printf "%d", 1000 * $most' >/tmp/pause
}

# work DIRECTORY JOB...: under locks on DIRECTORY/lock*, which it still has when the jobs have ended.
work() {
    local job jobs=() descriptor
    in_new_directory "$1"
    exec 7>"/mnt/4.0/$1/lock0" 8>"/mnt/4.1/$1/lock1" 9>lock2
    for descriptor in 7 8 9; do flock --nonblock $descriptor; done
    for job in "${@:2}"; do
        repeat "$job" &
        jobs+=($!)
    done
    time_writes
    for job in "${jobs[@]}"; do wait "$job"; done
    # A client that has lost its lock refuses this.
    for descriptor in 7 8 9; do echo kept | dd conv=fsync status=none >&$descriptor; done
    touch /tmp/ended
    await /tmp/let-go
    [[ ! -d commit ]] || git -C commit fsck --strict
}

begin() {
    rm -f /tmp/{enough,ended,let-go}
    echo 0 | tee /tmp/{commit,unpack,count,verify} >/dev/null
}

# goes_on JOB...: each finishes another round.  It looks seldom, since emulated processes are costly.
goes_on() {
    local job now
    local -A before
    for job; do read -r "before[$job]" <"/tmp/$job"; done
    for job; do
        for _ in {1..120}; do
            read -r now <"/tmp/$job"
            ((now == before[$job])) || continue 2
            sleep 1
        done
        return 1
    done
}

all_go_on() {
    on a goes_on commit unpack count &
    on b goes_on verify count
    wait $!
}

# await FILE
await() {
    for _ in {1..120}; do
        [[ ! -e $1 ]] || return 0
        sleep 1
    done
    return 1
}
is_locked() { ! flock --nonblock "$1" true; }

# outlives NAME NODE: it loses power, so its connections just go silent.
outlives() {
    local a b counted guest minor
    counted=$(on a sqlite3 /mnt/files/counter 'select n from counter')
    for guest in a b; do on $guest begin; done
    on a work "$1-a" commit unpack count &
    a=$!
    on b work "$1-b" verify count &
    b=$!
    all_go_on
    ip link set "$2" down
    at "$2" stop_node KILL
    all_go_on
    for guest in a b; do on $guest touch /tmp/enough; done
    for guest in a b; do on $guest await /tmp/ended; done
    for minor in 0 1 2; do
        on a is_locked "/mnt/files/$1-b/lock$minor"
        on b is_locked "/mnt/files/$1-a/lock$minor"
    done
    for guest in a b; do on $guest touch /tmp/let-go; done
    wait $a
    wait $b
    same "$(on a sqlite3 /mnt/files/counter 'select n from counter; pragma integrity_check' | xargs)" \
        "$((counted + $(on a cat /tmp/count) + $(on b cat /tmp/count))) ok"
    echo "longest pauses without $1: $(on a cat /tmp/pause) and $(on b cat /tmp/pause) ms" >>"$work/pauses"
    join "$2"
    eventually is_healthy
}

work_and_locks_outlive_the_node_that_the_clients_talk_to() {
    "$WEFT" share move files "$(holder)"
    outlives their-node "$(holder)"
}

work_and_locks_outlive_the_owner() {
    local other=second
    [[ $(holder) != "$other" ]] || other=third
    "$WEFT" share move files $other
    outlives the-owner $other
}

prepare mount_the_floating_address
check work_and_locks_outlive_the_node_that_the_clients_talk_to
check work_and_locks_outlive_the_owner
cat "$work/pauses"
