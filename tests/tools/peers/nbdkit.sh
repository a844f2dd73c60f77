# shellcheck shell=bash disable=SC2034 # peer reads `packages`
# nbdkit's file plugin, on the page cache. It flushes each write before it answers.
packages=(nbdkit libnbd-bin)

start() {
    export NBD_URI=nbd://127.0.0.1/disk
    daemon nbdkit -f -i 127.0.0.1 --filter=fua file "$(image)" fuamode=force
    export SERVER_PID=$!
    await nbdinfo --size "$NBD_URI"
}
