"""`weir bench step`: which steps it runs, and what it says of them. No time is judged."""

import json
import subprocess

import pytest

from cluster import TINY_V4

SIZES = ("--tp", 2, "--context-length", 512, "--max-running-requests", 4, "--chunked-prefill-size", 16)


def bench_step(binary, *flags):
    command = [binary, "bench", "step", "--model-path", TINY_V4, *SIZES, *flags]
    return subprocess.run(list(map(str, command)), check=False, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.full_run)])
def test_each_step_that_fits_has_a_profile_of_all_its_ops(binary, tmp_path, backend):
    report = tmp_path / "steps.json"
    result = bench_step(binary, "--backend", backend, "--decode", "2,5", "--prefill", 0, "--contexts", 300, "--json", report)
    assert result.returncode == 0, result.stderr
    assert "decode rows=5 context=300: not run: it is more than --max-running-requests" in result.stdout
    (step,) = json.loads(report.read_text())["steps"]
    launches = {line["name"]: line["launches"] for line in step["profile"]}
    # Four layers, two of them indexed, and the head.
    assert (launches["hyper_mix"], launches["top_k"], launches["sample"]) == (9, 2, 1)
    assert not any(name.startswith(("all_", "share_")) for name in launches)
    assert step["name"] == "decode rows=2 context=300" and step["gb_s"] > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--decode", 0, "--prefill", 0), "leave no step to time"),
        (("--decode", 1, "--prefill", 0, "--contexts", 300, "--tune"), "the cpu backend has no variants to tune"),
    ],
)
def test_a_run_that_cannot_be_made_says_why(binary, flags, cause):
    result = bench_step(binary, "--backend", "cpu", *flags)
    assert result.returncode != 0 and cause in result.stderr
