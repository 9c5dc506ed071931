"""`bench/neighbours.py` runs, and fails when any one bar is missed."""

import argparse
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import neighbours
from cluster import TINY_V4
from hostile import MIB


def test_each_bar_can_be_missed_alone():
    neighbour = replace(neighbours.NEIGHBOURS["rebinding-page"], router_bytes=100 * MIB)
    content = SimpleNamespace(broken="", failed_probes=Counter())
    refused = Counter({"403": 3})
    at_the_bars = neighbours.Result(100, 90, [5 * MIB, 8 * MIB], [110 * MIB, 16 * MIB], content, refused)

    def misses(neighbour=neighbour, **changes):
        return list(neighbours.misses(neighbour, replace(at_the_bars, **changes)))

    assert misses() == misses(replace(neighbour, needs_device=True), beside=1) == []
    assert misses(beside=89) == ["the stream kept under 90% of its rate"]
    assert misses(replace(neighbour, needs_device=True), beside=0) == ["the stream stopped: it gave no token"]
    assert misses(peak_bytes=[111 * MIB, 16 * MIB]) == ["the router passed 110 MiB"]
    assert misses(peak_bytes=[110 * MIB, 17 * MIB]) == ["the worker passed 16 MiB"]
    shut_out = SimpleNamespace(broken="", failed_probes=Counter(["/liveness: timed out"]))
    assert misses(bystanders=shut_out) == ["probes failed, most often /liveness: timed out"]
    assert misses(outcomes=refused + Counter(["200"])) == ["the neighbour got 200"]
    assert misses(outcomes=Counter({"403": 2, "400": 9})) == ["the neighbour saw '403' 2 times, and not 3"]


def test_a_simulated_device_keeps_to_a_grammar(cluster):
    request = {"prompt": "a", "ebnf": 'root ::= "yes" [0-9]{20}', "max_tokens": 40}
    (choice,) = cluster.paced(None).json("POST", "/v1/completions", request)["choices"]
    assert (choice["text"][:3], len(choice["text"]), choice["finish_reason"]) == ("yes", 23, "stop")


def test_a_simulated_device_gives_the_alternatives_that_make_logprobs_costly(cluster):
    request = {"input_ids": [8, 9, 10], "sampling_params": {"max_new_tokens": 2}, "return_logprob": True}
    request |= {"logprob_start_len": 0, "top_logprobs_num": 20}
    facts = cluster.paced(None).json("POST", "/generate", request)["meta_info"]
    assert [len(top) for top in facts["input_top_logprobs"][1:] + facts["output_top_logprobs"][:1]] == [20] * 3


def test_a_run_measures_the_stream_the_probes_and_both_processes(binary, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    options = argparse.Namespace(weir=binary, model_path=TINY_V4, real=False, seconds=1, flags=[])
    result = neighbours.measure(neighbours.NEIGHBOURS["slow-grammar"], options)
    assert result.bystanders.tokens > 0 and not result.bystanders.broken
    assert set(result.bystanders.probes) == {"/liveness", "/health", "/generate"}
    assert len(result.peak_bytes) == 2 and min(result.idle_bytes + result.peak_bytes) > MIB
