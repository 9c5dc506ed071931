#!/usr/bin/env python3
"""Runs a steady stream through a router, alone and then beside one hostile client, for each such client in turn.

It fails unless the stream keeps 90% of its rate wherever the neighbour needs no device time, no process passes twice
its idle memory plus its stated limits, and no probe fails. The worker's device is simulated, so that, as with a GPU, the
model does not compete with the neighbour for the CPU. Linux only. docs/guide/performance.md explains the figures.
"""

import argparse
import collections
import contextlib
import http.client
import json
import multiprocessing
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hostile
from hostile import MIB
from servers import TINY_V4, Failure, Server, checked, events, resident_bytes, start

MIN_RATE = 0.9
# The worker's --max-queue-wait. It is well under the default, so that a run can outlast it several times.
QUEUE_WAIT = 3
# Kubernetes gives a probe this many seconds by default.
PROBE_TIMEOUT = 1
PROBE_PAUSE = 0.2

# What one client can make a process hold, by the limits in docs/guide/api.md.
REQUEST_BYTES = 128 * MIB
CONNECTIONS_BYTES = 4096 * (64 << 10)
BODIES_BYTES = 32 * hostile.BODY_BYTES


@dataclass(frozen=True)
class Neighbour:
    behaviour: hostile.Behaviour
    # Outcomes that it must see, and how often. Otherwise it may have been refused, or too slow to press the server.
    expects: dict[str, int]
    # How the outcomes that it must not see begin.
    forbids: tuple[str, ...] = ()
    needs_device: bool = False
    # The stated limits that apply to it, in each process.
    router_bytes: int = 0
    worker_bytes: int = 0


NEIGHBOURS = {
    neighbour.behaviour.__name__.replace("_", "-"): neighbour
    for neighbour in [
        # A request that finished, or whose device broke the grammar, would end before its masks grew slow.
        Neighbour(hostile.slow_grammar, {"200": 1}, ("finished", "Parser Error: token")),
        Neighbour(hostile.large_enum, {"200": 1}, (), False, REQUEST_BYTES, REQUEST_BYTES),
        Neighbour(hostile.every_slot, {"held": 1}, ("400",), True, REQUEST_BYTES, REQUEST_BYTES),
        # Its third request is the first whose reply would pass the limit, at 6 kB a token.
        Neighbour(hostile.prompt_logprobs, {"200": 3}, (), True, REQUEST_BYTES, REQUEST_BYTES),
        Neighbour(hostile.idle_connections, {"sent 0 MiB": 5000}, router_bytes=CONNECTIONS_BYTES),
        Neighbour(hostile.half_sent_bodies, {"sent 32 MiB": 32}, router_bytes=BODIES_BYTES + CONNECTIONS_BYTES),
        Neighbour(hostile.rebinding_page, {"403": 3}, ("2", "404")),
    ]
}


def generation(tokens: int) -> dict[str, Any]:
    return {"input_ids": [8, 9], "sampling_params": {"max_new_tokens": tokens, "ignore_eos": True}}


@contextlib.contextmanager
def request(port: int, who: str, path: str, body: Any, timeout: float) -> Iterator[http.client.HTTPResponse]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body), {"x-session-id": who})
        yield checked(connection.getresponse())


class Bystanders:
    """The steady stream, and the probes: an orchestrator's two, and a newcomer's request for one token."""

    def __init__(self, router: Server, stream_tokens: int) -> None:
        self.port, self.done = router.port, threading.Event()
        self.tokens, self.broken = 0, ""
        self.probes: collections.Counter[str] = collections.Counter()
        self.failed_probes: collections.Counter[str] = collections.Counter()
        self.longest_wait = 0.0
        probes = [("/liveness", None, 0), ("/health", None, 0), ("/generate", generation(1), QUEUE_WAIT)]
        self.probers = [threading.Thread(target=self.probe, args=each, daemon=True) for each in probes]
        for thread in [threading.Thread(target=self.stream, args=[stream_tokens], daemon=True), *self.probers]:
            thread.start()

    def stream(self, tokens: int) -> None:
        try:
            with request(self.port, "steady", "/generate", generation(tokens) | {"stream": True}, 600) as response:
                for event in events(response):
                    if self.done.is_set():
                        return
                    if "error" in event:
                        raise Failure(event["error"])
                    self.tokens += len(event["output_ids"])
            raise Failure("it ended")
        except (OSError, http.client.HTTPException, Failure) as error:
            self.broken = str(error)

    def probe(self, path: str, body: Any, may_queue: float) -> None:
        while not self.done.wait(PROBE_PAUSE):
            self.probes[path] += 1
            sent = time.monotonic()
            try:
                with request(self.port, "newcomer", path, body, PROBE_TIMEOUT + may_queue) as response:
                    response.read()
            except (OSError, http.client.HTTPException, Failure) as error:
                self.failed_probes[f"{path}: {str(error)[:120]}"] += 1
            self.longest_wait = max(self.longest_wait, time.monotonic() - sent)

    def rate(self, seconds: float) -> float:
        tokens, started = self.tokens, time.monotonic()
        time.sleep(seconds)
        return (self.tokens - tokens) / (time.monotonic() - started)

    def stop(self) -> None:
        self.done.set()
        for thread in self.probers:
            thread.join()


def forget_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def peak_bytes(pid: int) -> int:
    """The kernel's own high-water mark, which misses no spike, less the mapped files that `resident_bytes` leaves out."""
    kibibytes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()))
    if not kibibytes:
        raise SystemExit(f"process {pid} has died")
    return 1024 * (int(kibibytes["VmHWM"]) - int(kibibytes["RssFile"]) - int(kibibytes["RssShmem"]))


@dataclass
class Result:
    alone: float
    beside: float
    # For the router and the worker.
    idle_bytes: list[int]
    peak_bytes: list[int]
    bystanders: Bystanders
    outcomes: collections.Counter[str]


def measure(neighbour: Neighbour, options: argparse.Namespace) -> Result:
    # A simulated worker's pages are kept small, so that a cache which fills as it should is not taken for growth.
    command = ["serve", "--backend=cpu"] if options.real else ["bench", "worker", "--shrink-state=500"]
    flags = [f"--model-path={options.model_path}", "--incremental-streaming-output", f"--max-queue-wait={QUEUE_WAIT}"]
    with (
        start(options.weir, *command, *flags, *options.flags) as worker,
        start(options.weir, "router", f"--worker-urls={worker.address}") as router,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as elsewhere,
    ):
        elsewhere.submit(int).result()
        bystanders = Bystanders(router, 8000 if options.real else 100_000)
        time.sleep(1)
        alone = bystanders.rate(options.seconds / 3)
        idle = [resident_bytes(server.pid) for server in (router, worker)]
        for server in router, worker:
            forget_peak(server.pid)
        client = hostile.Client(router.port, worker.address)
        outcomes = elsewhere.submit(hostile.run, neighbour.behaviour, client, options.seconds)
        beside = bystanders.rate(options.seconds)
        bystanders.stop()
        peaks = [peak_bytes(server.pid) for server in (router, worker)]
        return Result(alone, beside, idle, peaks, bystanders, outcomes.result())


def misses(neighbour: Neighbour, result: Result) -> Iterator[str]:
    if result.bystanders.broken or not result.beside:
        yield f"the stream stopped: {result.bystanders.broken or 'it gave no token'}"
    elif not neighbour.needs_device and result.beside < MIN_RATE * result.alone:
        yield f"the stream kept under {MIN_RATE:.0%} of its rate"
    limits = {"router": neighbour.router_bytes, "worker": neighbour.worker_bytes}
    for (name, stated), idle, peak in zip(limits.items(), result.idle_bytes, result.peak_bytes):
        if peak > 2 * idle + stated:
            yield f"the {name} passed {(2 * idle + stated) / MIB:.0f} MiB"
    for why, _ in result.bystanders.failed_probes.most_common(1):
        yield f"probes failed, most often {why}"
    for outcome, times in neighbour.expects.items():
        if result.outcomes[outcome] < times:
            yield f"the neighbour saw {outcome!r} {result.outcomes[outcome]} times, and not {times}"
    for outcome in result.outcomes:
        if outcome.startswith(neighbour.forbids):
            yield f"the neighbour got {outcome}"


def report(name: str, result: Result) -> None:
    bystanders = result.bystanders
    print(f"{name}: {result.beside:.1f} tok/s against {result.alone:.1f} alone ({result.beside / result.alone:.0%})")
    for process, idle, peak in zip(["router", "worker"], result.idle_bytes, result.peak_bytes):
        print(f"  {process}: a peak of {max(peak, idle) / MIB:.1f} MiB, against {idle / MIB:.1f} idle")
    failed, sent = bystanders.failed_probes.total(), bystanders.probes.total()
    print(f"  probes: {failed} of {sent} failed, and the slowest took {bystanders.longest_wait:.2f} s")
    print(f"  the neighbour saw: {dict(result.outcomes) or 'no answer yet'}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weir", default="weir", help="the binary")
    parser.add_argument("--model-path", default=TINY_V4, help="a simulated device reads only its config and tokenizer")
    parser.add_argument("--only", nargs="+", choices=NEIGHBOURS, default=list(NEIGHBOURS), metavar="NEIGHBOUR")
    parser.add_argument("--seconds", type=float, default=12, help="how long each neighbour stays")
    parser.add_argument("--real", action="store_true", help="run the model on the CPU, which needs cores to spare")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="the rest are flags for the worker")
    options = parser.parse_args()
    failed = []
    for name in options.only:
        result = measure(NEIGHBOURS[name], options)
        report(name, result)
        for miss in misses(NEIGHBOURS[name], result):
            print(f"  MISSED: {miss}", flush=True)
            failed.append(name)
    print(f"missed beside: {', '.join(dict.fromkeys(failed))}" if failed else "every bar was met")
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
