#!/usr/bin/env python3
"""Write random index keys and queries of Flash's shape, and each query's best 512 keys by float64 scores.

A context of N tokens has the first N / 4 keys. `best.N` lists their indices, best first.
"""
import argparse

import numpy as np
from safetensors.numpy import save_file

QUERIES, HEADS, WIDTH, KEEP = 8, 64, 128, 512


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    p.add_argument("out")
    p.add_argument("contexts", type=int, nargs="+")
    args = p.parse_args()
    rng = np.random.default_rng(0)
    # A learnt norm gives the channels of a key different sizes.
    keys = (rng.normal(size=(max(args.contexts) // 4, WIDTH)) * rng.lognormal(0, 0.5, WIDTH)).astype(np.float32)
    queries = rng.normal(size=(QUERIES, HEADS, WIDTH)).astype(np.float32)
    weights = rng.normal(size=(QUERIES, HEADS)).astype(np.float32)
    exact = keys.astype(np.float64)
    scores = np.stack([np.maximum(exact @ q.T, 0) @ w for q, w in zip(queries, weights, strict=True)])
    best = {f"best.{n}": np.argsort(-scores[:, :n // 4])[:, :KEEP].astype(np.uint32) for n in args.contexts}
    save_file({"keys": keys, "queries": queries, "weights": weights, **best}, args.out)


if __name__ == "__main__":
    main()
