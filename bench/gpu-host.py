#!/usr/bin/env python3
"""Checks and measures a built `weir` on this machine's GPU, within a time budget and without a network.

Runs the self-test, the oracle, Granite, tuning, compute-sanitizer, and the benchmarks beside PyTorch. A stage
that fails or overruns does not stop the later ones. Writes summary.md, results.json and log.txt into the output
folder after every stage, and exits with 1 unless every stage passed or was skipped. Needs Python
3.11 with numpy; docs/internals/testing.md says how to build the binary.
"""

import argparse
import os
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpu_host import first_start, granite, oracle, peers
from gpu_host.job import Job, Outcome, Overran, Skipped, kill_all
from gpu_host.report import Report

# Makes a reference, given a folder of its own.
Prepare = Callable[[Path, Job], oracle.Reference]


@dataclass
class Stage:
    name: str
    weight: float  # Its share of the time, relative to the other stages.
    run: Callable[[Job], Outcome]


def run_with_json(command: list[str], job: Job) -> Outcome:
    code = job.run([*command, "--json", str(job.results)])
    if code != 0:
        return Outcome(False, f"exit code {code}: {job.last_line()}")
    if not job.results.exists():
        return Outcome(False, "it exited with 0 but wrote no results")
    return Outcome(True, job.last_line())


def sanitize(tool: str, selftest: list[str], job: Job) -> Outcome:
    folders = [os.environ.get("PATH", ""), os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"]
    sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if not sanitizer:
        raise Skipped("compute-sanitizer is not installed")
    code = job.run([sanitizer, "--tool", tool, "--error-exitcode", "1", *selftest])
    return Outcome(code == 0, job.last_line())


def plan(args: argparse.Namespace, reference: Callable[[str, Prepare], Future[oracle.Reference]]) -> list[Stage]:
    """The stages in order: those that need nothing prepared first, and benchmarks once the host is quiet."""
    stages: list[Stage] = []

    def add(name: str, weight: float, run: Callable[[Job], Outcome]) -> None:
        if wanted(name):
            stages.append(Stage(name, weight, run))

    def wanted(name: str) -> bool:
        return any(text in name for text in args.only)

    def command(subcommand: str, backend: str) -> list[str]:
        return [args.weir, *subcommand.split(), "--backend", backend, *(["--filter", args.filter] if args.filter else [])]

    def add_comparison(name: str, weight: float, check: Callable[..., Outcome], source: str, prepare: Prepare) -> None:
        if wanted(name):
            add(name, weight, partial(check, reference(source, prepare)))

    def of_preset(name: str) -> tuple[str, Prepare]:
        return name, partial(oracle.prepare, untuned, name, sizes)

    serve, sizes = [args.weir, "serve", *args.serve_flags], oracle.Sizes(args.prompt_tokens, args.new_tokens)
    untuned = [*serve, "--disable-autotune"]
    for backend in args.backends:
        add(f"selftest-{backend}", 3, partial(run_with_json, command("selftest", backend)))
    for preset in oracle.PRESETS:
        for backend in args.backends:
            name, rounded = f"oracle-{preset.name}-{backend}", partial(oracle.check, untuned, backend, oracle.ROUNDED_LIMITS)
            add_comparison(name, preset.weight, rounded, *of_preset(preset.name))
            if backend != "cuda" and preset.exact:
                exact = partial(oracle.check, [*untuned, "--dtype", "float32"], backend, oracle.EXACT_LIMITS)
                add_comparison(f"{name}-float32", preset.weight, exact, *of_preset(preset.name))
    for format_, flags in granite.FORMATS.items():
        name, prepare = f"granite-{format_}", partial(granite.prepare, untuned, args.granite, format_, sizes)
        for backend in args.backends:
            add_comparison(f"{name}-{backend}", 1, partial(oracle.check, untuned + flags, backend, granite.LIMITS), name, prepare)
        if "cuda" in args.backends and flags:
            in_fp8 = partial(oracle.check_fp8_prefill, untuned + flags, granite.FP8_PREFILL_LIMITS)
            add_comparison(f"{name}-cuda-fp8-prefill", 1, in_fp8, name, prepare)
    for backend in args.backends:
        rows = ["--rows", args.rows] if args.rows else []
        add(f"bench-{backend}", 3, partial(run_with_json, command("bench kernels", backend) + rows))
    if "cuda" in args.backends:
        steps = partial(peers.steps, args.weir, args.preset or "flash")
        add("steps-cuda", 4, partial(steps, args.step_flags))
        gemms = (args.rows or "1,32,256,8192", args.filter or "")
        add("beside-cublas", 2, partial(peers.beside_cublas, args.weir, args.torch_device, *gemms))
        model = (args.preset or "slice", args.prompt_tokens or peers.PROMPT_TOKENS)
        add("beside-transformers", 2, partial(peers.beside_transformers, args.weir, args.torch_device, *model))
        add_comparison("first-start-cuda", 5, partial(first_start.check, serve), *of_preset(args.preset or "slice"))
        add("tuned-steps-cuda", 5, partial(steps, [*args.step_flags, "--tune"]))
        for tool in ["memcheck", "racecheck"]:
            add(f"sanitizer-{tool}", 2, partial(sanitize, tool, command("selftest", "cuda")))
    return stages


def run_stages(stages: list[Stage], deadline: float, scratch: Path, report: Report) -> None:
    for index, stage in enumerate(stages):
        # A stage may take about twice its share, since most end early, but never all that is left.
        later = sum(other.weight for other in stages[index + 1 :])
        started = time.monotonic()
        limit = (deadline - started) * 2 * stage.weight / (2 * stage.weight + later)
        job = Job(scratch / f"{stage.name}.log", started + limit)
        data = None
        try:
            passed, note, data = stage.run(job)
            status = "passed" if passed else "failed"
        except Skipped as reason:
            status, note = "skipped", str(reason)
        except (Overran, TimeoutError):
            status, note = "overran", f"stopped after {limit:.0f} s; last output: {job.last_line()}"
        except Exception as error:  # noqa: BLE001 - whatever went wrong, the later stages still run
            status, note = "failed", f"{type(error).__name__}: {error}"
        report.add(stage.name, status, time.monotonic() - started, note, data or job.read_results())


def parse_arguments() -> argparse.Namespace:
    def words(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weir", help="the binary")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="output folder (default: %(default)s)")
    parser.add_argument("--backends", type=words, default="cuda,wgpu", help="comma list (default: %(default)s)")
    parser.add_argument("--budget", type=float, default=570, metavar="SECONDS", help="in all (default: %(default)s)")
    parser.add_argument("--only", type=words, default="", help="run the stages whose names contain one of this comma list")
    parser.add_argument("--filter", metavar="TEXT", help="passed to `weir selftest` and `weir bench kernels`")
    parser.add_argument("--rows", metavar="N,N", help="passed to `weir bench kernels`")
    parser.add_argument("--granite", type=Path, metavar="DIR", help="the model or its cut (default: the hub's cache, else granite-cut/)")
    small = parser.add_argument_group("smaller sizes, for a trial run without a GPU")
    small.add_argument("--prompt-tokens", type=int, metavar="N", help="of every prompt but the oracle's `tiny`")
    small.add_argument("--new-tokens", type=int, metavar="N", help="generated after those prompts")
    small.add_argument("--preset", choices=[p.name for p in oracle.PRESETS], help="the model that is timed and tuned (default: Flash or slice)")
    small.add_argument("--serve-flags", type=shlex.split, default="", metavar="'FLAGS'", help="passed to `weir serve`")
    small.add_argument("--step-flags", type=shlex.split, default=peers.FLASH_STEPS, metavar="'FLAGS'", help="of `weir bench step` (default: %(default)s)")
    small.add_argument("--torch-device", choices=["cuda", "cpu"], default="cuda", help="where PyTorch runs (default: %(default)s)")
    args = parser.parse_args()
    if args.granite and not any((args.granite / name).exists() for name in ["config.json", granite.CUT_FILE]):
        parser.error(f"--granite: {args.granite} has neither a config.json nor a {granite.CUT_FILE}")
    if not shutil.which(args.weir) and not shutil.which(f"./{args.weir}"):
        parser.error(f"{args.weir} is not an executable file")
    if os.path.isfile(args.weir):
        args.weir = os.path.abspath(args.weir)
    if not set(args.backends) <= {"cuda", "wgpu", "cpu"}:
        parser.error("--backends takes cuda, wgpu and cpu")
    return args


def main() -> int:
    args = parse_arguments()
    deadline = time.monotonic() + args.budget
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # References need only the CPU, so they are made in the background while the first stages run.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as background:
        scratch = Path(folder)
        references: dict[str, Future[oracle.Reference]] = {}

        def reference(name: str, prepare: Prepare) -> Future[oracle.Reference]:
            if name not in references:
                references[name] = background.submit(prepare, scratch / name, Job(scratch / f"reference-{name}.log", deadline))
            return references[name]

        try:
            report = Report(args.out, scratch, args.weir)
            stages = plan(args, reference)
            if not stages:
                sys.exit(f"no stage's name contains {' or '.join(args.only)}")
            run_stages(stages, deadline, scratch, report)
        finally:
            kill_all()
    print(f"results are in {args.out}")
    return 0 if report.all_well() else 1


if __name__ == "__main__":
    sys.exit(main())
