//! Settings from flags, variables and files, and what becomes of SGLang's flags.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{SMALL, Server, assert_fails_in_one_line, run, tiny_v4, weir};

fn dry_run(flags: &str) -> Command {
    let mut command = weir();
    command.args(["serve", "--dry-run"]).args(flags.split_whitespace());
    command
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
}

/// The lines of a dry run that are not comments, without their origins.
fn given(command: &mut Command) -> Vec<String> {
    let (succeeded, effective, log) = run(command);
    assert!(succeeded, "{log}");
    let lines = effective.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.split("  #").next().unwrap().into()).collect()
}

#[test]
fn a_file_of_version_1_keeps_its_meaning_and_a_dry_run_writes_one_with_the_same() {
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/stored/config-v1.toml");
    let mut expected = [
        "version = 1",
        r#"model-path = "/models/DeepSeek V4 Flash""#,
        r#"served-model-name = "v4""#,
        r#"default-chat-template-kwargs = "{\"thinking\":true}""#,
        "default-thinking = false",
        r#"cors-allowed-origins = ["https://a.example","https://b.example"]"#,
        r#"kv-cache-dtype = "fp8_e4m3""#,
        "tp-size = 4",
        "context-length = 524288",
        "mem-fraction-static = 0.85",
        r#"max-queue-wait = "inf""#,
        "enable-hierarchical-cache = true",
        "hicache-size = 300",
        r#"hicache-write-policy = "write_back""#,
        "peer-timeout = 60",
    ];
    expected.sort_unstable();
    // The harness sets this variable, which would be one more line.
    let weir = || {
        let mut command = weir();
        command.env_remove("WEIR_DISABLE_AUTOTUNE");
        command
    };
    for command in ["serve", "up"] {
        let written = tempfile::NamedTempFile::new().unwrap();
        let (_, effective, _) = run(weir().args([command, "--dry-run", "--config", stored]));
        std::fs::write(&written, effective).unwrap();
        for file in [stored.as_ref(), written.path()] {
            let mut lines = given(weir().args([command, "--dry-run", "--config"]).arg(file));
            lines.sort_unstable();
            assert_eq!(lines, expected);
        }
    }
}

#[test]
fn letter_case_units_and_carriage_returns_change_no_setting() {
    let plain = "--model m --disaggregation-mode prefill --max-payload-size 1048576 --port 1 \
                 --recorder-size 2000 --watchdog-timeout 600 --speculative-algorithm EAGLE";
    let typed = "--model m --disaggregation-mode PREFILL --max-payload-size 1MiB \
                 --recorder-size 2gb --watchdog-timeout 10m --speculative-algorithm nextn";
    let mut typed = dry_run(typed);
    typed.env("WEIR_PORT", "1\r").env("WEIR_HOST", "\r");
    assert_eq!(given(&mut typed), given(&mut dry_run(plain)));
}

#[test]
fn a_bad_setting_says_where_it_came_from() {
    assert_fails_in_one_line(dry_run("--model m").env("WEIR_PORT", "tcp://x"), "WEIR_PORT");
    assert_fails_in_one_line(dry_run("--model m").env("WEIR_API_KEY", ""), "--api-key is empty");
    let file = tempfile::NamedTempFile::new().unwrap();
    for (settings, cause) in [
        ("prot = 1", "`prot` is not a setting"),
        ("\napi-key = k", "line 2"),
        ("version = 2", "it is of version 2"),
        ("tp = 2\ntp_size = 4", "`tp-size` is set twice"),
        ("hicache-size = 'lots'", "a size such as 300GB"),
        ("context-length = '512K'", "in full, such as 524288"),
        ("peer-secret = ''", "--peer-secret"),
    ] {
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
         --tool-call-parser deepseekv4 --hicache-io-backend kernel --tensor-parallel-size 4 \
         --load-balance-method round_robin --weight-loader-prefetch-checkpoints --random-seed 1",
    );
    command.env("SGLANG_DSV4_FP4_EXPERTS", "0");
    let (succeeded, effective, log) = run(command.env("SGLANG_HEALTH_CHECK_TIMEOUT", "60"));
    assert!(succeeded && effective.contains("\ntp-size = 4"), "{log}{effective}");
    for (name, level) in [
        ("--trust-remote-code", "INFO"),
        ("--attention-backend", "INFO"),
        ("--cuda-graph-max-bs", "WARN"),
        ("--load-balance-method", "INFO"),
        ("--weight-loader-prefetch-checkpoints", "INFO"),
        ("--random-seed", "WARN"),
        ("SGLANG_HEALTH_CHECK_TIMEOUT", "INFO"),
        ("SGLANG_DSV4_FP4_EXPERTS", "WARN"),
    ] {
        let lines: Vec<_> = log.lines().filter(|line| line.contains(name)).collect();
        assert!(lines.len() == 1 && lines[0].contains(level), "{name}: {log}");
    }
}

#[test]
fn sglangs_admin_key_and_default_for_usage_take_effect_on_a_worker_and_on_a_router() {
    for command in ["serve", "up"] {
        let mut weir = weir();
        weir.args([command, "--stream-response-default-include-usage", "--model-path"]);
        weir.arg(tiny_v4()).args(SMALL).env("SGLANG_ADMIN_API_KEY", "hunter2");
        let server = Server::spawn(&mut weir).ready();
        assert_eq!(server.post("/flush_cache", &json!({})).0, 401);
        let flush = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build())
            .post(format!("{}/flush_cache", server.url));
        assert!(flush.header("authorization", "Bearer hunter2").send("").is_ok());
        assert!(
            !server.log().contains("SGLANG_ADMIN_API_KEY is") && !server.log().contains("hunter2")
        );

        let last_usage = |options: Value| {
            let request = json!({"prompt": [8, 9], "max_tokens": 1, "stream_options": options});
            server.stream("/v1/completions", &request).last().unwrap()["usage"]["prompt_tokens"]
                .take()
        };
        assert_eq!(last_usage(Value::Null), 2);
        assert_eq!(last_usage(json!({"include_usage": false})), Value::Null);
    }
}

#[test]
fn flags_that_would_change_results_or_capacity_are_refused_by_name() {
    for flag in ["--dp-size 2", "--quantization awq", "--enable-lora", "--tool-call-parser llama3"]
    {
        assert_fails_in_one_line(&mut dry_run(&format!("--model m {flag}")), flag);
    }
    let mut command = dry_run("--model m");
    assert_fails_in_one_line(command.env("SGLANG_REQ_RUNNING_TIMEOUT", "9"), "RUNNING_TIMEOUT");
}

#[test]
fn a_mistake_on_the_command_line_has_its_own_exit_code() {
    for flags in ["", "--model m --port x", "--model m --backend tpu", "--model m --tp 9"] {
        assert_eq!(dry_run(flags).output().unwrap().status.code(), Some(2), "{flags}");
    }
}

#[test]
fn the_version_names_the_commit() {
    let (_, version, _) = run(weir().arg("--version"));
    let start = concat!("weir ", env!("CARGO_PKG_VERSION"), " (commit ");
    assert!(version.starts_with(start), "{version}");
}
