# shellcheck shell=bash disable=SC2154 source=/dev/null
# One Ceph RBD image with three copies.
source "$peers/ceph.bash"

start() {
    cluster
    export RBD_IMAGE=disk SERVER_PID=$!
    pool rbd 64
    rbd pool init rbd
    rbd create --size "${SIZE_MIB}M" "rbd/$RBD_IMAGE"
    await_clean
}
