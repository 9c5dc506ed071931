//! The names that the server answers to, and clients that hold connections without using them.

use std::{
    io::{Read, Write},
    net::TcpStream,
    path::Path,
};

use serde_json::json;
use warp::http::HeaderMap;

use super::fixture::*;
use crate::{
    api::{Guards, http::SPARE_CONNECTIONS},
    config::{HttpConfig, Secret},
};

const LIVENESS: &str = "GET /liveness HTTP/1.1\r\n\r\n";

fn guards(change: impl FnOnce(&mut HttpConfig)) -> Guards {
    let mut http = HttpConfig::default();
    (http.header_timeout, http.body_timeout) =
        (std::time::Duration::from_secs(3600), std::time::Duration::from_secs(3600));
    change(&mut http);
    Guards::new(&http).unwrap()
}

fn half_sent(bytes: usize, sent: usize) -> String {
    format!("POST {COMPLETIONS} HTTP/1.1\r\ncontent-length: {bytes}\r\n\r\n{}", " ".repeat(sent))
}

/// How many the server has answered or closed.
fn ended(sockets: &[TcpStream]) -> usize {
    let has_ended = |socket: &&TcpStream| {
        socket.set_nonblocking(true).unwrap();
        !socket.peek(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    };
    sockets.iter().filter(has_ended).count()
}

#[test]
fn a_rebinding_page_can_do_nothing_and_a_proxy_with_a_key_needs_no_listing() {
    let status = |served: &Served, method, path, more: &[(&str, &str)]| {
        let page = [("host", "evil.test:30000"), ("origin", "http://evil.test:30000")];
        let body = ask(CHAT, json!({})).to_string();
        served.send(method, path, &[&page[..], more].concat(), &body).status().as_u16()
    };
    let open = serve(say(""));
    for (method, path) in
        [("POST", CHAT), ("POST", "/flush_cache"), ("DELETE", "/workers/x"), ("GET", "/metrics")]
    {
        assert_eq!(status(&open, method, path, &[("x-api-key", "any")]), 403, "{path}");
    }
    assert!(open.requests().is_empty());
    let guards = guards(|http| http.api_key = Some(Secret::new("k")));
    let keyed = Setup { guards, ..Setup::default() }.serve(|_| say(""));
    assert_eq!(
        ["k", "l"].map(|key| status(&keyed, "POST", CHAT, &[("x-api-key", key)])),
        [200, 403]
    );
}

#[test]
fn a_target_that_is_a_whole_url_names_the_host() {
    let served = serve(say(""));
    for (target, host, status) in [("evil.test", "localhost", 403), ("[::1]:1", "evil.test", 200)] {
        let head = format!("GET http://{target}/liveness HTTP/1.1\r\nhost: {host}\r\n\r\n");
        let mut line = [0; 12];
        served.connect(&head).read_exact(&mut line).unwrap();
        assert_eq!(String::from_utf8_lossy(&line), format!("HTTP/1.1 {status}"));
    }
}

#[test]
fn loopback_takes_local_and_listed_names_and_other_addresses_any_unless_some_are_listed() {
    let takes = |listed: &[&str], is_on_loopback, host: &str| {
        let hosts =
            guards(|http| http.allowed_hosts = listed.iter().map(|&name| name.into()).collect())
                .hosts;
        let headers = HeaderMap::from_iter([("host".parse().unwrap(), host.parse().unwrap())]);
        hosts.check(&headers, is_on_loopback).is_ok()
    };
    let listed = ["LLM.example.com:443", "*.corp.test"];
    for host in
        ["localhost", "LOCALHOST.:1", "a.localhost:1", "127.0.0.2:1", "[::1]:1", "0.0.0.0:1"]
    {
        assert!(takes(&[], true, host), "{host}");
    }
    for host in ["llm.example.com", "a.b.corp.test:8"] {
        assert!(!takes(&[], true, host) && takes(&listed, true, host), "{host}");
    }
    for host in
        ["localhost.evil.test", "127.0.0.1.evil.test", "notlocalhost", "xcorp.test", "a b", ""]
    {
        assert!(!takes(&listed, true, host) && !takes(&listed, false, host), "{host}");
        assert!(takes(&[], false, host));
    }
    assert!(takes(&listed, false, "10.0.0.1:1") && takes(&["*"], true, "evil.test"));
}

#[test]
fn connections_that_only_wait_make_room_for_others_and_a_stream_is_left_alone() {
    let tls = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/tls");
    let head = format!("POST {CHAT} HTTP/1.1\r\n");
    for (opening, has_tls) in
        [("", false), (&head, false), (&half_sent(9, 1), false), ("\x16\x03\x01", true)]
    {
        let guards = guards(|http| {
            http.max_connections = 2;
            http.ssl_certfile = has_tls.then(|| tls.join("cert.pem"));
            http.ssl_keyfile = Some(tls.join("key.pem"));
        });
        let served = Setup { guards, ..Setup::default() }.serve(|_| Act::Stall("Hi".into()));
        let stream = (!has_tls).then(|| served.events(COMPLETIONS, &ask(COMPLETIONS, json!({}))));
        // In rounds, since a listener's backlog may be short.
        let mut flood = Vec::new();
        while flood.len() < SPARE_CONNECTIONS + 50 {
            flood.extend((0..64).map(|_| served.connect(opening)));
            assert_eq!(served.status_line(LIVENESS), "HTTP/1.1 200", "{opening:?}");
        }
        eventually(|| flood.len() - ended(&flood) <= SPARE_CONNECTIONS + 2);
        if let Some(stream) = stream {
            assert!(served.causes().is_empty());
            served.ok("/abort_request", &json!({"abort_all": true}));
            assert_eq!(stream.last().unwrap()["choices"][0]["finish_reason"], "abort");
        }
    }
}

#[test]
fn requests_past_the_limit_get_503_until_one_ends_and_probes_pass_meanwhile() {
    let guards = guards(|http| http.max_connections = 2);
    let served = Setup { guards, ..Setup::default() }.serve(|_| Act::Stall("Hi".into()));
    let streams = [0, 1].map(|_| served.lines(COMPLETIONS, &ask(COMPLETIONS, json!({}))));
    let status = |path| served.send("GET", path, &[], "").status().as_u16();
    assert_eq!(
        ["/v1/models", "/liveness", "/health", "/metrics"].map(status),
        [503, 200, 200, 200]
    );
    drop(streams);
    eventually(|| status("/v1/models") == 200);
}

#[test]
fn half_sent_bodies_give_up_their_memory_to_one_that_arrives() {
    const BYTES: usize = 1 << 20;
    let guards = guards(|http| http.max_payload_size = BYTES as u32);
    let served = Setup { guards, ..Setup::default() }.serve(|_| say(""));
    // There is room for 32, so once one is refused the rest leave less room than a body takes.
    let flood: Vec<_> = (0..33).map(|_| served.connect(&half_sent(BYTES, BYTES - 1))).collect();
    eventually(|| ended(&flood) == 1);
    let mut honest = served.connect(&half_sent(BYTES, BYTES - 14));
    honest.write_all(br#"{"prompt":"a"}"#).unwrap();
    let mut status = [0; 12];
    honest.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    eventually(|| ended(&flood) == 2);
}
