# shellcheck shell=bash disable=SC2034 # peer reads `packages`
# NFS-Ganesha over a local folder.
packages=(nfs-ganesha nfs-ganesha-vfs rpcbind libnfs-utils)

start() {
    mkdir -m 777 "$PEER_DIR/data"
    ganesha "Path = $PEER_DIR/data; FSAL { Name = VFS; }"
}

# ganesha EXPORT_SETTINGS [MORE_BLOCKS]: also the front end of gluster and cephfs.
ganesha() {
    export NFS_URL=nfs://127.0.0.1/export
    private /var/lib/nfs
    mkdir -p /run/ganesha /run/rpcbind /var/lib/nfs/ganesha
    cat >"$PEER_DIR/ganesha.conf" <<END
NFS_CORE_PARAM {
    Protocols = 3, 4; NFS_Port = 2049; MNT_Port = 20048;
    Mount_Path_Pseudo = true; Enable_NLM = false; Enable_RQUOTA = false;
}
NFSv4 { Graceless = true; Minor_Versions = 0, 1, 2; Only_Numeric_Owners = true; }
NFS_KRB5 { Active_krb5 = false; }
EXPORT {
    Export_Id = 1; Pseudo = /export; Protocols = 3, 4; Transports = TCP;
    Access_Type = RW; Squash = No_Root_Squash; SecType = sys;
    $1
}
${2:-}
END
    daemon rpcbind -f
    await rpcinfo -p 127.0.0.1
    daemon ganesha.nfsd -F -f "$PEER_DIR/ganesha.conf" -L /var/log/ganesha.log
    export SERVER_PID=$!
    await grep -qs 'NFS SERVER INITIALIZED' /var/log/ganesha.log
    await nfs-ls "$NFS_URL"
}
