#!/usr/bin/env python3
"""Time decoding with and without --draft, on a task that copies its input and one that does not.

    bench_draft.py HuggingFaceTB/SmolLM2-360M-Instruct [--draft MODEL] [-- OPTIONS OF lanner run]

The two take turns, and the result is the median of the rounds' ratios. Their answers must be the
same, so on a GPU pass --deterministic. On a busy CPU, pass --processor-time and -- --threads 1.
"""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

FILE = '''def read_settings(path):
    """Reads lines of the form name = value."""
    settings = {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            if "=" not in line:
                raise ValueError(f"{path}:{number}: expected name = value")
            name, value = line.split("=", 1)
            settings[name.strip()] = value.strip()
    return settings


def write_settings(path, settings):
    """Writes them back, sorted by name."""
    with open(path, "w", encoding="utf-8") as file:
        for name in sorted(settings):
            file.write(f"{name} = {settings[name]}\\n")
'''

TASKS = {
    "edit": f"```python\n{FILE}```\n\nRename read_settings to load_config. Give the whole file.",
    "story": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
}


@dataclass(frozen=True)
class Run:
    answer: str
    tokens_per_s: float
    drafts: str
    tokens: int
    processor_seconds: float


def run(command: list[str]) -> Run:
    before = os.times()
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    after = os.times()
    speed = re.search(
        r"answer: (\d+) tokens?(?:, ([\d.]+) tokens/s)?(?: \| draft: (.*))?", done.stderr
    )
    if done.returncode != 0 or not speed:
        sys.exit(done.stderr)
    seconds = after.children_user - before.children_user
    return Run(done.stdout, float(speed[2] or 0), speed[3] or "no drafts", int(speed[1]), seconds)


def run_by_processor_time(command: list[str]) -> Run:
    """The command ends with its token limit. A limit of 1 times the loading and the prompt."""
    whole, first = run(command), run([*command[:-1], "1"])
    speed = (whole.tokens - 1) / (whole.processor_seconds - first.processor_seconds)
    return replace(whole, tokens_per_s=speed)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("options", nargs="*", help="for both runs")
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("--task", action="append", help="edit, story, or any prompt")
    parser.add_argument("--rounds", type=int, default=5)
    timing = parser.add_mutually_exclusive_group()
    timing.add_argument("--together", action="store_true", help="at once, to share the same noise")
    timing.add_argument("--processor-time", action="store_true", help="and not the clock's")
    parser.add_argument("--max-tokens", default="200")
    parser.add_argument("--lanner", default=str(Path(__file__).parent.parent / "build/bin/lanner"))
    arguments = parser.parse_intermixed_args()

    timed = run_by_processor_time if arguments.processor_time else run
    for task in arguments.task or TASKS:
        command = [arguments.lanner, "run", arguments.model, TASKS.get(task, task), "--seed", "1"]
        command += arguments.options
        if "--temperature" not in arguments.options:
            command += ["--temperature", "0"]
        commands = [
            [*command, "--draft", draft, "--max-tokens", arguments.max_tokens]
            for draft in ("none", arguments.draft)
        ]
        with ThreadPoolExecutor(2 if arguments.together else 1) as pool:
            orders = [-1 if turn % 2 else 1 for turn in range(arguments.rounds)]
            rounds = [list(pool.map(timed, commands[::order]))[::order] for order in orders]
        if len({one.answer for pair in rounds for one in pair}) > 1:
            sys.exit(f"{task}: the answers differ")
        speed = median(plain.tokens_per_s for plain, _ in rounds)
        ratios = sorted(drafted.tokens_per_s / plain.tokens_per_s for plain, drafted in rounds)
        print(
            f"{task}: {speed:.1f} tokens/s plain, and {median(ratios):.2f} times that with --draft "
            f"({ratios[0]:.2f} to {ratios[-1]:.2f}); {rounds[0][1].drafts}"
        )


if __name__ == "__main__":
    main()
