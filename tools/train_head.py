#!/usr/bin/env python3
"""Train a small EAGLE-3 draft head on a model's own answers.

    train_head.py HuggingFaceTB/SmolLM2-135M-Instruct head/ [--prompts FILE] [--epochs N]
    lanner run HuggingFaceTB/SmolLM2-135M-Instruct "Write a story about a heron." --draft head/

It needs torch and transformers, and uses a GPU if there is one. The default prompts all ask for
stories, so that minutes on one core are enough; the head then guesses other text poorly. The last
tenth of the prompts is held out, and it prints how often the head guesses their answers right. Let
those be unlike the rest: a small model answers like prompts alike, and a head learns that by heart.
"""

# Parts of torch and transformers have no types, or types that their own examples break.
# mypy: allow-untyped-calls, disable-error-code="operator,arg-type,call-arg,union-attr,assignment"

import argparse
import itertools
import json
import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

SUBJECTS = "fox robot sailor queen farmer dragon child cat baker pilot owl".split()
PLACES = "forest city desert village castle harbor garden mountain school island".split()
OTHER_SUBJECTS, OTHER_PLACES = "heron knight dog miner".split(), "swamp cave park".split()
GENERATING_BATCH, TRAINING_BATCH = 64, 2
DEPTH = 2  # of the drafts that are trained


@dataclass(frozen=True)
class Answer:
    tokens: Tensor
    streams: Tensor  # [token, the three depths side by side]
    final: Tensor  # what the model's output head reads
    start: int  # of the reply


def story_prompts() -> list[str]:
    """The last tenth shares no subject and no place with the rest."""
    pairs = [*itertools.product(SUBJECTS, PLACES), *itertools.product(OTHER_SUBJECTS, OTHER_PLACES)]
    return [f"Write a short story about a {who} in a {where}." for who, where in pairs]


@torch.no_grad()
def answer(model: Any, prompts: Tensor, tokens: int, depths: list[int]) -> list[Answer]:
    """Greedy replies to prompts of one length, with the hidden states that made them."""
    cache = transformers.DynamicCache(config=model.config)
    rows, streams, finals = [prompts], [], []
    for _ in range(tokens):
        own = model.base_model(rows[-1], cache=cache, output_hidden_states=True)
        streams.append(torch.cat([own.hidden_states[depth] for depth in depths], -1).float())
        finals.append(own.last_hidden_state.float())
        rows.append(model.lm_head(own.last_hidden_state[:, -1:]).argmax(-1))
    parts = (torch.cat(part, 1) for part in (rows[:-1], streams, finals))
    return [Answer(a, b, c, prompts.shape[1]) for a, b, c in zip(*parts, strict=True)]


def collect(
    model: Any, name: str, texts: list[str], tokens: int, depths: list[int]
) -> list[Answer]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    answers = []
    for _, alike in itertools.groupby(sorted(prompts, key=len), len):
        for batch in torch.tensor(list(alike), device=model.device).split(GENERATING_BATCH):
            answers += answer(model, batch, tokens, depths)
    return answers


class Head(nn.Module):
    def __init__(self, config: transformers.LlamaConfig, output: Tensor, gain: Tensor) -> None:
        super().__init__()
        width = config.hidden_size

        def norm() -> nn.Module:
            return llama.LlamaRMSNorm(width, config.rms_norm_eps)

        self.fc_norm = nn.ModuleList(norm() for _ in range(3))
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = norm()
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * width, outputs, bias=False))
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self.norm = norm()
        self.norm.weight = nn.Parameter(gain.float().clone())
        self.lm_head = nn.Linear(width, len(output), bias=False)
        self.lm_head.weight = nn.Parameter(output.float().clone(), requires_grad=False)

    def step(self, embedded: Tensor, states: Tensor) -> Tensor:
        """Each row takes the state of the row before it."""
        layer, before = self.midlayer, nn.functional.pad(states[:, :-1], (0, 0, 1, 0))
        both = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(before)], -1)
        turns = self.rotary(before, torch.arange(before.shape[1], device=before.device)[None])
        x = before + layer.self_attn(both, turns, None)[0]
        after: Tensor = x + layer.mlp(layer.post_attention_layernorm(x))
        return after

    def forward(self, embedded: Tensor, streams: Tensor) -> list[Tensor]:
        """The states of a draft's first guess at each row, of its second, and so on."""
        parts = zip(self.fc_norm, streams.chunk(3, -1), strict=True)
        states = [self.fc(torch.cat([norm(part) for norm, part in parts], -1))]
        for _ in range(DEPTH):
            states.append(self.step(embedded, states[-1]))
        return states[1:]


def guess(head: Head, table: Tensor, batch: list[Answer]) -> tuple[list[Tensor], Tensor]:
    """The head's logits at each depth, and the model's final states, on the replies' rows."""

    def padded(parts: list[Tensor]) -> Tensor:
        return nn.utils.rnn.pad_sequence(parts, batch_first=True)

    tokens = padded([one.tokens for one in batch])
    rows = [torch.arange(len(one.tokens), device=tokens.device) >= one.start for one in batch]
    replies = padded(rows)
    states = head(table[tokens].float(), padded([one.streams for one in batch]))
    logits = [head.lm_head(head.norm(state[replies])) for state in states]
    return logits, padded([one.final for one in batch])[replies]


def train(head: Head, table: Tensor, answers: list[Answer], epochs: int) -> None:
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), fused=True)
    starts = range(0, len(answers), TRAINING_BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, epochs * len(starts), pct_start=0.05, cycle_momentum=False
    )
    for _ in range(epochs):
        random.shuffle(answers)
        for first in starts:
            logits, final = guess(head, table, answers[first : first + TRAINING_BATCH])
            # Sharpened, since what counts is the model's first choice.
            wanted = (2 * head.lm_head(final)).softmax(-1)
            torch.stack(
                [nn.functional.cross_entropy(one, wanted) for one in logits]
            ).sum().backward()
            nn.utils.clip_grad_norm_(head.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prompts", type=Path, help="a file with a prompt on each line")
    parser.add_argument("--tokens", type=int, default=96, help="of each answer")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--vocabulary", type=int, default=2048, help="the tokens that it can guess")
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32
    )
    model = model.to(device).eval().requires_grad_(False)
    layers = model.config.num_hidden_layers
    depths = [layers // 2, 3 * layers // 4, layers - 1]
    texts = arguments.prompts.read_text().splitlines() if arguments.prompts else story_prompts()
    began = time.process_time()
    if len(texts) < 2:
        parser.error("it needs two prompts or more")
    kept = len(texts) - max(len(texts) // 10, 1)
    answers, held_out = (
        collect(model, arguments.model, part, arguments.tokens, depths)
        for part in (texts[:kept], texts[kept:])
    )

    # The tokens that were used, and then the lowest numbers, which tokenizers give to common ones.
    output, table = model.lm_head.weight, model.get_input_embeddings().weight
    uses = torch.cat([one.tokens for one in answers]).bincount(minlength=len(output))
    tokens = uses.argsort(descending=True, stable=True)[: arguments.vocabulary].sort().values
    keys = (
        "hidden_size",
        "num_attention_heads",
        "num_key_value_heads",
        "rms_norm_eps",
        "vocab_size",
    )
    config = {key: getattr(model.config, key) for key in (*keys, "max_position_embeddings")}
    config |= {"num_hidden_layers": 1, "intermediate_size": 2 * config["hidden_size"]}
    config |= {"rope_theta": 10000.0}
    own_config = transformers.LlamaConfig(**config, attn_implementation="sdpa")
    head = Head(own_config, output[tokens], model.base_model.norm.weight).to(device)
    train(head, table, answers, arguments.epochs)

    with torch.no_grad():
        logits, final = guess(head, table, held_out)
        right = [tokens[one.argmax(-1)] == model.lm_head(final).argmax(-1) for one in logits]
    shares = " and ".join(f"{one.float().mean():.0%}" for one in right)
    print(f"held out: {shares} of first and second guesses are right, at temperature 0")
    print(f"{len(answers)} answers; {time.process_time() - began:.0f} s of processor time")

    tensors = {name: one.bfloat16().cpu() for name, one in head.state_dict().items()}
    tensors["d2t"] = tokens.cpu() - torch.arange(len(tokens))
    config |= {"model_type": "llama", "draft_vocab_size": len(tokens), "fc_norm": True}
    config |= {"eagle_aux_hidden_state_layer_ids": depths}
    arguments.folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, arguments.folder / "model.safetensors")
    (arguments.folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
