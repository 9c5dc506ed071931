"""Weir's processes on free loopback ports, for the scripts beside this file."""

import contextlib
import http.client
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TINY_V4 = Path(__file__).parents[1] / "tests/data/tiny-v4"
# Only a broken server is silent for this many seconds.
TIMEOUT = 600


@dataclass
class Server:
    port: int
    pid: int
    log_path: Path

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        return self.log_path.read_text()

    @contextlib.contextmanager
    def send(self, path: str, body: Any = None) -> Iterator[http.client.HTTPConnection]:
        """Gives the connection, whose response has yet to be read."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)) as connection:
            connection.request("GET" if body is None else "POST", path, body and json.dumps(body))
            yield connection

    def get(self, path: str) -> bytes:
        with self.send(path) as connection:
            return checked(connection.getresponse()).read()


class Failure(Exception):
    """The server answered with an error."""


def checked(response: http.client.HTTPResponse) -> http.client.HTTPResponse:
    if response.status != 200:
        raise Failure(f"{response.status}: {response.read().decode()}")
    return response


def events(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    """The JSON objects of a stream."""
    return (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))


def resident_bytes(pid: int) -> int:
    """Without mapped files, whose pages the kernel brings and drops as it likes. Linux only."""
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


@contextlib.contextmanager
def start(binary: str, *arguments: str, log_path: Path | None = None) -> Iterator[Server]:
    """Runs a subcommand that serves. Its records go to a temporary folder, and so does its log by default."""
    with tempfile.TemporaryDirectory() as folder, (log_path := log_path or Path(folder, "log")).open("w") as log:
        process = subprocess.Popen([binary, *arguments, "--port=0", f"--state-dir={folder}"], stderr=log)
        try:
            while not (ready := re.search(r"ready at \S+:(\d+)\n", log_path.read_text())):
                if process.poll() is not None:
                    raise SystemExit(f"the server did not start:\n{log_path.read_text()}")
                time.sleep(0.05)
            yield Server(int(ready[1]), process.pid, log_path)
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
