#!/bin/bash
# libiscsi's conformance tests, which need no guest. The runs wait much, so they go side by side, each on its own volume.
source "$(dirname "$0")/volumes.bash"

# What iscsi-test-cu passes over when it meets a command that is not there.
unsupported='EXTENDEDCOPY ORWRITE READDEFECTDATA10 READDEFECTDATA12 RECEIVECOPYRESULT RECEIVE_COPY_RESULTS WRITEATOMIC16'
two_paths='SCSI.MultipathIO,SCSI.Reserve6.2Initiators,SCSI.Reserve6.Logout,SCSI.Prout*'

# start_run NAME TESTS NODE...
start_run() {
    local node urls=()
    new_volume "$1" 64MiB --copies 1
    "$WEFT" volume move "$1" front
    for node in "${@:3}"; do urls+=("$(at "$node" volume_says "$1" .iscsi_url)"); done
    (timeout 600 iscsi-test-cu --dataloss --normal --test="$2" "${urls[@]}" || true; touch "$work/$1.done") &>"$work/$1.report" &
}

start_runs() {
    form_cluster
    start_run scsi SCSI front
    start_run iscsi iSCSI front
    start_run paths "$two_paths" second third
}

# gave NAME PASSED [FAILURE]...
gave() {
    local report=$work/$1.report
    until [[ -e $work/$1.done ]]; do sleep 0.2; done
    grep -A 3 -E 'had failures|^Run Summary' "$report"
    same "$(sed -n 's/^Suite \(.*\), Test \(.*\) had failures:/\1.\2/p' "$report" | xargs)" "${*:3}"
    same "$(awk '$1 == "tests" { passed += $4 } END { print passed }' "$report")" "$2"
}

the_iscsi_family_passes() { gave iscsi 15; }
multipath_and_reservations_pass_through_two_nodes() { gave paths 22; }

# That test asks for a sector's status and wants the answer to start seven sectors later, where a physical sector has
# eight. The standard forbids it, and QEMU takes it for an I/O error.
the_scsi_family_fails_only_where_it_contradicts_the_standard() {
    gave scsi 214 GetLBAStatus.UnmapSingle
    same "$(grep -oP '\w+(?= is not implemented)' "$work/scsi.report" | LC_ALL=C sort -u | xargs)" "$unsupported"
}

prepare start_runs
check the_iscsi_family_passes
check multipath_and_reservations_pass_through_two_nodes
check the_scsi_family_fails_only_where_it_contradicts_the_standard
