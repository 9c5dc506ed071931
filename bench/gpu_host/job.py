"""Child processes that share a log and a deadline, and never outlive the script."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

Process = subprocess.Popen[bytes]

# How long to wait for a killed process. One that is stuck in the GPU's driver may never end.
REAP_SECONDS = 3

_running: set[Process] = set()
_ending = threading.Event()


class Skipped(Exception):
    """This host lacks what the stage needs."""


class Overran(Exception):
    """The stage's time is up."""


class Outcome(NamedTuple):
    passed: bool
    note: str
    data: Any = None


@dataclass
class Job:
    log: Path
    deadline: float

    @property
    def results(self) -> Path:
        """Where a command may write JSON, which is kept even if the command then fails or overruns."""
        return self.log.with_suffix(".json")

    def read_results(self) -> Any:
        try:
            return json.loads(self.results.read_text())
        except (OSError, ValueError):
            return None

    def seconds_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0 or _ending.is_set():
            raise Overran
        return left

    def last_line(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines() if self.log.exists() else []
        return lines[-1] if lines else ""

    @contextlib.contextmanager
    def start(self, command: list[str]) -> Iterator[Process]:
        self.seconds_left()
        with self.log.open("a") as log:
            print("$", shlex.join(command), file=log, flush=True)
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
        _running.add(process)
        try:
            yield process
        finally:
            _running.discard(process)
            _kill(process)

    def run(self, command: list[str]) -> int:
        with self.start(command) as process:
            try:
                return process.wait(self.seconds_left())
            except subprocess.TimeoutExpired:
                raise Overran from None


def kill_all() -> None:
    """Ends every job, in whichever thread."""
    _ending.set()
    for process in list(_running):
        _kill(process)


def _kill(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait(REAP_SECONDS)
