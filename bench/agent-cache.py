#!/usr/bin/env python3
"""Measures the prefix cache of a built `weir` under many-turn agent traffic.

`traffic` starts a server whose device pool is a fifth of the agents' working set and whose host tier
holds all of it. It reports the hit rate against the ideal, and the time to first token of host hits
against the same prompts cold. `memory` (Linux) overflows the host tier, and reports how much more
resident memory the server has than one without that tier. Flags that this script does not know go to
`weir serve`. Exits with 1 if a target is missed.
"""

import argparse
import random
import re
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import servers

WORKING_SET_PER_POOL = 5
HOST_TIER = ["--enable-hierarchical-cache", "--hicache-ratio", "8"]


@dataclass
class Reply:
    tokens: list[int]
    cached: dict[str, int]
    ttft_seconds: float


@dataclass
class Server:
    process: servers.Server
    host_bytes: float
    host_tokens: int

    def ask(self, prompt: list[int], new_tokens: int, salt: str = "") -> Reply:
        body = {
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": new_tokens, "ignore_eos": True},
            "cache_salt": salt,
            "return_cached_tokens_details": True,
            "stream": True,
        }
        started, ttft_seconds, last = time.perf_counter(), 0.0, {}
        with self.process.send("/generate", body) as connection:
            for event in servers.events(servers.checked(connection.getresponse())):
                ttft_seconds, last = ttft_seconds or time.perf_counter() - started, event
        return Reply(last["output_ids"], last["meta_info"]["cached_tokens_details"], ttft_seconds)


@contextmanager
def serve(weir: str, flags: list[str]) -> Iterator[Server]:
    with servers.start(weir, "serve", *flags) as process:
        host = re.search(r"host cache: (\S+) GB, room for up to (\d+) tokens", process.log)
        yield Server(process, *((float(host[1]) * 1e9, int(host[2])) if host else (0, 0)))


def random_tokens(count: int) -> list[int]:
    return random.choices(range(8, 256), k=count)


def run_agents(server: Server, args: argparse.Namespace) -> tuple[list[list[int]], float]:
    """Returns the conversations, and the share of the tokens seen before that came from the cache."""
    system = random_tokens(args.context // 8)
    first = args.context - args.turns * (args.turn_tokens + args.reply_tokens)
    conversations = [system + random_tokens(first - len(system)) for _ in range(args.agents)]
    cached = ideal = 0

    def take_turn(conversation: list[int]) -> int:
        conversation += random_tokens(args.turn_tokens)
        reply = server.ask(conversation, args.reply_tokens)
        conversation += reply.tokens
        return sum(reply.cached.values())

    with ThreadPoolExecutor(args.concurrency) as pool:
        for turn in range(args.turns):
            # The ideal cache is unbounded and holds whole pages of every row that was computed.
            seen = [len(each) - 1 for each in conversations] if turn else [len(system)] * (args.agents - 1)
            ideal += sum(tokens // args.page_size * args.page_size for tokens in seen)
            cached += sum(pool.map(take_turn, random.sample(conversations, args.agents)))
    return conversations, cached / ideal


def host_and_cold_ttft(server: Server, conversations: list[list[int]], new_tokens: int) -> tuple[float, float]:
    """Median seconds for next turns that are mostly on the host, and for the same prompts cold."""
    prompts = [conversation + random_tokens(new_tokens) for conversation in conversations]
    replies = [server.ask(prompt, 1) for prompt in prompts]
    host = [reply.ttft_seconds for reply in replies if reply.cached["host"] > reply.cached["device"]]
    cold = [server.ask(prompt, 1, f"cold {n}").ttft_seconds for n, prompt in enumerate(prompts[:2])]
    return statistics.median(host), statistics.median(cold)


def server_flags(args: argparse.Namespace, pool_tokens: int) -> list[str]:
    flags = ["--model-path", args.model_path, "--page-size", str(args.page_size), "--max-queue-wait", "inf"]
    return [*flags, "--max-total-tokens", str(pool_tokens), "--max-running-requests", str(args.concurrency)]


def measure_traffic(args: argparse.Namespace, extra: list[str]) -> bool:
    # The system prompt is stored once.
    working_set = args.agents * (args.context - args.context // 8) + args.context // 8
    pool = working_set // WORKING_SET_PER_POOL // args.page_size * args.page_size
    with serve(args.weir, [*server_flags(args, pool), *HOST_TIER, *extra]) as server:
        print(f"working set {working_set} tokens, device pool {pool}, host tier up to {server.host_tokens}")
        conversations, hit_rate = run_agents(server, args)
        host, cold = host_and_cold_ttft(server, conversations, args.turn_tokens)
    print(f"hit rate: {hit_rate:.1%} of the ideal (target: 95% or more)")
    print(f"TTFT: {host:.3f} s from the host, {cold:.3f} s cold: {host / cold:.1%} (target: 10% or less)")
    return hit_rate >= 0.95 and host <= cold / 10


def peak_memory(server: Server, tokens: int, length: int) -> int:
    """Sends new prompts of `tokens` tokens in all, each with a repeat of an earlier one."""
    prompts = [random_tokens(length) for _ in range(tokens // length + 1)]
    peak = 0
    for index, prompt in enumerate(prompts):
        server.ask(prompt, 2)
        server.ask(prompts[max(0, index - 5)], 2)
        peak = max(peak, servers.resident_bytes(server.process.pid))
    return peak


def measure_memory(args: argparse.Namespace, extra: list[str]) -> bool:
    length = max(args.page_size, 256) + 1
    flags = [*server_flags(args, 4 * length), *extra]
    with serve(args.weir, flags) as plain:
        baseline = peak_memory(plain, 8 * length, length)
    with serve(args.weir, [*flags, *HOST_TIER, "--hicache-size", args.hicache_size]) as server:
        added = peak_memory(server, server.host_tokens * 3 // 2, length) - baseline
    print(f"resident memory: {baseline / 1e6:.1f} MB without the host tier, {added / 1e6:.1f} MB more with it")
    print(f"that is {added / server.host_bytes:.1%} of its budget (target: 105% or less)")
    return added <= server.host_bytes * 1.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("measure", choices=["traffic", "memory"])
    parser.add_argument("--weir", default="target/release/weir", help="the binary")
    parser.add_argument("--model-path", default=str(servers.TINY_V4))
    parser.add_argument("--page-size", type=int, default=256)
    parser.add_argument("--agents", type=int, default=12)
    parser.add_argument("--concurrency", type=int, default=2, help="agents whose turns run at once")
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--context", type=int, default=4096, help="tokens after the last turn")
    parser.add_argument("--turn-tokens", type=int, default=140, help="new prompt tokens in a turn")
    parser.add_argument("--reply-tokens", type=int, default=24)
    parser.add_argument("--hicache-size", default="0.2", metavar="GB", help="the budget for `memory`")
    args, extra = parser.parse_known_args()
    random.seed(0)
    measure = measure_traffic if args.measure == "traffic" else measure_memory
    return 0 if measure(args, extra) else 1


if __name__ == "__main__":
    sys.exit(main())
