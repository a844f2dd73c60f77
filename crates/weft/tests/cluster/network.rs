//! A network namespace for each node, on a bridge where the clients and etcd are. A cut drops packets silently.

use std::net::IpAddr;

use weft_node::PEER_PORT;

use crate::sandbox::execute;

/// With one that may join later.
pub const NODES_MAX: usize = 5;
pub const SUBNET: &str = "10.9.0.0/24";
const ETCD_SUBNET: &str = "10.9.0.200/29";
/// A gateway that nobody is, and the routing table that leads there.
const VOID: &str = "10.9.0.254";
const VOID_TABLE: u8 = 9;

pub fn address(node: usize) -> String {
    format!("10.9.0.{}", 10 + node)
}

pub fn etcd_addresses() -> Vec<IpAddr> {
    (201..=203).map(|last| [10, 9, 0, last].into()).collect()
}

/// What runs a command in the node's namespace.
pub fn inside(node: usize) -> String {
    format!("nsenter --net=/run/netns/node-{node}")
}

pub struct Network {
    /// Each with the prefix that reaches its namespace.
    rules: Vec<(String, String)>,
}

impl Network {
    pub fn build() -> Self {
        let connect = |inside: &str, address: &str| {
            let steps = [
                "link set lo up".into(),
                format!("address add {address}/24 dev wire"),
                "link set wire up".into(),
                format!("neighbour add {VOID} lladdr 02:00:00:00:00:01 dev wire"),
                format!("route add default via {VOID} table {VOID_TABLE}"),
            ];
            steps.iter().for_each(|step| drop(execute(&format!("{inside} ip {step}"))));
        };
        execute("mount -t tmpfs tmpfs /run");
        // Otherwise it takes the address of a port, and changes it as ports are added.
        execute("ip link add wire address 02:00:00:00:00:02 type bridge");
        connect("", "10.9.0.100");
        for address in etcd_addresses() {
            execute(&format!("ip address add {address}/24 dev wire"));
        }
        for node in 0..NODES_MAX {
            execute(&format!("ip netns add node-{node}"));
            execute(&format!("ip link add port-{node} up master wire type veth peer name wire netns node-{node}"));
            connect(&inside(node), &address(node));
        }
        Self { rules: Vec::new() }
    }

    /// Connections that `called` makes to `caller` still work.
    pub fn cut_calls(&mut self, caller: usize, called: usize) {
        self.lose(inside(caller), &format!("to {} ipproto tcp dport {PEER_PORT}", address(called)));
        self.lose(inside(called), &format!("to {} ipproto tcp sport {PEER_PORT}", address(caller)));
    }

    pub fn cut_from_etcd(&mut self, node: usize) {
        self.lose(inside(node), &format!("to {ETCD_SUBNET}"));
        self.lose(String::new(), &format!("from {ETCD_SUBNET} to {}", address(node)));
    }

    pub fn mend(&mut self) {
        for (inside, rule) in self.rules.drain(..) {
            execute(&format!("{inside} ip rule delete {rule}"));
        }
    }

    fn lose(&mut self, inside: String, packets: &str) {
        let rule = format!("{packets} table {VOID_TABLE}");
        execute(&format!("{inside} ip rule add {rule}"));
        self.rules.push((inside, rule));
    }
}
