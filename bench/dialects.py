"""One greedy turn of a conversation in each of the API's dialects, and its reply in a form that they all share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from servers import Failure

Json = dict[str, Any]


@dataclass
class Reply:
    """What must not depend on caches, batches, workers or streaming."""

    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    finish: str | None = None
    output_tokens: int = 0

    def add(self, text: str | None = None, finish: str | None = None, usage: Json | None = None) -> None:
        self.text += text or ""
        self.finish = finish or self.finish
        if usage:
            self.output_tokens = usage.get("completion_tokens") or usage["output_tokens"]


@dataclass(frozen=True)
class Dialect:
    path: str
    # From the texts so far, which alternate between the user and the model, and the sampling fields.
    body: Callable[[list[str], Json], Json]
    # Adds a whole response, or one event of a stream.
    absorb: Callable[[Reply, Json], None]

    def read(self, pieces: Iterable[Json]) -> Reply:
        reply = Reply()
        for piece in pieces:
            if piece.get("error") or piece.get("type") == "response.failed":
                raise Failure(str(piece))
            self.absorb(reply, piece)
        return reply


def messages(texts: list[str]) -> list[Json]:
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]


def absorb_chat(reply: Reply, piece: Json) -> None:
    reply.add(usage=piece.get("usage"))
    for choice in piece["choices"]:
        reply.add((choice.get("message") or choice["delta"]).get("content"), choice["finish_reason"])
        reply.logprobs += [token["logprob"] for token in (choice.get("logprobs") or {}).get("content", [])]


def absorb_completion(reply: Reply, piece: Json) -> None:
    reply.add(usage=piece.get("usage"))
    for choice in piece["choices"]:
        reply.add(choice["text"], choice["finish_reason"])
        reply.logprobs += (choice.get("logprobs") or {}).get("token_logprobs", [])


def absorb_message(reply: Reply, piece: Json) -> None:
    for part in [piece, *piece.get("content", []), piece.get("delta", {})]:
        reply.add(part.get("text"), part.get("stop_reason"), part.get("usage"))


def absorb_response(reply: Reply, piece: Json) -> None:
    if piece.get("type") == "response.output_text.delta":
        reply.add(piece["delta"])
    for item in piece.get("output", []):
        reply.add("".join(part["text"] for part in item["content"]))
    whole = piece.get("response", piece)
    reply.add(finish=whole.get("status"), usage=whole.get("usage"))


def absorb_generated(reply: Reply, piece: Json) -> None:
    """Each event holds everything so far."""
    meta = piece["meta_info"]
    reply.text, reply.logprobs = piece["text"], [entry[0] for entry in meta["output_token_logprobs"]]
    reply.add(finish=(meta["finish_reason"] or {}).get("type"), usage=meta)


USAGE = {"stream_options": {"include_usage": True}}
DIALECTS = [
    Dialect(
        "/v1/chat/completions",
        lambda texts, sampling: {"messages": messages(texts), "logprobs": True, **USAGE, **sampling},
        absorb_chat,
    ),
    Dialect(
        "/v1/completions",
        lambda texts, sampling: {"prompt": "".join(texts), "logprobs": 0, **USAGE, **sampling},
        absorb_completion,
    ),
    Dialect("/v1/messages", lambda texts, sampling: {"messages": messages(texts), **sampling}, absorb_message),
    Dialect("/v1/responses", lambda texts, sampling: {"input": messages(texts), **sampling}, absorb_response),
    Dialect(
        "/generate",
        lambda texts, sampling: {"text": "".join(texts), "return_logprob": True, "sampling_params": sampling},
        absorb_generated,
    ),
]
