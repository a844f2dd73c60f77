//! The admin API on its TCP port.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::rig::Rig;

fn ask(port: u16, token: &str, request: &str, body: &str) -> (u16, Value) {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let (method, path) = request.split_once(' ').unwrap();
    let authorization = if token.is_empty() { String::new() } else { format!("Authorization: Bearer {token}\r\n") };
    let head =
        format!("{method} /api/v1/{path} HTTP/1.1\r\nHost: weft\r\n{authorization}Content-Length: {}", body.len());
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
    let mut answer = Vec::new();
    // A body that the node did not read ends the connection with a reset, after the answer.
    let _ = stream.read_to_end(&mut answer);
    let (head, body) = str::from_utf8(&answer).unwrap().split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), serde_json::from_str(body).unwrap_or_default())
}

fn token(rig: &Rig) -> String {
    fs::read_to_string(rig.data.join("token")).unwrap().trim().into()
}

#[test]
fn the_port_needs_the_token_which_lasts_until_its_file_is_emptied() {
    let rig = Rig::new();
    rig.serve("").stop();
    let (first, node) = (token(&rig), rig.serve(""));
    let port = rig.port("api");
    for wrong in ["", " ", &first[1..], &format!("{first}0"), &"0".repeat(first.len())] {
        for request in ["GET status", "DELETE shares/default", "GET nothing"] {
            let (status, body) = ask(port, wrong, request, "");
            assert_eq!((status, body["error"].is_string()), (401, true));
        }
    }
    assert_eq!(ask(port, &first, "GET status", "").1["shares"][0]["name"], "default");
    node.stop();

    fs::write(rig.data.join("token"), "").unwrap();
    let _node = rig.serve("");
    let statuses = [" ", &first, &token(&rig)].map(|token| ask(rig.port("api"), token, "GET status", "").0);
    assert_eq!(statuses, [401, 401, 200]);
}

#[test]
fn shares_are_managed_in_json_and_so_are_errors() {
    let rig = Rig::new();
    let _node = rig.serve("");
    let (port, token) = (rig.port("api"), token(&rig));
    let ask = |request, body| ask(port, &token, request, body);
    assert_eq!(ask("POST shares/a", r#"{"quota_bytes": 1000000, "copies": 1}"#).0, 201);
    let (status, share) = ask("PATCH shares/a", r#"{"quota_bytes": null}"#);
    assert_eq!((status, &share["quota_bytes"], &share["copies"]), (200, &json!(null), &json!(1)));
    let large = " ".repeat((64 << 10) + 1);
    for (request, body, expected) in [
        ("POST shares/A", "", 409),
        ("POST shares/b%2Fc", "", 400),
        ("POST shares/%ff", "", 400),
        ("POST shares/b", "{", 400),
        ("POST shares/b", r#"{"qouta_bytes": 1}"#, 400),
        ("POST shares/b", r#"{"quota_bytes": 0}"#, 400),
        ("POST shares/b", &large, 413),
        ("GET shares/b", "", 404),
        ("GET buckets", "", 404),
        ("PUT status", "", 405),
    ] {
        let (status, answer) = ask(request, body);
        assert_eq!((status, answer["error"].is_string()), (expected, true), "{request}: {answer}");
    }
    assert_eq!(ask("DELETE shares/a", "").0, 204);
    assert_eq!(ask("GET shares", "").1.as_array().unwrap().len(), 1);
}

#[test]
fn idle_connections_on_the_port_do_not_shut_the_owner_out() {
    let rig = Rig::new();
    let node = rig.serve("");
    let port = rig.port("api");
    let _idle: Vec<_> = (0..100).map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap()).collect();
    rig.succeeds("share create meanwhile");
    node.stop();
}
