"""A prefix hit that lands behind the window of the request that cached it."""

import contextlib

from models.comparison import Errors, random_text
from models.tiny_models import make_tokenizer
from models.variants import LONG_VARIANTS
from server.live_server import LiveServer

NAME = "gemma4_wide_window"
WINDOW = LONG_VARIANTS[NAME].config["sliding_window"]
REPLY = [70] * 40  # forced by a logit bias, which leaves the reported logprobs alone


@contextlib.contextmanager
def serving(lanner, *arguments):
    """Yields a function that completes a prompt of token ids."""

    def complete(prompt):
        request = {"prompt": prompt, "max_tokens": len(REPLY), "temperature": 0, "logprobs": 1}
        reply = server.json("/v1/completions", request | {"logit_bias": {REPLY[0]: 100}})
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]["logprobs"]["token_logprobs"], cached

    with LiveServer(lanner, *arguments) as server:
        yield complete


def test_a_prompt_that_shares_half_of_three_windows(device, lanner, tiny, oracle):
    shared = 3 * WINDOW // 2
    first = make_tokenizer().encode(random_text(3 * WINDOW)).ids
    second = first[:shared] + make_tokenizer().encode(random_text(9, seed=1)).ids
    options = [str(tiny(NAME).saved), "--device", device, "--deterministic", "--kv-memory", "64M"]
    with serving(lanner, *options) as complete:
        complete(first)
        reused, cached = complete(second)
    with serving(lanner, *options, "--no-prefix-cache") as complete:
        fresh, _ = complete(second)

    assert WINDOW <= cached <= shared
    assert reused == fresh
    wanted = oracle(NAME, second + REPLY)
    assert Errors.between(reused, wanted.exact[-len(REPLY) :]).within(wanted.limits(device))
