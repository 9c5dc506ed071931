//! Whole models whose configs are spelled in other ways, or disagree with their tensors.

use std::fs;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

use super::harness::{On, builders_for, start, test_data, text, tiny};
use super::llama::{logprobs, settings};
use crate::model::json;

fn copy_with(model: &Path, config: &Value) -> TempDir {
    let dir = TempDir::new().unwrap();
    for path in fs::read_dir(model).unwrap().map(|it| it.unwrap().path()).filter(|it| it.is_file())
    {
        fs::copy(&path, dir.path().join(path.file_name().unwrap())).unwrap();
    }
    fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    dir
}

fn scores(dir: &Path) -> Vec<f32> {
    let devices = On::Cpu.open(1, false).unwrap();
    logprobs(&mut start(dir, &settings(On::Cpu), devices), &text(3, 12), 0)
}

#[test]
fn v4_gives_the_same_logprobs_however_transformers_spells_its_config() {
    let cases: Vec<Value> = json::read(&test_data("resaved-configs.json")).unwrap();
    let case = |name: &str| cases.iter().find(|case| case["name"] == name).unwrap();
    let (original, renamed) = (scores(&tiny()), &case("v4-rope-parameters")["written"]);
    for config in [&case("v4")["resaved"], renamed] {
        assert_eq!(scores(copy_with(&tiny(), config).path()), original);
    }
    let mut unscaled = renamed.clone();
    unscaled["rope_parameters"].take();
    assert_ne!(scores(copy_with(&tiny(), &unscaled).path()), original);

    // Those are the states that the first release stored for the file with `rope_parameters`.
    let former = |config: &Value| {
        let (dir, devices) = (copy_with(&tiny(), config), On::Cpu.open(1, false).unwrap());
        let (builders, source) = builders_for(dir.path(), &settings(On::Cpu), devices).unwrap();
        builders[0].identity.former_fingerprints(&source).len()
    };
    assert_eq!([former(renamed), former(&unscaled)], [0, 2]);
}

/// The tiny Granite, whose head is tied, with one more tensor that is made from its embedding.
fn granite_with(name: &str, shape: &[usize], tied: bool, change: fn(&mut Vec<u8>)) -> TempDir {
    let granite = test_data("tiny-granite-moe");
    let mut config: Value = json::read(&granite.join("config.json")).unwrap();
    config["tie_word_embeddings"] = tied.into();
    let (dir, file) = (copy_with(&granite, &config), "model.safetensors");
    let stored = fs::read(granite.join(file)).unwrap();
    let stored = SafeTensors::deserialize(&stored).unwrap();
    let mut bytes = stored.tensor("model.embed_tokens.weight").unwrap().data().to_vec();
    change(&mut bytes);
    let mut tensors = stored.tensors();
    tensors.push((name.into(), TensorView::new(Dtype::BF16, shape.into(), &bytes).unwrap()));
    fs::write(dir.path().join(file), safetensors::serialize(tensors, None).unwrap()).unwrap();
    dir
}

#[test]
fn a_stored_head_is_tied_to_the_embedding_only_if_it_is_the_same() {
    let with_head = |tied, change| granite_with("lm_head.weight", &[333, 128], tied, change);
    let rotate: fn(&mut Vec<u8>) = |bytes| bytes.rotate_left(256);
    let [same, other, untied] =
        [with_head(true, |_| ()), with_head(true, rotate), with_head(false, rotate)];
    assert_eq!(scores(other.path()), scores(untied.path()));
    let bytes = |dir: &TempDir| {
        let devices = On::Cpu.open(1, false).unwrap();
        builders_for(dir.path(), &settings(On::Cpu), devices).unwrap().0[0].upload_bytes()
    };
    assert_eq!(bytes(&other) - bytes(&same), 333 * 128 * 2);
}

#[test]
fn a_bias_that_the_config_does_not_have_is_refused() {
    let name = "model.layers.1.self_attn.q_proj.bias";
    let dir = granite_with(name, &[128], true, |bytes| bytes.truncate(256));
    let refused = builders_for(dir.path(), &settings(On::Cpu), On::Cpu.open(1, false).unwrap());
    assert!(refused.err().unwrap().to_string().contains(&format!("`{name}`, but config.json")));
}
