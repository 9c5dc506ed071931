#!/usr/bin/env python3
"""Compares two builds by the TTFT of a cold prompt whose KV cache crosses a link between workers, over TCP.

The workers' device is simulated, and their pages have the size of DeepSeek-V4-Flash's. Both deployments run at once and
take requests in turn, so that a change in the machine's load falls on both. It fails if the second build is 5% slower.
"""

import argparse
import contextlib
import os
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from servers import TINY_V4, Server, checked, start

MAX_GROWTH = 0.05


@contextlib.contextmanager
def deployment(binary: str, flags: list[str]) -> Iterator[list[Server]]:
    """Gives the router and both workers."""
    worker = ["bench", "worker", f"--model-path={TINY_V4}", "--local-prefill-tokens=0", "--max-queue-wait=inf", *flags]
    with (
        start(binary, *worker, "--disaggregation-mode=prefill", "--disaggregation-bootstrap-port=0") as prefill,
        start(binary, *worker, "--disaggregation-mode=decode") as decode,
        start(binary, "router", f"--prefill={prefill.address}", f"--decode={decode.address}") as router,
    ):
        yield [router, prefill, decode]


def cpu_seconds(servers: list[Server]) -> float:
    fields = (Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split() for server in servers)
    return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")


def measure(servers: list[Server], prompt_tokens: int) -> tuple[float, float]:
    """The TTFT of a new prompt, and the CPU time that all three processes spent on it."""
    router, _, decode = servers
    body = {"input_ids": random.choices(range(8, 256), k=prompt_tokens), "sampling_params": {"max_new_tokens": 1}}
    transfers, spent = decode.log.count("prefilled_by="), cpu_seconds(servers)
    with router.send("/generate", body) as connection:
        sent = time.monotonic()
        checked(connection.getresponse()).read()
        seconds = time.monotonic() - sent
    time.sleep(0.2)  # The decode worker logs a request after it has answered.
    if decode.log.count("prefilled_by=") == transfers:
        raise SystemExit(f"the prefill was not remote:\n{decode.log}")
    return seconds, cpu_seconds(servers) - spent


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", help="a binary")
    parser.add_argument("after", help="another, built with the same profile")
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[2048, 8192, 32_768, 142_000])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="the rest are flags for the workers")
    options = parser.parse_args()
    print("prompt tokens   TTFT before      after   growth   CPU before    after")
    growths = []
    with deployment(options.before, options.flags) as before, deployment(options.after, options.flags) as after:
        for tokens in options.prompt_tokens:
            # The first round opens the link and grows the heaps.
            _, *rounds = [measure(before, tokens) + measure(after, tokens) for _ in range(1 + options.repeats)]
            old, old_cpu, new, new_cpu = map(statistics.median, zip(*rounds))
            growths.append(new / old - 1)
            print(f"{tokens:13,} {old:11.3f} s {new:8.3f} s {growths[-1]:+8.1%} {old_cpu:10.2f} s {new_cpu:6.2f} s")
    return int(max(growths) >= MAX_GROWTH)


if __name__ == "__main__":
    raise SystemExit(main())
