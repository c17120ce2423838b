#!/usr/bin/env python3
"""Load a server on this machine as its users would, and print what they would see, as JSON.

    serve_load.py 8000 --users 256 --prompt 1000 --generate 1000 --rounds 2
    serve_load.py 8000 --users 32 --prompt 1000 --generate 200 --rounds 12 --history 8000
    serve_load.py 8000 --users 1 --prompt 16 --generate 1 --rounds 10 --model a --model b

Each user sends a completion, reads the whole stream, and sends the next. With --history a user is
an agent: it starts from that many tokens of its own, and each prompt extends the one before. With
several --model, each user asks them in turn. The rate is all output tokens over the whole run,
prefill included. Any server with OpenAI's routes and `ignore_eos` will do. Needs only the standard
library.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import sys
import time
from dataclasses import dataclass, field

REQUEST_SECONDS = 3600


@dataclass
class Seen:
    first_token_seconds: list[float] = field(default_factory=list)
    gap_seconds: list[float] = field(default_factory=list)
    output_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0


def make_request(args: argparse.Namespace, model: str, prompt: list[int]) -> bytes:
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": args.generate,
        "temperature": args.temperature,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    payload = json.dumps(body)
    head = [
        "POST /v1/completions HTTP/1.1",
        f"Host: localhost:{args.port}",
        "Content-Type: application/json",
        f"Content-Length: {len(payload)}",
        "Connection: close",
        *([f"Authorization: Bearer {args.api_key}"] if args.api_key else []),
    ]
    return "\r\n".join([*head, "", payload]).encode()


async def stream_one(args: argparse.Namespace, request: bytes, seen: Seen) -> None:
    last, times, usage, tail = time.monotonic(), seen.first_token_seconds, None, b""
    reader, writer = await asyncio.open_connection("127.0.0.1", args.port)
    writer.write(request)
    # Only the line with the usage is parsed, so that the clients keep up with a GPU.
    async for line in reader:
        tail = line
        if b'"completion_tokens"' in line:
            usage = json.loads(line.removeprefix(b"data:"))["usage"]
        elif b'"text"' in line:
            now = time.monotonic()
            times.append(now - last)
            last, times = now, seen.gap_seconds
    writer.close()
    if not usage or usage["completion_tokens"] != args.generate:
        raise OSError(f"a stream ended early: {usage or tail.decode(errors='replace')}")
    seen.output_tokens += usage["completion_tokens"]
    seen.prompt_tokens += usage["prompt_tokens"]
    seen.cached_tokens += (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


async def be_a_user(args: argparse.Namespace, user: int, seen: Seen) -> None:
    # Many distinct tokens, so that a router spreads them over its experts. The first are special.
    token_ids = range(args.vocabulary // 100, args.vocabulary)
    history = random.choices(token_ids, k=args.history)
    for turn in range(args.rounds):
        prompt = history + random.choices(token_ids, k=args.prompt)
        history = prompt if args.history else []
        request = make_request(args, args.model[(user + turn) % len(args.model)], prompt)
        await asyncio.wait_for(stream_one(args, request, seen), REQUEST_SECONDS)


def run_users(args: argparse.Namespace, users: range) -> Seen:
    seen = Seen()

    async def together() -> None:
        await asyncio.gather(*(be_a_user(args, user, seen) for user in users))

    random.seed()  # or each process would send the same prompts
    asyncio.run(together())
    return seen


def milliseconds(seconds: list[float]) -> dict[str, float]:
    ranked = sorted(seconds) or [0.0]
    places = {"p50": 0.5, "p99": 0.99, "max": 1}
    return {
        name: round(1000 * ranked[int(at * (len(ranked) - 1))], 1) for name, at in places.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("port", type=int)
    parser.add_argument("--users", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2, help="requests of each user")
    parser.add_argument("--prompt", type=int, default=1000, help="new tokens in each")
    parser.add_argument("--generate", type=int, default=1000)
    parser.add_argument("--history", type=int, default=0)
    parser.add_argument("--temperature", type=float, default=1)
    parser.add_argument("--vocabulary", type=int, default=30_000, help="ids stay under this")
    parser.add_argument("--model", action="append", help="may be repeated")
    parser.add_argument("--api-key", default=os.environ.get("LANNER_API_KEY"))
    parser.add_argument("--processes", type=int, default=6)
    args = parser.parse_args()
    if min(args.users, args.rounds, args.prompt, args.generate, args.processes) < 1:
        parser.error("counts must be at least 1")
    args.model = args.model or ["default"]

    count = min(args.processes, args.users)
    with multiprocessing.Pool(count) as pool:
        began = time.monotonic()
        try:
            parts = pool.starmap(
                run_users, [(args, range(i, args.users, count)) for i in range(count)], 1
            )
        except (OSError, asyncio.TimeoutError) as error:
            sys.exit(f"error: port {args.port}: {str(error) or 'a request took too long'}")
        seconds = time.monotonic() - began
    output, prompt = sum(p.output_tokens for p in parts), sum(p.prompt_tokens for p in parts)
    summary = {
        "output_tokens": output,
        "output_tokens_per_s": round(output / seconds),
        "seconds": round(seconds, 1),
        "first_token_ms": milliseconds([t for part in parts for t in part.first_token_seconds]),
        "gap_ms": milliseconds([t for part in parts for t in part.gap_seconds]),
        "cached_share": round(sum(part.cached_tokens for part in parts) / prompt, 2),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
