"""Starts the built binary, which WEIR_BIN names, on a free loopback port, and Chromium for the web pages."""

import contextlib
import os
import re
import subprocess
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from cluster import TIMEOUT, Cluster


def pytest_configure(config):
    config.addinivalue_line("markers", "full_run: slow, and selected only by `tests/run --full`")


def pytest_collection_modifyitems(config, items):
    slow = [item for item in items if item.get_closest_marker("full_run") and "WEIR_FULL" not in os.environ]
    config.hook.pytest_deselected(items=slow)
    items[:] = [item for item in items if item not in slow]


def pytest_runtest_logreport(report):
    """Adds a skipped test to the file that `tests/run` lists in its summary, as src/testing/skip.rs does."""
    if report.skipped and "WEIR_SKIPS" in os.environ:
        reason = report.longrepr[2].removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else "xfail"
        with open(os.environ["WEIR_SKIPS"], "a") as file:
            print("SKIP", report.nodeid.replace(" ", "_"), *reason.split(), file=file)


pytest_collectreport = pytest_runtest_logreport  # A module may skip itself as a whole.


def provided(variable):
    if not os.environ.get(variable):
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"{variable} is not set; tests/run sets it")
    return os.environ[variable]


@pytest.fixture(scope="session")
def binary():
    return provided("WEIR_BIN")


@pytest.fixture(scope="session")
def web_dist():
    return provided("WEIR_WEB_DIST")


@pytest.fixture(scope="module")
def chromium():
    """Headless, with WebGPU on SwiftShader, which runs on the CPU."""
    program = provided("WEIR_CHROMIUM")
    expect.set_options(timeout=TIMEOUT * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--enable-unsafe-webgpu"])


@pytest.fixture
def page(chromium):
    """A tab in a fresh profile. An uncaught exception or a breach of the content policy fails the test."""
    with chromium.new_context(viewport={"width": 1280, "height": 800}) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(TIMEOUT * 1000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        yield page
    assert not faults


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
