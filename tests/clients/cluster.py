"""Weir's processes on free loopback ports, a client for them, and a proxy that injects faults."""

import contextlib
import http.client
import json
import os
import random
import re
import socket
import statistics
import subprocess
import threading
import time
from pathlib import Path

from gpu_host import oracle
from gpu_host.job import Job
from gpu_host.server import Server

TINY_V4 = str(Path(__file__).parents[1] / "data/tiny-v4")
# Only a broken server takes this long.
TIMEOUT = 120
# A prompt of 2,048 tokens takes four steps and a quarter of a second, and makes 184 kB of pages.
PACE = [
    "--step-ms",
    "4",
    "--prefill-tokens-per-second",
    "8000",
    "--chunked-prefill-size",
    "512",
    "--shrink-state",
    "50",
]


def follows_the_oracle(server):
    """Checks the 32 likeliest tokens at each decoded position of the golden reply.

    Returns how many requests that took: the reply is taken up again wherever it leaves the golden one.
    """
    reference = oracle.read_golden(Path(TINY_V4), Path(TINY_V4, "golden/long"), oracle.PRESETS[0])
    errors = oracle.decode_errors(Server(server.port, Job(server.log_path, time.monotonic() + 3600)), reference)
    print(f"{len(errors)} positions: median error {statistics.median(errors):.3f}, maximum {max(errors):.3f}")
    assert len(errors) >= 32 and statistics.median(errors) < oracle.ROUNDED_LIMITS["median"], errors
    return len(reference.tokens) - reference.prompt_length - len(errors)


def eventually(probe, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not (found := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def prompt(topic, length):
    """Starts every longer prompt of the same topic."""
    return random.Random(topic).choices(range(8, 256), k=length)


def body(tokens, new_tokens, **fields):
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 1, "sampling_seed": 7}
    return {"input_ids": tokens, "sampling_params": sampling, **fields}


class Process:
    def __init__(self, command, log, environment):
        self.log_path, self.port = log, None
        with log.open("w") as file:
            self.child = subprocess.Popen(command, stdout=file, stderr=file, env=environment)

    def ready(self):
        self.port = int(self.logs(r"ready at http://127.0.0.1:(\d+)", timeout=900)[1])
        return self

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_path.read_text()

    def logs(self, pattern, timeout=TIMEOUT):
        def probe():
            ended, found = self.child.poll() is not None, re.search(pattern, self.log)
            assert found or not ended, self.log
            return found

        return eventually(probe, timeout)

    def kill(self):
        self.child.kill()
        self.child.wait()

    def send(self, method, path, payload=None):
        """Returns the connection, whose response has yet to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=900)
        connection.request(method, path, payload and json.dumps(payload), {"content-type": "application/json"})
        return connection

    def call(self, method, path, payload=None):
        with contextlib.closing(self.send(method, path, payload)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def json(self, method, path, payload=None):
        response = self.call(method, path, payload)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def generate(self, tokens, new_tokens, **fields):
        return self.json("POST", "/generate", body(tokens, new_tokens, **fields))

    def tokens(self, tokens, new_tokens):
        return self.generate(tokens, new_tokens)["output_ids"]

    def stream(self, tokens, new_tokens):
        """Returns once the request is admitted. Workers must have --incremental-streaming-output."""
        response = self.send("POST", "/generate", body(tokens, new_tokens, stream=True)).getresponse()
        assert response.status == 200, response.read()

        def ids():
            with response:
                for line in response:
                    if line.startswith(b"data: {"):
                        event = json.loads(line[6:])
                        if "error" in event:
                            raise RuntimeError(event["error"]["message"])
                        yield from event["output_ids"]

        return ids()

    def load(self):
        return self.json("GET", "/v1/loads")["loads"][0]

    def is_idle(self):
        gauges = ("num_running_reqs", "num_waiting_reqs", "num_waiting_uncached_tokens", "num_used_tokens")
        return not any(map(self.load().get, gauges))

    def healthy_workers(self):
        return [worker["url"] for worker in self.json("GET", "/workers")["workers"] if worker["is_healthy"]]

    def kv_transfers(self):
        """The pages received for each request that another worker prefilled."""
        return [int(pages) for pages in re.findall(r"prefilled_by=.*received_pages=(\d+)", self.log)]


class Cluster(contextlib.ExitStack):
    """Starts processes that share a generated secret, and kills them at the end."""

    def __init__(self, binary, folder):
        super().__init__()
        self.binary, self.folder, self.processes = binary, folder, []
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("WEIR_", "SGLANG_"))}
        # Tuning under ptxsim would take its two minutes, and leave its choices to every other test.
        self.environment = {**inherited, "XDG_STATE_HOME": str(folder), "WEIR_DISABLE_AUTOTUNE": "true"}

    def new_process(self, command, log):
        return Process(command, log, self.environment)

    def spawn(self, *command):
        process = self.new_process(list(map(str, command)), self.folder / f"{len(self.processes)}.log")
        self.processes.append(process)
        self.callback(lambda: (process.kill(), print(process.child.args, process.log[-3000:], sep="\n")))
        return process

    def start(self, *arguments):
        return self.spawn(self.binary, *arguments).ready()

    def worker(self, role, *flags, command=("serve", "--backend", "cpu")):
        common = ["--port", 0, "--model-path", TINY_V4, "--incremental-streaming-output", "--local-prefill-tokens", 0]
        mode = ["--disaggregation-mode", role, "--disaggregation-bootstrap-port", 0] if role else []
        return self.start(*command, *common, *mode, *flags)

    def paced(self, role, *flags):
        return self.worker(role, *PACE, *flags, command=("bench", "worker"))

    def router(self, *flags, prefill=(), decode=(), regular=()):
        named = {"--prefill": prefill, "--decode": decode, "--worker-urls": regular}
        workers = [word for flag, servers in named.items() for server in servers for word in (flag, server.url)]
        return self.start("router", "--port", 0, *workers, *flags)

    def proxy(self, server):
        return self.enter_context(contextlib.closing(Proxy(server.port)))


class Proxy:
    """Passes connections on to a port, and can harm what comes back."""

    def __init__(self, port):
        self.target, self.connections, self.fault, self.recording = port, 0, None, None
        self.struck = threading.Event()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.accept, daemon=True).start()

    def arm(self, fault, after_bytes):
        """`fault` gets the data with which some connection passes `after_bytes` more, once, and returns what to send."""
        self.struck.clear()
        self.fault = (fault, after_bytes, {})

    def record(self):
        """Returns a list that gets all that is sent to the port from now on."""
        self.recording = []
        return self.recording

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def accept(self):
        while True:
            try:
                near, _ = self.listener.accept()
            except OSError:
                return
            self.connections += 1
            threading.Thread(target=self.serve, args=(near,), daemon=True).start()

    def serve(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", self.target)) as far:
            forward = threading.Thread(target=self.copy, args=(near, far, self.overhear), daemon=True)
            forward.start()
            self.copy(far, near, self.harm)
            forward.join()

    def overhear(self, _, data):
        if self.recording is not None:
            self.recording.append(data)
        return data

    def harm(self, source, data):
        if armed := self.fault:
            fault, after_bytes, seen = armed
            seen[source] = seen.get(source, 0) + len(data)
            if seen[source] > after_bytes:
                self.fault = None
                self.struck.set()
                return fault(data)
        return data

    @staticmethod
    def copy(source, sink, alter):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 14):
                sink.sendall(alter(source, data))
        for end in source, sink:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def cut(_):
    raise ConnectionResetError


def corrupt(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def drop(_):
    return b""


def delay(data):
    time.sleep(1)
    return data
