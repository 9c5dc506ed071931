"""Starts the built binary, which WEIR_BIN names, on a free loopback port."""

import contextlib
import os
import re
import subprocess
import time

import pytest

from cluster import Cluster


def pytest_configure(config):
    config.addinivalue_line("markers", "full_run: slow, and selected only by `tests/run --full`")


def pytest_collection_modifyitems(config, items):
    slow = [item for item in items if item.get_closest_marker("full_run") and "WEIR_FULL" not in os.environ]
    config.hook.pytest_deselected(items=slow)
    items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session")
def binary():
    if not os.environ.get("WEIR_BIN"):
        (pytest.fail if "CI" in os.environ else pytest.skip)("WEIR_BIN is not set; tests/run sets it")
    return os.environ["WEIR_BIN"]


@pytest.fixture
def cluster(binary, tmp_path):
    with Cluster(binary, tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def serve(binary, tmp_path_factory):
    """`with serve(*flags) as url` runs a worker on the CPU."""

    @contextlib.contextmanager
    def running(*flags):
        log = tmp_path_factory.mktemp("weir") / "log"
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("WEIR_", "SGLANG_"))}
        environment["XDG_STATE_HOME"] = str(log.parent)
        with log.open("w") as file:
            command = [binary, "serve", "--port", "0", "--backend", "cpu", *flags]
            server = subprocess.Popen(command, stderr=file, env=environment)
        try:
            deadline = time.monotonic() + 900  # The model may have to be downloaded.
            while not (ready := re.search(r"ready at (\S+)\n", log.read_text())):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield ready[1]
        finally:
            server.kill()
            server.wait()

    return running
