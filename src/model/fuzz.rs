//! Fuzz targets for a checkpoint's own files. `runner::fuzz` goes on from them to a model.

use std::path::{Component, Path};

use serde_json::json;

use super::checkpoint::{Checkpoint, shard_names};
use crate::fuzz::Target;
use crate::json;

/// Each tensor of an accepted file has just the bytes that its shape and type call for.
pub const SAFETENSORS: Target = Target {
    name: "safetensors",
    run: |bytes| {
        let Ok(checkpoint) = Checkpoint::in_memory(bytes.to_vec()) else { return };
        for tensor in checkpoint.tensors() {
            let values: usize = tensor.shape.iter().product();
            assert_eq!(values * tensor.dtype.bitsize(), tensor.bytes.len() * 8);
        }
        checkpoint.sample_into(&mut [blake3::Hasher::new()]);
    },
    samples: || {
        let header = json!({
            "__metadata__": { "format": "pt" },
            "a": { "dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12] },
            "b": { "dtype": "F8_E4M3", "shape": [4], "data_offsets": [12, 16] },
        });
        vec![zeroed_file(header.to_string().as_bytes(), 16)]
    },
};

/// An accepted index names only files inside the checkpoint's folder.
pub const SHARD_INDEX: Target = Target {
    name: "shard-index",
    run: |bytes| {
        for name in json::parse(bytes).and_then(shard_names).unwrap_or_default() {
            assert!(Path::new(&name).components().all(|part| matches!(part, Component::Normal(_))));
        }
    },
    samples: || {
        let shards = json!({ "a": "model-1.safetensors", "b": "more/model-2.safetensors" });
        vec![json!({ "metadata": { "total_size": 16 }, "weight_map": shards }).to_string().into()]
    },
};

/// A safetensors file with this header, and zeros for its tensors.
pub fn zeroed_file(header: &[u8], data_bytes: usize) -> Vec<u8> {
    let mut file = vec![0; 8 + header.len() + data_bytes];
    file[..8].copy_from_slice(&(header.len() as u64).to_le_bytes());
    file[8..][..header.len()].copy_from_slice(header);
    file
}

#[test]
fn a_damaged_safetensors_file_is_refused_or_consistent() {
    SAFETENSORS.check_mutations(1000);
}

#[test]
fn a_damaged_index_names_no_file_outside_its_folder() {
    SHARD_INDEX.check_mutations(1000);
}
