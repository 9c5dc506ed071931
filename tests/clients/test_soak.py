"""`bench/soak.py` passes a sound cluster, and fails one that gives other replies or grows."""

import subprocess
import sys

import pytest

import soak
from operated import build_library

# After so short a warm-up, a worker has yet to touch up to 30 MB of its pools, scratch and heap, so resident memory
# needs a wide bound. The live heap, which is some 46 MB in a worker, moves by less than 1 MB.
SHORT = ("--minutes", "1", "--pause", "1", "--memory-slack", "40", "--heap-slack", "2")


def run(binary, *arguments):
    command = [sys.executable, soak.__file__, "--weir", binary, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(done.stdout, done.stderr)
    return done


@pytest.mark.full_run
def test_a_minute_of_disconnects_bursts_and_kills_changes_no_reply_and_leaks_nothing(binary):
    assert run(binary, *SHORT).returncode == 0


@pytest.mark.full_run
def test_a_router_that_leaks_for_each_connection_fails_the_soak(binary, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", build_library("leak.c", tmp_path / "leak.so"))
    done = run(binary, *SHORT)
    assert done.returncode == 1 and "hold more than after the warm-up: ['router']" in done.stdout


@pytest.mark.full_run
def test_a_cluster_that_rounds_its_cache_differently_fails_the_soak(binary):
    done = run(binary, "--minutes", "1", "--", "--index-key-dtype=fp4")
    assert done.returncode == 1 and "instead of" in done.stdout


def test_one_more_descriptor_or_thread_or_more_memory_than_the_slack_is_growth():
    first = soak.Held(descriptors=20, threads=10, megabytes=50)
    later = [(20, 10, 60), (19, 9, 5), (21, 10, 50), (20, 11, 50), (20, 10, 61)]
    assert [soak.Held(*held).exceeds(first, 10) for held in later] == [False, False, True, True, True]


def test_the_live_heap_has_a_slack_of_its_own():
    first = soak.Held(descriptors=20, threads=10, megabytes=50, heap_megabytes=30)
    assert [soak.Held(20, 10, 50, heap).exceeds(first, 40, 2) for heap in (32, 32.1)] == [False, True]
