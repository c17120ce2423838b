"""Runs the fuzzers one after another, and stops at the first fault. `make fuzz` calls this."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzz.seeds import SEEDS


def fuzz(name, build, options, corpora, scratch):
    seeds = scratch / name
    seeds.mkdir()
    for number, seed in enumerate(SEEDS[name](scratch)):
        (seeds / str(number)).write_bytes(seed)
    # The first folder gains each input that reaches new code, so a later run carries on from it.
    corpus = corpora / name
    corpus.mkdir(parents=True, exist_ok=True)
    command = [build / "bin" / f"{name}_fuzzer", corpus, seeds, *options]
    command += [f"-artifact_prefix={build}/{name}-", "-timeout=120", "-close_fd_mask=2"]
    environment = os.environ | {"LANNER_FUZZ_MODELS": str(scratch), "TMPDIR": str(scratch)}
    environment.setdefault("ASAN_OPTIONS", "allow_addr2line=1")  # to name the lines of a stack
    done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-8000:])
    print(f"{name}:", re.search(r"Done (\d+ runs in \d+) second", done.stderr)[1], "s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("names", nargs="*", choices=SEEDS, help="all, if none is given")
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--seconds", type=int, help="for each, guided by clang's coverage")
    length.add_argument("--runs", type=int, help="for each, the same every time; needs no coverage")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options, corpora = [f"-max_total_time={args.seconds}"], args.build / "corpus"
        if args.runs:
            options = [f"-runs={args.runs}", "-seed=1", "-keep_seed=1"]
            corpora = Path(scratch, "corpus")
        for name in args.names or SEEDS:
            fuzz(name, args.build, options, corpora, Path(scratch))


if __name__ == "__main__":
    main()
