#!/usr/bin/env python3
"""Write reference outputs for the last tokens of a long context, whose earlier state is made up.

The made-up state is stored beside the outputs, so that an engine can start from the same. All layers share it.
"""
import argparse
import collections
import json
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as lib

from runner import Oracle
from weights import Config, Tensors

# One whole ratio-4 group, so the last token also ends an entry of each kind.
TOKENS = [11, 222, 33, 444]
# A prime: entry i is row i % ENTRY_ROWS, which no mistake in paging maps to itself.
ENTRY_ROWS = 1021


def make_state(c: Config, start: int) -> Tensors:
    """Cache rows are eighths below 2 in int8, which bf16 and FP8 hold exactly. A tail's row is its values, then its gates."""
    def eighths(rows: int, width: int) -> Tensor:
        return torch.randint(-15, 16, (rows, width), dtype=torch.int8)

    head, index = c["head_dim"], c["index_head_dim"]
    return {
        "window": eighths(c["sliding_window"] - 1, head), "entries": eighths(ENTRY_ROWS, head),
        "index_keys": eighths(start // 4, index), "tail.128": torch.randn(start % 128, 2 * head),
        "tail.4": torch.randn(4, 2 * head), "tail.index": torch.randn(4, 2 * index),
    }


def tail(rows: Tensor, ratio: int) -> Tensor:
    """As transformers keeps it. With overlap, `rows` are the halves that count towards the next entry."""
    if ratio == 4:
        values, gates = rows.chunk(2, -1)
        rows = torch.cat([values, torch.zeros_like(values), gates, torch.zeros_like(gates)], -1)
    return torch.nn.functional.pad(rows, (0, 0, 0, (8 if ratio == 4 else ratio) - len(rows)))[None]


def make_cache(oracle: Oracle, state: Tensors, start: int) -> transformers.DynamicCache:
    cache = transformers.DynamicCache(config=oracle.main.config)
    for layer, ratio in zip(cache.layers, oracle.c["compress_ratios"], strict=False):
        window = state["window"][None, None] / 8
        layer.update(window, window)
        layer.cumulative_length = start
        if ratio:
            layer.compressed_states["compressor"] = state["entries"][torch.arange(start // ratio) % ENTRY_ROWS][None] / 8
            layer.compression_tails["compressor"] = tail(state[f"tail.{ratio}"], ratio)
        if ratio == 4:
            layer.compressed_states["indexer"] = state["index_keys"][None] / 8
            layer.compression_tails["indexer"] = tail(state["tail.index"], ratio)
    return cache


def attend_to_visible(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, real: Any = lib.eager_attention_forward,
                      **kwargs: object) -> Any:
    """Drops the keys that the one query cannot see, which would otherwise be copied for every head."""
    seen = mask[0, 0, 0] == 0
    return real(module, q, k[:, :, seen], v[:, :, seen], mask[..., seen], **kwargs)


@torch.no_grad()
def decode(oracle: Oracle, state: Tensors, start: int) -> Tensors:
    oracle.record, oracle.force, oracle.streams, oracle.probed = collections.defaultdict(list), {}, {}, []
    cache = make_cache(oracle, state, start)
    for position, token in enumerate(TOKENS, start):
        oracle.start = position
        oracle.record["logits"].append(oracle.main(input_ids=torch.tensor([[token]]), cache=cache, use_cache=True).logits[0])
    return {"tokens": torch.tensor(TOKENS, dtype=torch.int32), **{k: torch.cat(v) for k, v in oracle.record.items()}}


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    p.add_argument("checkpoint", type=Path)
    p.add_argument("contexts", type=int, nargs="+", help="multiples of 128; each gives CHECKPOINT/deep-N.{json,safetensors}")
    args = p.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = json.loads((args.checkpoint / "config.json").read_text())
    with mock.patch.object(lib, "eager_attention_forward", attend_to_visible), \
            Oracle(args.checkpoint, config, drafter=False) as oracle:
        for context in args.contexts:
            torch.manual_seed(context)
            start = context - len(TOKENS)
            state = make_state(config, start)
            out = {**state, **decode(oracle, state, start)}
            save_file({k: v.contiguous() for k, v in out.items() if v.numel()}, args.checkpoint / f"deep-{context}.safetensors")
            (args.checkpoint / f"deep-{context}.json").write_text(json.dumps({"prompt": TOKENS}))


if __name__ == "__main__":
    main()
