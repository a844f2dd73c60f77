# shellcheck shell=bash disable=SC2034 # peer reads `packages`
# tgt with one file on the page cache. Its write cache is off, so it flushes each write before it answers.
packages=(tgt libiscsi-bin)

start() {
    local setting iqn=iqn.2001-04.com.example:bench
    # The caching mode page as tgt sets it, less the bit that enables the write cache.
    local caching=8:0:18:0x10:0:0xff:0xff:0:0:0xff:0xff:0xff:0xff:0x80:0x14:0:0:0:0:0:0
    export ISCSI_URL=iscsi://127.0.0.1/$iqn/1
    daemon tgtd -f --iscsi portal=127.0.0.1:3260
    export SERVER_PID=$!
    await tgtadm --mode target --op new --tid 1 --targetname $iqn
    tgtadm --mode logicalunit --op new --tid 1 --lun 1 --bstype rdwr -b "$(image)"
    for setting in mode_page=$caching thin_provisioning=1; do
        tgtadm --mode logicalunit --op update --tid 1 --lun 1 --params "$setting"
    done
    for setting in InitialR2T=No {MaxRecvDataSegment,MaxXmitDataSegment,FirstBurst}Length=262144 MaxBurstLength=1048576; do
        tgtadm --mode target --op update --tid 1 --name "${setting%=*}" --value "${setting#*=}"
    done
    tgtadm --mode target --op bind --tid 1 --initiator-address ALL
    await iscsi-inq "$ISCSI_URL"
}
