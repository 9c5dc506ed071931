//! How `config.json` is read, against transformers, by the file that `tests/oracle/resave.py` writes.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::config::Architecture;
use super::{Config, json};
use crate::runner::tests::{goldens::made_by_oracle, harness::test_data};

/// The keys down to a value, and the value.
type Edit = (Vec<String>, Value);

#[derive(Deserialize)]
struct Case {
    name: String,
    written: Value,
    resaved: Value,
    frequencies: Vec<Vec<f32>>,
    attention_factor: f32,
    /// For each of the two forms, the edits that change transformers' logits.
    #[serde(default)]
    edits: BTreeMap<String, Vec<Edit>>,
}

fn recorded() -> Vec<Case> {
    json::read(&test_data("resaved-configs.json")).unwrap()
}

/// `changes` has JSON pointers as its keys, without their first slash.
fn changed(name: &str, changes: &Value) -> anyhow::Result<Config> {
    let (name, is_resaved) = name.strip_suffix(" resaved").map_or((name, false), |it| (it, true));
    let case = recorded().into_iter().find(|case| case.name == name).unwrap();
    let mut config = if is_resaved { case.resaved } else { case.written };
    for (pointer, value) in changes.as_object().unwrap() {
        *pointer.split('/').fold(&mut config, |node, key| &mut node[key]) = value.clone();
    }
    Config::from_json(config)
}

fn check_against_transformers(file: &Path) {
    let cases: Vec<Case> = json::read(file).unwrap();
    let mut tried = 0;
    for Case { name, written, resaved, frequencies, attention_factor, edits } in cases {
        let read = |json: &Value| Config::from_json(json.clone()).expect(&name);
        let (config, again) = (read(&written), read(&resaved));
        assert_eq!(config.architecture, again.architecture, "{name}");
        assert_eq!([config.unknown_keys, again.unknown_keys].concat(), [""; 0], "{name}");

        let (ours, factor) = match &config.architecture {
            Architecture::V4(it) => ([it.frequencies(0), it.frequencies(4)].concat(), 1.0),
            Architecture::Llama(it) => (it.rope.frequencies.clone(), it.rope.attention_factor),
        };
        let theirs = frequencies.concat();
        assert_eq!(ours.len(), theirs.len(), "{name}");
        for (ours, theirs) in ours.into_iter().zip(theirs).chain([(factor, attention_factor)]) {
            assert!((ours / theirs - 1.0).abs() < 2e-6, "{name}: {ours}, not {theirs}");
        }

        for (form, edits) in edits {
            for (path, value) in edits {
                let mut json = if form == "written" { written.clone() } else { resaved.clone() };
                *path.iter().fold(&mut json, |node, key| &mut node[key]) = value.clone();
                let is_dropped =
                    Config::from_json(json).is_ok_and(|it| it.architecture == config.architecture);
                assert!(!is_dropped, "{name}, {form}: {path:?} = {value} is dropped");
                tried += 1;
            }
        }
    }
    assert!(tried > 250, "only {tried} edits were tried");
}

#[test]
fn a_resaved_config_is_the_same_model_and_no_key_that_changes_the_logits_is_dropped() {
    check_against_transformers(&test_data("resaved-configs.json"));
}

#[test]
#[ignore = "full run"]
fn so_it_is_with_the_installed_transformers() {
    let Some(dir) = made_by_oracle(&["resave.py {}/cases.json"]) else { return };
    check_against_transformers(&dir.join("cases.json"));
}

#[test]
fn what_cannot_be_applied_and_spellings_that_disagree_are_refused_by_name() {
    let own_code = json!({"AutoModelForCausalLM": "modeling.Model"});
    for (name, changes, phrase) in [
        ("v4", json!({"rope_parameters": {"rope_type": "default"}}), "disagrees"),
        ("v4", json!({"rope_scaling/rope_type": "linear"}), "`rope_scaling.type` gives"),
        ("v4", json!({"rope_scaling/rope_theta": 5}), "`rope_scaling.rope_theta` is neither"),
        ("v4", json!({"rope_scaling/attention_factor": 1.2}), "attention_factor` comes to 1.2"),
        ("v4", json!({"rope_scaling/truncate": false}), "`rope_scaling.truncate`"),
        ("v4", json!({"partial_rotary_factor": 0.25}), "`partial_rotary_factor` gives 128"),
        ("v4", json!({"num_local_experts": 8}), "`num_local_experts` gives 8"),
        ("v4", json!({"topk_method": "greedy"}), "`topk_method`"),
        ("v4", json!({"quantization_config/activation_scheme": "static"}), "activation_scheme"),
        ("v4", json!({"quantization_config/kv_cache_quant_algo": "FP8"}), "kv_cache_quant_algo"),
        ("v4", json!({"quantization_config/hadamard": true}), "quantization_config.hadamard"),
        ("v4", json!({"quantization_config/expert_dtype": "fp8"}), "`expert_dtype` gives"),
        ("v4 resaved", json!({"compress_ratios": [0, 4, 4, 4]}), "`layer_types` gives"),
        ("v4 resaved", json!({"num_hash_layers": 1}), "`mlp_layer_types` gives"),
        ("v4 resaved", json!({"num_hidden_layers": 5}), "`layer_types` has 4 values"),
        ("v4 resaved", json!({"compress_rope_theta": 1000}), "compress.rope_theta` gives"),
        ("v4 resaved", json!({"rope_parameters/factor": 4}), "rope_parameters.factor"),
        ("v4 resaved", json!({"rope_parameters/main": null}), "`rope_parameters.main`"),
        ("v4 resaved", json!({"rope_parameters/compress/attention_factor": null}), "comes to"),
        ("llama", json!({"rope_scaling": {"factor": 4}}), "needs a `rope_type`"),
        ("llama", json!({"rope_scaling": "yarn"}), "rope_scaling: expected an object"),
        ("llama", json!({"rope_interleaved": true}), "`rope_interleaved`"),
        ("llama", json!({"logits_scaling": 2}), "`logits_scaling`"),
        ("llama", json!({"final_logit_softcapping": 30}), "`final_logit_softcapping`"),
        ("llama", json!({"architectures": ["LlamaForSequenceClassification"]}), "causal"),
        ("llama", json!({"auto_map": own_code, "depth_scale": 2}), "depth_scale"),
        ("llama resaved", json!({"rope_theta": 5000}), "`rope_theta` gives 5000"),
        ("qwen2", json!({"layer_types": ["full_attention", "linear_attention"]}), "linear_att"),
        ("qwen2", json!({"layer_types": ["full_attention", "sliding_attention"]}), "no window"),
        ("qwen2", json!({"use_mrope": true}), "`use_mrope`"),
        ("qwen3", json!({"rope_scaling/attn_factor": 0.87}), "`rope_scaling.attn_factor`"),
        ("qwen3", json!({"rope_scaling/mrope_section": [8, 4]}), "rope_scaling.mrope_section"),
    ] {
        let error = format!("{:#}", changed(name, &changes).err().expect(phrase));
        assert!(error.contains(phrase), "{name} with {changes}: {error}");
    }
}

#[test]
fn a_key_that_changes_nothing_is_accepted_and_an_unknown_one_is_reported() {
    let notes = json!({"_name_or_path": "a", "trainer_version": "2", "gone": null, "alibi": false});
    for name in ["v4", "v4 resaved", "granitemoe"] {
        let config = changed(name, &notes).unwrap();
        assert_eq!(config.architecture, changed(name, &json!({})).unwrap().architecture);
        assert_eq!(config.unknown_keys, ["trainer_version"]);
    }
    // Qwen 2.5's base models and R1's distillations have the first, and many copies the others.
    let usual = json!({"use_mrope": false, "unsloth_fixed": true, "unsloth_version": "2025.3"});
    assert_eq!(changed("qwen2", &usual).unwrap().unknown_keys, [""; 0]);
    let both = json!({"compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 2});
    let [both, original] = [changed("v4 resaved", &both), changed("v4", &json!({}))];
    assert_eq!(both.unwrap().architecture, original.unwrap().architecture);
}

#[test]
fn the_context_ends_with_the_window_only_where_transformers_has_one() {
    let full = ["full_attention"; 2];
    for (name, changes, context) in [
        ("mistral", json!({}), 4096),
        ("mistral", json!({"sliding_window": null}), 8192),
        ("mistral", json!({"use_sliding_window": false}), 4096),
        ("mistral", json!({"layer_types": full}), 8192),
        ("qwen2", json!({}), 8192),
        ("qwen2", json!({"use_sliding_window": true}), 8192),
        ("qwen2", json!({"use_sliding_window": true, "max_window_layers": 1}), 256),
        ("qwen3", json!({}), 4096),
        ("qwen3", json!({"layer_types": full}), 16_384),
        ("qwen3_moe", json!({"use_sliding_window": true, "layer_types": full}), 4096),
    ] {
        assert_eq!(changed(name, &changes).unwrap().context_tokens(), context, "{name}: {changes}");
    }
}

#[test]
fn only_a_config_whose_scaling_was_passed_over_counts_as_misread() {
    let unscaled = json!({"rope_parameters": {"rope_type": "default"}});
    for (name, changes, was_misread) in [
        ("v4", json!({}), false),
        ("v4-rope-parameters", json!({}), true),
        ("v4-rope-parameters", unscaled, false),
        ("v4 resaved", json!({}), true),
        ("qwen3 resaved", json!({}), false),
    ] {
        assert_eq!(changed(name, &changes).unwrap().quirks.was_misread, was_misread, "{name}");
    }
}
