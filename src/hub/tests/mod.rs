mod mock;

use std::fs;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tempfile::TempDir;

use super::*;
use mock::{Hub, REPO, sha256};

const CONTENT: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyz";

fn settings_from(variables: &[(&str, &str)]) -> Result<Settings> {
    Settings::read(&|name| {
        variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
    })
}

/// A hub with one model, and an empty cache.
struct Fixture {
    hub: Hub,
    settings: Settings,
    home: TempDir,
    /// The seconds of each pause before a retry, none of which is really made.
    pauses: Arc<Mutex<Vec<u64>>>,
}

impl Fixture {
    fn with_files(files: &[(&str, &[u8])]) -> Self {
        let hub = Hub::start(&[&[(CONFIG, &b"{}"[..]), (TOKENIZER, b"[]")], files].concat());
        let home = TempDir::with_prefix("a home ").unwrap();
        let variables = [
            ("HF_HOME", home.path().to_str().unwrap()),
            ("HF_ENDPOINT", &hub.url),
            ("HF_TOKEN", "secret"),
        ];
        let pauses = Arc::new(Mutex::new(Vec::new()));
        let made = pauses.clone();
        let sleep = Box::new(move |pause: Duration| made.lock().unwrap().push(pause.as_secs()));
        let settings = Settings { sleep, ..settings_from(&variables).unwrap() };
        Self { hub, settings, home, pauses }
    }

    fn new() -> Self {
        Self::with_files(&[(WEIGHTS, CONTENT)])
    }

    fn get(&self) -> Result<PathBuf> {
        snapshot(&self.settings, REPO, "main", Needs::Weights, &|_| Ok(()))
    }

    #[track_caller]
    fn assert_gets_weights(&self) {
        assert_eq!(fs::read(self.get().unwrap().join(WEIGHTS)).unwrap(), CONTENT);
    }

    fn model_path(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--model").join(path)
    }

    fn partial_weights(&self) -> PathBuf {
        fs::create_dir_all(self.model_path("blobs")).unwrap();
        self.model_path(&format!("blobs/{}.incomplete", sha256(CONTENT)))
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, expected: &str) {
    let message = format!("{:#}", result.err().expect("this should have failed"));
    assert!(
        message.contains(expected) && !message.contains('\n') && !message.contains("secret"),
        "{message}"
    );
}

#[test]
fn a_folder_is_used_as_it_is_and_other_paths_are_explained() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    fs::write(path("model.GGUF"), "").unwrap();
    fs::write(path(CONFIG), "").unwrap();
    assert_eq!(resolve(&path(""), None, Needs::Weights).unwrap(), folder.path());
    assert_refused(resolve(&path("model.GGUF"), None, Needs::Weights), "model.GGUF is a GGUF file");
    assert_refused(resolve(&path(CONFIG), None, Needs::Weights), "config.json is a file");
    fs::create_dir_all(path("cached/snapshots")).unwrap();
    assert_refused(resolve(&path("cached"), None, Needs::Weights), "part of a hub cache");
    for absent in
        [&path("absent"), "./absent", "../absent", "absent", "a/b/c", "models/x.gguf", "~/x", ""]
    {
        assert_refused(local_folder(absent), &format!("{absent:?} does not exist"));
    }
    assert_eq!(local_folder("deepseek-ai/DeepSeek-V4-Flash").unwrap(), None);
}

#[test]
#[cfg(unix)]
fn only_the_needed_files_arrive_in_the_standard_layout() {
    let index = br#"{"weight_map": {"x": "1.safetensors", "y": "sub/2.safetensors", "z": "1.safetensors"}}"#;
    let fixture = Fixture::with_files(&[
        (INDEX, index),
        ("1.safetensors", b"one"),
        ("sub/2.safetensors", b"two"),
        ("unused.safetensors", b"three"),
        ("chat_template.jinja", b"hello"),
        ("README.md", b"words"),
    ]);
    let folder = fixture.get().unwrap();
    let commit = fixture.hub.state().commit.clone();
    assert_eq!(folder, fixture.model_path("snapshots").join(&commit));
    assert_eq!(fs::read_to_string(fixture.model_path("refs/main")).unwrap(), commit);
    let mut names: Vec<_> =
        fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["1.safetensors", "chat_template.jinja", CONFIG, INDEX, "sub", TOKENIZER]);
    assert_eq!(
        fs::read_link(folder.join("1.safetensors")).unwrap(),
        Path::new("../../blobs").join(sha256(b"one"))
    );
    assert_eq!(fs::read(folder.join("sub/2.safetensors")).unwrap(), b"two");
}

#[test]
fn unchanged_weights_are_not_downloaded_again_even_for_a_new_commit() {
    let fixture = Fixture::new();
    let first = fixture.get().unwrap();
    assert_eq!(fixture.get().unwrap(), first);
    fixture.hub.state().commit = "b".repeat(40);
    assert_ne!(fixture.get().unwrap(), first);
    fixture.assert_gets_weights();
    assert_eq!(fixture.hub.take_weight_requests(), [0]);
}

#[test]
fn concurrent_starts_share_one_download() {
    let fixture = Fixture::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| fixture.assert_gets_weights());
        }
    });
    assert_eq!(fixture.hub.take_weight_requests(), [0]);
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_the_host_that_it_redirects_to() {
    let fixture = Fixture::new();
    fixture.assert_gets_weights();
    let state = fixture.hub.state();
    assert!(state.seen.iter().any(|seen| seen.at_store));
    for seen in &state.seen {
        assert_eq!(
            seen.authorization.as_deref(),
            (!seen.at_store).then_some("Bearer secret"),
            "{}",
            seen.path
        );
    }
}

#[test]
fn a_download_resumes_after_a_restart_and_after_every_dropped_connection() {
    let fixture = Fixture::new();
    fs::write(fixture.partial_weights(), &CONTENT[..3]).unwrap();
    fixture.hub.state().drop_after_bytes = Some(5);
    fixture.assert_gets_weights();
    assert_eq!(fixture.hub.take_weight_requests(), [3, 8, 13, 18, 23, 28, 33]);
}

#[test]
fn a_download_that_gains_nothing_gives_up_and_keeps_what_it_had() {
    let fixture = Fixture::new();
    fs::write(fixture.partial_weights(), &CONTENT[..3]).unwrap();
    fixture.hub.state().drop_after_bytes = Some(0);
    assert_refused(fixture.get(), "the download of model.safetensors of owner/model stopped");
    assert_eq!(fs::read(fixture.partial_weights()).unwrap(), CONTENT[..3]);
}

#[test]
fn a_download_starts_over_if_ranges_are_ignored_or_its_remains_are_damaged() {
    for (remains, ignore_ranges) in [(&CONTENT[..3], true), (b"bad", false), (&[0; 99], false)] {
        let fixture = Fixture::new();
        fs::write(fixture.partial_weights(), remains).unwrap();
        fixture.hub.state().ignore_ranges = ignore_ranges;
        fixture.assert_gets_weights();
    }
}

#[test]
fn content_that_differs_from_its_description_is_never_used() {
    let fixture = Fixture::new();
    fixture.hub.state().weights_etag = Some(sha256(b"other").leak());
    assert_refused(fixture.get(), "arrived damaged and was discarded: its SHA-256 is");
    fixture.hub.state().weights_etag = None;
    fixture.hub.state().weights_bytes = Some(7);
    assert_refused(fixture.get(), "it is not 7 bytes long");
    fixture.hub.state().weights_bytes = None;
    fixture.assert_gets_weights();
}

#[test]
fn an_unsupported_config_is_refused_before_anything_else_is_downloaded() {
    let fixture = Fixture::new();
    let check = |folder: &Path| bail!("unsupported {}", fs::read_to_string(folder.join(CONFIG))?);
    assert_refused(
        snapshot(&fixture.settings, REPO, "main", Needs::Weights, &check),
        "unsupported {}",
    );
    assert_eq!(fs::read_dir(fixture.model_path("blobs")).unwrap().count(), 1);
}

#[test]
fn a_plan_or_a_tokenizer_downloads_no_weights_and_keeps_a_whole_snapshot_in_use() {
    let mut fixture = Fixture::new();
    let get =
        |fixture: &Fixture, needs| snapshot(&fixture.settings, REPO, "main", needs, &|_| Ok(()));
    let held = |needs| {
        let folder = get(&fixture, needs).unwrap();
        [CONFIG, TOKENIZER, WEIGHTS].map(|name| folder.join(name).exists())
    };
    assert_eq!(
        [held(Needs::Config), held(Needs::Text)],
        [[true, false, false], [true, true, false]]
    );
    let whole = fixture.get().unwrap();
    fixture.hub.state().commit = "b".repeat(40);
    assert_eq!(held(Needs::Tokenizer), [false, true, false]);
    fixture.settings.offline = true;
    assert_eq!(fixture.get().unwrap(), whole);
}

#[test]
fn names_from_the_hub_cannot_leave_the_cache() {
    for name in ["../x.safetensors", "a/../../x.safetensors", "..\\x.safetensors"] {
        let index = serde_json::json!({"weight_map": {"x": name}}).to_string();
        let fixture = Fixture::with_files(&[(INDEX, index.as_bytes()), (name, CONTENT)]);
        assert_refused(fixture.get(), "outside the model's folder");
    }
    assert!(!is_contained("/x.safetensors") && !is_contained("C:x.safetensors"));
    let fixture = Fixture::new();
    assert_refused(
        snapshot(&fixture.settings, REPO, "../x", Needs::Weights, &|_| Ok(())),
        "is not a branch, tag or commit",
    );
    fixture.hub.state().weights_etag = Some("../x");
    assert_refused(fixture.get(), "no usable ETag");
    fixture.hub.state().commit = "../x".into();
    assert_refused(fixture.get(), "does not describe a model");
}

#[test]
fn without_a_hub_only_a_complete_snapshot_is_used() {
    let mut fixture = Fixture::new();
    fixture.hub.state().refusal = Some((503, ""));
    assert_refused(
        fixture.get(),
        "503 Service Unavailable), and owner/model is not cached in full",
    );
    fixture.hub.state().refusal = None;
    let folder = fixture.get().unwrap();

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    fixture.settings.endpoint = format!("http://{}", silent.local_addr().unwrap());
    fixture.settings.metadata_timeout = Duration::from_millis(50);
    assert_eq!(fixture.get().unwrap(), folder);
    fs::remove_file(folder.join(WEIGHTS)).unwrap();
    assert_refused(fixture.get(), "model.safetensors is missing");
}

#[test]
fn a_rate_limit_or_an_outage_is_waited_out_for_as_long_as_the_hub_asks() {
    let fixture = Fixture::new();
    let limit = "ratelimit: \"api\";r=0;t=240";
    fixture.hub.state().failures = vec![
        ("/api/", 429, limit),
        ("/api/", 502, limit),
        ("/api/", 503, "retry-after: 999999"),
        ("/owner/model/resolve/", 429, "retry-after: 30"),
        ("/model.safetensors", 403, "server: a store with a link that has expired"),
        ("/model.safetensors", 500, "retry-after: soon"),
    ];
    fixture.assert_gets_weights();
    assert_eq!(*fixture.pauses.lock().unwrap(), [241, 2, 600, 31, 1, 2]);
}

#[test]
fn a_store_that_keeps_refusing_is_named_instead_of_the_model() {
    let fixture = Fixture::new();
    fixture.hub.state().failures = vec![("/model.safetensors", 403, "server: a proxy"); 99];
    assert_refused(fixture.get(), "to which the hub redirects, answered 403");
    assert_eq!(fixture.pauses.lock().unwrap().iter().sum::<u64>(), 255);
}

#[test]
fn a_complete_snapshot_is_used_at_once_after_any_refusal_but_that_of_its_revision() {
    let fixture = Fixture::new();
    let folder = fixture.get().unwrap();
    for refusal in [(401, "RepoNotFound"), (403, "GatedRepo"), (403, ""), (429, ""), (503, "")] {
        fixture.hub.state().refusal = Some(refusal);
        assert_eq!(fixture.get().unwrap(), folder);
    }
    fixture.hub.state().refusal = Some((404, "RevisionNotFound"));
    assert_refused(fixture.get(), "does not have owner/model at revision");

    fixture.hub.state().refusal = None;
    fixture.hub.state().commit = "b".repeat(40);
    fixture.hub.state().failures = vec![("/owner/model/resolve/", 401, "x-error-code: GatedRepo")];
    assert_eq!(fixture.get().unwrap(), folder);
    assert!(fixture.pauses.lock().unwrap().is_empty());
}

#[test]
fn offline_mode_asks_the_hub_nothing() {
    let mut fixture = Fixture::new();
    let folder = fixture.get().unwrap();
    fixture.hub.state().seen.clear();
    fixture.settings.offline = true;
    assert_eq!(fixture.get().unwrap(), folder);
    assert_refused(
        snapshot(&fixture.settings, REPO, "v2", Needs::Weights, &|_| Ok(())),
        "HF_HUB_OFFLINE is set",
    );
    assert!(fixture.hub.state().seen.is_empty());
}

#[test]
fn gated_missing_and_unusable_models_each_get_their_own_line() {
    let fixture = Fixture::new();
    for (refusal, expected) in [
        ((403, "GatedRepo"), "owner/model is gated: accept its terms"),
        ((401, "RepoNotFound"), "there is no folder owner/model"),
        ((404, "RevisionNotFound"), "does not have owner/model at revision \"main\""),
    ] {
        fixture.hub.state().refusal = Some(refusal);
        assert_refused(fixture.get(), expected);
    }
    assert_refused(Fixture::with_files(&[("q4.gguf", CONTENT)]).get(), "holds only GGUF weights");
    assert_refused(
        Fixture::with_files(&[("pytorch_model.bin", CONTENT)]).get(),
        "has neither model.safetensors",
    );
    let index = br#"{"weight_map": {"x": "lost.safetensors"}}"#;
    assert_refused(
        Fixture::with_files(&[(INDEX, index)]).get(),
        "has no file \"lost.safetensors\"",
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_and_an_unwritable_cache_each_get_their_own_line() {
    let mut fixture = Fixture::new();
    std::os::unix::fs::symlink("/dev/full", fixture.partial_weights()).unwrap();
    assert_refused(fixture.get(), "is full; make room");
    fixture.hub.state().weights_bytes = Some(1 << 62);
    assert_refused(fixture.get(), "the download needs 4.61 EB");
    // Permissions would not stop a test that runs as root; a file in the way does.
    fixture.settings.cache = fixture.home.path().join("file");
    fs::write(&fixture.settings.cache, "").unwrap();
    assert_refused(fixture.get(), "set HF_HOME to a writable folder");
}

#[test]
fn variables_have_the_precedence_that_huggingface_hub_gives_them() {
    let mut variables = Vec::new();
    for (name, value, expected) in [
        ("HOME", "/u", "/u/.cache/huggingface/hub"),
        ("XDG_CACHE_HOME", "/x", "/x/huggingface/hub"),
        ("HF_HOME", "~/hf", "/u/hf/hub"),
        ("HF_HUB_CACHE", "/c", "/c"),
    ] {
        variables.push((name, value));
        assert_eq!(settings_from(&variables).unwrap().cache, Path::new(expected));
    }
    let home = TempDir::new().unwrap();
    fs::write(home.path().join("token"), "from-file\r\n").unwrap();
    let with =
        |name, value| settings_from(&[("HF_HOME", home.path().to_str().unwrap()), (name, value)]);
    assert_eq!(with("HF_TOKEN", "").unwrap().token.unwrap(), "from-file");
    assert_eq!(with("HF_TOKEN", "given").unwrap().token.unwrap(), "given");
    assert!(
        with("HF_HUB_OFFLINE", "True").unwrap().offline
            && !with("HF_HUB_OFFLINE", "0").unwrap().offline
    );
    assert_eq!(
        with("HF_HUB_DOWNLOAD_TIMEOUT", "2.5").unwrap().download_timeout,
        Duration::from_millis(2500)
    );
    assert_refused(
        with("HF_HUB_ETAG_TIMEOUT", "soon"),
        "HF_HUB_ETAG_TIMEOUT must be a positive number",
    );
    assert_refused(with("HF_TOKEN", "secret\nmore"), "the hub token");
}

#[test]
#[ignore = "full run"]
fn smollm2_downloads_from_the_real_hub() {
    let folder = resolve("HuggingFaceTB/SmolLM2-135M-Instruct", None, Needs::Weights).unwrap();
    assert_eq!(fs::metadata(folder.join(WEIGHTS)).unwrap().len(), 269_060_552);
    assert!(folder.join("tokenizer_config.json").exists());
}
