#!/bin/bash
# A virtual machine with the QEMU settings that `weft volume show` prints. One verifying fio runs on its ext4 from start
# to end, while nodes die, the volume grows and the machine migrates.
# shellcheck disable=SC2016 # the guest's shell expands its commands
source "$(dirname "$0")/volumes.bash"

cache=$(tests/tools/linux-client --cache)
# Each of two jobs writes this much, verifies it, and begins again with other data.
job_mib=2

# The usual guest cannot migrate, since it has mounted this machine's files. This one has all it needs in memory.
pack_guest() {
    local root=$work/root programs
    mapfile -t programs < <(command -v fio mke2fs resize2fs e2fsck)
    mkdir -p "$root"/{bin,dev,mnt,modules,proc,sys,tmp,etc}
    cp /bin/busybox "${programs[@]}" "$root/bin"
    ldd "${programs[@]}" | grep -oP '\s\K/\S+' | sort -u | xargs cp --parents -t "$root"
    modprobe -d "$cache/root" -S "$(ls "$cache/root/lib/modules")" --show-depends -a virtio_pci virtio_blk crc32c_generic ext4 |
        awk -v root="$root" '$1 == "insmod" && !seen[$2]++ { printf "%s %s/modules/%02d.ko\n", $2, root, n++ }' | xargs -n2 cp
    cat >"$root/init" <<'END'
#!/bin/busybox sh
/bin/busybox mount -t proc proc /proc
mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
ln -s /proc/mounts /etc/mtab
for module in /modules/*; do insmod "$module" 2>/dev/null; done
stty -echo -onlcr
echo guest-status 0
while read -r command; do (set -e; eval "$command") </dev/null; echo "guest-status $?"; done
END
    chmod +x "$root/init"
    (cd "$root" && find . | cpio --quiet -o -H newc) >"$work/initrd"
}

# start_machine NODE [QEMU'S ARGUMENT]...: it becomes the machine that `guest` and `monitor` talk to.
start_machine() {
    local settings rate path=$work/machine-$1
    settings=$(at "$1" "$WEFT" volume show disk | grep -E '^ +-(m|chardev) ' | sed '/^ *-m /s/4G/384M/g')
    eval "settings=($settings)"
    rate=$(awk '$1 == "bogomips" { printf "%d", $3 * 500; exit }' /proc/cpuinfo)
    mkfifo "$path.in"
    : >"$path.out"
    echo "$path" >"$work/machine"
    qemu-system-x86_64 -nodefaults -no-user-config -display none -no-reboot -accel tcg -cpu max,la57=off -smp 2 \
        -kernel "$cache/kernel" -initrd "$work/initrd" -serial "pipe:$path" -monitor "unix:$path.monitor,server,nowait" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check tsc=reliable tsc_early_khz=$rate" \
        "${settings[@]}" "${@:2}" &>"$path.log" </dev/null &
    disown
}

monitor() { socat -t 5 - "UNIX:$(<"$work/machine").monitor" <<<"$1" | tr -d '\r'; }

# console_from BYTES: what the guest has printed since then.
console_from() { tail -c "+$(($1 + 1))" "$(<"$work/machine").out"; }
has_answered() { [[ $(console_from "$1") == *guest-status\ ?* ]]; }

# guest COMMAND: passes on its output and status.
guest() {
    local start output
    start=$(stat -c %s "$(<"$work/machine").out")
    echo "$1" 1<>"$(<"$work/machine").in"
    eventually has_answered "$start"
    output=$(console_from "$start")
    printf %s "${output%guest-status *}"
    [[ $output == *'guest-status 0'* ]]
}

boot_on_the_front() {
    form_cluster
    "$WEFT" volume create disk 256MiB --copies 2
    pack_guest
    start_machine front
    eventually has_answered 0
}

the_guest_sees_a_disk_without_a_write_cache() {
    same "$(guest 'cd /sys/block/vda; echo $(cat size queue/*al_block_size queue/write_cache; ls mq)')" \
        '524288 512 4096 write through 0 1'
    same "$(guest 'cat /sys/block/vda/serial')" "$(volume_says disk '.serial[:20]')"
}

mib_read() { guest "awk '{ print int(\$3 / 2048) }' /sys/block/vda/stat"; }
# has_read MIB: also true if fio has ended. It looks seldom, since the guest is slow.
has_read() {
    sleep 0.3
    (($(mib_read) >= $1)) || guest 'test -e /tmp/ended'
}

# fio_goes_on: through the rest of its round, and a whole one more.
fio_goes_on() {
    eventually has_read $(($(mib_read) + 4 * job_mib))
    guest 'test ! -e /tmp/ended || { cat /tmp/fio; false; }'
}

ext4_carries_verifying_fio() {
    guest '/bin/mke2fs -q -t ext4 -b 4096 /dev/vda; mount -o discard,errors=remount-ro /dev/vda /mnt'
    guest "(fio --name=job --directory=/mnt --size=${job_mib}m --numjobs=2 --cpus_allowed=0,1 --cpus_allowed_policy=split \
        --thread --rw=randwrite --bssplit=512/20:4k/50:64k/25:256k/5 --ioengine=libaio --iodepth=16 --direct=1 \
        --loops=1000000 --randrepeat=0 --verify=crc32c --verify_fatal=1 --exitall_on_error || :; touch /tmp/ended) >/tmp/fio 2>&1 &"
    fio_goes_on
}

fio_outlives_a_kill_and_restart_of_its_node() {
    stop_node KILL
    join front
    fio_goes_on
}

fio_outlives_the_loss_of_an_owner_elsewhere() {
    eventually is_healthy
    "$WEFT" volume move disk second
    at second stop_node KILL
    fio_goes_on
    "$WEFT" volume move disk any
    join second
}

has_sectors() { [[ $(guest 'cat /sys/block/vda/size') == "$1" ]]; }

the_volume_grows_while_in_use() {
    "$WEFT" volume resize disk 512MiB
    eventually has_sectors 1048576
    guest 'resize2fs /dev/vda'
    fio_goes_on
}

has_migrated() { monitor 'info migrate' >"$work/migration" && grep -qE 'status: (completed|failed)' "$work/migration"; }
volume_is() { sleep 0.3 && [[ $(volume_says disk "$1") == true ]]; }

# Reads on the new node until the volume is there. The longest wait is the handover's pause, and any other delay.
time_the_handover() {
    fio --name=probe --ioengine=nbd --uri="$(at third volume_says disk .nbd_uri)" --readonly --rw=read --rate_iops=200 \
        --time_based --runtime=300 --thread --output-format=json --output="$work/probe" &
    local probe=$!
    eventually volume_is '.owner == "third"'
    kill "$probe"
    wait "$probe" || :
    sed -n '/^{/,$p' "$work/probe" |
        jq -r '"longest read across the handover: \(.jobs[0].read.lat_ns.max / 1e6 | ceil) ms"' >>"$work/pauses"
}

the_machine_migrates_and_its_volume_follows() {
    eventually is_healthy
    eventually volume_is '.owner == "front"'
    start_machine third -incoming "unix:$work/stream"
    eventually test -S "$work/stream"
    echo "$work/machine-front" >"$work/machine"
    monitor 'migrate_set_parameter max-bandwidth 1G'
    monitor "migrate -d unix:$work/stream"
    eventually has_migrated
    grep 'status: completed' "$work/migration"
    grep downtime: "$work/migration" | sed "s/^/QEMU's /" >"$work/pauses"
    monitor quit
    echo "$work/machine-third" >"$work/machine"
    time_the_handover
    fio_goes_on
    eventually volume_is '.local_read_share > 0.9'
}

the_guest_saw_no_error_and_its_file_system_is_sound() {
    guest 'kill $(pidof fio); until [ -e /tmp/ended ]; do sleep 0.1; done; umount /mnt; e2fsck -fn /dev/vda'
    same "$(guest 'dmesg | grep -iE "I/O error|EXT4-fs error|not a head" || :')" ''
}

prepare boot_on_the_front
check the_guest_sees_a_disk_without_a_write_cache
check ext4_carries_verifying_fio
check fio_outlives_a_kill_and_restart_of_its_node
check fio_outlives_the_loss_of_an_owner_elsewhere
check the_volume_grows_while_in_use
check the_machine_migrates_and_its_volume_follows
sed 's/^/    /' "$work/pauses"
check the_guest_saw_no_error_and_its_file_system_is_sound
