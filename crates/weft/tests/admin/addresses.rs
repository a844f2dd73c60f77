//! What `weft address` refuses. The nodes are in network namespaces of their own.

use crate::cluster::{listed, wait_until_healthy, wait_until_status_says};
use crate::rig::Rig;

const NETWORK: &str = "ip link set lo up; ip link add wire up type veth peer name far; ip link set far up; \
                       ip address add 10.9.0.5/22 dev wire";
const SERVE: &str = "serve --memory 192MiB";

#[test]
fn a_bad_or_taken_address_is_refused_by_name_and_nothing_is_added() {
    let rig = Rig::new();
    let Some(_node) = rig.serve_apart("-n", NETWORK, SERVE) else { return };
    rig.says("address list", "weft address add");
    rig.succeeds("address add 10.9.0.50");
    for (address, words) in [
        ("server", "not an address"),
        ("10.9.0.60/33", "not an address"),
        ("127.0.0.2", "loopback"),
        ("224.0.0.9", "multicast"),
        ("0.0.0.0", "any address"),
        ("fe80::5", "link-local"),
        ("10.9.0.60/0", "prefix of 0"),
        ("10.9.3.255", "reserved"),
        ("10.9.0.5", "address of node local itself"),
        ("10.9.0.50", "already"),
        ("10.9.0.51", "twice"),
        ("10.8.0.50", "no interface on its network"),
        ("fd09::50", "no interface on its network"),
    ] {
        rig.fails(&format!("address add 10.9.0.51 {address}"), &[address, words]);
    }
    rig.fails("address remove 10.9.0.51", &["10.9.0.51 is not a floating address"]);
    assert_eq!(listed(&rig, "address").len(), 1);

    let many = Vec::from_iter((1..=255).map(|host| format!("10.9.1.{host}")));
    rig.succeeds(&format!("address add {}", many.join(" ")));
    rig.fails("address add 10.9.0.51", &["at most 256"]);
    assert!(listed(&rig, "address").iter().all(|address| address["node"] == "local"));
}

#[test]
fn a_node_that_may_not_change_its_interfaces_says_so() {
    let rig = Rig::new();
    let Some(node) = rig.serve_apart("-n", NETWORK, SERVE) else { return };
    rig.succeeds("address add 10.9.0.50");
    node.stop();
    let setup = format!("{NETWORK}; exec setpriv --bounding-set -net_admin \"$0\" {SERVE}");
    let _node = rig.serve_apart("-n", &setup, "").unwrap();
    rig.fails("address add 10.9.0.51", &["no node can hold 10.9.0.51", "CAP_NET_ADMIN"]);
    wait_until_status_says(&rig, "no node can hold the floating address 10.9.0.50: node local may not");
    rig.succeeds("address remove 10.9.0.50");
    wait_until_healthy(&rig);
}
