//! What a new user meets: a start that cannot work, Ctrl-C, a home that cannot be written, a closed pipe.

use std::{fs, net::TcpListener, process::Command, thread};

use serde_json::json;

use crate::harness::{SMALL, Server, assert_fails_in_one_line, run, tiny_v4, weir};

/// A listener that answers nothing, and its URL.
fn silent() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

/// Serves a model that is only on the hub at `url`.
fn from_hub(command: &str, url: &str, cache: &tempfile::TempDir) -> Command {
    let mut weir = weir();
    weir.args([command, "--port", "0", "--backend", "cpu", "--model-path", "owner/model"]);
    weir.env("HF_ENDPOINT", url).env("HF_HOME", cache.path()).env("HF_HUB_ETAG_TIMEOUT", "600");
    weir
}

#[test]
fn a_busy_port_fails_before_anything_is_looked_for() {
    let (taken, url) = silent();
    let port = taken.local_addr().unwrap().port().to_string();
    let model = ["--model-path", "/no/such/model"];
    for (command, flags) in [("serve", model), ("up", model), ("router", ["--decode", &url])] {
        assert_fails_in_one_line(
            weir().args([command, "--port", &port]).args(flags),
            &format!("cannot listen on 127.0.0.1:{port}"),
        );
    }
}

#[test]
fn without_a_network_the_hub_and_the_server_are_named() {
    let ((listener, url), cache) = (silent(), tempfile::tempdir().unwrap());
    thread::spawn(move || listener.incoming().for_each(drop));
    let cause = format!("cannot reach {url}");
    for command in ["serve", "up"] {
        assert_fails_in_one_line(
            from_hub(command, &url, &cache).env("WEIR_LOG_LEVEL", "warn"),
            &cause,
        );
    }
    for command in [&["chat"][..], &["doctor"], &["bench", "serve"]] {
        assert_fails_in_one_line(weir().args(command).arg(&url), &cause);
    }
}

#[test]
fn an_unwritable_disk_cache_fails_before_the_model_is_looked_for() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for command in ["serve", "up"] {
        let mut weir = weir();
        weir.args([command, "--port", "0", "--model-path", "/no/such/model", "--enable-hicache"]);
        weir.args(["--hicache-storage-backend", "file"]).env("XDG_CACHE_HOME", file.path());
        assert_fails_in_one_line(&mut weir, "cannot keep the disk cache in");
    }
}

#[test]
fn a_secret_and_records_that_cannot_be_stored_do_not_stop_the_split() {
    use std::os::unix::fs::DirBuilderExt;
    let state = tempfile::tempdir().unwrap();
    let secret = state.path().join("weir/peers/secret-v1");
    fs::DirBuilder::new().recursive(true).mode(0o700).create(secret).unwrap();
    fs::write(state.path().join("weir/recorder-v1"), "").unwrap();
    let mut up = weir();
    up.args(["up", "--local-prefill-tokens", "0", "--model-path"]).arg(tiny_v4()).args(SMALL);
    let up = Server::spawn(up.env("XDG_STATE_HOME", state.path())).ready();
    up.ok("/generate", &json!({"text": "Hello there", "sampling_params": {"max_new_tokens": 2}}));
    for line in ["need --peer-secret", "nothing will be recorded", "prefilled_by="] {
        up.logs(line);
    }
}

#[test]
fn ctrl_c_during_a_download_ends_in_a_line() {
    for (command, line) in [("serve", "before the model was loaded"), ("up", "before the workers")]
    {
        let ((hub, url), cache) = (silent(), tempfile::tempdir().unwrap());
        let mut server = Server::spawn(&mut from_hub(command, &url, &cache));
        let _asked = hub.accept().unwrap();
        server.signal(libc::SIGINT);
        assert!(server.wait().success());
        assert!(server.log().lines().last().unwrap().contains(line));
    }
}

#[test]
fn ctrl_c_ends_a_router_that_has_no_worker() {
    let (_worker, url) = silent();
    let mut router = Server::spawn(weir().args(["router", "--port", "0", "--decode", &url]));
    router.logs("waiting for a worker");
    router.signal(libc::SIGINT);
    assert!(router.wait().success() && router.log().contains("stopped before a worker"));
}

#[test]
fn ctrl_c_ends_a_client_with_a_line_and_by_the_signal() {
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    for command in [&["chat"][..], &["bench", "serve"]] {
        let ((server, url), mut weir) = (silent(), weir());
        // Tests that run as a background job would pass on their deafness to the signal.
        let hear = || {
            // SAFETY: it touches no memory.
            unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
            Ok(())
        };
        // SAFETY: `signal` may be called between `fork` and `exec`.
        let mut client = Server::spawn(unsafe { weir.args(command).arg(&url).pre_exec(hear) });
        let _asked = server.accept().unwrap();
        client.signal(libc::SIGINT);
        assert_eq!(client.wait().signal(), Some(libc::SIGINT));
        assert_eq!(client.log().trim(), "interrupted");
    }
}

/// The server is held in its start by a `tokenizer.json` that is a pipe with no writer.
#[test]
fn health_is_503_while_the_model_loads_and_ctrl_c_ends_the_start() {
    let dir = tempfile::tempdir().unwrap();
    fs::copy(tiny_v4().join("config.json"), dir.path().join("config.json")).unwrap();
    assert!(run(Command::new("mkfifo").arg(dir.path().join("tokenizer.json"))).0);
    let mut serve = weir();
    serve.args(["serve", "--port", "0", "--log-level", "debug", "--model-path"]).arg(dir.path());
    let mut server = Server::spawn(&mut serve);
    server.url = server.logs("listening at ");
    let (status, reply) = server.get("/health");
    assert!(status == 503 && reply.to_string().contains("still loading"), "{reply}");
    server.signal(libc::SIGINT);
    assert!(server.wait().success());
}

#[test]
fn a_reader_that_has_left_gets_no_complaint() {
    let model = tiny_v4();
    let model = model.to_str().unwrap();
    for command in [
        &["completions", "bash"][..],
        &["up", "--dry-run", "--model-path", model],
        &["plan", "--model-path", model],
    ] {
        // A pipe would stay open for a moment in any child that another test is starting.
        let (output, _reader) = std::os::unix::net::UnixStream::pair().unwrap();
        output.shutdown(std::net::Shutdown::Write).unwrap();
        let output =
            weir().args(command).stdout(std::os::fd::OwnedFd::from(output)).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(141) && !error.contains("error"), "{error}");
    }
}

#[test]
fn each_shell_completes_commands_and_flags_but_not_sglangs() {
    for shell in ["bash", "ZSH", "fish"] {
        let (succeeded, script, _) = run(weir().args(["completions", shell]));
        assert!(succeeded && script.contains("doctor") && script.contains("hicache-size"));
        assert!(!script.contains("trust-remote-code"));
    }
}
