"""A router and two workers on hosts of their own, through packet loss and partitions, with the default timeouts.

As in test_faults.py, the workers' model is a clock whose tokens depend on every page, and a worker on its own gives the
reference. The faults are the kernel's, so TCP's retransmissions and ARP take part.
"""

import itertools
import re
import time

import pytest

from cluster import Cluster, eventually, prompt
from hosts import Network, can_make_hosts

pytestmark = pytest.mark.full_run

PEER_TIMEOUT_MS = 5000
# Well inside that, even when TCP has backed off.
SHORT_SECONDS = 1
MOVED = "moving a request"


@pytest.fixture(scope="module")
def alone(binary, tmp_path_factory):
    with Cluster(binary, tmp_path_factory.mktemp("alone")) as cluster:
        yield cluster.paced(None, "--step-ms", 0, "--prefill-tokens-per-second", 10**9).tokens


class Site:
    def __init__(self, network, alone):
        self.network, self.alone, self.topics = network, alone, itertools.count()
        self.prefill, self.decode = network.paced("prefill"), network.paced("decode")
        self.router = network.router(prefill=[self.prefill], decode=[self.decode])
        self.recovers()

    def stream(self, prompt_tokens, new_tokens):
        """The stream of a prompt that no worker has seen, and the tokens that it must give."""
        tokens = prompt(next(self.topics), prompt_tokens)
        expected = self.alone(tokens, new_tokens)
        return self.router.stream(tokens, new_tokens), expected

    def decoding(self):
        """A stream that has given its first tokens and has seconds to go, and the tokens that it still owes."""
        stream, expected = self.stream(600, 800)
        assert list(itertools.islice(stream, 20)) == expected[:20]
        return stream, expected[20:]

    def prefilling(self):
        """A stream whose 128 pages have started to arrive from the prefill worker, and its tokens."""
        started = self.stream(128 * 256, 20)
        eventually(lambda: 0 < self.prefill.load()["num_waiting_uncached_tokens"] < 120 * 256)
        return started

    def is_prefilled_remotely(self):
        before, ended = len(self.decode.kv_transfers()), self.endings()
        stream, expected = self.stream(600, 2)
        assert list(stream) == expected
        eventually(lambda: self.endings() > ended)
        return len(self.decode.kv_transfers()) > before

    def endings(self):
        return sum(worker.log.count('cause="length"') for worker in (self.prefill, self.decode))

    def recovers(self):
        """Checks that no work is left behind, and that both workers are used again."""
        eventually(lambda: all(process.is_idle() for process in (self.prefill, self.decode, self.router)))
        eventually(lambda: len(self.router.healthy_workers()) == 2)
        eventually(self.is_prefilled_remotely)


@pytest.fixture
def site(binary, tmp_path, alone):
    if not can_make_hosts():
        pytest.skip("network namespaces need ip, nft, and root with CAP_NET_ADMIN and CAP_SYS_ADMIN")
    with Network(binary, tmp_path) as network:
        site = Site(network, alone)
        yield site
        site.recovers()


def test_a_stream_and_its_remote_prefill_ride_out_packet_loss(site):
    with site.network.losing(3):
        stream, expected = site.stream(64 * 256, 800)
        assert list(stream) == expected
        assert site.network.dropped() > 20
    eventually(lambda: site.decode.kv_transfers()[-1] == 64)
    assert MOVED not in site.router.log


def test_heavy_packet_loss_may_break_links_but_changes_no_token(site):
    with site.network.losing(20):
        stream, expected = site.stream(16 * 256, 800)
        assert list(stream) == expected


def test_a_short_partition_only_pauses_a_stream(site):
    stream, expected = site.decoding()
    with site.network.partitioning(site.decode, site.router, site.prefill):
        time.sleep(SHORT_SECONDS)
    assert list(stream) == expected
    assert "cannot use the worker" not in site.router.log


def test_a_short_partition_only_pauses_a_remote_prefill(site):
    stream, expected = site.prefilling()
    with site.network.partitioning(site.prefill, site.router, site.decode):
        time.sleep(SHORT_SECONDS)
    assert list(stream) == expected
    eventually(lambda: site.decode.kv_transfers()[-1] == 128)


@pytest.mark.parametrize("stage", [Site.prefilling, Site.decoding])
def test_a_stream_ends_on_the_other_worker_while_its_own_is_cut_off(site, stage):
    stream, expected = stage(site)
    with site.network.partitioning(site.decode, site.router, site.prefill):
        assert list(stream) == expected
        eventually(site.decode.is_idle)
    assert site.router.log.count(MOVED) == 1


@pytest.mark.parametrize("direction", [1, -1], ids=["orders", "answers"])
def test_a_stream_moves_when_only_one_direction_is_cut(site, direction):
    stream, expected = site.stream(600, 2000)
    with site.network.muting((site.router, site.decode)[::direction]):
        assert list(stream) == expected
    assert site.router.log.count(MOVED) == 1


def test_a_stream_waits_out_a_partition_that_leaves_the_router_no_worker(site):
    stream, expected = site.decoding()
    with site.network.partitioning(site.router, site.prefill, site.decode):
        site.router.logs(MOVED)
        eventually(lambda: not site.router.healthy_workers() and site.decode.is_idle())
        assert [site.router.call("GET", path).status for path in ("/health", "/liveness")] == [503, 200]
    assert list(stream) == expected


def test_the_decode_worker_prefills_alone_while_only_the_workers_are_parted(site):
    stream, expected = site.prefilling()
    with site.network.partitioning(site.prefill, site.decode):
        assert list(stream) == expected
        eventually(site.prefill.is_idle)
        # The router still names the prefill worker. The outage is found once, and not by each request in turn.
        assert len(site.router.healthy_workers()) == 2
        assert not any(site.is_prefilled_remotely() for _ in range(5))
        waits = re.findall(r"queued_ms=(\d+)", site.decode.log)[-5:]
        assert [int(wait) >= PEER_TIMEOUT_MS for wait in waits] == [False] * 5
    assert MOVED not in site.router.log
