#!/usr/bin/env python3
"""Write how transformers reads config.json: each case as it was written, and as transformers saves it again.

Also find the edits of one key that change the logits of a small random model.
"""
import argparse
import copy
import json
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

Config = dict[str, Any]
Keys = tuple[str, ...]

V4 = json.loads((Path(__file__).resolve().parents[1] / "data/tiny-v4/config.json").read_text())
DSPARK = {"dspark_block_size": 5, "dspark_markov_rank": 256, "dspark_noise_token_id": 2,
          "dspark_target_layer_ids": [1, 2, 3], "compress_ratios": [0, 4, 128, 4, 0, 0, 0]}
SIZES = {"vocab_size": 333, "hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4,
         "num_key_value_heads": 2, "max_position_embeddings": 8192, "rms_norm_eps": 1e-6, "rope_theta": 1000.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
          "original_max_position_embeddings": 64}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0}
CASES: dict[str, Config] = {
    "v4": V4,
    "v4-dspark": V4 | DSPARK,
    "v4-rope-parameters": {key.replace("rope_scaling", "rope_parameters"): value for key, value in V4.items()},
    "llama": SIZES | {"model_type": "llama", "rope_scaling": LLAMA3},
    "mistral": SIZES | {"model_type": "mistral", "rope_scaling": {"type": "linear", "factor": 2.0}},
    "qwen2": SIZES | {"model_type": "qwen2", "sliding_window": 256},
    "qwen3": SIZES | {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 1, "rope_scaling": YARN | {
        "truncate": False, "beta_fast": 8.0, "mscale": 2.0, "mscale_all_dim": 0.5}},
    "qwen3_moe": SIZES | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2,
                          "moe_intermediate_size": 128, "rope_scaling": YARN},
    "granite": SIZES | GRANITE | {"model_type": "granite"},
    "granitemoe": SIZES | GRANITE | {"model_type": "granitemoe", "num_local_experts": 4, "num_experts_per_tok": 2},
}
# Keys that transformers reads but does not save unless they are given.
UNSAVED = {"is_causal": False, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 32, "sliding_window": 8,
           "attention_chunk_size": 8, "head_dim": 16, "rope_theta": 50.0, "rope_scaling": YARN | {"factor": 3.0},
           "per_layer_config": {"0": {"rms_norm_eps": 0.5}}, "num_local_experts": 8, "num_experts": 8,
           "intermediate_size": 256, "compress_rate_csa": 8, "compress_rate_hca": 8, "mlp_only_layers": [0],
           "attention_bias": True, "mlp_bias": True, "swiglu_limit": 0.1, "final_logit_softcapping": 0.1}
UNSAVED_IN_ROPE = {"attention_factor": 0.5, "truncate": False, "beta_slow": 8.0, "partial_rotary_factor": 0.5,
                   "rope_theta": 50.0, "rope_type": "linear"}
OTHER_WORD = {"silu": "gelu", "sqrtsoftplus": "sigmoid", "yarn": "linear", "llama3": "linear", "linear": "default"}


def load(config: Config) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        return transformers.AutoConfig.from_pretrained(folder)


def resave(config: Config) -> Config:
    with tempfile.TemporaryDirectory() as folder:
        load(config).save_pretrained(folder)
        return json.loads((Path(folder) / "config.json").read_text())


def model_of(config: Config) -> Any:
    """Each weight depends only on its name and shape."""
    model = transformers.AutoModelForCausalLM.from_config(load(config), dtype=torch.float32).eval()
    for name, weight in model.state_dict().items():
        torch.manual_seed(zlib.crc32(name.encode()))
        if weight.is_floating_point():
            weight.normal_(1.0 if "norm" in name else 0.0, 0.1)
    return model


def logits(config: Config) -> torch.Tensor:
    with torch.no_grad():
        return model_of(config)(torch.arange(5, 145)[None]).logits


def ropes(config: Config) -> Config:
    rotary = model_of(config).model.rotary_emb
    kinds = ["main_", "compress_"] if config["model_type"] == "deepseek_v4" else [""]
    return {"frequencies": [[float(f"{f:.8g}") for f in getattr(rotary, f"{kind}inv_freq").tolist()] for kind in kinds],
            "attention_factor": getattr(rotary, f"{kinds[-1]}attention_scaling")}


def edits(node: Config, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    for key, value in node.items():
        if isinstance(value, dict):
            yield from edits(value, (*path, key))
        elif isinstance(value, bool):
            yield (*path, key), not value
        elif isinstance(value, int | float):
            yield (*path, key), value * 2 or type(value)(1)
        elif isinstance(value, list) and value != value[::-1]:
            yield (*path, key), value[::-1]
        elif isinstance(value, str) and value in OTHER_WORD:
            yield (*path, key), OTHER_WORD[value]
    more: Config = UNSAVED if not path else UNSAVED_IN_ROPE if path[0].startswith("rope_") else {}
    yield from (((*path, key), value) for key, value in more.items())


def telling_edits(config: Config) -> Iterator[tuple[Keys, Any]]:
    usual = logits(config)
    assert torch.equal(usual, logits(config))
    for path, value in edits(config):
        edited = node = copy.deepcopy(config)
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = value
        try:
            changed = logits(edited)
        except Exception:  # noqa: BLE001, S112 (transformers does not run it, so there is nothing to compare)
            continue
        if not torch.equal(usual, changed):
            yield path, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    lines = []
    for name, written in CASES.items():
        files = {"written": written, "resaved": resave(written)}
        case: Config = {"name": name, **files, **ropes(written)}
        if not name.startswith("v4-"):
            case["edits"] = {form: list(telling_edits(config)) for form, config in files.items()}
        lines.append(" {" + ",\n  ".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in case.items()) + "}")
    args.out.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
