#!/usr/bin/env python3
"""Write the greedy continuation that transformers gives a Llama-family model in float32.

With --random, first make MODEL: a small model of that family with seeded weights.
"""
import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers

QUESTION = "Explain how a weir controls the level of a river."
NEW_TOKENS = 64
SIZES: dict[str, Any] = {"vocab_size": 333, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 3,
                         "num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 512}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 8.0, "low_freq_factor": 1.0,
               "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES: dict[str, tuple[str, torch.dtype, dict[str, Any]]] = {
    "llama3": ("llama", torch.bfloat16, {"rope_parameters": LLAMA3_ROPE, "head_dim": 32}),
    "mistral": ("mistral", torch.float16, {"sliding_window": 256, "head_dim": 48}),
    "qwen2": ("qwen2", torch.float32, {"tie_word_embeddings": True}),
}


def make_random(family: str, folder: str) -> None:
    model_type, dtype, changes = FAMILIES[family]
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **SIZES, **changes))
    for name, weight in model.named_parameters():
        weight.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.to(dtype).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument("out", type=Path)
    parser.add_argument("--random", choices=FAMILIES)
    args = parser.parse_args()
    if args.random:
        make_random(args.random, args.model)
        prompt = list(range(5, 300, 7))
    else:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
        messages = [{"role": "user", "content": QUESTION}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    greedy: list[int] = []
    logprobs: list[float] = []
    cache = None
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            result = model(torch.tensor([greedy[-1:] or prompt]), cache=cache, use_cache=True)
            cache, best = result.cache, result.logits[0, -1].log_softmax(-1).max(-1)
            greedy.append(int(best.indices))
            logprobs.append(round(float(best.values), 6))
    fields = {"transformers": transformers.__version__, "prompt": prompt, "greedy": greedy, "greedy_logprobs": logprobs}
    args.out.write_text("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in fields.items()) + "\n}\n")


if __name__ == "__main__":
    main()
