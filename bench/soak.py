#!/usr/bin/env python3
"""Soaks a `weir up` cluster with conversations in every dialect, disconnects, bursts and killed workers. Linux only.

Every reply must equal that of a single worker without a cache. After each phase the cluster rests, and must hold no
more pages, descriptors, threads or memory than after the warm-up. Exits with 1 otherwise.

Memory has two bounds. Resident memory wanders by tens of megabytes, as a worker touches its pools and the allocator
keeps what was freed. The heap's live bytes do not, so theirs is the bound that finds a leak. Reading them needs `cc`
and glibc.
"""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import servers
from dialects import DIALECTS, Dialect, Json, Reply
from servers import Server, checked, events

EXACT = ["--backend=cpu", "--enable-deterministic-inference"]
# Small enough that every tier evicts, running requests are preempted, and a burst is partly refused.
CLUSTER = [
    *("--max-total-tokens=1536", "--max-running-requests=4", "--max-queued-requests=6", "--max-queue-wait=inf"),
    *("--chunked-prefill-size=192", "--local-prefill-tokens=100"),
    *("--enable-hierarchical-cache", "--hicache-size=0.016"),
    *("--hicache-storage-backend=file", "--hicache-storage-size=0.03"),
]
# Each phase's share of the time, and the worker that it keeps killing. The other's leaks show, as do both in the last.
PHASES = [
    ("warm-up", 0.2, None),
    ("prefill killed", 0.2, "prefill"),
    ("decode killed", 0.2, "decode"),
    ("calm", 0.4, None),
]
# The state of a penalty or a grammar must survive a move.
LOGITS_PROCESSING: list[Json] = [{}, {"frequency_penalty": 0.5}, {}, {"regex": "([a-z]{2,5} [0-9]{1,3}, )+"}]
CONVERSATIONS, TURNS = 10, 4
BURST_REQUESTS = 16
DISCONNECT_SHARE = 0.15
# The share of conversations that get a new cache salt, and so are cold.
COLD_SHARE = 0.3
# Cold requests that fill a new worker's host tier.
FILLING_REQUESTS = 14
# Idle threads of the blocking pool end after 10 s.
REST_SECONDS = 12
IDLE_GAUGES = ["running", "queued", "queued_tokens", "used_tokens"]
CACHE_GAUGES = ["evictable_tokens", "host_bytes", "disk_bytes"]
# What the run has covered, by the log and by the metrics.
LOGGED = {
    "KV transfers": "prefilled_by=",
    "broken KV transfers": "prefilling here",
    "moved requests": "moving a request",
    "preempted requests": "preempted=",
}
COUNTED = {"tokens from the host": "sglang:load_back_tokens", "tokens from the disk": "sglang:prefetched_tokens"}


@dataclass
class Turn:
    name: str
    dialect: Dialect
    body: Json
    reference: Reply


def words(chance: random.Random, count: int) -> str:
    return " ".join("".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 7))) for _ in range(count))


def converse(single: Server, number: int) -> list[Turn]:
    """Generates a conversation. All begin with the same page, as with a system prompt."""
    chance, dialect, turns = random.Random(number), DIALECTS[number % len(DIALECTS)], []
    sampling = {"temperature": 0, **LOGITS_PROCESSING[number % len(LOGITS_PROCESSING)]}
    texts = [words(random.Random(-1), 70) + words(chance, 5)]
    for index in range(TURNS):
        body = dialect.body(texts, {**sampling, "max_tokens": chance.choice([8, 16, 40, 120])})
        with single.send(dialect.path, body) as connection:
            reference = dialect.read([json.load(checked(connection.getresponse()))])
        if not (reference.finish and reference.output_tokens):
            raise SystemExit(f"{dialect.path} gave an empty reference: {reference}")
        turns.append(Turn(f"turn {index} of conversation {number} on {dialect.path}", dialect, body, reference))
        texts = [*texts, reference.text or "-", words(chance, chance.randint(2, 50))]
    return turns


@dataclass
class Held:
    """What one process has at rest."""

    descriptors: int
    threads: int
    megabytes: float
    heap_megabytes: float = 0

    @classmethod
    def by(cls, pid: int, heaps: Path) -> "Held":
        descriptors, threads = (len(os.listdir(f"/proc/{pid}/{folder}")) for folder in ("fd", "task"))
        heap_bytes = int.from_bytes((heaps / str(pid)).read_bytes(), sys.byteorder)
        return cls(descriptors, threads, round(servers.resident_bytes(pid) / 1e6, 1), round(heap_bytes / 1e6, 2))

    def exceeds(self, first: "Held", slack_megabytes: float, heap_slack_megabytes: float = 0) -> bool:
        has_grown = self.megabytes > first.megabytes + slack_megabytes
        has_grown |= self.heap_megabytes > first.heap_megabytes + heap_slack_megabytes
        return has_grown or self.descriptors > first.descriptors or self.threads > first.threads


def measure_heaps(folder: Path) -> None:
    """Has every process that starts from now on keep its heap's live bytes in `folder`."""
    source, library = Path(__file__).with_name("live_heap.c"), folder / "live_heap.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    os.environ.update(LD_PRELOAD=f"{library} {os.environ.get('LD_PRELOAD', '')}", LIVE_HEAP_DIR=str(folder))


class Soak:
    def __init__(self, up: Server, conversations: list[list[Turn]], heaps: Path, options: argparse.Namespace) -> None:
        self.up, self.conversations, self.heaps, self.options = up, conversations, heaps, options
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.first: dict[str, Held] = {}
        self.lock = threading.Lock()

    def count(self, what: str, amount: int = 1) -> None:
        with self.lock:
            self.counts[what] += amount

    def fault(self, what: str) -> None:
        self.faults.append(what)
        print("FAULT:", what, flush=True)

    def ask(self, turn: Turn, salt: str, chance: random.Random) -> None:
        streams, leaves = chance.random() < 0.6, chance.random() < DISCONNECT_SHARE
        try:
            with self.up.send(turn.dialect.path, {**turn.body, "stream": streams, "cache_salt": salt}) as connection:
                if leaves:
                    time.sleep(chance.expovariate(5))
                    return self.count("disconnects")
                response = connection.getresponse()
                if response.status == 503 and response.getheader("retry-after"):
                    return self.count("refusals")
                reply = turn.dialect.read(events(checked(response)) if streams else [json.load(checked(response))])
        except (servers.Failure, OSError) as error:
            return self.fault(f"{turn.name} failed: {error!r}")
        self.count("replies")
        if reply != turn.reference:
            self.fault(f"{turn.name}, {streams=}, gave\n  {reply}\ninstead of\n  {turn.reference}")

    def keep_conversing(self, over: threading.Event, chance: random.Random) -> None:
        while True:
            salt = str(chance.getrandbits(64)) if chance.random() < COLD_SHARE else str(chance.randrange(2))
            for turn in chance.choice(self.conversations):
                if over.wait(chance.uniform(0, 2 * self.options.pause)):
                    return
                self.ask(turn, salt, chance)

    def keep_bursting(self, over: threading.Event, chance: random.Random) -> None:
        while True:
            turns = [chance.choice(chance.choice(self.conversations)) for _ in range(BURST_REQUESTS)]
            with ThreadPoolExecutor(BURST_REQUESTS) as pool:
                for each in [pool.submit(self.ask, turn, "0", random.Random(chance.random())) for turn in turns]:
                    each.result()
            self.count("bursts")
            if over.wait(chance.uniform(20, 60)):
                return

    def keep_killing(self, role: str, over: threading.Event, chance: random.Random) -> None:
        """Each time while the worker has something to lose, if that comes soon."""
        while True:
            wait_for(lambda: self.loads()[role]["running"], 5)
            time.sleep(chance.uniform(0, 0.2))
            self.kill(role)
            if over.wait(chance.uniform(10, 30)):
                return

    def kill(self, role: str) -> None:
        self.count_cache_traffic(role)
        victim = self.pids()[role]
        os.kill(victim, signal.SIGKILL)
        self.count("kills")
        if not wait_for(lambda: self.pids()[role] != victim and self.is_whole(), 120):
            self.fault(f"the {role} worker did not come back")

    def count_cache_traffic(self, role: str) -> None:
        """Call it once for each of a worker's lives, at its end."""
        page = self.up.get("/metrics").decode()
        for what, metric in COUNTED.items():
            tokens = re.findall(rf'^{metric}_total{{.*engine_type="{role}".*}} (\S+)$', page, re.MULTILINE)
            self.count(what, int(sum(map(float, tokens))))

    def pids(self) -> dict[str, int]:
        started = re.findall(r"started the (\w+) worker pid=(\d+)", self.up.log)
        return {"router": self.up.pid} | {role: int(pid) for role, pid in started}

    def loads(self) -> dict[str, Json]:
        processes = json.loads(self.up.get("/observe/live?seconds=1"))["processes"]
        return {process["role"]: process["load"] for process in processes}

    def is_whole(self) -> bool:
        return [worker["is_healthy"] for worker in json.loads(self.up.get("/workers"))["workers"]] == [True, True]

    def expect_zero(self, gauges: list[str], when: str) -> None:
        def left() -> Json:
            loads = self.loads().items()
            return {f"{role} {name}": load[name] for role, load in loads for name in gauges if load[name]}

        if not wait_for(lambda: self.is_whole() and not left(), 60):
            self.fault(f"{when}, a worker is missing or these are not 0: {left()}")

    def run_phase(self, seconds: float, victim: str | None, chance: random.Random) -> None:
        over = threading.Event()
        actors: list[Callable[[threading.Event, random.Random], None]]
        actors = [self.keep_bursting, *[self.keep_conversing] * self.options.clients]
        if victim:
            actors.append(lambda over, chance: self.keep_killing(victim, over, chance))
        with ThreadPoolExecutor(len(actors)) as pool:
            acts = [pool.submit(actor, over, random.Random(chance.random())) for actor in actors]
            try:
                time.sleep(seconds)
            finally:
                over.set()
        for act in acts:
            act.result()

    def fill(self) -> None:
        """Memory is taken as pools and tiers fill, and the workers' link is made by the first KV transfer."""
        turn = self.conversations[0][0]
        for _ in range(FILLING_REQUESTS):
            with self.up.send(turn.dialect.path, {**turn.body, "cache_salt": str(time.time())}) as connection:
                checked(connection.getresponse()).read()

    def rest(self, phase: str) -> None:
        self.expect_zero(IDLE_GAUGES, f"after {phase!r}")
        self.fill()
        time.sleep(REST_SECONDS)
        self.first = self.first or self.held()
        # The router asks for each worker's clock once a minute, which wakes a thread of the pool.
        if not wait_for(lambda: not self.grown(), 4 * REST_SECONDS):
            self.fault(f"these hold more than after the warm-up: {self.grown()}")
        print(f"after {phase!r}: {self.tally()}")
        print(*(f"  {role}: {held}" for role, held in self.held().items()), sep="\n", flush=True)

    def held(self) -> dict[str, Held]:
        return {role: Held.by(pid, self.heaps) for role, pid in self.pids().items()}

    def grown(self) -> list[str]:
        slacks = self.options.memory_slack, self.options.heap_slack
        return [role for role, held in self.held().items() if held.exceeds(self.first[role], *slacks)]

    def tally(self) -> str:
        return ", ".join(f"{count} {what}" for what, count in sorted(self.counts.items()))

    def run(self, disk: Path) -> None:
        chance = random.Random(self.options.seed)
        for phase, share, victim in PHASES:
            self.run_phase(60 * self.options.minutes * share, victim, chance)
            if self.faults:
                return
            self.rest(phase)
        for role in "prefill", "decode":
            self.count_cache_traffic(role)
        self.up.get("/flush_cache")
        self.expect_zero(CACHE_GAUGES, "after a flush")
        if not wait_for(lambda: not any(disk.glob("*/*/*")), 60):
            self.fault(f"a flush has left files on the disk: {list(disk.glob('*/*/*'))}")
        log = self.up.log
        self.counts.update({what: log.count(line) for what, line in LOGGED.items()})
        if "panicked" in log or log.count("worker pid=") != 2 + self.counts["kills"]:
            self.fault("a process has panicked, or a worker has died by itself")


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := bool(condition())) and time.monotonic() < deadline:
        time.sleep(0.1)
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weir", default="weir", help="the binary")
    parser.add_argument("--minutes", type=float, default=30, help="of traffic, without the rests")
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--pause", type=float, default=3, help="a client's mean pause between turns, in seconds")
    parser.add_argument("--memory-slack", type=float, default=10, metavar="MB", help="how much a process may grow")
    parser.add_argument("--heap-slack", type=float, default=10, metavar="MB", help="how much its live heap may grow")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="a file in which to keep the cluster's log")
    parser.add_argument("flags", nargs="*", help="after --, flags for the cluster but not for the reference")
    options = parser.parse_args()
    model = [f"--model-path={servers.TINY_V4}", *EXACT]
    with servers.start(options.weir, "serve", *model, "--disable-radix-cache") as single:
        conversations = [converse(single, number) for number in range(CONVERSATIONS)]
    with tempfile.TemporaryDirectory() as disk, tempfile.TemporaryDirectory() as heaps:
        measure_heaps(Path(heaps))
        flags = [*model, *CLUSTER, f"--hicache-storage-dir={disk}", *options.flags]
        with servers.start(options.weir, "up", *flags, log_path=options.log) as up:
            soak = Soak(up, conversations, Path(heaps), options)
            soak.run(Path(disk))
    print(f"{len(soak.faults)} faults in {soak.tally()}")
    return 1 if soak.faults else 0


if __name__ == "__main__":
    sys.exit(main())
