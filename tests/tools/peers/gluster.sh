# shellcheck shell=bash disable=SC2034,SC2154
# A Gluster volume with three copies, one brick for each on one glusterd, behind NFS-Ganesha.
# shellcheck source=/dev/null
source "$peers/ganesha.sh"
packages=(nfs-ganesha nfs-ganesha-gluster rpcbind libnfs-utils glusterfs-server)

start() {
    local i bricks=()
    for ((i = 0; i < 3; i++)); do bricks+=("peer:$PEER_DIR/brick$i"); done
    private /var/lib/glusterd
    mkdir /var/log/glusterfs /var/lib/glusterd/groups
    cp /etc/glusterfs/group-metadata-cache /var/lib/glusterd/groups/metadata-cache
    daemon glusterd -N
    await gluster pool list
    gluster --mode=script volume create bench replica 3 "${bricks[@]}" force
    gluster volume set bench group metadata-cache
    gluster volume set bench client.event-threads 4 server.event-threads 4
    gluster volume start bench
    await sh -c "gluster volume heal bench info | grep -c 'Status: Connected' | grep -x 3"
    ganesha 'Path = /bench; FSAL { Name = GLUSTER; Hostname = peer; Volume = bench; }'
}
