"""Trained weights, with their outliers and their routing: a GPU's logprobs for Granite against the CPU's.

The whole model is used if the host has it. Otherwise it is the cut that bench/cut-granite.py makes.
"""

import json
import os
import shutil
import struct
from pathlib import Path
from typing import Any

import numpy as np

from . import oracle
from .job import Job, Skipped
from .server import serve

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CUT_FOLDER = oracle.TESTS.parent / "granite-cut"
CUT_FILE = "cut.npz"
FORMATS = {"bf16": [], "fp8": ["--quantization", "fp8"], "mxfp4": ["--quantization", "mxfp4"]}
# The reference has the same cast weights, so these bound only the rounding of activations and of the cache.
LIMITS = {"median": 0.02}
FP8_PREFILL_LIMITS = {"median": 0.15}
NEW_TOKENS = 24

ROUTER, GATE_UP, DOWN = (
    f"model.layers.0.block_sparse_moe.{name}.weight" for name in ["router.layer", "input_linear", "output_linear"]
)

TEXT_TOKENS = 384
TEXT = """\
A weir is a low wall built across a river. It raises the water behind it and lets the rest spill over its crest, so the
level upstream changes little even when the flow doubles. Millers built them to feed their wheels, and engineers still
use them to measure a stream: the depth over a sharp crest gives the discharge directly.

For a rectangular weir of width b and head h, the flow is Q = 1.84 * b * h^1.5 cubic metres a second. With b = 2.5 and
h = 0.36, that is about 0.99. The following function checks its input and returns the same figure.

```python
def discharge(width: float, head: float) -> float:
    if width <= 0 or head < 0:
        raise ValueError(f"impossible weir: {width=}, {head=}")
    return 1.84 * width * head**1.5
```

The gauge reports every 15 minutes, as JSON:

{"station": "Mill Lane", "time": "2024-03-09T06:45:00Z", "head_m": 0.362, "flags": ["rising", "ice_free"]}

Question: Why do fish need a ladder beside it?
Answer: Because few of them can jump more than a metre, and they must swim upstream to spawn.

Ein Wehr staut den Fluss, damit die Mühle auch im Sommer genug Wasser hat. Un déversoir règle le niveau de la rivière.
堰は川の水位を一定に保つために造られます。 In a flood, the keeper opens the sluices first and writes the time in the log.
"""


def in_hub_cache(model: str = MODEL) -> Path | None:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
    snapshots = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub"), f"models--{model.replace('/', '--')}/snapshots")
    needed = ["config.json", "model.safetensors", "tokenizer.json"]
    return next((folder for folder in sorted(snapshots.glob("*")) if all((folder / n).exists() for n in needed)), None)


def pack(tensors: dict[str, np.ndarray], description: dict[str, Any], folder: Path) -> Path:
    """Stores the bits of bf16 tensors. Exponents compress well once they are apart from the digits."""
    folder.mkdir(parents=True, exist_ok=True)
    planes: dict[str, Any] = {name: np.stack([bits >> 8, bits]).astype(np.uint8) for name, bits in tensors.items()}
    np.savez_compressed(folder / CUT_FILE, description=json.dumps(description), **planes)
    return folder / CUT_FILE


def unpack(cut: Path, checkpoint: Path) -> None:
    with np.load(cut / CUT_FILE) as stored:
        planes = dict(stored)
    description = json.loads(str(planes.pop("description")))
    tensors = {name: high.astype("<u2") << 8 | low for name, (high, low) in planes.items()}
    # Each missing expert is a kept one with its results rotated, so that no two can be confused.
    kept = description["experts"]
    missing = [expert for expert in range(len(tensors[ROUTER])) if expert not in kept]
    order = np.argsort(kept + missing)
    tensors[GATE_UP] = np.concatenate([tensors[GATE_UP]] * 2)[order]
    tensors[DOWN] = np.concatenate([tensors[DOWN], np.roll(tensors[DOWN], 1, axis=1)])[order]

    header, end = {}, 0
    for name, bits in tensors.items():
        header[name] = {"dtype": "BF16", "shape": bits.shape, "data_offsets": [end, end := end + bits.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    checkpoint.mkdir(parents=True)
    values = b"".join(bits.tobytes() for bits in tensors.values())
    (checkpoint / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + values)
    (checkpoint / "config.json").write_text(json.dumps(description["config"]))
    # A server needs a tokenizer, though it is sent only ids.
    shutil.copy(oracle.TESTS / "data/tiny-v4/tokenizer.json", checkpoint)


def prepare(weir: list[str], source: Path | None, format_: str, sizes: oracle.Sizes, folder: Path, job: Job) -> oracle.Reference:
    """What the CPU makes of the text in float32, with the weights cast to `format_`."""
    source = source or in_hub_cache() or CUT_FOLDER
    is_cut = (source / CUT_FILE).exists()
    if is_cut:
        unpack(source, folder)
    elif source == CUT_FOLDER:
        raise Skipped(f"it needs {MODEL} in the Hugging Face cache, or what bench/cut-granite.py makes of it")
    checkpoint = folder if is_cut else source
    with serve([*weir, *FORMATS[format_], "--dtype", "float32"], checkpoint, "cpu", job) as server:
        tokens = list(range(TEXT_TOKENS)) if is_cut else server.tokenize(TEXT)[:TEXT_TOKENS]
        name = f"Weir's CPU backend, on {'one layer' if is_cut else 'all'} of Granite"
        return oracle.record(server, checkpoint, name, tokens[: sizes.prompt_length], sizes.new_tokens or NEW_TOKENS)
