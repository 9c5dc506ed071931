"""What someone who can read the network between Weir's processes sees."""

import struct

from cluster import eventually, prompt


def test_no_link_shows_a_prompt_or_what_names_it(cluster):
    prefill, decode = cluster.paced("prefill"), cluster.paced("decode")
    to_prefill, to_decode = cluster.proxy(prefill), cluster.proxy(decode)
    wires = [to_prefill.record(), to_decode.record()]
    router = cluster.router(prefill=[to_prefill], decode=[to_decode])
    eventually(lambda: len(router.healthy_workers()) == 2)
    # In MessagePack, as the router sends them, these tokens are a byte each. Between workers they are four.
    tokens = [8 + token % 120 for token in prompt(1, 600)]
    router.generate(tokens, 4, rid="a private name", cache_salt="a private salt")
    assert eventually(decode.kv_transfers) == [3]
    for wire in map(b"".join, wires):
        assert b"GET /weir/link" in wire and len(wire) > len(tokens)
        for private in bytes(tokens[:8]), struct.pack("<8I", *tokens[:8]), b"a private":
            assert private not in wire
