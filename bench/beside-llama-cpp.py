#!/usr/bin/env python3
"""Times `weir serve` and `llama-server` on one model, in turn, with the same requests and threads.

`cpu` compares the CPU backends in prefill, one stream's decode and many streams. `vulkan` compares
Weir's WGSL with llama.cpp's Vulkan backend on the first Vulkan device, in prefill and decode. Each
figure is the best of several rounds, which alternate between the servers. Tokens per CPU second
(Linux) show whether other work disturbed the run. On a busy machine, confine the script to one core
with `taskset`: llama.cpp's threads spin while they wait for each other.
Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
START_SECONDS = 600


class Load(NamedTuple):
    """Requests that are sent together. With one new token it is the prompts that count."""

    name: str
    streams: int
    prompt_tokens: int
    new_tokens: int
    target_ratio: float


LOADS = {
    "cpu": [Load("prefill", 1, 512, 1, 1.0), Load("decode", 1, 4, 256, 1.0), Load("streams", 16, 32, 128, 1.2)],
    "vulkan": [Load("prefill", 1, 64, 1, 2.0), Load("decode", 1, 1, 24, 2.0)],
}


class Rate(NamedTuple):
    per_second: float
    per_cpu_second: float


@dataclass
class Server:
    url: str
    pid: int

    def complete(self, load: Load) -> None:
        # A new prompt each time, so that no cache helps.
        prompt = random.choices(range(8, 256), k=load.prompt_tokens)
        body = {"prompt": prompt, "max_tokens": load.new_tokens, "temperature": 0, "ignore_eos": True}
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(f"{self.url}/v1/completions", json.dumps(body).encode(), headers)
        with OPENER.open(request) as response:
            usage = json.load(response)["usage"]
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (load.prompt_tokens, load.new_tokens):
            sys.exit(f"{self.url} did other work than {load}: {usage}")

    def cpu_seconds(self) -> float:
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def measure(self, load: Load) -> Rate:
        tokens = load.streams * (load.prompt_tokens if load.new_tokens == 1 else load.new_tokens)
        with ThreadPoolExecutor(load.streams) as pool:
            started, used = time.perf_counter(), self.cpu_seconds()
            list(pool.map(self.complete, [load] * load.streams))
            return Rate(tokens / (time.perf_counter() - started), tokens / max(self.cpu_seconds() - used, 0.01))

    def is_healthy(self) -> bool:
        try:
            OPENER.open(f"{self.url}/health").close()
        except OSError:
            return False
        return True


@contextmanager
def running(command: list[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    # Unless it is named, llama.cpp passes over a software device.
    environment = {"GGML_VK_VISIBLE_DEVICES": "0", **os.environ}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        try:
            server, deadline = Server(f"http://127.0.0.1:{port}", process.pid), time.monotonic() + START_SECONDS
            while not server.is_healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()
            process.wait()


def commands(args: argparse.Namespace) -> list[list[str]]:
    loads = LOADS[args.backend]
    streams, chunk = max(load.streams for load in loads), max(load.prompt_tokens for load in loads)
    # Weir and lavapipe take every core that the process may use.
    threads, on_cpu = len(os.sched_getaffinity(0)), args.backend == "cpu"
    weir = [args.weir, "serve", "--model-path", args.model_path, "--backend", "cpu" if on_cpu else "wgpu"]
    weir += ["--max-running-requests", streams, "--chunked-prefill-size", chunk]
    weir += ["--context-length", 1024, "--max-total-tokens", 2048 * streams]
    weir += ["--quantization", args.quantization] if args.quantization else []
    llama = [args.llama_server, "--model", args.gguf, "--threads", threads, "--gpu-layers", 0 if on_cpu else 999]
    llama += ["--parallel", streams, "--ubatch-size", chunk, "--ctx-size", 1024 * streams, "--cache-ram", 0]
    return [list(map(str, command)) for command in (weir, llama + args.llama_flags)]


def compare(servers: list[Server], load: Load, rounds: int) -> bool:
    """Prints a row of the table, and says whether its target is met."""
    for server in servers:
        server.measure(load._replace(new_tokens=min(load.new_tokens, 2)))
    results = [[server.measure(load) for server in servers] for _ in range(rounds)]
    ours, theirs = (Rate(*map(max, zip(*rates, strict=True))) for rates in zip(*results, strict=True))
    ratio = ours.per_second / theirs.per_second
    print(
        f"| {load.name}, {load.streams} x ({load.prompt_tokens} + {load.new_tokens}) "
        f"| {ours.per_second:.1f} | {theirs.per_second:.1f} | {ratio:.2f} | {load.target_ratio} "
        f"| {ours.per_cpu_second / theirs.per_cpu_second:.2f} |",
        flush=True,
    )
    return ratio >= load.target_ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", choices=LOADS)
    parser.add_argument("--weir", required=True, help="a release build")
    parser.add_argument("--llama-server", required=True, help="built for this CPU, or with Vulkan")
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", required=True, help="the same model, converted without loss or quantized")
    parser.add_argument("--quantization", choices=["fp8", "mxfp4"], help="Weir's, to go with a quantized GGUF")
    parser.add_argument("--only", nargs="+", choices=[load.name for load in LOADS["cpu"]], help="these loads")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-flags", nargs=argparse.REMAINDER, default=[], help="all that follows")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        servers = [stack.enter_context(running(command)) for command in commands(args)]
        print("| Load | Weir, tok/s | llama.cpp, tok/s | Ratio | Target | Ratio by CPU time |")
        print("|---|---:|---:|---:|---:|---:|")
        loads = [load for load in LOADS[args.backend] if not args.only or load.name in args.only]
        met = [compare(servers, load, args.rounds) for load in loads]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
