"""Tuning at the first start on a kind of GPU, under ptxsim. Which variant wins is not judged."""

import json
import re
import shutil
from pathlib import Path

import pytest

from cluster import TINY_V4, follows_the_oracle

# Few kernels, since each variant has to be compiled.
ONE_LAYER = {
    "model_type": "llama",
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 64,
}


@pytest.fixture
def stored(cluster, tmp_path):
    """Gives the cluster Weir's own default and an empty cache. Returns a function that reads the tuning there."""
    del cluster.environment["WEIR_DISABLE_AUTOTUNE"]
    cluster.environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    return lambda: [json.loads(path.read_text())["variants"] for path in tmp_path.glob("cache/weir/*/tuning-*.json")]


def test_one_worker_tunes_at_the_first_start_and_none_at_the_second(cluster, stored, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(ONE_LAYER))
    shutil.copy(Path(TINY_V4, "tokenizer.json"), model)
    sizes = ("--max-running-requests", 1, "--chunked-prefill-size", 1, "--max-total-tokens", 64)
    flags = ("--port", 0, "--backend", "cuda", "--model-path", model, "--load-format", "dummy", *sizes)
    for opt_out in ["--disable-flashinfer-autotune", "--enable-deterministic-inference"]:
        server = cluster.start("serve", *flags, opt_out)
        assert "tuning" not in server.log and not stored()
        server.kill()

    first = cluster.start("up", *flags)
    assert "tuning step 1 of 1: decode rows=1 context=64" in first.log
    (count,) = re.findall(r"tuned (\d+) kernel shapes in \d+ s; 0 keep their defaults", first.log)
    assert first.log.count(f"using the stored tuning of {count} kernel shapes") == 1
    (tuning,) = stored()
    assert len(tuning) == int(count) and {site.split()[0] for site in tuning} == {"project", "paged_attention", "moe"}

    second = cluster.start("serve", *flags)
    assert "using the stored tuning" in second.log and "tuning step" not in second.log and stored() == [tuning]
    assert second.tokens([5, 6, 7], 8) == first.tokens([5, 6, 7], 8)


@pytest.mark.full_run
def test_two_ranks_that_have_just_tuned_follow_the_oracle(cluster, stored):
    sizes = ("--max-running-requests", 1, "--chunked-prefill-size", 64, "--max-total-tokens", 1024)
    server = cluster.start("serve", "--port", 0, "--backend", "cuda", "--tp", 2, "--model-path", TINY_V4, *sizes)
    assert "tuning stopped" not in server.log and any(choice != "not tuned" for choice in stored()[0].values())
    follows_the_oracle(server)
