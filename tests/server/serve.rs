//! The life of a worker: keys, clients that leave, `weir chat`, and stopping.

use std::{io::Write, process::Stdio};

use serde_json::{Value, json};

use crate::harness::{Server, eventually, weir};

/// A request that runs until something ends it.
fn endless() -> Value {
    json!({"text": "Hello", "sampling_params": {"max_new_tokens": 8000, "ignore_eos": true}})
}

#[test]
fn a_disconnect_frees_the_worker() {
    let server = Server::start(&[]);
    let running = || server.get("/get_load").1[0]["num_reqs"].take();
    let mut stream = server.stream("/generate", &endless());
    stream.nth(3).unwrap();
    eventually("the request is counted", || (running() == 1).then_some(()));
    assert_eq!(server.get("/flush_cache").0, 400);
    drop(stream);
    eventually("the worker is idle", || (running() == 0).then_some(()));
    server.logs("client_gone");
    // A step that was queued for it may still be running.
    eventually("it can flush", || (server.get("/flush_cache").0 == 200).then_some(()));
}

#[test]
fn keys_reach_neither_the_log_nor_server_info() {
    let server =
        Server::start(&["--admin-api-key", "hunter2", "--log-level", "trace", "--tp", "1"]);
    assert_eq!(server.post("/flush_cache", &json!({})).0, 401);
    let (_, info) = server.get("/server_info");
    assert_eq!((&info["tp_size"], &info["log_level"]), (&json!(1), &json!("trace")));
    assert_eq!((info.get("config"), &info["dry_run"]), (Some(&json!(null)), &json!(false)));
    assert!(!format!("{info}{}", server.log()).contains("hunter2"));
}

#[test]
fn chat_prints_the_servers_answers_and_keeps_the_history() {
    let server = Server::start(&["--enable-deterministic-inference"]);
    let mut chat = weir();
    chat.args(["chat", &server.url, "--temperature", "0", "--max-tokens", "8"]);
    let mut chat = chat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    chat.stdin.take().unwrap().write_all(b"one\ntwo\n/clear\ntwo\n").unwrap();
    let output = chat.wait_with_output().unwrap();

    let user = |text| json!({"role": "user", "content": text});
    let answer = |messages: Value| {
        let request = json!({"messages": messages, "temperature": 0, "max_tokens": 8});
        server.ok("/v1/chat/completions", &request)["choices"][0]["message"].take()
    };
    let first = answer(json!([user("one")]));
    let answers =
        [&first, &answer(json!([user("one"), first, user("two")])), &answer(json!([user("two")]))];
    let mut expected =
        answers.map(|message| format!("{}\n", message["content"].as_str().unwrap())).concat();
    expected.retain(|c| !c.is_control() || c == '\n' || c == '\t');
    assert!(output.status.success());
    assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
}

#[cfg(unix)]
#[test]
fn sigterm_lets_a_running_request_finish() {
    let mut server = Server::start(&["--shutdown-grace-period-secs", "600"]);
    let mut request = endless();
    request["sampling_params"]["max_new_tokens"] = 100.into();
    let stream = server.stream("/generate", &request);
    server.signal(libc::SIGTERM);
    assert_eq!(stream.last().unwrap()["meta_info"]["finish_reason"]["length"], 100);
    assert!(server.wait().success());
}

#[cfg(unix)]
#[test]
fn a_second_ctrl_c_ends_running_requests_with_an_error() {
    let mut server = Server::start(&["--shutdown-grace-period-secs", "600"]);
    let stream = server.stream("/generate", &endless());
    server.signal(libc::SIGINT);
    server.logs("stopping");
    server.signal(libc::SIGINT);
    assert_eq!(stream.last().unwrap()["error"]["code"], "service_unavailable");
    assert!(server.wait().success());
}
