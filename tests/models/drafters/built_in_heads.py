"""Tiny random heads that are stored in their models' checkpoints."""

import copy
import itertools
from functools import cached_property
from unittest import mock

import gguf
import torch
from models.drafters.head_parts import (
    Head,
    causal_mask,
    randomize,
)
from models.tiny_models import edit_json, edit_tensors
from models.variants import FULL
from transformers.masking_utils import create_compression_mask
from transformers.modeling_layers import MtpLayer, MtpLayerHC

from models import tiny_gguf


class Mtp(Head):
    """Transformers' own decoder layer, under the names that checkpoints give the head."""

    def build(self):
        index = self.text.config.layer_types.index(FULL)
        norm = type(self.text.norm)
        modules = {
            "fc": torch.nn.Linear(2 * self.width, self.width, bias=False),
            "layers": torch.nn.ModuleList([type(self.text.layers[0])(self.text.config, index)]),
        }
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            modules[name] = norm(self.width, self.config["rms_norm_eps"])
        self.own = randomize(torch.nn.ModuleDict(modules), self.tiny.variant)

    @cached_property
    def safetensors(self):
        own = {f"mtp.{name}": one.bfloat16() for name, one in self.own.state_dict().items()}
        edit_tensors(self.tiny.saved, lambda saved: saved.update(own))
        return self.tiny.saved, "mtp"

    def gguf_tensors(self):
        arch = tiny_gguf.ARCHITECTURES[self.config["model_type"]]
        names = gguf.get_tensor_name_map({v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[arch], 16)
        own = {
            "fc": "eh_proj",
            "pre_fc_norm_embedding": "enorm",
            "pre_fc_norm_hidden": "hnorm",
            "norm": "shared_head_norm",
        }
        for key, weight in self.own.state_dict().items():
            if module := own.get(key.removesuffix(".weight")):
                yield f"blk.{self.layers}.nextn.{module}.weight", weight + (weight.dim() == 1)
                continue
            key = key.replace("layers.0.", f"model.layers.{self.layers}.")
            for name, tensor in tiny_gguf.laid_out(arch, self.tiny.variant, key, weight):
                yield names.get_name(name, try_suffixes=(".weight",)), tensor

    def write_gguf(self, path, keeps):
        named = tiny_gguf.named_tensors

        def with_head(*arguments):
            own = dict(itertools.chain(named(*arguments), self.gguf_tensors()))
            return [(name, tensor) for name, tensor in own.items() if keeps(name)]

        keys = {"block_count": self.layers + 1, "nextn_predict_layers": 1}
        with mock.patch.object(tiny_gguf, "named_tensors", with_head):
            return self.tiny.write_gguf(path, keys=keys, matrix_type=tiny_gguf.Type.F32)

    @cached_property
    def gguf(self):
        return self.write_gguf(self.root / "whole.gguf", lambda name: True), "mtp"

    def write_lone_gguf(self, path):
        return self.write_gguf(path, lambda name: "blk." not in name or f".{self.layers}." in name)

    def step(self, tokens, states):
        own = self.own
        both = [own.pre_fc_norm_embedding(self.text.embed_tokens(tokens))]
        x = own.fc(torch.cat([*both, own.pre_fc_norm_hidden(states)], -1))
        turns = self.text.rotary_emb(x, torch.arange(x.shape[1])[None])
        x = own.layers[0](x, position_embeddings=turns, attention_mask=causal_mask(x.shape[1]))
        return own.norm(x), self.model.lm_head(own.norm(x))

    def logits(self, tokens, guesses):
        return self.chain(self.run_model(tokens).last_hidden_state[0], tokens, guesses)


class LayerAfterLast(Head):
    """Transformers' MtpLayer, as DeepSeek and GLM store it."""

    def build(self):
        kinds = type(self.text.layers[0]), type(self.text.norm)
        self.own = randomize(MtpLayer(self.text.config, *kinds, self.layers - 1), self.tiny.variant)

    @cached_property
    def safetensors(self):
        own = {"embed_tokens.weight": self.text.embed_tokens.weight.detach()}
        for name, weight in self.own.state_dict().items():
            own[name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")] = weight
        own = {f"model.layers.{self.layers}.{name}": one.bfloat16() for name, one in own.items()}
        edit_tensors(self.tiny.saved, lambda saved: saved.update(own))
        return self.tiny.saved, "mtp"

    def step(self, tokens, states):
        positions = torch.arange(states.shape[1])[None]
        turns, mask = self.text.rotary_emb(states, positions), causal_mask(states.shape[1])
        x = self.own(self.text.embed_tokens(tokens), states, turns, mask, positions, None)
        return x, self.model.lm_head(x)

    logits = Mtp.logits


class NemotronMtp(Head):
    """Transformers' blocks of attention and of experts, joined as vLLM joins them."""

    def build(self):
        block, norm = type(self.text.layers[0]), type(self.text.norm_f)
        first, last = block(self.text.config, 1), block(self.text.config, 2)
        first.enorm, first.hnorm, last.final_layernorm = (
            norm(self.width, self.config["layer_norm_epsilon"]) for _ in range(3)
        )
        first.eh_proj = torch.nn.Linear(2 * self.width, self.width, bias=False)
        self.own = randomize(torch.nn.ModuleList([first, last]), self.tiny.variant)

    @cached_property
    def safetensors(self):
        own = {}
        for name, weight in self.own.state_dict().items():
            module, _, part = f"mtp.layers.{name}".rpartition(".")
            if not module.endswith(".experts"):
                own[f"{module}.{part}"] = weight
                continue
            own |= {f"{module}.{i}.{part}.weight": one for i, one in enumerate(weight)}
        own = {name: one.bfloat16() for name, one in own.items()}
        edit_tensors(self.tiny.saved, lambda saved: saved.update(own))
        edit_json(self.tiny.saved / "config.json", num_nextn_predict_layers=1)
        return self.tiny.saved, "mtp"

    def step(self, tokens, states):
        first, last = self.own
        embedded = self.model.get_input_embeddings()(tokens)
        x = first.eh_proj(torch.cat([first.enorm(embedded), first.hnorm(states)], -1))
        x = last.final_layernorm(last(first(x, attention_mask=causal_mask(x.shape[1]))))
        return x, self.model.lm_head(x)

    logits = Mtp.logits


class StreamsMtp(Head):
    """Transformers' MtpLayerHC, as Qwen4 stores it. Its indexer has the budget for every key."""

    def build(self):
        self.own_config = copy.deepcopy(self.text.config)
        self.own_config.indexer_budget = 128
        mixer = self.text.hyper_connection_mixer
        kinds = type(self.text.layers[1]), type(mixer.hc_norm), type(mixer)
        self.own = randomize(MtpLayerHC(self.own_config, *kinds, 1), self.tiny.variant)

    @cached_property
    def safetensors(self):
        names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
        names |= {"e_proj": "fc_embedding", "h_proj": "fc_hidden", "mtp_block": "layers.0"}
        own = {}
        for name, weight in self.own.state_dict().items():
            module, rest = name.split(".", 1)
            own[f"mtp.{names.get(module, module)}.{rest}"] = weight.bfloat16()
        edit_tensors(self.tiny.saved, lambda saved: saved.update(own))
        edit_json(self.tiny.saved / "config.json", mtp_num_hidden_layers=1)
        return self.tiny.saved, "mtp"

    @staticmethod
    def with_streams(module, *arguments, **options):
        """What the module's last mixer takes, and what the module gives."""
        taken = []
        with module.hyper_connection_mixer.register_forward_pre_hook(lambda _, x: taken.extend(x)):
            output = module(*arguments, **options)
        return taken[0], output

    def step(self, tokens, states):
        embedded, positions = self.text.embed_tokens(tokens), torch.arange(states.shape[1])[None]
        turns = self.text.rotary_emb(embedded, positions.expand(3, 1, -1))
        mask = create_compression_mask(self.own_config, embedded, None)
        streams, x = self.with_streams(self.own, embedded, states, turns, mask, positions, None)
        return streams, self.model.lm_head(x)

    def logits(self, tokens, guesses):
        streams, _ = self.with_streams(self.text, torch.tensor([tokens[:-1]]), use_cache=False)
        return self.chain(streams[0], tokens, guesses)
