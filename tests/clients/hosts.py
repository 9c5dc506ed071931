"""Hosts in network namespaces of their own, joined by a switch that can lose packets. It needs Linux and root.

The switch has a namespace too, so nothing is added to the machine's own network. It drops packets with nftables, since
not every kernel has netem, and as on a real network the sender is not told.
"""

import contextlib
import ctypes
import json
import os
import re
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster import Cluster, Process

CLONE_NEWNET = 0x40000000
CAP_NET_ADMIN, CAP_SYS_ADMIN = 12, 21
RULES = """
flush ruleset
table bridge switch {
    counter dropped {}
    chain forward {
        type filter hook forward priority 0
        %s
    }
}
"""


def can_make_hosts():
    """Root in a container usually lacks the capabilities."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")):
        return False
    held = int(re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[1], 16)
    return all(held >> capability & 1 for capability in (CAP_NET_ADMIN, CAP_SYS_ADMIN))


def run(*command, stdin=None):
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


class Guest(Process):
    """A process on a host. The test talks to it over that host's loopback, which loses nothing."""

    def __init__(self, host, command, log, environment):
        super().__init__(["ip", "netns", "exec", host.namespace, *command, "--host", "0.0.0.0"], log, environment)
        self.host = host

    def ready(self):
        self.port = int(self.logs(r"ready at http://0.0.0.0:(\d+)")[1])
        return self

    @property
    def url(self):
        return f"http://{self.host.address}:{self.port}"

    def send(self, *request):
        def from_inside():
            with open(f"/run/netns/{self.host.namespace}") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return Process.send(self, *request)

        # A namespace is entered by one thread, and a socket stays in the one where it was made.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(from_inside).result()


class Host:
    def __init__(self, namespace, number):
        self.namespace, self.port, self.address = namespace, f"port{number}", f"192.0.2.{number}"


class Network(Cluster):
    """A cluster in which each process gets a host to itself."""

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.switch = self.add_namespace()
            run("ip", "-n", self.switch, "link", "add", "bridge0", "up", "type", "bridge")
            on_failure.pop_all()
        return self

    def add_namespace(self):
        name = f"weir-test-{uuid.uuid4().hex[:12]}"
        run("ip", "netns", "add", name)
        self.callback(run, "ip", "netns", "delete", name)
        return name

    def new_process(self, command, log):
        host = Host(self.add_namespace(), len(self.processes) + 1)
        inside = ("ip", "-n", host.namespace)
        run(*inside, "link", "add", "eth0", "type", "veth", "peer", "name", host.port, "netns", self.switch)
        run("ip", "-n", self.switch, "link", "set", host.port, "master", "bridge0", "up")
        run(*inside, "address", "add", f"{host.address}/24", "dev", "eth0")
        # Otherwise 64 kB would cross the switch as one packet.
        run(*inside, "link", "set", "eth0", "gso_max_segs", "1", "up")
        run(*inside, "link", "set", "lo", "up")
        # Hosts share no files, and so no generated secret.
        private = {"XDG_STATE_HOME": str(self.folder / host.namespace), "WEIR_PEER_SECRET": self.switch}
        return Guest(host, command, log, self.environment | private)

    def nft(self, *arguments, stdin=None):
        return run("ip", "netns", "exec", self.switch, "nft", *arguments, stdin=stdin)

    def dropped(self):
        """The packets that the present fault has dropped."""
        return json.loads(self.nft("--json", "list", "counters"))["nftables"][-1]["counter"]["packets"]

    @contextlib.contextmanager
    def dropping(self, *matches):
        self.nft("--file", "-", stdin=RULES % "\n".join(f"{match} counter name dropped drop" for match in matches))
        try:
            yield
            assert self.dropped() > 0, "the fault touched nothing"
        finally:
            self.nft("flush", "ruleset")

    def losing(self, percent):
        """Every packet between two hosts is lost with this chance."""
        return self.dropping(f"numgen random mod 100 < {percent}")

    def muting(self, *pairs):
        """Nothing passes from the first process of a pair to the second."""
        return self.dropping(*(f"iifname {source.host.port} oifname {sink.host.port}" for source, sink in pairs))

    def partitioning(self, process, *others):
        """Nothing passes between a process and the others, in either direction."""
        return self.muting(*(pair for other in others for pair in [(process, other), (other, process)]))
