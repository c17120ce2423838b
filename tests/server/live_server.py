"""A running `lanner serve`, and the ways that the tests call it."""

import http.client
import json
import os
import re
import subprocess
import tempfile
import time
from functools import cached_property
from pathlib import Path

PATIENCE_SECONDS = 300
HI = [{"role": "user", "content": "hi"}]
# The least that each generating route takes.
REQUESTS = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 2},
    "/v1/completions": {"prompt": "hi", "max_tokens": 2},
    "/v1/responses": {"input": "hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": HI, "max_tokens": 2},
}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def events(response):
    """The (name, data) of each server-sent event, as it comes."""
    name = None
    for line in response:
        field, _, value = line.decode().rstrip("\n").partition(": ")
        if field == "event":
            name = value
        elif field == "data" and value != "[DONE]":
            yield name, json.loads(value)
            name = None


class HttpClient:
    """Calls whatever listens at its `url` and `port`."""

    # Strict validation holds each reply to the SDK's own types.
    @cached_property
    def openai(self):
        from openai import OpenAI

        return OpenAI(
            base_url=self.url + "/v1",
            api_key="none",
            max_retries=0,
            _strict_response_validation=True,
        )

    @cached_property
    def anthropic(self):
        from anthropic import Anthropic

        return Anthropic(
            base_url=self.url,
            api_key="none",
            max_retries=0,
            timeout=PATIENCE_SECONDS,
            _strict_response_validation=True,
        )

    @cached_property
    def ollama(self):
        from ollama import Client

        return Client(self.url, timeout=PATIENCE_SECONDS)

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with the request sent. A dict is sent as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def open(self, *request, **options):
        return self.send(*request, **options).getresponse()

    def json(self, *request, status=200, **options):
        with self.open(*request, **options) as response:
            body = response.read()
        assert response.status == status, body
        return json.loads(body)


class LiveServer(HttpClient):
    def __init__(self, lanner, *arguments, env=None):
        self._log = tempfile.NamedTemporaryFile()
        command = [lanner, "serve", "--port", "0", *map(str, arguments)]
        self.process = subprocess.Popen(command, stderr=self._log, env=os.environ | (env or {}))

    def __enter__(self):
        started = r"at https?://(?:127.0.0.1|0.0.0.0):(\d+)[\n\"]"
        wait_for(lambda: re.search(started, self.log) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.port = re.search(started, self.log)[1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            status = self.process.wait(PATIENCE_SECONDS)
        finally:
            self.process.kill()
        assert status == 0 and "Sanitizer" not in self.log, self.log[-20000:]

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def metrics(self, model=None):
        lines = self.open("/metrics").read().decode().splitlines()
        lines = [line for line in lines if model is None or f'model_name="{model}"' in line]
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {
            re.sub(r'\{model_name="[^"]*"\}', "", name): float(value) for name, value in samples
        }

    def loaded(self):
        return {model["name"] for model in self.json("/api/ps")["models"]}

    def load(self):
        """How many sequences are running and waiting, and the share of the pages in use."""
        metrics = self.metrics()
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return tuple(metrics[f"vllm:{name}"] for name in names)

    def wait_until_idle(self):
        wait_for(lambda: self.load() == (0, 0, 0))
