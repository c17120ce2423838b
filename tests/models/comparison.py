"""What it means for lanner to match Transformers."""

import contextlib
import random
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from transformers.models.gpt_neox import modeling_gpt_neox
from transformers.models.llama import modeling_llama

REFERENCE_LIMIT = 2e-3


def random_text(letters, seed=0):
    return "".join(
        random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz0123456789 ,.", k=letters)
    )


@torch.no_grad()
def all_logprobs(model, tokens):
    """Row i is the distribution of the token after tokens[i]."""
    # Transformers' Llama makes the frequencies of partial rope, but only GPT-NeoX applies them.
    partial = model.config.model_type == "llama" and "partial_rotary_factor" in (
        model.config.rope_parameters
    )
    turn = modeling_gpt_neox.apply_rotary_pos_emb
    patch = mock.patch.object(modeling_llama, "apply_rotary_pos_emb", turn)
    with patch if partial else contextlib.nullcontext():
        logits = model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
    return logits.float().log_softmax(-1)


def logprobs(model, tokens):
    """Entry i scores tokens[i + 1], as in `lanner eval`."""
    return all_logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]].cpu().numpy()


@dataclass(frozen=True)
class Errors:
    quartile: float  # the upper one
    worst: float

    @classmethod
    def between(cls, got, wanted):
        assert len(got) == len(wanted)
        errors = np.abs(np.asarray(got, dtype=float) - wanted)
        return cls(np.quantile(errors, 0.75), errors.max())

    def within(self, limits):
        return self.quartile <= limits.quartile and self.worst <= limits.worst

    def __repr__(self):
        return f"(upper quartile {self.quartile:.2g}, worst {self.worst:.2g})"


@dataclass(frozen=True)
class Oracle:
    """Transformers' logprobs for one text, in float32 and in bfloat16."""

    exact: np.ndarray
    bf16: np.ndarray
    chooses: bool = False

    def limits(self, device, times=1):
        if device == "reference":
            return Errors(REFERENCE_LIMIT, REFERENCE_LIMIT)
        own = Errors.between(self.bf16, self.exact)
        # Any rounding can flip a choice, after which a token's error has no bound.
        return Errors(2 * times * own.quartile, np.inf if self.chooses else 3 * times * own.worst)

    def check(self, got, device):
        errors, limits = Errors.between(got, self.exact), self.limits(device)
        print(f"{device}: errors {errors}, limits {limits}")
        assert errors.within(limits)
