#!/usr/bin/env python3
"""Stream many completions at once from a server on this machine, and print its decode rate.

    load_test.py http://127.0.0.1:8000 --streams 64 --prompt 256 --generate 512

The rate is taken while every stream is decoding: from the last one's first token to the first
one's last. It compares with `lanner bench --batch 64` on the same lengths. Any server with
OpenAI's routes and `ignore_eos` will do. Needs only the standard library.
"""

import argparse
import bisect
import ipaddress
import json
import multiprocessing
import os
import random
import re
import selectors
import socket
import statistics
import sys
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

SILENCE_SECONDS = 600
LAST_EVENT = b"data: [DONE]"


@dataclass
class Stream:
    """When each piece of a reply came. Nothing is parsed until all the streams have ended."""

    sent: float
    pieces: list[tuple[float, bytes]] = field(default_factory=list)


@dataclass
class Timeline:
    """How many tokens a stream had delivered at each moment."""

    sent: float
    times: list[float]
    tokens: list[float]

    def tokens_at(self, moment: float) -> float:
        after = min(bisect.bisect_right(self.times, moment), len(self.times) - 1)
        share = (moment - self.times[after - 1]) / (self.times[after] - self.times[after - 1])
        return self.tokens[after - 1] + share * (self.tokens[after] - self.tokens[after - 1])


def make_request(args: argparse.Namespace, host: str) -> bytes:
    body: dict[str, object] = {
        "max_tokens": args.generate,
        "temperature": args.temperature,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    # Random prompts share no prefix. Every vocabulary has the ids under 256.
    if args.chat:
        digits = "".join(random.choices("0123456789", k=args.prompt))
        body["messages"] = [{"role": "user", "content": digits}]
    else:
        body["prompt"] = random.choices(range(32, 256), k=args.prompt)
    payload = json.dumps(body)
    lines = [
        f"POST /v1/{'chat/' if args.chat else ''}completions HTTP/1.1",
        f"Host: {host}",
        "Content-Type: application/json",
        f"Content-Length: {len(payload)}",
        "Connection: close",
        *([f"Authorization: Bearer {args.api_key}"] if args.api_key else []),
    ]
    return "\r\n".join([*lines, "", payload]).encode()


def receive(address: tuple[str, int], requests: list[bytes]) -> list[Stream]:
    streams = []
    with selectors.DefaultSelector() as selector:
        for request in requests:
            connection = socket.create_connection(address)
            connection.sendall(request)
            streams.append(Stream(time.monotonic()))
            selector.register(connection, selectors.EVENT_READ, (connection, streams[-1]))
        while selector.get_map():
            ready = selector.select(SILENCE_SECONDS)
            if not ready:
                raise TimeoutError(f"the server sent nothing for {SILENCE_SECONDS} s")
            for key, _ in ready:
                connection, stream = key.data
                if piece := connection.recv(1 << 16):
                    stream.pieces.append((time.monotonic(), piece))
                else:
                    selector.unregister(connection)
                    connection.close()
    return streams


def timeline_of(stream: Stream) -> Timeline:
    whole = b"".join(piece for _, piece in stream.pieces)
    usage = re.findall(rb'"completion_tokens": ?(\d+)', whole)
    if not usage or LAST_EVENT not in whole:
        sys.exit(f"error: a stream did not finish: {whole[-400:].decode(errors='replace')}")
    ends = [text.end() for text in re.finditer(rb'"(?:text|content|reasoning)": ?"[^"]', whole)]
    times: list[float] = []
    counts: list[int] = []
    received = 0
    for moment, piece in stream.pieces:
        received += len(piece)
        if (count := bisect.bisect_right(ends, received)) > (counts[-1] if counts else 0):
            times.append(moment)
            counts.append(count)
    if len(times) < 2:
        sys.exit("error: a stream's text came all at once; raise --generate or --temperature")
    # A token that is part of a character has no event of its own, so scale to the server's count.
    return Timeline(stream.sent, times, [count * int(usage[-1]) / len(ends) for count in counts])


def summarize(timelines: list[Timeline]) -> dict[str, float]:
    begin = max(timeline.times[0] for timeline in timelines)
    end = min(timeline.times[-1] for timeline in timelines)
    if end <= begin:
        sys.exit("error: the streams never all ran at once; raise --generate or the server's batch")
    decoded = sum(timeline.tokens_at(end) - timeline.tokens_at(begin) for timeline in timelines)
    elapsed = max(t.times[-1] for t in timelines) - min(t.sent for t in timelines)
    return {
        "streams": len(timelines),
        "decode_tokens_per_s": decoded / (end - begin),
        "seconds_all_running": end - begin,
        "overall_tokens_per_s": sum(timeline.tokens[-1] for timeline in timelines) / elapsed,
        "median_seconds_to_first_token": statistics.median(t.times[0] - t.sent for t in timelines),
    }


def loopback_address(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname or ""
    if parts.scheme != "http" or not ipaddress.ip_address(host).is_loopback:
        raise ValueError(url)
    return host, parts.port or 80


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", type=loopback_address, help="such as http://127.0.0.1:8000")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--prompt", type=int, default=256, help="tokens; digits with --chat")
    parser.add_argument("--generate", type=int, default=512)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--chat", action="store_true", help="use /v1/chat/completions")
    parser.add_argument("--api-key")
    parser.add_argument("--processes", type=int, default=max(1, len(os.sched_getaffinity(0)) // 4))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if min(args.streams, args.prompt, args.generate, args.processes) < 1:
        parser.error("counts must be at least 1")

    requests = [make_request(args, f"localhost:{args.url[1]}") for _ in range(args.streams)]
    shares = [(args.url, requests[i :: args.processes]) for i in range(args.processes)]
    try:
        with multiprocessing.Pool(args.processes) as pool:
            streams = [stream for share in pool.starmap(receive, shares, 1) for stream in share]
    except OSError as error:
        sys.exit(f"error: {args.url[0]} port {args.url[1]}: {error}")
    summary = summarize([timeline_of(stream) for stream in streams])
    if args.json:
        print(json.dumps(summary))
    else:
        for name, value in summary.items():
            print(f"{name.replace('_', ' '):30} {round(value, 2)}")


if __name__ == "__main__":
    main()
