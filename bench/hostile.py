"""The hostile neighbours of neighbours.py. Each runs against a router on the loopback until it is cancelled."""

import asyncio
import collections
import contextlib
import itertools
import json
import os
import re
import resource
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

MIB = 1 << 20
# Another client's address, which is on the loopback too.
SOURCE = "127.0.0.2"
# A neighbour waits this long between requests, so that the test is of what one costs and not of how many arrive.
PAUSE = 0.1
# A request that lasts longer than this has outlasted the queue, and so is running, though it may have no status yet.
HELD_AFTER = 5
# The default of --max-payload-size.
BODY_BYTES = 32 * MIB


@dataclass
class Client:
    port: int
    worker: str
    # How often each status, each error's message and a reply's end have been seen.
    outcomes: collections.Counter[str] = field(default_factory=collections.Counter)

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port, local_addr=(SOURCE, 0))
            try:
                yield reader, writer
            finally:
                writer.transport.abort()
        except ConnectionError:
            self.outcomes["reset"] += 1

    def head(self, line: str, length: int, host: str = "127.0.0.1") -> bytes:
        authority = f"{host}:{self.port}"
        fields = f"host: {authority}\r\norigin: http://{authority}\r\nconnection: close\r\ncontent-length: {length}"
        return f"{line} HTTP/1.1\r\n{fields}\r\n\r\n".encode()

    async def drain(self, reader: asyncio.StreamReader) -> None:
        self.outcomes[(await reader.readline())[9:12].decode() or "closed"] += 1
        while data := await reader.read(MIB):
            if error := re.search(rb'"message": ?"([^"]*)', data[-1000:]):
                self.outcomes[re.sub(r"\d+", "N", error[1].decode(errors="replace"))[:100]] += 1
            if re.search(rb'"finish_reason": ?"', data[-1000:]):
                self.outcomes["finished"] += 1

    async def call(self, line: str, body: Any = None, host: str = "127.0.0.1") -> None:
        text = b"" if body is None else json.dumps(body).encode()
        async with self.connect() as (reader, writer):
            writer.write(self.head(line, len(text), host) + text)
            held = asyncio.get_running_loop().call_later(HELD_AFTER, self.outcomes.update, ["held"])
            try:
                await self.drain(reader)
            finally:
                held.cancel()
        await asyncio.sleep(PAUSE)

    async def complete(self, **fields: Any) -> None:
        await self.call("POST /v1/completions", {"prompt": "a", "temperature": 0, **fields})


async def slow_grammar(client: Client) -> None:
    """The grammar is ambiguous, so each mask costs more than the last, and no model comes upon its ending."""
    while True:
        await client.complete(ebnf='root ::= s "qxzj."\ns ::= s s | [a-z ]', max_tokens=4000, stream=True)


async def large_enum(client: Client) -> None:
    """Each schema has 200 kB and is new, so that no cache of grammars holds it."""
    for serial in itertools.count():
        schema = {"enum": [f"{serial}-{os.urandom(6).hex()}" for _ in range(11_000)]}
        response_format = {"type": "json_schema", "json_schema": {"name": "pick", "schema": schema}}
        await client.complete(response_format=response_format, n=128, max_tokens=32, temperature=1)


async def every_slot(client: Client) -> None:
    """Twice as many long choices as there are slots, and at a high priority."""
    greedy = {"prompt": ["a", "b"], "n": 128, "max_tokens": 8000, "ignore_eos": True, "temperature": 1}

    async def keep_asking(priority: int) -> None:
        while True:
            await client.complete(**greedy, priority=priority)

    await asyncio.gather(keep_asking(0), keep_asking(100))


async def prompt_logprobs(client: Client) -> None:
    """Whole replies of ever more choices, so that one is near any limit and some are past it."""
    for n in itertools.cycle([1, 4, 16, 64, 128]):
        await client.complete(prompt=list(range(8, 208)) * 10, echo=True, logprobs=20, n=n, max_tokens=1)


async def hold(client: Client, connections: int, data: bytes) -> None:
    """Keeps connections open after they have sent `data`, and replaces those that are closed."""

    async def keep_one(delay: float) -> None:
        await asyncio.sleep(delay)
        while True:
            async with client.connect() as (reader, writer):
                for start in range(0, len(data), MIB):
                    writer.write(data[start : start + MIB])
                    await writer.drain()
                client.outcomes[f"sent {len(data) // MIB} MiB"] += 1
                await client.drain(reader)
            await asyncio.sleep(2)

    await asyncio.gather(*(keep_one(2 * at / connections) for at in range(connections)))


async def idle_connections(client: Client) -> None:
    """More than the default of --max-connections."""
    await hold(client, 5000, b"")


async def half_sent_bodies(client: Client) -> None:
    """Large bodies that lack their last byte fill the room for bodies, and small ones what those leave."""
    sizes = {BODY_BYTES: 36, MIB: 64, 16 << 10: 128, 512: 64}
    bodies = {size: client.head("POST /v1/completions", size) + b" " * (size - 1) for size in sizes}
    await asyncio.gather(*(hold(client, count, bodies[size]) for size, count in sizes.items()))


async def rebinding_page(client: Client) -> None:
    """A page whose own name has come to mean the loopback, so that its Origin matches its Host."""
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
    while True:
        await client.call("POST /v1/chat/completions", chat, "rebound.example")
        await client.call("POST /flush_cache", None, "rebound.example")
        await client.call(f"DELETE /workers/{client.worker}", None, "rebound.example")


Behaviour = Callable[[Client], Coroutine[Any, Any, None]]


def run(behaviour: Behaviour, client: Client, seconds: float) -> collections.Counter[str]:
    """Meant for a process of its own. A real neighbour has its own machine, so this one takes only spare CPU time."""
    os.nice(19)
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    with contextlib.suppress(TimeoutError):
        asyncio.run(asyncio.wait_for(behaviour(client), seconds))
    return client.outcomes
