"""A `weir serve` on loopback, and the logprobs that its /generate route reports."""

import contextlib
import http.client
import json
import math
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .job import Job

TOP_LOGPROBS = 32


class Scored(NamedTuple):
    token: int
    logprobs: dict[int, float]  # By id: the token's own, and those of the likeliest tokens in its place.


@dataclass
class Server:
    port: int
    job: Job

    def score(self, tokens: list[int]) -> list[Scored]:
        """Every token but the first, from prefill."""
        scored = self._generate("input", tokens, 1, logprob_start_len=0)
        if [entry.token for entry in scored] != tokens[1:]:
            raise ValueError("the scored tokens are not the prompt's")
        return scored

    def continue_greedily(self, tokens: list[int], count: int) -> list[Scored]:
        scored = self._generate("output", tokens, count)
        if len(scored) != count:
            raise ValueError(f"asked for {count} tokens and got {len(scored)}")
        if any(logprobs[token] < max(logprobs.values()) for token, logprobs in scored):
            raise ValueError("greedy sampling did not choose the likeliest token")
        return scored

    def tokenize(self, text: str) -> list[int]:
        return list(self._post("/v1/tokenize", {"prompt": text})["tokens"])

    def is_ready(self) -> bool:
        try:
            return self._request("GET", "/health")[0] == 200
        except ConnectionError:
            return False

    def _generate(self, side: str, tokens: list[int], count: int, **fields: Any) -> list[Scored]:
        fields |= {"input_ids": tokens, "return_logprob": True, "top_logprobs_num": TOP_LOGPROBS}
        fields["sampling_params"] = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        meta = self._post("/generate", fields)["meta_info"]
        places = zip(meta[f"{side}_token_logprobs"], meta[f"{side}_top_logprobs"], strict=True)
        # The prompt's first token has no logprob.
        scored = [Scored(own[1], {id_: logprob for logprob, id_, _ in [*top, own]}) for own, top in places if top]
        if not all(logprob is not None and math.isfinite(logprob) for _, row in scored for logprob in row.values()):
            raise ValueError("a logprob is not a finite number")
        return scored

    def _post(self, path: str, fields: dict[str, Any]) -> Any:
        status, body = self._request("POST", path, json.dumps(fields))
        if status != 200:
            raise ValueError(f"{path} answered {status}: {body[:300]!r}")
        return json.loads(body)

    def _request(self, method: str, path: str, body: str | None = None) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=self.job.seconds_left())
        with contextlib.closing(connection):
            connection.request(method, path, body, {"content-type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()


@contextlib.contextmanager
def serve(weir: list[str], checkpoint: Path, backend: str, job: Job) -> Iterator[Server]:
    """`weir` is the command up to `serve`, and any flags."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Server(probe.getsockname()[1], job)
    command = [*weir, "--model-path", str(checkpoint), "--backend", backend, "--port", str(server.port)]
    with job.start(command) as process:
        while not server.is_ready():
            if process.poll() is not None:
                raise RuntimeError(f"the server exited with {process.returncode}: {job.last_line()}")
            time.sleep(0.1)
        yield server
