"""Weir's whole steps, and its speed beside PyTorch's on the same card."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from .job import Job, Outcome, Skipped
from .oracle import TESTS

SLICE_TOKENS = 2048


def results_of(command: list[str], job: Job) -> Any:
    if code := job.run([*command, "--json", str(job.results)]):
        raise RuntimeError(f"exit code {code}: {job.last_line()}")
    return job.read_results()


def torch_times(job: Job, *arguments: object) -> dict[str, float]:
    return dict(results_of([sys.executable, "-B", str(Path(__file__).with_name("torch_times.py")), *map(str, arguments)], job))


def require(*packages: str) -> None:
    if missing := [package for package in packages if not importlib.util.find_spec(package)]:
        raise Skipped(f"it needs the Python package {missing[0]}")


def config_folder(preset: str, job: Job) -> Path:
    """A folder that holds only the config of one of the oracle's presets."""
    require("ml_dtypes")
    folder = job.log.with_suffix("")
    folder.mkdir()
    make = "import json, sys, make_checkpoint as m; json.dump(m.make_config(sys.argv[1], []), open(sys.argv[2], 'w'))"
    script = f"import sys; sys.path.insert(0, {str(TESTS / 'oracle')!r}); {make}"
    if job.run([sys.executable, "-B", "-c", script, preset, str(folder / "config.json")]):
        raise RuntimeError(job.last_line())
    return folder


def flash_steps(weir: str, job: Job) -> Outcome:
    sizes = ["--tp", "4", "--context-length", "524288", "--contexts", "4096,524288"]
    results = results_of([weir, "bench", "step", "--backend", "cuda", "--model-path", str(config_folder("flash", job)), *sizes], job)
    return Outcome(True, ", ".join(f"{step['name']}: {step['milliseconds']:.2f} ms" for step in results["steps"]), results)


def beside_cublas(weir: str, rows: str, job: Job) -> Outcome:
    require("torch")
    theirs, ours = torch_times(job, "products", rows), dict[str, float]()
    for op in sorted({name.split("/")[0] for name in theirs}):
        sizes = ",".join(sorted({name.split("=")[1] for name in theirs if name.startswith(op)}, key=int))
        cases = results_of([weir, "bench", "kernels", "--backend", "cuda", "--filter", f"{op}/", "--rows", sizes], job)["cases"]
        ours |= {case["name"]: case["microseconds"] for case in cases}
    return compared(ours, theirs, "cuBLAS in bf16")


def beside_transformers(weir: str, job: Job) -> Outcome:
    require("torch", "transformers")
    folder, tokens = config_folder("slice", job), str(SLICE_TOKENS)
    theirs = torch_times(job, "model", folder, tokens)
    sizes = ["--decode", "1", "--prefill", tokens, "--contexts", tokens, "--context-length", "4096"]
    steps = results_of([weir, "bench", "step", "--backend", "cuda", "--model-path", str(folder), *sizes], job)["steps"]
    return compared({step["name"]: 1e3 * step["milliseconds"] for step in steps}, theirs, "transformers in bf16")


def compared(ours: dict[str, float], theirs: dict[str, float], peer: str) -> Outcome:
    data = {name: {"weir_microseconds": ours[name], "peer_microseconds": time} for name, time in theirs.items()}
    ratios = ", ".join(f"{name} {time / ours[name]:.2f}" for name, time in theirs.items())
    return Outcome(True, f"speed over that of {peer}: {ratios}", data)
