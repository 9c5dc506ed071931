"""Compares a server's logprobs with a float32 reference, in prefill and in decode.

The error at a position is the `e` of tests/oracle/README.md, taken over the tokens that the server
reports. The server makes its own top-k choices, so below float32 only the median is judged.
"""

import importlib.metadata
import importlib.util
import json
import random
import struct
import sys
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .job import Job, Outcome, Skipped
from .server import Scored, Server, serve

TESTS = Path(__file__).resolve().parents[2] / "tests"
EXACT_LIMITS = {"median": 1e-5, "max": 1e-4}
ROUNDED_LIMITS = {"median": 0.07}
# The standard deviation of the generated checkpoints' logits, for a reference that lacks most of them.
NOMINAL_SPREAD = 2.0


@dataclass
class Preset:
    name: str
    prompt_length: int
    new_tokens: int
    exact: bool  # Whether to check float32 too. A long prompt has ties that even float32 may break otherwise.
    weight: float


PRESETS = [Preset("tiny", 600, 48, True, 1), Preset("small", 600, 48, True, 1), Preset("slice", 2208, 24, False, 3)]


@dataclass
class Sizes:
    """In place of a stage's own, where it makes its reference itself."""

    prompt_length: int | None = None
    new_tokens: int | None = None


@dataclass
class Reference:
    checkpoint: Path
    source: str
    prompt_length: int
    tokens: list[int]  # The prompt and its greedy continuation.
    logprobs: np.ndarray  # Row t is for token t + 1; NaN where unknown.
    spreads: np.ndarray

    def error(self, index: int, got: Scored) -> float:
        """The error of a server's logprobs for the place of `tokens[index]`."""
        want = self.logprobs[index - 1, list(got.logprobs)]
        differences = (np.array(list(got.logprobs.values())) - want)[~np.isnan(want)]
        if not differences.size:
            raise ValueError(f"no likely token at position {index} is among the reference's")
        return float(np.sqrt(np.mean(differences**2)) / self.spreads[index - 1])


def prepare(weir: list[str], name: str, sizes: Sizes, folder: Path, job: Job) -> Reference:
    """The committed goldens for `tiny`; otherwise a new checkpoint in `folder`, and the best reference to be had."""
    preset = next(preset for preset in PRESETS if preset.name == name)
    if name == "tiny":
        return read_golden(TESTS / "data/tiny-v4", TESTS / "data/tiny-v4/golden/long", preset)
    preset = replace(preset, **{key: value for key, value in vars(sizes).items() if value})
    if not importlib.util.find_spec("ml_dtypes"):
        raise Skipped("making a checkpoint needs the Python package ml_dtypes")
    if job.run(oracle_command("make_checkpoint.py", folder, "--preset", name, "--seed", 1)):
        raise RuntimeError(f"make_checkpoint.py failed: {job.last_line()}")
    lengths = ["--length", preset.prompt_length, "--new", preset.new_tokens]
    if has_pinned_transformers() and not job.run(oracle_command("golden.py", folder, folder / "golden", "--no-mtp", *lengths)):
        return read_golden(folder, folder / "golden", preset)
    return ask_cpu_backend(weir, folder, preset, job)


def oracle_command(script: str, *arguments: object) -> list[str]:
    return [sys.executable, "-B", str(TESTS / "oracle" / script), *map(str, arguments)]


def has_pinned_transformers() -> bool:
    """golden.py hooks transformers' internals, so with another version it could be wrong without failing."""
    try:
        installed = f"transformers=={importlib.metadata.version('transformers')}"
    except importlib.metadata.PackageNotFoundError:
        return False
    return installed in (TESTS / "oracle/requirements.txt").read_text().split()


def read_golden(checkpoint: Path, stem: Path, preset: Preset) -> Reference:
    file = stem.with_suffix(".safetensors").read_bytes()
    logits = read_tensor(file, "logits").astype(float)
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    tokens = read_tensor(file, "tokens").tolist()
    return Reference(checkpoint, "transformers", preset.prompt_length, tokens, logprobs, logits.std(axis=1))


def read_tensor(file: bytes, name: str) -> np.ndarray:
    (header_bytes,) = struct.unpack_from("<Q", file)
    entry = json.loads(file[8 : 8 + header_bytes])[name]
    start, end = (8 + header_bytes + offset for offset in entry["data_offsets"])
    return np.frombuffer(file[start:end], {"F32": "<f4", "I32": "<i4", "I64": "<i8"}[entry["dtype"]]).reshape(entry["shape"])


def vocabulary_of(checkpoint: Path) -> int:
    return int(json.loads((checkpoint / "config.json").read_text())["vocab_size"])


def ask_cpu_backend(weir: list[str], checkpoint: Path, preset: Preset, job: Job) -> Reference:
    prompt = [0, *random.Random(0).choices(range(3, vocabulary_of(checkpoint)), k=preset.prompt_length - 1)]
    with serve([*weir, "--dtype", "float32"], checkpoint, "cpu", job) as server:
        return record(server, checkpoint, "Weir's CPU backend", prompt, preset.new_tokens)


def record(server: Server, checkpoint: Path, source: str, prompt: list[int], new_tokens: int) -> Reference:
    """A server's own logprobs, for a prompt and its greedy continuation, as a reference."""
    scored = server.score(prompt) + server.continue_greedily(prompt, new_tokens)
    logprobs = np.full((len(scored), vocabulary_of(checkpoint)), np.nan)
    for row, entry in zip(logprobs, scored, strict=True):
        row[list(entry.logprobs)] = list(entry.logprobs.values())
    tokens = [prompt[0], *(entry.token for entry in scored)]
    return Reference(checkpoint, source, len(prompt), tokens, logprobs, np.full(len(scored), NOMINAL_SPREAD))


def decode_errors(server: Server, reference: Reference) -> list[float]:
    """Follows the reference's continuation, starting again from its text wherever the server leaves it."""
    errors, tokens, known = [], reference.tokens, reference.prompt_length
    while known < len(tokens):
        for step, got in enumerate(server.continue_greedily(tokens[:known], len(tokens) - known)):
            if step > 0:  # A request's first token comes from prefill.
                errors.append(reference.error(known, got))
            known += 1
            if got.token != tokens[known - 1]:
                break
    return errors


def check(weir: list[str], backend: str, limits: dict[str, float], pending: Future[Reference], job: Job) -> Outcome:
    reference = pending.result(job.seconds_left())
    with serve(weir, reference.checkpoint, backend, job) as server:
        prefill = [reference.error(index, got) for index, got in enumerate(server.score(reference.tokens), 1)]
        phases = {"prefill": prefill, "decode": decode_errors(server, reference)}
    if not phases["decode"]:
        return Outcome(False, f"no greedy token matched; median error in prefill {np.median(prefill):.2g}")
    figures = {
        phase: {"positions": len(errors), "median": float(np.median(errors)), "max": max(errors)}
        for phase, errors in phases.items()
    }
    judged = [(f"{phase} {kind}", figures[phase][kind], limit) for phase in figures for kind, limit in limits.items()]
    note = ", ".join(f"{name} {value:.2g} {'<=' if value <= limit else '>'} {limit:g}" for name, value, limit in judged)
    passed = all(value <= limit for _, value, limit in judged)
    return Outcome(passed, f"{note}; against {reference.source}", {"reference": reference.source, **figures})


def check_fp8_prefill(weir: list[str], limits: dict[str, float], pending: Future[Reference], job: Job) -> Outcome:
    outcome = check([*weir, "--fp8-prefill", "always"], "cuda", limits, pending, job)
    log = job.log.read_text(errors="replace")
    # A server goes on without an instruction that fails its trial at start-up.
    if "FP8 GEMMs are not used" in log or "FP8 GEMMs" not in log:
        return Outcome(False, f"an FP8 instruction failed its trial, or none was used; {outcome.note}", outcome.data)
    return outcome
