"""Times PyTorch, for comparison. It runs in a process of its own, which gives the GPU back when it ends.

`DEVICE gemms ROWS,.. TEXT` are bf16 GEMMs at the shapes of those cases of `weir bench kernels` whose
names contain TEXT. `DEVICE model DIR TOKENS` is transformers on the config in DIR, with random bf16
weights. Either writes microseconds by name to the file after `--json`. DEVICE is cuda or cpu.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

MIN_SECONDS = 0.1
# Weights rotate through this much, so that they are not found in L2.
ROTATION_BYTES = 256 << 20
# Groups, and each one's columns and rows, at one rank's share of DeepSeek-V4-Flash over four.
PROJECTIONS = {
    "inputs": (1, 4096, 4160),
    "queries": (1, 1024, 16384),
    "groups": (2, 4096, 1024),
    "output": (1, 2048, 4096),
    "router": (1, 4096, 256),
    "head": (1, 4096, 32320),
}
EXPERTS, PER_TOKEN, HIDDEN, EXPERT_WIDTH = 256, 6, 4096, 512
MAX_DECODE_ROWS = 256


def on_gpu() -> bool:
    return bool(torch.get_default_device().type == "cuda")


def microseconds(work: Callable[[], object]) -> float:
    def burst(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            work()
        if on_gpu():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    burst(2)
    runs = 1
    while (seconds := burst(runs)) < MIN_SECONDS:
        runs *= 4
    return 1e6 * seconds / runs


def gemm_microseconds(groups: int, tokens: int, cols: int, rows: int) -> float:
    """From a graph, so that Python's own time is not counted."""
    random = partial(torch.randn, dtype=torch.bfloat16)
    x, out = random(groups, tokens, cols), random(groups, tokens, rows)
    weights = [random(groups, rows, cols) for _ in range(min(32, -(-ROTATION_BYTES // (2 * groups * rows * cols))))]

    def each() -> None:
        for matrix in weights:
            torch.bmm(x, matrix.mT, out=out) if groups > 1 else torch.mm(x[0], matrix[0].T, out=out[0])

    each()
    if not on_gpu():
        return microseconds(each) / len(weights)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        each()
    return microseconds(graph.replay) / len(weights)


def gemms(row_counts: list[int], wanted: str) -> dict[str, float]:
    times = {}
    for tokens, (name, (groups, cols, rows)) in itertools.product(row_counts, PROJECTIONS.items()):
        case = f"project/flash {name} rows={tokens}"
        if wanted in case and (name != "head" or tokens <= MAX_DECODE_ROWS):
            times[case] = gemm_microseconds(groups, tokens, cols, rows)
    for tokens in [tokens for tokens in row_counts if tokens > MAX_DECODE_ROWS and wanted in f"moe/flash rows={tokens}"]:
        # Only the GEMMs, of evenly loaded experts: no routing, gathering, activation or sum.
        shapes = [(HIDDEN, 2 * EXPERT_WIDTH), (EXPERT_WIDTH, HIDDEN)]
        experts = [(EXPERTS, tokens * PER_TOKEN // EXPERTS), (1, tokens)]
        times[f"moe/flash rows={tokens}"] = sum(gemm_microseconds(*who, *shape) for who in experts for shape in shapes)
    return times


@torch.inference_mode()
def model(folder: Path, tokens: int) -> dict[str, float]:
    import transformers  # The GEMMs do not need it.

    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in ("quantization_config", "torch_dtype")}
    network = transformers.AutoModelForCausalLM.from_config(transformers.DeepseekV4Config(**config), dtype=torch.bfloat16).eval()
    prompt = torch.randint(config["vocab_size"], (1, tokens))
    prefill = partial(network, prompt, use_cache=True, logits_to_keep=1)
    cache = prefill().past_key_values
    decode = partial(network, prompt[:, :1], past_key_values=cache, use_cache=True)
    return {f"prefill rows={tokens} context={tokens}": microseconds(prefill), f"decode rows=1 context={tokens}": microseconds(decode)}


if __name__ == "__main__":
    match sys.argv[1:]:
        case [device, "gemms", rows, wanted, "--json", out]:
            torch.set_default_device(device)
            times = gemms([int(count) for count in rows.split(",")], wanted)
        case [device, "model", folder, tokens, "--json", out]:
            torch.set_default_device(device)
            times = model(Path(folder), int(tokens))
        case _:
            sys.exit(__doc__)
    Path(out).write_text(json.dumps(times))
