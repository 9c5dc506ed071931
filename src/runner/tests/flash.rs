//! DeepSeek-V4-Flash at its full size, without its weights.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::harness::{Drive, On, lacking, rounded, text, tiny};
use crate::backend::{Device, tally};
use crate::model::{Checkpoint, Config, Source};
use crate::request::Sampling;
use crate::runner::{Blueprint, Plan, Ranks, Settings};

/// A folder of DeepSeek's small files, which are not ours to distribute.
fn release() -> Option<PathBuf> {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data/deepseek-v4-flash");
    if dir.exists() { Some(dir) } else { lacking("DeepSeek's configs and tensor table") }
}

fn cards(count: u32) -> Vec<Device> {
    (0..count).map(|_| tally::open("RTX PRO 6000", 95 << 30)).collect()
}

fn plan(config: &Config, source: &Source, ranks: u32) -> anyhow::Result<Plan> {
    let settings = Settings {
        context_tokens: Some(524_288),
        pool_tokens: None,
        slots: None,
        step_rows: None,
        ..rounded()
    };
    Blueprint::draw(config, source, &settings, cards(ranks))?.remove(0).plan(&[(1, 2048)])
}

/// Writes every tensor of the release's table into one sparse file.
fn write_sparse_checkpoint(table: &str, path: &Path) {
    let (mut header, mut end) = (Map::new(), 0);
    for line in table.lines().skip(1) {
        let [name, layers, dtype, shape, count, bytes] = line.split('\t').collect::<Vec<_>>()[..]
        else {
            panic!("{line}")
        };
        let shape: Vec<u64> = shape.split('x').map(|side| side.parse().unwrap()).collect();
        let bytes = bytes.parse::<u64>().unwrap() / count.parse::<u64>().unwrap();
        let has = |layer: &u32| match layers {
            "-" => *layer == 0,
            "hash" => *layer < 3,
            "scored" => *layer >= 3,
            "ratio4" => *layer >= 2 && layer.is_multiple_of(2),
            "ratio128" => *layer >= 2 && !layer.is_multiple_of(2),
            "ratio4+ratio128" => *layer >= 2,
            _ => true,
        };
        for layer in (0..43).filter(has) {
            for expert in 0..if name.contains("{E}") { 256 } else { 1 } {
                let name =
                    name.replace("{L}", &layer.to_string()).replace("{E}", &expert.to_string());
                header.insert(
                    name,
                    json!({"dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes]}),
                );
                end += bytes;
            }
        }
    }
    assert_eq!((header.len(), end), (69_187, 159_609_485_896));
    let (header, mut file) =
        (Value::Object(header).to_string(), std::fs::File::create(path).unwrap());
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
}

#[test]
#[ignore = "full run"]
fn the_releases_tensors_are_accepted_and_weigh_what_dummy_ones_do() {
    let Some(release) = release() else { return };
    let (config, dir) = (Config::read(&release).unwrap(), tempfile::tempdir().unwrap());
    let table = std::fs::read_to_string(release.join("tensors.tsv")).unwrap();
    write_sparse_checkpoint(&table, &dir.path().join("model.safetensors"));
    let sources = [Source::Checkpoint(Checkpoint::open(dir.path()).unwrap()), Source::Dummy];
    let [real, dummy] = sources.map(|source| plan(&config, &source, 4).unwrap().bytes.weights);
    assert_eq!(real, dummy);
}

#[test]
fn four_cards_hold_eight_million_tokens_of_either_release() {
    let Some(release) = release() else { return };
    for name in ["config.json", "config-0731.json"] {
        let config =
            Config::from_json(crate::model::json::read(&release.join(name)).unwrap()).unwrap();
        let Plan { bytes, kv_tokens, slots, decode, .. } =
            plan(&config, &Source::Dummy, 4).unwrap();
        assert!(kv_tokens >= 8_000_000 && slots == 256, "{kv_tokens} tokens in {slots} slots");
        // By hand from the tensor table: 40.0 GB on a card, of which a token reads 3.78 GB.
        assert_eq!(
            [bytes.weights, decode[0].bytes].map(|bytes| (bytes as f64 / 1e8).round()),
            [400.0, 38.0]
        );
        let share = (bytes.total() - bytes.activations) as f64 / (95u64 << 30) as f64;
        assert!((0.829..0.8301).contains(&share), "{share} of the card");
    }
}

#[test]
fn one_card_is_refused_with_the_figures() {
    let Some(release) = release() else { return };
    let message =
        plan(&Config::read(&release).unwrap(), &Source::Dummy, 1).err().unwrap().to_string();
    assert!(message.contains("the weights (145.") && message.contains("--tp-size"), "{message}");
}

#[test]
fn dummy_weights_give_finite_logits_on_every_rank_count() {
    for ranks in [1, 2] {
        let (config, devices) =
            (Config::read(&tiny()).unwrap(), On::Cpu.open(ranks, false).unwrap());
        let blueprints = Blueprint::draw(&config, &Source::Dummy, &rounded(), devices).unwrap();
        let mut ranks = Ranks::start(blueprints, &Source::Dummy, &|_| ()).unwrap();
        let tokens = ranks.generate(0, (0, &text(1, 80)), 4, Sampling::default());
        assert!(tokens.iter().all(|token| (-6.0..0.0).contains(&token.logprob)), "{tokens:?}");
    }
}
