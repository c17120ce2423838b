#!/usr/bin/env python3
"""Time `lanner embed` against sentence-transformers on the CPU, and print the ratio.

    .env/test/bin/python tools/compare_embeddings.py [MODEL] [--threads N] [--quantize q8_0]

Both embed the same sentences of mixed lengths on the same threads, from text to vectors, with the
model already loaded. They take turns, and each keeps its best round, since noise only ever slows a
run. sentence-transformers, which sorts by length to pad less, gets the best of its batch sizes.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer

TARGET = 1.5
BATCH_SIZES = (16, 32, 128)
WORDS = """the of and to a in is that for it with as was on by at from this which are not have river
engine library winter market orchestra harbour election protein glacier railway festival compiler
kitchen telescope village treaty forest measured carried opened explained repaired borrowed ancient
quiet northern unusual seventeen 1987 quickly although between photosynthesis Amsterdam""".split()


def mixed_sentences(count: int) -> list[str]:
    """Of 3 to 100 words, log-normally: half have under 17."""
    rng = random.Random(0)
    lengths = [min(max(round(rng.lognormvariate(2.8, 0.7)), 3), 100) for _ in range(count)]
    return [" ".join(rng.choices(WORDS, k=length)).capitalize() + "." for length in lengths]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--lanner", default=Path(__file__).parent.parent / "build/bin/lanner")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quantize", help="for lanner alone")
    arguments = parser.parse_args()

    sentences = mixed_sentences(arguments.sentences)
    torch.set_num_threads(arguments.threads)
    peer = SentenceTransformer(arguments.model, device="cpu")
    peer.encode(sentences[:64])
    command = [arguments.lanner, "embed", arguments.model, "--device", "cpu", "--truncate"]
    command += ["--json", "--threads", str(arguments.threads)]
    command += ["--quantize", arguments.quantize] if arguments.quantize else []

    seconds: dict[str, list[float]] = {}
    for _ in range(arguments.rounds):
        ours = json.loads(subprocess.check_output(command, input="\n".join(sentences), text=True))
        seconds.setdefault("lanner", []).append(ours["seconds"])
        for size in BATCH_SIZES:
            start = time.perf_counter()
            theirs = peer.encode(sentences, batch_size=size, convert_to_tensor=True)
            taken = time.perf_counter() - start
            seconds.setdefault(f"sentence-transformers, batches of {size}", []).append(taken)

    rates = {name: len(sentences) / min(rounds) for name, rounds in seconds.items()}
    for name, rate in rates.items():
        print(f"{name:40} {rate:8.0f} sentences/s")
    ratio = rates.pop("lanner") / max(rates.values())
    cosine = torch.cosine_similarity(torch.tensor(ours["embeddings"]), theirs).min()
    print(f"{ours['prompt_tokens']} tokens; least cosine {cosine:.7f}")
    print(f"ratio {ratio:.2f}; the target is {TARGET}")
    return 0 if ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
