# shellcheck shell=bash
# What the suites share. A suite runs under `peer none`, with $WEFT as the program under test.
#
# It starts a node here, boots guests, and sends them functions with `on`. Each `check` prints one verdict.
set -uo pipefail
PATH=$PATH:/usr/sbin:/sbin
work=$PEER_DIR
export WEFT_DATA=$work/node
server=10.77.0.1 network=10.77.0.0/24
version=3
declare -A addresses=([a]=10.77.0.2 [b]=10.77.0.3)

ip link add bridge0 type bridge
ip address add "$server/24" dev bridge0
ip address add fd77::1/64 dev bridge0 nodad
ip link set bridge0 up

# check FUNCTION [PREFIX]...: runs it, stopping at its first failing command, and shows its output if it fails.
check() {
    local start=$SECONDS status
    # Not part of a condition, where bash would ignore `set -e`.
    (strict && "${@:2}" "$1") &>"$work/$1.out"
    status=$?
    if ((status == 0)); then
        echo "ok ${1//_/ }${suffix-} ($((SECONDS - start)) s)"
    else
        echo "FAILED ${1//_/ }${suffix-}"
        tail -n 25 "$work/$1.out" "$WEFT_DATA.log" | sed 's/^/    /'
    fi
}

strict() {
    set -eEuo pipefail
    shopt -s inherit_errexit
    trap 'echo "in ${FUNCNAME[0]-}: $BASH_COMMAND" >&2' ERR
}

# prepare COMMAND...: a step without which the suite cannot go on.
prepare() {
    (strict && "$@") >/dev/null
    local status=$?
    ((status == 0)) || { tail -n 25 "$WEFT_DATA.log"; exit 1; }
}

same() { [[ $1 == "$2" ]] || { echo "got '$1', expected '$2'" >&2; return 1; }; }

# between LOW VALUE HIGH
between() { (($1 <= $2 && $2 <= $3)) || { echo "$2 is not between $1 and $3" >&2; return 1; }; }

# refused MESSAGE COMMAND...: the command must fail, and say so.
refused() {
    local output
    if output=$("${@:2}" 2>&1); then echo "'${*:2}' succeeded" >&2 && return 1; fi
    [[ $output == *"$1"* ]] || { echo "'${*:2}' said '$output', expected '$1'" >&2; return 1; }
}

# eventually COMMAND...: retries for a minute or two.
eventually() {
    local deadline=$((SECONDS + 120))
    until "$@"; do
        ((SECONDS < deadline)) || { echo "gave up waiting for: $*" >&2; return 1; }
        sleep 0.05
    done
}

# --- The node. $WEFT_DATA says which one, $listen where, and $launcher is a command that it runs under.

launcher=() listen=$server

launch_node() {
    : >"$WEFT_DATA.out"
    "${launcher[@]}" "$WEFT" serve --memory 512MiB --listen "$listen" "$@" >>"$WEFT_DATA.out" 2>>"$WEFT_DATA.log" </dev/null &
    echo $! >"$WEFT_DATA.pid"
    disown
}

ended() { [[ ! -e /proc/$(<"$WEFT_DATA.pid") ]]; }
ready() { grep -q '^Weft is ready' "$WEFT_DATA.out"; }
ready_or_ended() { ready || ended; }

start_node() {
    launch_node "$@"
    eventually ready_or_ended
    ready
}

# stop_node [SIGNAL]
stop_node() {
    kill "-${1:-TERM}" "$(<"$WEFT_DATA.pid")"
    eventually ended
}

# restart_node SIGNAL [OPTION]...
restart_node() {
    stop_node "$1"
    start_node "${@:2}"
}

# node_says FILTER: a jq filter on its status.
node_says() { "$WEFT" status --json | jq -r "$1"; }

# new_share NAME [OPTION]...: a share for the guests, in which their root is root.
new_share() { "$WEFT" share create "$@" --allow "$network" --no-root-squash; }

stored_data_is_sound() {
    stop_node
    "$WEFT" check
}

# check_on GUEST FUNCTION: a check that runs wholly in one guest.
check_on() { check "$2" on "$1"; }

# --- The guests, a and b.

boot() {
    local guest
    cat >"$work/shell" <<'END'
# All is read first, since bash 5.2 crashes on some redirections while it takes commands from standard input.
echo 'eval "$(cat)"' >/run/evaluate
exec socat -t 600 TCP-LISTEN:7,fork,reuseaddr 'EXEC:bash /run/evaluate,stderr'
END
    for guest; do
        tests/tools/linux-client --bridge bridge0 --address "${addresses[$guest]}/24" --timeout 900 --memory 1024 \
            --console "$work/$guest.console" "$work/shell" &>"$work/$guest.out" &
    done
    for guest; do eventually on "$guest" true &>/dev/null; done
}

# on GUEST COMMAND...: runs it there as root, with all our functions, and passes on its output and status.
on() {
    local address=${addresses[$1]} output
    shift
    # The answer ends with its status, since the guest's socat may keep the connection after the shell has gone.
    output=$(LC_ALL=C sed '/guest-status [0-9]*$/q' < <({
        declare -p server network version WEFT work
        declare -f
        echo "(strict && ${*@Q}) </dev/null; echo guest-status \$?"
    } | socat -t 600 - "TCP:$address:7,connect-timeout=1"))
    printf %s "${output%guest-status *}"
    [[ $output == *'guest-status 0' ]]
}

# serve_to GUEST...: the usual start of a suite, with the share `files` at /mnt/files in each guest.
serve_to() {
    local guest
    start_node
    new_share files
    boot "$@"
    for guest; do on "$guest" mount_share files; done
}

# switch_to VERSION GUEST...: from now on their /mnt/files is a new share, on that version 4.
switch_to() {
    local guest
    version=$1 suffix=" on $1"
    prepare new_share "files-$1"
    for guest in "${@:2}"; do prepare on "$guest" mount_anew; done
}

# --- In a guest.

# mount_share NAME [OPTIONS]: at /mnt/NAME. On version 3 locks stay in the client, which then needs no daemons.
mount_share() {
    mkdir -p "/mnt/$1"
    timeout 60 mount -t nfs -o "vers=${version/%3/3,nolock}${2:+,$2}" "$server:/$1" "/mnt/$1"
}

# mount_anew: a new share in the place of `files`.
mount_anew() {
    umount /mnt/files
    timeout 60 mount -t nfs -o "vers=$version" "$server:/files-$version" /mnt/files
}

# Makes the client forget what it has cached.
cold() {
    sync
    echo 3 >/proc/sys/vm/drop_caches
}

as_nobody() { setpriv --reuid nobody --regid nogroup --clear-groups env HOME=/tmp "$@"; }

# noise MIB: the same incompressible bytes every time, in multiples of 4 MiB that differ in their first bytes.
noise() {
    [[ -e /tmp/noise ]] || head -c 4M /dev/urandom >/tmp/noise
    perl -0777 -e '$_ = <STDIN>; for $round (1 .. $ARGV[0] / 4) { substr($_, 0, 4) = pack "N", $round; print }' "$1" </tmp/noise
}

# space FIELD DIRECTORY: what df says, in MiB.
space() { df --block-size=1M --output="$1" "$2" | tail -n 1 | tr -d ' '; }

# in_new_directory NAME: makes it in /mnt/files, for everyone, and goes there.
in_new_directory() {
    mkdir -m 777 "/mnt/files/$1"
    cd "/mnt/files/$1" || return
}

# write_noise FILE MIB
write_noise() { noise "$2" | dd of="$1" bs=1M iflag=fullblock conv=fsync status=none; }
