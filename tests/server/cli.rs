//! Settings, SGLang's flags, and what a failed start says.

use std::{
    io::Write,
    net::{TcpListener, TcpStream},
    process::Command,
};

use crate::harness::{eventually, tiny_v4, weir};

/// Whether it succeeded, and its standard output and error.
fn run(command: &mut Command) -> (bool, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.success(), text(output.stdout), text(output.stderr))
}

fn dry_run(flags: &str) -> Command {
    let mut command = weir();
    command.args(["serve", "--dry-run"]).args(flags.split_whitespace());
    command
}

#[track_caller]
fn assert_fails_in_one_line(command: &mut Command, cause: &str) {
    let (succeeded, _, error) = run(command);
    assert!(!succeeded && error.lines().count() == 1 && error.contains(cause), "{error}");
}

#[test]
fn a_busy_port_fails_before_the_model_is_looked_for() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let mut serve = weir();
    serve.args(["serve", "--model-path", "/no/such/model", "--port", &port]);
    assert_fails_in_one_line(&mut serve, &format!("cannot listen on 127.0.0.1:{port}"));
}

#[test]
fn a_missing_or_broken_file_is_named() {
    let serve = |model: &std::path::Path| {
        let mut serve = weir();
        serve.args(["serve", "--port", "0", "--model-path"]).arg(model);
        serve
    };
    assert_fails_in_one_line(&mut serve("/no/such/model".as_ref()), "/no/such/model");
    let dir = tempfile::tempdir().unwrap();
    std::fs::copy(tiny_v4().join("config.json"), dir.path().join("config.json")).unwrap();
    std::fs::write(dir.path().join("tokenizer.json"), "{").unwrap();
    assert_fails_in_one_line(&mut serve(dir.path()), "tokenizer.json");
}

#[test]
fn the_command_line_beats_variables_which_beat_the_file() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("my settings.toml");
    let settings = "\u{FEFF}model_path = 'm'\r\nport = 1\r\nhost = 'file'\r\nmax-connections = 3\r\n\
        allow-auto-truncate = true\r\ndefault-thinking = true\r\nlog-level = 'WARN'\r\n\
        cors-allowed-origins = ['http://a', 'http://b']\r\napi-key = 'hunter2'\r\n\
        [default-chat-template-kwargs]\r\nthinking = true\r\n";
    std::fs::write(&file, settings).unwrap();
    let mut command = dry_run("--port 3");
    command.env("WEIR_CONFIG", &file).env("WEIR_PORT", "2").env("WEIR_HOST", "variable");
    command.env("WEIR_DEFAULT_THINKING", "0").env("SGLANG_REQ_WAITING_TIMEOUT", "7");
    let (succeeded, effective, log) = run(&mut command);
    assert!(succeeded, "{log}");
    for line in [
        "\nport = 3  # from the command line",
        "\nhost = \"variable\"  # from WEIR_HOST",
        "\nmax-connections = 3  # from /",
        "\nallow-auto-truncate = true",
        "\ndefault-thinking = false",
        "\nmax-queue-wait = 7  # from SGLANG_REQ_WAITING_TIMEOUT",
        "\ncors-allowed-origins = [\"http://a\",\"http://b\"]",
        "\n# api-key is set",
    ] {
        assert!(effective.contains(line), "{line} is not in\n{effective}");
    }
    assert!(!effective.contains("hunter2") && !log.contains("hunter2"));

    // What a dry run prints is itself a file of settings, with the same effect.
    std::fs::write(&file, &effective).unwrap();
    let (_, again, log) = run(dry_run("--config").arg(&file));
    let values = |text: &str| -> Vec<String> {
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        lines.map(|line| line.split("  #").next().unwrap().into()).collect()
    };
    assert_eq!(values(&again), values(&effective), "{log}");
}

#[test]
fn a_bad_setting_says_where_it_came_from() {
    assert_fails_in_one_line(dry_run("--model m").env("WEIR_PORT", "tcp://x"), "WEIR_PORT");
    assert_fails_in_one_line(dry_run("--model m").env("WEIR_API_KEY", ""), "--api-key is empty");
    let file = tempfile::NamedTempFile::new().unwrap();
    for (settings, cause) in [("prot = 1", "`prot` is not a setting"), ("\napi-key = k", "line 2")]
    {
        std::fs::write(&file, settings).unwrap();
        assert_fails_in_one_line(dry_run("--model m --config").arg(file.path()), cause);
    }
}

#[test]
fn an_sglang_launch_script_runs_with_a_line_for_each_ignored_flag() {
    let mut command = dry_run(
        "--model /models/v4 --tp 4 --trust-remote-code --host 0.0.0.0 --context-length 524288 \
         --mem-fraction-static 0.85 --kv-cache-dtype fp8_e4m3 --page-size 256 --base-gpu-id 4 \
         --chunked-prefill-size 8192 --max-running-requests 64 --cuda-graph-max-bs 32 \
         --attention-backend flashinfer --reasoning-parser deepseek-v4 --dp 1 --enable-hicache \
         --tool-call-parser deepseekv4 --hicache-io-backend kernel --tensor-parallel-size 4",
    );
    let (succeeded, effective, log) = run(command.env("SGLANG_HEALTH_CHECK_TIMEOUT", "60"));
    assert!(succeeded && effective.contains("\ntp-size = 4"), "{log}{effective}");
    for (name, level) in [
        ("--trust-remote-code", "INFO"),
        ("--attention-backend", "INFO"),
        ("--cuda-graph-max-bs", "WARN"),
        ("SGLANG_HEALTH_CHECK_TIMEOUT", "INFO"),
    ] {
        let lines: Vec<_> = log.lines().filter(|line| line.contains(name)).collect();
        assert!(lines.len() == 1 && lines[0].contains(level), "{name}: {log}");
    }
}

#[test]
fn flags_that_would_change_results_or_capacity_are_refused_by_name() {
    for flag in ["--dp-size 2", "--quantization awq", "--enable-lora", "--tool-call-parser qwen25"]
    {
        assert_fails_in_one_line(&mut dry_run(&format!("--model m {flag}")), flag);
    }
    let mut command = dry_run("--model m");
    assert_fails_in_one_line(command.env("SGLANG_REQ_RUNNING_TIMEOUT", "9"), "RUNNING_TIMEOUT");
}

/// The server is held in its start by a `tokenizer.json` that is a pipe with no writer.
#[cfg(unix)]
#[test]
fn health_is_503_while_the_model_loads_and_a_signal_ends_the_start() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::copy(tiny_v4().join("config.json"), dir.path().join("config.json")).unwrap();
    assert!(
        Command::new("mkfifo").arg(dir.path().join("tokenizer.json")).status().unwrap().success()
    );
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut serve = weir();
    serve.args(["serve", "--port", &address.port().to_string(), "--model-path"]).arg(dir.path());
    let mut server = serve.spawn().unwrap();
    let mut socket = eventually("it listens", || TcpStream::connect(address).ok());
    let sent = socket.write_all(b"GET /health HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n");
    let reply = sent.and_then(|()| std::io::read_to_string(socket));
    // SAFETY: `kill` touches no memory, and the child has not been waited for.
    unsafe { libc::kill(server.id() as i32, libc::SIGINT) };
    assert!(server.wait().unwrap().success());
    let reply = reply.unwrap();
    assert!(reply.starts_with("HTTP/1.1 503") && reply.contains("still loading"), "{reply}");
}
