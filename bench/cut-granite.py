#!/usr/bin/env python3
"""Cuts Granite down to about 14 MB, for bench/gpu-host.py on a host that cannot download it.

The cut is one real layer, fed with what the real model gives that layer on a fixed text:
- Its token t is the residual stream at position t, with the outliers of all earlier layers.
- Attention and the router are whole, so each position goes to the experts that it really goes to.
- It is the layer whose experts have the largest activation. Half of them are kept, and of each the
  128 neurons with the largest activations. gpu-host.py makes the other half from these.
- The experts' results and the logits are scaled, so that an error in either shows.

Needs torch and transformers, as pinned in tests/oracle/requirements.txt, and 6 GB of memory.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from gpu_host import granite, oracle

# One block of FP8 scales, and the least that FP8 prefill takes.
NEURONS = 128


def trace(model: Any, tokens: list[int]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Each layer's input, and its experts' input."""
    inputs: list[torch.Tensor] = []
    normed: list[torch.Tensor] = []
    for layer in model.model.layers:
        layer.input_layernorm.register_forward_hook(lambda _, given, __: inputs.append(given[0][0].float()))
        layer.post_attention_layernorm.register_forward_hook(lambda _, __, out: normed.append(out[0].float()))
    model.model(torch.tensor([tokens]))
    return inputs, normed


def activations(moe: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """By expert, position and neuron, and 0 where the expert is not chosen; and the router's weights."""
    best = (x @ moe.router.weight.float().T).topk(moe.router.top_k)
    weights = torch.zeros(len(x), moe.router.num_experts).scatter(1, best.indices, best.values.softmax(-1)).T
    gate, up = (x @ moe.experts.gate_up_proj.float().mT).chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up * (weights > 0)[..., None], weights


def rms(rows: torch.Tensor) -> torch.Tensor:
    return rows.square().mean(-1).sqrt()


def cut(model: Any, tokens: list[int], config: dict[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    layers, (inputs, normed) = model.model.layers, trace(model, tokens)
    peaks = [activations(layer.block_sparse_moe, x)[0].abs().max().item() for layer, x in zip(layers, normed, strict=True)]
    index = int(np.argmax(peaks))
    layer, residual = layers[index], inputs[index]
    moe = layer.block_sparse_moe
    inner, weights = activations(moe, normed[index])
    neuron_peaks = inner.abs().amax(1)
    kept = neuron_peaks.amax(1).topk(len(inner) // 2).indices.sort().values
    neurons = neuron_peaks[kept].topk(NEURONS).indices.sort().values
    gate_up = [moe.experts.gate_up_proj[e][torch.cat([n, n + inner.shape[-1]])] for e, n in zip(kept, neurons, strict=True)]
    down = [moe.experts.down_proj[e][:, n] for e, n in zip(kept, neurons, strict=True)]

    # A power of two changes no weight's digits, in any format.
    result = sum(weights[e, :, None] * inner[e][:, n] @ d.float().T for e, n, d in zip(kept, neurons, down, strict=True))
    gain = 2.0 ** (rms(residual).median() / (config["residual_multiplier"] * rms(result).median())).log2().round().item()
    head = model.lm_head.weight[-2 * len(tokens) : -len(tokens)]
    head = head.float() - head.float().mean(0)
    last = model.model.norm(residual + config["residual_multiplier"] * gain * result)
    spread = (last @ head.T).std(-1).median().item()
    print(f"layer {index}: its input peaks at {(residual.abs().amax(-1) / rms(residual).median()).max():.0f} times the usual RMS,")
    print(f"and its experts' activations at {peaks[index] / inner[inner != 0].abs().median():.0f} times their median")

    tensors = {f"model.layers.0.{name}": value for name, value in layer.state_dict().items() if "_moe." not in name}
    tensors |= {
        "model.embed_tokens.weight": residual,
        granite.ROUTER: moe.router.weight,
        granite.GATE_UP: torch.stack(gate_up),
        granite.DOWN: torch.stack(down) * gain,
        "model.norm.weight": model.model.norm.weight,
        "lm_head.weight": head,
    }
    sizes = {"num_hidden_layers": 1, "intermediate_size": NEURONS, "vocab_size": len(tokens), "tie_word_embeddings": False}
    factors = {"embedding_multiplier": 1.0, "logits_scaling": spread / oracle.NOMINAL_SPREAD}
    return tensors, {"config": config | sizes | factors, "layer": index, "experts": kept.tolist()}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=granite.MODEL, help="a folder or a name on the hub (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=granite.CUT_FOLDER, help="output folder (default: %(default)s)")
    args = parser.parse_args()
    source = str(granite.in_hub_cache(args.model) or args.model)
    tokens = transformers.AutoTokenizer.from_pretrained(source).encode(granite.TEXT)[: granite.TEXT_TOKENS]
    if len(tokens) < granite.TEXT_TOKENS:
        parser.error(f"{args.model} makes only {len(tokens)} tokens of the text")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).eval()
    config = json.loads(Path(transformers.utils.cached_file(source, "config.json")).read_text())
    tensors, description = cut(model, tokens, config)
    bits = {name: value.to(torch.bfloat16).contiguous().view(torch.uint16).numpy() for name, value in tensors.items()}
    path = granite.pack(bits, description, args.out)
    print(f"wrote {path}, {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
