//! A hub on loopback. Like the real one, it redirects small files within itself and weights to a
//! second server, and describes weights by their SHA-256.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{SHA256, digest};

use crate::hub::download::hex;

pub const REPO: &str = "owner/model";

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// The status and `X-Error-Code` with which to answer everything.
    pub refusal: Option<(u16, &'static str)>,
    /// Answers to give first, in order: how the path starts, its status and a header.
    pub failures: Vec<(&'static str, u16, &'static str)>,
    /// Replace the true description of weights.
    pub weights_etag: Option<&'static str>,
    pub weights_bytes: Option<u64>,
    /// The store drops each connection after this much of the body.
    pub drop_after_bytes: Option<usize>,
    pub ignore_ranges: bool,
    pub seen: Vec<Seen>,
}

#[derive(Default)]
pub struct Seen {
    pub at_store: bool,
    pub method: String,
    pub path: String,
    pub authorization: Option<String>,
    pub offset: usize,
}

pub struct Hub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn start(files: &[(&str, &[u8])]) -> Self {
        let files =
            files.iter().map(|&(name, content)| (name.to_owned(), content.to_vec())).collect();
        let state =
            Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let store = listen(state.clone(), None);
        Self { url: listen(state.clone(), Some(store)), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The offset of each request for weights since the last call.
    pub fn take_weight_requests(&self) -> Vec<usize> {
        self.state().seen.drain(..).filter(|seen| seen.at_store).map(|seen| seen.offset).collect()
    }
}

pub fn sha256(content: &[u8]) -> String {
    hex(digest(&SHA256, content).as_ref())
}

/// Starts the hub if given the store's URL, and otherwise the store.
fn listen(state: Arc<Mutex<State>>, store: Option<String>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request = Seen { at_store: store.is_none(), ..read_request(&stream) };
            let mut state = state.lock().unwrap();
            let is_due =
                state.failures.first().is_some_and(|(at, ..)| request.path.starts_with(at));
            let reply = match &store {
                _ if is_due => {
                    let (_, status, header) = state.failures.remove(0);
                    reply(&request, status, &format!("{header}\r\n"), b"")
                }
                Some(store) => hub_reply(&state, &request, store),
                None => store_reply(&state, &request),
            };
            state.seen.push(request);
            // A client that has read enough may have hung up.
            let _ = stream.write_all(&reply);
        }
    });
    url
}

fn read_request(stream: &TcpStream) -> Seen {
    let mut request = Seen::default();
    for line in
        BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty())
    {
        let (key, value) = line.split_once(' ').unwrap();
        match key {
            "GET" | "HEAD" => {
                (request.method, request.path) = (key.into(), value.replace(" HTTP/1.1", ""))
            }
            "authorization:" => request.authorization = Some(value.into()),
            "range:" => {
                request.offset = value.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap()
            }
            _ => {}
        }
    }
    request
}

fn hub_reply(state: &State, request: &Seen, store: &str) -> Vec<u8> {
    let reply = |status, headers: &str, body: &[u8]| reply(request, status, headers, body);
    if let Some((status, code)) = state.refusal {
        return reply(status, &format!("x-error-code: {code}\r\n"), b"");
    }
    if request.path.starts_with(&format!("/api/models/{REPO}/revision/")) {
        let siblings: Vec<_> =
            state.files.keys().map(|name| serde_json::json!({"rfilename": name})).collect();
        return reply(
            200,
            "",
            serde_json::json!({"sha": state.commit, "siblings": siblings}).to_string().as_bytes(),
        );
    }
    if let Some(name) = request.path.strip_prefix("/small/") {
        let content = &state.files[name];
        return reply(200, &format!("etag: W/\"{}\"\r\n", &sha256(content)[..40]), content);
    }
    let name = request.path.strip_prefix(&format!("/{REPO}/resolve/{}/", state.commit)).unwrap();
    if !name.ends_with(".safetensors") {
        return reply(307, &format!("location: /small/{name}\r\n"), b"");
    }
    let etag = state.weights_etag.map_or_else(|| sha256(&state.files[name]), str::to_owned);
    let bytes = state.weights_bytes.unwrap_or(state.files[name].len() as u64);
    reply(
        302,
        &format!(
            "location: {store}/{name}\r\nx-linked-etag: \"{etag}\"\r\nx-linked-size: {bytes}\r\n"
        ),
        b"",
    )
}

fn store_reply(state: &State, request: &Seen) -> Vec<u8> {
    let content = &state.files[&request.path[1..]];
    let start = if state.ignore_ranges { 0 } else { request.offset };
    let range = format!("content-range: bytes {start}-{}/{}\r\n", content.len() - 1, content.len());
    let body = &content[start..];
    let mut reply =
        if start > 0 { reply(request, 206, &range, body) } else { reply(request, 200, "", body) };
    reply.truncate(
        reply.len() - body.len().saturating_sub(state.drop_after_bytes.unwrap_or(usize::MAX)),
    );
    reply
}

fn reply(request: &Seen, status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n",
        body.len()
    );
    [head.as_bytes(), if request.method == "HEAD" { b"" } else { body }].concat()
}
