"""Weir's whole steps, and its speed beside PyTorch's on the same GPU."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from .first_start import untuned_cache
from .job import Job, Outcome, Skipped
from .oracle import TESTS

PROMPT_TOKENS = 2048
# One rank of four: each size of step at a short, a typical and the longest context, with and without drafts.
FLASH_STEPS = "--tp 4 --context-length 524288 --decode 1,32,56,256 --mixed 56+3000 --contexts 4096,145408,524288"


def results_of(command: list[str], job: Job) -> Any:
    if code := job.run([*command, "--json", str(job.results)]):
        raise RuntimeError(f"exit code {code}: {job.last_line()}")
    return job.read_results()


def torch_times(device: str, job: Job, *arguments: object) -> dict[str, float]:
    if device == "cuda" and job.run([sys.executable, "-c", "import sys, torch; sys.exit(not torch.version.cuda)"]):
        raise Skipped("it needs a PyTorch that is built for CUDA")
    script = str(Path(__file__).with_name("torch_times.py"))
    return dict(results_of([sys.executable, "-B", script, device, *map(str, arguments)], job))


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


def steps(weir: str, preset: str, flags: list[str], job: Job) -> Outcome:
    """With the kernels' defaults, unless `flags` tune them."""
    command = [*untuned_cache(job.log.with_name("steps-cache")), weir, "bench", "step", "--backend", "cuda"]
    results = results_of([*command, "--model-path", str(config_folder(preset, job)), *flags], job)
    return Outcome(True, ", ".join(f"{step['name']}: {step['milliseconds']:.2f} ms" for step in results["steps"]), results)


def beside_cublas(weir: str, device: str, rows: str, wanted: str, job: Job) -> Outcome:
    require("torch")
    theirs, ours = torch_times(device, job, "gemms", rows, wanted), dict[str, float]()
    if not theirs:
        raise Skipped(f"no GEMM's name contains {wanted}")
    for op in sorted({name.split("/")[0] for name in theirs}):
        sizes = ",".join(sorted({name.split("=")[1] for name in theirs if name.startswith(op)}, key=int))
        selection = ["--filter", wanted or f"{op}/", "--rows", sizes]
        for case in results_of([weir, "bench", "kernels", "--backend", "cuda", *selection], job)["cases"]:
            if "error" in case and case["name"] in theirs:
                raise RuntimeError(f"{case['name']}: {case['error']}")
            ours[case["name"]] = case.get("microseconds", 0)
    return compared(ours, theirs, "cuBLAS in bf16" if device == "cuda" else "PyTorch on the CPU")


def beside_transformers(weir: str, device: str, preset: str, tokens: int, job: Job) -> Outcome:
    require("torch", "transformers")
    folder = config_folder(preset, job)
    theirs = torch_times(device, job, "model", folder, tokens)
    # transformers has no drafter.
    sizes = f"--decode 1 --prefill {tokens} --contexts {tokens} --context-length {2 * tokens} --speculative-algorithm none"
    sizes += f" --max-running-requests 1 --chunked-prefill-size {tokens}"
    results = results_of([weir, "bench", "step", "--backend", "cuda", "--model-path", str(folder), *sizes.split()], job)
    ours = {step["name"]: 1e3 * step["milliseconds"] for step in results["steps"]}
    return compared(ours, theirs, f"transformers in bf16 on {device}")


def compared(ours: dict[str, float], theirs: dict[str, float], peer: str) -> Outcome:
    data = {name: {"weir_microseconds": ours[name], "peer_microseconds": time} for name, time in theirs.items()}
    ratios = ", ".join(f"{name} {time / ours[name]:.2f}" for name, time in theirs.items())
    return Outcome(True, f"speed over that of {peer}: {ratios}", data)
