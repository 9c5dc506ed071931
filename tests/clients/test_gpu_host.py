"""bench/gpu-host.py: its verdicts on the real binary, and on a stand-in with known faults."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import provided
from gpu_host import granite

BENCH = Path(__file__).resolve().parents[2] / "bench"

# Its self-test fails on cuda and hangs on wgpu. Its server answers from the goldens, with noise in one phase.
STAND_IN = """
import http.server, json, sys, time
import numpy as np
from gpu_host import oracle

def flag(name):
    return sys.argv[sys.argv.index(name) + 1]

def entries(indices, phase):
    rows = [golden.logprobs[i - 1] + np.random.default_rng(i).normal(0, NOISE.get(phase, 0), 384) for i in indices]
    tops = [[[row[t], int(t), None] for t in np.argsort(-row)[:32]] for row in rows]
    given = [[row[golden.tokens[i]], golden.tokens[i], None] for i, row in zip(indices, rows)]
    return given if phase == "prefill" else [top[0] for top in tops], tops

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        known, count, meta = len(request["input_ids"]), request["sampling_params"]["max_new_tokens"], {}
        if "logprob_start_len" in request:
            own, tops = entries(range(1, known), "prefill")
            meta = {"input_token_logprobs": [[None, 0, None], *own], "input_top_logprobs": [None, *tops]}
        else:
            meta["output_token_logprobs"], meta["output_top_logprobs"] = entries(range(known, known + count), "decode")
        self.do_GET()
        self.wfile.write(json.dumps({"meta_info": meta}).encode())

if "--json" in sys.argv:
    with open(flag("--json"), "w") as results:
        json.dump({"backend": flag("--backend")}, results)
if sys.argv[1] == "selftest":
    sys.exit("wrong sum") if flag("--backend") == "cuda" else time.sleep(600)
if sys.argv[1] == "serve":
    golden = oracle.prepare([], "tiny", None, None, None)
    http.server.HTTPServer(("127.0.0.1", int(flag("--port"))), Handler).serve_forever()
"""


def stand_in(folder, noise):
    path = folder / "weir"
    path.write_text(f"#!{sys.executable}\nimport sys\nsys.path.append({str(BENCH)!r})\nNOISE = {noise}\n{STAND_IN}")
    path.chmod(0o755)
    return path


def run_script(binary, out, *options, python=sys.executable):
    code = subprocess.run([python, BENCH / "gpu-host.py", binary, "--out", out, *options], check=False).returncode
    return code, {stage["name"]: stage for stage in json.loads((out / "results.json").read_text())["stages"]}


def test_the_real_binary_passes_its_stages(tmp_path):
    options = ["--backends", "wgpu", "--only", "selftest,tiny-wgpu-float32", "--filter", "embed"]
    code, stages = run_script(os.environ["WEIR_BIN"], tmp_path, *options)
    assert (code, [stage["status"] for stage in stages.values()]) == (0, ["passed", "passed"])


def test_failed_and_overrunning_stages_do_not_stop_later_ones(tmp_path):
    code, stages = run_script(stand_in(tmp_path, {}), tmp_path, "--only", "selftest,bench", "--budget", "16")
    assert code == 1
    assert [stage["status"] for stage in stages.values()] == ["failed", "overran", "passed", "passed"]
    assert [stage["data"]["backend"] for stage in stages.values()] == ["cuda", "wgpu"] * 2
    assert "wrong sum" in (tmp_path / "summary.md").read_text()
    assert "wrong sum" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize(
    ("noise", "rounded", "exact"),
    [
        ({}, "passed", "passed"),
        ({"prefill": 0.05, "decode": 0.05}, "passed", "failed"),
        ({"prefill": 0.3}, "failed", "failed"),
        ({"decode": 0.3}, "failed", "failed"),
    ],
)
def test_the_oracle_judges_each_phase_at_each_precision(tmp_path, noise, rounded, exact):
    code, stages = run_script(stand_in(tmp_path, noise), tmp_path, "--backends", "wgpu", "--only", "oracle-tiny")
    assert [stages[f"oracle-tiny-wgpu{suffix}"]["status"] for suffix in ["", "-float32"]] == [rounded, exact]
    assert all(stage["data"]["prefill"]["positions"] == 648 for stage in stages.values())
    assert code == (0 if exact == "passed" else 1)


@pytest.fixture(scope="module")
def granite_cut(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    subprocess.run([provided("WEIR_ORACLE_PYTHON"), "-B", BENCH / "cut-granite.py", "--out", folder], check=True)
    return folder


# Small enough for every stage to run under ptxsim and lavapipe.
SMALL_SIZES = shlex.split("""
    --budget 14400 --filter 'project/flash router' --rows 1 --prompt-tokens 40 --new-tokens 4 --preset tiny --torch-device cpu
    --serve-flags '--max-running-requests 1 --chunked-prefill-size 64 --max-total-tokens 1024'
    --step-flags '--tp 2 --max-running-requests 2 --chunked-prefill-size 16 --decode 1 --prefill 0 --mixed 1+8 --contexts 300'
""")


@pytest.mark.full_run
def test_every_stage_passes_at_small_sizes(binary, granite_cut, tmp_path, monkeypatch):
    # compute-sanitizer needs NVIDIA's driver. ptxsim makes such checks itself.
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\n[ "$1 $3 $4" = "--tool --error-exitcode 1" ] && shift 4 && exec "$@"\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    code, stages = run_script(binary, tmp_path, *SMALL_SIZES, "--granite", granite_cut, python=provided("WEIR_ORACLE_PYTHON"))
    assert {name: stage["note"] for name, stage in stages.items() if stage["status"] != "passed"} == {}
    assert (code, len(stages)) == (0, 27)
    assert not any(step["trials"] for step in stages["steps-cuda"]["data"]["steps"])
    assert any(step["drafts"] for step in stages["steps-cuda"]["data"]["steps"])
    assert stages["tuned-steps-cuda"]["data"]["steps"][0]["trials"]


@pytest.mark.full_run
def test_the_cut_of_granite_can_be_carried_and_shows_a_wrong_expert(binary, granite_cut, tmp_path):
    # With the checkout's 20 MB and the binary's 30, that is within 64 MiB.
    assert (granite_cut / granite.CUT_FILE).stat().st_size < 16e6
    # Off the CPU, each position gets seven of its eight experts.
    faulty = tmp_path / "weir"
    faulty.write_text(f"""#!/bin/sh
case "$*" in *"--backend wgpu"*) for word; do
    [ -f "$word/config.json" ] && sed -i 's/"num_experts_per_tok": 8/"num_experts_per_tok": 7/' "$word/config.json"
done;; esac
exec {shlex.quote(binary)} "$@"
""")
    faulty.chmod(0o755)
    code, stages = run_script(faulty, tmp_path, *SMALL_SIZES, "--granite", granite_cut, "--only", "granite-bf16-wgpu")
    assert code == 1 and stages["granite-bf16-wgpu"]["data"]["prefill"]["median"] > granite.LIMITS["median"]
