#!/usr/bin/env python3
"""Prints a model's perplexity on a text, as it is stored and with each `--quantization`.

The text is cut into windows that are scored alone, each from its second token on. The last two columns
compare each cast with the first row: how often the likeliest token is the same, and the mean change
in a token's logprob, whatever its sign.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import servers


class Scored(NamedTuple):
    logprob: float
    likeliest: int


def post(server: servers.Server, path: str, body: dict[str, Any]) -> Any:
    with server.send(path, body) as connection:
        return json.load(servers.checked(connection.getresponse()))


def score(server: servers.Server, text: str, window: int) -> list[Scored]:
    tokens = post(server, "/tokenize", {"prompt": text})["tokens"]
    if len(tokens) < 2:
        raise SystemExit("the text must have at least two tokens")
    scored = []
    for start in range(0, len(tokens), window):
        body = {"input_ids": tokens[start : start + window], "sampling_params": {"max_new_tokens": 1}}
        body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
        info = post(server, "/generate", body)["meta_info"]
        pairs = zip(info["input_token_logprobs"][1:], info["input_top_logprobs"][1:], strict=True)
        scored += [Scored(own[0], top[0][1]) for own, top in pairs]
    return scored


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("text", type=Path)
    parser.add_argument("--model-path", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--window", type=int, default=1024, help="in tokens")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="all that follows goes to `weir serve`")
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig")
    print("| Weights | Tokens | Perplexity | Same likeliest token | Mean change in logprob |")
    print("|---|---:|---:|---:|---:|")
    stored: list[Scored] = []
    for cast in [None, "fp8", "mxfp4"]:
        flags = ["--model-path", args.model_path, *(["--quantization", cast] if cast else []), *args.flags]
        with servers.start(args.binary, "serve", *flags) as server:
            scored = score(server, text, args.window)
        stored = stored or scored
        pairs, count = list(zip(scored, stored, strict=True)), len(scored)
        perplexity = math.exp(-sum(token.logprob for token in scored) / count)
        same = sum(got.likeliest == want.likeliest for got, want in pairs) / count
        change = sum(abs(got.logprob - want.logprob) for got, want in pairs) / count
        print(f"| {cast or 'as stored'} | {count} | {perplexity:.2f} | {same:.1%} | {change:.3f} |", flush=True)


if __name__ == "__main__":
    main()
