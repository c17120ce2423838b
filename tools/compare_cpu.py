#!/usr/bin/env python3
"""Time lanner's CPU backend against llama.cpp and ik_llama.cpp, and print the ratios.

    compare_cpu.py --llama LLAMA/llama-batched-bench --ik IK/llama-batched-bench --models DIR

Compile both peers for the processor at hand. Missing models are written into DIR by
synth_gguf.py. The engines take turns on the same file, and each keeps its best round, since noise
only ever slows a run. ik_llama.cpp gets the better of its runs with and without repacking.
"""

import argparse
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

TOOLS = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Case:
    model: str
    mix: str
    prefill_target: float | None
    decode_target: float
    prompt: int = 512
    batch: int = 1

    @property
    def name(self) -> str:
        return f"{self.model} {self.mix} prompt {self.prompt} batch {self.batch}"


CASES = [
    Case("llama-3.2-1b", "q4_k_m", 1.5, 1.15),
    Case("llama-3.2-1b", "q8_0", 1.5, 1.05),
    Case("llama-3.2-1b", "bf16", 1.1, 1.0),
    Case("llama-3.2-1b", "q4_k_m", None, 2.5, prompt=32, batch=8),
    Case("qwen3-0.6b", "q4_k_m", 1.5, 1.15),
    Case("qwen3-0.6b", "q4_k_m", 1.5, 2.0, prompt=8192),
    Case("qwen3.5-0.8b", "q4_k_m", 1.0, 1.0),
    Case("gpt-oss-20b", "mxfp4", 1.5, 1.1),
    Case("gemma-4-e4b", "q4_k_m", 1.5, 1.1),
]


@dataclass(frozen=True)
class Rates:
    """Tokens a second."""

    prefill: float = 0
    decode: float = 0

    def best_with(self, other: "Rates") -> "Rates":
        return Rates(max(self.prefill, other.prefill), max(self.decode, other.decode))


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr if "--json" not in words else done.stdout


def time_lanner(args: argparse.Namespace, case: Case, model: Path) -> Rates:
    shape = ["--prompt", case.prompt, "--generate", args.generate, "--batch", case.batch]
    options = ["--device", "cpu", "--threads", args.threads, "--repeat", 1, "--json"]
    [result] = json.loads(output_of(args.lanner, "bench", model, *shape, *options))
    return Rates(result["prefill_tokens_per_s"], result["decode_tokens_per_s"])


def time_peer(args: argparse.Namespace, case: Case, model: Path, command: list[str]) -> Rates:
    shape = ["-npp", case.prompt, "-ntg", args.generate, "-npl", case.batch]
    context = case.batch * (case.prompt + args.generate + 256)
    options = ["-m", model, "-t", args.threads, "-tb", args.threads, "-c", context]
    output = output_of(*command, *shape, *options)
    row = re.search(rf"^\| +{case.prompt} \|.*", output, re.MULTILINE)
    if row is None:
        sys.exit(f"{command[0]} printed no result; is it llama-batched-bench?")
    cells = row.group().split("|")
    return Rates(float(cells[6]), float(cells[8]))


def compare(args: argparse.Namespace, case: Case) -> None:
    model = args.models / f"{case.model}-{case.mix}.gguf"
    if not model.exists():
        partial = model.with_suffix(".partial")
        output_of(sys.executable, TOOLS / "synth_gguf.py", case.model, case.mix, partial)
        partial.rename(model)
    ours, llama, ik = Rates(), Rates(), Rates()
    for _ in range(args.rounds):
        ours = ours.best_with(time_lanner(args, case, model))
        if args.llama:
            llama = llama.best_with(time_peer(args, case, model, [args.llama]))
        for repack in ([], ["-rtr"]) if args.ik else ():
            ik = ik.best_with(time_peer(args, case, model, [args.ik, *repack]))

    def print_row(work: str, rates: list[float], target: float) -> None:
        cells = " | ".join(f"{rate:.1f}" if rate else "-" for rate in rates)
        ratio = rates[2] / max(rates[:2])
        print(
            f"| {case.model} {case.mix} | {work} | {cells} | {ratio:.2f} | {target} |", flush=True
        )

    if case.prefill_target:
        prefill = [llama.prefill, ik.prefill, ours.prefill]
        print_row(f"prefill {case.prompt}", prefill, case.prefill_target)
    work = f"decode, batch {case.batch}" if case.batch > 1 else f"decode at {case.prompt}"
    print_row(work, [llama.decode, ik.decode, ours.decode], case.decode_target)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--lanner", default=TOOLS.parent / "build" / "bin" / "lanner")
    parser.add_argument("--llama", help="llama.cpp's llama-batched-bench")
    parser.add_argument("--ik", help="ik_llama.cpp's llama-batched-bench")
    parser.add_argument("--models", type=Path, required=True, help="a folder; all take 23 GB")
    parser.add_argument("--only", default="", help="cases whose name has this, as 'q8_0'")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--generate", type=int, default=32, help="tokens to decode")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not args.llama and not args.ik:
        parser.error("give --llama, --ik or both")
    if min(args.threads, args.generate, args.rounds) < 1:
        parser.error("--threads, --generate and --rounds must be at least 1")
    cases = [case for case in CASES if args.only in case.name]
    if not cases:
        parser.error("--only matches none of:\n" + "\n".join(case.name for case in CASES))
    args.models.mkdir(parents=True, exist_ok=True)
    print("| model | work | llama.cpp | ik_llama.cpp | lanner | ratio | target |")
    print("|---|---|---|---|---|---|---|")
    for case in cases:
        compare(args, case)


if __name__ == "__main__":
    main()
