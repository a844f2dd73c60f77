# shellcheck shell=bash disable=SC2034,SC2154 source=/dev/null
# qemu-storage-daemon with direct I/O.
source "$peers/qsd.sh"
direct=on
