#!/usr/bin/env python3
"""Replays an overload against a router, a prefill worker and a decode worker, with admission on and off.

Long uncached prompts arrive at ten times the rate that the workers can serve, from clients that give up and retry.
It also measures what disaggregation adds to a cold prompt's TTFT. docs/guide/performance.md explains the figures.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from servers import TINY_V4, start

OVERLOAD = 10
RETRIES = 2
SATURATION_SECONDS = 10
NO_ADMISSION = ["--max-queue-wait=inf", f"--max-queued-requests={10**9}", f"--max-queued-tokens={10**15}"]
GAUGES = ["num_running_reqs", "num_waiting_reqs", "num_waiting_uncached_tokens", "num_used_tokens"]


@contextlib.contextmanager
def deployment(options: argparse.Namespace, limits: list[str]) -> Iterator[list[int]]:
    """Gives the ports of the router and of both workers."""
    command = ["bench", "worker"] if options.paced else ["serve"]
    worker = [*command, f"--model-path={options.model_path}", "--local-prefill-tokens=0", *limits, *options.flags]
    with (
        start(options.weir, *worker, "--disaggregation-mode=prefill", "--disaggregation-bootstrap-port=0") as prefill,
        start(options.weir, *worker, "--disaggregation-mode=decode") as decode,
        start(options.weir, "router", f"--prefill={prefill.address}", f"--decode={decode.address}") as router,
    ):
        yield [router.port, prefill.port, decode.port]


async def call(port: int, line: str, body: bytes = b"") -> tuple[int, bytes, bytes]:
    """The status, the headers and the body."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"{line} HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body)
        head, _, reply = (await reader.read()).partition(b"\r\n\r\n")
        return int(head.split()[1]), head, reply
    finally:
        writer.close()


class Prompts:
    """Each has its own cache salt, so that none is cached."""

    def __init__(self, prompt_tokens: int, output_tokens: int) -> None:
        tokens = random.Random(0).choices(range(8, 256), k=prompt_tokens)
        sampling = {"max_new_tokens": output_tokens, "ignore_eos": True}
        self.fields = json.dumps({"input_ids": tokens, "sampling_params": sampling})[1:].encode()

    def new(self) -> bytes:
        return b'{"cache_salt": "%d", ' % random.getrandbits(64) + self.fields


@dataclass
class Burst:
    """What the clients saw. Times are seconds from its start."""

    start: float = field(default_factory=time.monotonic)
    completions: list[float] = field(default_factory=list)
    refusal_seconds: list[float] = field(default_factory=list)
    failures: int = 0
    backlog: list[tuple[float, int]] = field(default_factory=list)
    seconds_to_idle: float = 0
    # Of the prefill worker: the share of the time in steps, and their speed against that before the burst.
    busy_share: float = 0
    relative_speed: float = 0

    def now(self) -> float:
        return time.monotonic() - self.start


async def client(port: int, body: bytes, timeout: float, burst: Burst) -> None:
    for _ in range(1 + RETRIES):
        sent = burst.now()
        try:
            status, head, _ = await asyncio.wait_for(call(port, "POST /generate", body), timeout)
        except TimeoutError:
            burst.failures += 1
            continue
        if status == 200:
            return burst.completions.append(burst.now())
        if wait := re.search(rb"retry-after-ms: (\d+)", head):
            burst.refusal_seconds.append(burst.now() - sent)
            await asyncio.sleep(int(wait[1]) / 1000)
        else:
            burst.failures += 1


async def load(port: int) -> dict[str, Any]:
    return json.loads((await call(port, "GET /v1/loads"))[2])["loads"][0]


async def watch_backlog(port: int, burst: Burst) -> None:
    while True:
        gauges = await load(port)
        burst.backlog.append((burst.now(), gauges["num_running_reqs"] + gauges["num_waiting_reqs"]))
        await asyncio.sleep(0.5)


async def device_work(port: int) -> tuple[float, float]:
    """The seconds that a worker has spent in steps, and the prompt tokens that it has computed."""
    page = (await call(port, "GET /metrics"))[2].decode()
    seconds, tokens = (
        sum(map(float, re.findall(rf"^{name}\b.* (\S+)$", page, re.MULTILINE)))
        for name in ("weir_step_seconds_sum", "weir_prefill_tokens_total")
    )
    return seconds, tokens


async def saturated_rate(port: int, prompts: Prompts) -> float:
    """Requests a second with two always in flight, which keeps the prefill worker busy."""
    finished: list[float] = []
    end = time.monotonic() + SATURATION_SECONDS

    async def keep_asking() -> None:
        while time.monotonic() < end or len(finished) < 6:
            status, _, reply = await call(port, "POST /generate", prompts.new())
            if status != 200:
                raise SystemExit(f"a request failed without overload: {reply!r}")
            finished.append(time.monotonic())

    await asyncio.gather(*(keep_asking() for _ in range(2)))
    return rate_of(finished)


def rate_of(completions: list[float]) -> float:
    """The slope of completed requests over time, which does not depend on where the window's edges fall."""
    return statistics.linear_regression(completions, range(len(completions))).slope if completions[2:] else 0


async def replay(ports: list[int], prompts: Prompts, rate: float, options: argparse.Namespace) -> Burst:
    seconds_before, tokens_before = await device_work(ports[1])
    burst, arrivals, due = Burst(), random.Random(1), 0.0
    tasks = [asyncio.create_task(watch_backlog(ports[0], burst))]
    while (due := due + arrivals.expovariate(OVERLOAD * rate)) < options.seconds:
        await asyncio.sleep(due - burst.now())
        tasks.append(asyncio.create_task(client(ports[0], prompts.new(), options.timeout, burst)))
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    ended = burst.now()
    for port in ports:
        while any(map((await load(port)).get, GAUGES)):
            await asyncio.sleep(0.02)
    burst.seconds_to_idle = burst.now() - ended
    seconds, tokens = await device_work(ports[1])
    burst.busy_share = (seconds - seconds_before) / burst.now()
    if tokens_before:
        burst.relative_speed = (tokens - tokens_before) / (seconds - seconds_before) / (tokens_before / seconds_before)
    return burst


async def ttft_seconds(ports: list[int], prompts: Prompts) -> list[float]:
    """The median through the router and both workers, and from the decode worker alone."""
    times: dict[int, list[float]] = {ports[0]: [], ports[2]: []}
    for _, port in itertools.product(range(7), times):
        sent = time.monotonic()
        await call(port, "POST /generate", prompts.new())
        times[port].append(time.monotonic() - sent)
    return [statistics.median(each) for each in times.values()]


def report(name: str, burst: Burst, rate: float, options: argparse.Namespace) -> None:
    # The queue has settled once the first clients could have given up.
    settled = sum(at > options.timeout for at in burst.completions) / (options.seconds - options.timeout)
    print(f"admission {name}: {settled / rate:.0%} of the saturated rate; {len(burst.completions)} completed")
    print(f"  admitted and then failed or timed out: {burst.failures}; idle after {burst.seconds_to_idle:.2f} s")
    if burst.relative_speed:
        print(f"  the prefill worker: busy {burst.busy_share:.0%} of the time, at {burst.relative_speed:.0%} of its speed")
    if times := sorted(1000 * seconds for seconds in burst.refusal_seconds):
        median, tail = (times[len(times) * percent // 100] for percent in (50, 99))
        print(f"  {len(times)} refusals: median {median:.1f} ms, 99% {tail:.1f} ms, slowest {times[-1]:.1f} ms")


def plot(bursts: dict[str, Burst], rate: float, options: argparse.Namespace) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (done, held) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    done.plot([0, options.seconds], [0, options.seconds * rate], ":", color="grey", label="the saturated rate")
    for name, burst in bursts.items():
        counts = [*range(len(burst.completions) + 1), len(burst.completions)]
        done.step([0, *burst.completions, options.seconds], counts, where="post", label=f"admission {name}")
        held.plot(*zip(*burst.backlog))
    done.set(title="Requests completed", xlabel="seconds")
    held.set(title="Requests in the system", xlabel="seconds")
    done.legend(frameon=False)
    figure.savefig(options.plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weir", default="weir", help="the binary")
    parser.add_argument("--model-path", default=TINY_V4)
    parser.add_argument("--paced", action="store_true", help="use `weir bench worker`, whose model is a clock")
    parser.add_argument("--prompt-tokens", type=int, default=32_768)
    parser.add_argument("--output-tokens", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=60, help="the length of the burst")
    parser.add_argument("--patience", dest="timeout", type=float, default=10, help="seconds until a client gives up")
    parser.add_argument("--only-on", action="store_true", help="leave out the run without admission")
    parser.add_argument("--plot", type=Path, help="a file for the plot, which needs matplotlib")
    parser.add_argument("flags", nargs="*", help="after --, flags for both workers")
    options = parser.parse_args()
    prompts, bursts = Prompts(options.prompt_tokens, options.output_tokens), {}

    with deployment(options, [f"--max-queue-wait={options.timeout / 2}"]) as ports:
        split, alone = asyncio.run(ttft_seconds(ports, Prompts(options.prompt_tokens, 1)))
        print(f"TTFT: {alone:.3f} s on one worker, {split:.3f} s split ({split / alone - 1:+.1%})")
        rate = asyncio.run(saturated_rate(ports[0], prompts))
        print(f"saturated: {rate:.2f} requests a second")
        bursts["on"] = asyncio.run(replay(ports, prompts, rate, options))
        report("on", bursts["on"], rate, options)
    if not options.only_on:
        with deployment(options, NO_ADMISSION) as ports:
            bursts["off"] = asyncio.run(replay(ports, prompts, rate, options))
            report("off", bursts["off"], rate, options)
    if options.plot:
        plot(bursts, rate, options)


if __name__ == "__main__":
    main()
