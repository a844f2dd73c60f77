# shellcheck shell=bash disable=SC2034 # peer reads `packages`
# qemu-storage-daemon with one raw file on io_uring and the page cache. It flushes each write before it answers.
# No iothread: with one, Debian's 7.2 aborts when an NBD client disconnects.
packages=(qemu-system-common libnbd-bin)
direct=off

start() {
    local common=node-name=disk,writable=on,writethrough=on
    export NBD_URI=nbd://127.0.0.1/disk VHOST_SOCKET=/run/vhost-user-blk.sock
    daemon qemu-storage-daemon \
        --blockdev "file,node-name=disk,filename=$(image),aio=io_uring,cache.direct=$direct,discard=unmap" \
        --nbd-server addr.type=inet,addr.host=127.0.0.1,addr.port=10809 \
        --export "vhost-user-blk,id=vhost,$common,addr.type=unix,addr.path=$VHOST_SOCKET" \
        --export "nbd,id=nbd,$common"
    export SERVER_PID=$!
    await nbdinfo --size "$NBD_URI"
}
