//! A model with one embedding row edited is another model, to the disk cache and to a router.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{
    cache::copy_folder,
    harness::{SMALL, Server, eventually, tiny_v4, weir},
};

const EMBEDDING: &str = "model-00001-of-00007.safetensors";
const INDEX: &str = "model.safetensors.index.json";

struct Host(TempDir);

impl Host {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The tiny checkpoint, with so many more tensors that the first release sampled only the middle
    /// of its embedding, as in a real model.
    fn model(&self, name: &str) -> PathBuf {
        let dir = self.path(name);
        copy_folder(&tiny_v4(), &dir);
        let empty = json!({"dtype": "U8", "shape": [0], "data_offsets": [0, 0]});
        let header: Map<_, _> =
            (0..3000).map(|at| (format!("unused.{at}"), empty.clone())).collect();
        let header = Value::Object(header).to_string();
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        fs::write(dir.join("unused.safetensors"), file).unwrap();
        let mut listed: Value =
            serde_json::from_slice(&fs::read(dir.join(INDEX)).unwrap()).unwrap();
        listed["weight_map"]["unused.0"] = "unused.safetensors".into();
        fs::write(dir.join(INDEX), listed.to_string()).unwrap();
        dir
    }

    /// A disk cache that the first release wrote for [`model`](Self::model), as if after the model's
    /// last change.
    fn released_cache(&self, model: &Path) {
        let modified = |path: &Path| fs::metadata(path).unwrap().modified().unwrap();
        eventually("the clock ticks", || {
            fs::write(self.path("now"), "now").unwrap();
            (modified(&self.path("now")) > modified(&model.join(INDEX))).then_some(())
        });
        copy_folder(&tiny_v4().with_file_name("disk-cache-sampled"), &self.path("prefixes"));
    }

    fn spawn(&self, flags: &[&str]) -> Server {
        let mut command = weir();
        Server::spawn(command.args(flags).env("XDG_CACHE_HOME", self.path("cache")))
    }

    fn worker(&self, model: &Path, flags: &[&str]) -> Server {
        let own = ["serve", "--page-size=128", "--model-path", model.to_str().unwrap()];
        self.spawn(&[&own[..], &SMALL, flags].concat()).ready()
    }

    /// Starts a worker, and returns how much of one prompt its disk cache had, and its log.
    fn stored_tokens(&self, model: &Path) -> (u64, String) {
        let dir = format!("--hicache-storage-dir={}", self.path("prefixes").display());
        let tiers = [
            "--enable-hierarchical-cache",
            "--hicache-size=0.1",
            "--hicache-storage-backend=file",
            &dir,
        ];
        let mut server = self.worker(model, &tiers);
        let prompt: Vec<_> = (0..130).map(|at| 8 + at).collect();
        let request = json!({
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": 1},
            "return_cached_tokens_details": true,
        });
        let reply = server.ok("/generate", &request);
        server.signal(libc::SIGTERM);
        assert!(server.wait().success());
        (reply["meta_info"]["cached_tokens_details"]["storage"].as_u64().unwrap(), server.log())
    }
}

/// Zeroes the row of the prompt's first token in place, and hides that from the file's mtime.
fn edit_one_row(model: &Path) {
    let path = model.join(EMBEDDING);
    let header = u64::from_le_bytes(*fs::read(&path).unwrap().first_chunk().unwrap());
    let file = File::options().write(true).open(path).unwrap();
    let mtime = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[0; 256], 8 + header + 8 * 256).unwrap();
    file.set_modified(mtime).unwrap();
}

fn entries_in(dir: &Path) -> usize {
    let count = |path: PathBuf| match path.extension() {
        _ if path.is_dir() => entries_in(&path),
        extension => usize::from(extension.is_some()),
    };
    fs::read_dir(dir).unwrap().map(|entry| count(entry.unwrap().path())).sum()
}

#[test]
fn the_disk_cache_serves_a_copy_of_the_weights_but_not_an_edited_row() {
    let host = Host::new();
    let (model, copy) = (host.model("model"), host.model("copy"));
    assert_eq!([&model, &copy].map(|model| host.stored_tokens(model).0), [0, 128]);
    edit_one_row(&model);
    assert_eq!(host.stored_tokens(&model).0, 0);
}

#[test]
fn a_cache_of_version_1_belongs_to_the_weights_that_had_not_changed_since_it_was_made() {
    let host = Host::new();
    let (twin, model) = (host.model("twin"), host.model("model"));
    edit_one_row(&twin);
    host.released_cache(&model);
    assert_eq!(host.stored_tokens(&model).0, 128);
    // From now on the bytes decide: these are newer than the cache, and the twin's are older.
    assert_eq!(host.stored_tokens(&host.model("copy")).0, 128);
    assert_eq!(host.stored_tokens(&twin).0, 0);
}

#[test]
fn a_cache_of_version_1_is_kept_but_not_served_after_a_row_was_edited() {
    let host = Host::new();
    let model = host.model("model");
    host.released_cache(&model);
    let former = fs::read_dir(host.path("prefixes")).unwrap().next().unwrap().unwrap().path();
    edit_one_row(&model);
    let (tokens, log) = host.stored_tokens(&model);
    assert!(log.contains("is not used: a weight file has changed"), "{log}");
    assert_eq!((tokens, entries_in(&former)), (0, 2));
}

#[test]
fn a_router_takes_a_copy_of_the_weights_but_not_an_edited_row() {
    let host = Host::new();
    let [model, copy, edited] = ["model", "copy", "edited"].map(|name| host.model(name));
    edit_one_row(&edited);
    let [model, copy, edited] = [model, copy, edited].map(|model| host.worker(&model, &[]));
    let router = |other: &Server| {
        host.spawn(&["router", "--port=0", "--worker-urls", &model.url, &other.url]).ready()
    };
    router(&edited).logs("its model is not that of the other workers");
    let router = router(&copy);
    eventually("both workers have joined", || {
        let workers = router.get("/workers").1["workers"].take();
        (workers[0]["is_healthy"] == true && workers[1]["is_healthy"] == true).then_some(())
    });
}
