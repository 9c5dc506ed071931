//! A model's files as people save, copy and cache them.

use std::{fs, os::unix::fs::symlink, path::Path};

use serde_json::{Value, json};

use crate::harness::{SMALL, Server, assert_fails_in_one_line, tiny_v4, weir};

/// As an editor on Windows would save it, with other letter case and with nulls for absent fields.
fn retyped(name: &str, text: &str) -> String {
    let mut file: Value = serde_json::from_str(text).unwrap();
    let changes = match name {
        "config.json" => json!({
            "model_type": "DeepSeek_V4",
            "hidden_act": "SiLU",
            "dspark_block_size": 0,
            "vision_config": null,
            "eos_token_id": [1],
        }),
        "generation_config.json" => json!({"top_k": null, "eos_token_id": null}),
        "tokenizer_config.json" => json!({"chat_template": null}),
        "model.safetensors.index.json" => json!({"metadata": null}),
        _ => json!({}),
    };
    file.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    format!("\u{FEFF}{file:#}\n").replace('\n', "\r\n")
}

/// The tiny checkpoint, retyped, as `owner/model` in a hub cache: blobs, and links to them.
fn cache_retyped(cache: &Path) {
    let (model, commit) = (cache.join("models--owner--model"), "c".repeat(40));
    let snapshot = model.join("snapshots").join(&commit);
    for folder in [&model.join("blobs"), &model.join("refs"), &snapshot] {
        fs::create_dir_all(folder).unwrap();
    }
    fs::write(model.join("refs/main"), commit).unwrap();
    let files = fs::read_dir(tiny_v4()).unwrap().map(|entry| entry.unwrap().path());
    for (number, path) in files.filter(|path| path.is_file()).enumerate() {
        let (name, mut bytes) = (path.file_name().unwrap(), fs::read(&path).unwrap());
        if path.extension().is_some_and(|extension| extension == "json") {
            bytes = retyped(name.to_str().unwrap(), str::from_utf8(&bytes).unwrap()).into();
        }
        fs::write(model.join(format!("blobs/{number}")), bytes).unwrap();
        symlink(format!("../../blobs/{number}"), snapshot.join(name)).unwrap();
    }
}

#[test]
fn retyped_files_behind_links_and_spaces_give_the_clean_checkpoints_reply() {
    let home = tempfile::TempDir::with_prefix("my home ").unwrap();
    cache_retyped(&home.path().join("hub cache"));
    let settings = "\u{FEFF}Model_Path = 'owner/model'\r\nstate-dir = '~/my records'\r\n\
                    enable-deterministic-inference = true\r\nrevision = ''\r\n";
    fs::write(home.path().join("my settings.toml"), settings).unwrap();
    let mut up = weir();
    up.args(["up", "--config", "my settings.toml"]).args(SMALL).current_dir(home.path());
    up.env("HOME", home.path()).env("HF_HUB_CACHE", "hub cache").env("HF_HUB_OFFLINE", "1");
    let up = Server::spawn(&mut up);
    let clean = Server::start(&[&SMALL[..], &["--enable-deterministic-inference"]].concat());

    let request = json!({
        "messages": [{"role": "user", "content": "Hello"}],
        "reasoning_effort": "high",
        "seed": 1,
        "max_tokens": 4,
        "logprobs": true,
    });
    let reply = |server: &Server| {
        let mut reply = server.ok("/v1/chat/completions", &request);
        (reply["choices"].take(), reply["usage"]["prompt_tokens"].take())
    };
    assert_eq!(reply(&up.ready()), reply(&clean));
    assert!(home.path().join("my records").is_dir());
}

#[test]
fn a_missing_or_broken_file_is_named_with_its_cause() {
    let assert_names = |model: &Path, cause: &str| {
        assert_fails_in_one_line(weir().args(["serve", "--port", "0", "--model"]).arg(model), cause)
    };
    assert_names("/no/such/model".as_ref(), "/no/such/model");
    let dir = tempfile::tempdir().unwrap();
    fs::copy(tiny_v4().join("config.json"), dir.path().join("config.json")).unwrap();
    fs::write(dir.path().join("tokenizer.json"), "{").unwrap();
    assert_names(dir.path(), "tokenizer.json");

    let generation = dir.path().join("generation_config.json");
    let cases: [(&[u8], _); 3] = [
        (b"\xFF\xFE{\0}\0", "generation_config.json: it is not UTF-8"),
        (br#"{"eos_token_id": "1"}"#, "eos_token_id: expected a token's id"),
        (br#"{"top_k": "all"}"#, "generation_config.json: top_k"),
    ];
    for (bytes, cause) in cases {
        fs::write(&generation, bytes).unwrap();
        assert_names(dir.path(), cause);
    }
    fs::remove_file(&generation).unwrap();
    symlink("../../blobs/0", &generation).unwrap();
    assert_names(
        dir.path(),
        "generation_config.json: it is a link to ../../blobs/0, which is missing",
    );
}
