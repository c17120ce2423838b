"""Tiny random draft heads: each one's files, and its logits as an outside oracle computes them.

An oracle takes the tokens so far, of which the model has run all but the last, and the guesses that
were made. Row i of its result scores guess i.
"""

import copy
import dataclasses
import itertools
import json
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gguf
import numpy as np
import torch
import transformers
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from models.tiny_models import TinyModel, edit_json, edit_tensors, random_weight
from models.tiny_vision import SEERS, TinySeer
from models.variants import FULL, LONG_VARIANTS, SLIDING, VARIANTS, VOCABULARY
from safetensors.torch import save_file
from transformers.masking_utils import create_compression_mask
from transformers.modeling_layers import MtpLayer, MtpLayerHC
from transformers.models.llama import modeling_llama

from models import tiny_gguf

LAYERS = 14  # enough for a head to read three of them, and to be cheaper than the model
# Checking a guess is cheap only where the weights outweigh the cache, as they do in real models.
SMALL_CACHE = {"num_key_value_heads": 1, "intermediate_size": 320}
SMALL_CACHES = {
    "llama": SMALL_CACHE,
    "qwen3": SMALL_CACHE | {"head_dim": 32},
    "gemma4_donors": SMALL_CACHE | {"head_dim": 32, "global_head_dim": 64},
}
NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 16)


def target_changes(name, for_engine):
    """For a model whose logits are compared, or one for which the engine finds that drafts pay."""
    variant = VARIANTS[name]
    # Rounding flips a choice of experts now and then, and each flip causes more in later layers.
    # After 14, half of the tokens have one, also between Transformers' bfloat16 and float32.
    layers = 2 if variant.chooses and not for_engine else LAYERS
    changes = {"num_hidden_layers": layers} | (SMALL_CACHES.get(name, {}) if for_engine else {})
    if types := variant.text_config.get("layer_types"):
        changes["layer_types"] = types[:2] * (layers // 2)
    if "hybrid_override_pattern" in variant.text_config:
        pattern = "M*E" * (layers // 2)
        changes |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    return changes


def target_model(name, root, for_engine):
    variant = VARIANTS[name]
    config = variant.config_with(target_changes(name, for_engine))
    changed = dataclasses.replace(variant, config=config)
    with mock.patch.dict(LONG_VARIANTS, {name: changed}):
        return TinyModel(name, root)


def randomize(module, variant):
    torch.manual_seed(1)
    for name, weight in module.state_dict().items():
        if weight.is_floating_point():
            weight.copy_(random_weight(name, weight.shape, variant).bfloat16())
    return module.eval()


def save_folder(folder, config, tensors):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: one.clone() for name, one in tensors.items()}, folder / "model.safetensors")
    return folder


def save_gguf(path, arch, keys, tensors):
    writer = gguf.GGUFWriter(path, arch)
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
    for key, value in keys.items():
        name = key if key.startswith("tokenizer.") else f"{arch}.{key}"
        adders.get(type(value), writer.add_array)(name, value)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor.numpy()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_names(tensors, own, names=NAMES):
    """`own` replaces parts of the names that gguf's map lacks."""

    def translate(name):
        if not any(part in name for part in own):
            return names.get_name(f"model.{name}", try_suffixes=(".weight",))
        for part, spelling in own.items():
            name = name.replace(part, spelling)
        return name.replace("layers.", "blk.")

    return {translate(name): tensor for name, tensor in tensors.items()}


def causal_mask(rows):
    return torch.full((rows, rows), -torch.inf).triu(1)[None, None]


class Head:
    """`files` gives the model and the `--draft` to run, from safetensors or from GGUF."""

    def __init__(self, tiny, root, **settings):
        self.root = Path(root)
        self.tiny = tiny
        self.config = self.tiny.variant.text_config
        self.layers = self.config["num_hidden_layers"]
        self.width = self.config["hidden_size"]
        self.settings = settings
        self.model = self.tiny.model()
        self.text = getattr(self.model.model, "language_model", self.model.model)
        self.outputs = {}  # of the model, by its tokens: every device and container asks again
        self.build()

    def files(self, container):
        return self.safetensors if container == "safetensors" else self.gguf

    def run_model(self, tokens, **options):
        known = tuple(tokens[:-1])
        if known not in self.outputs:
            options |= {"output_hidden_states": True, "use_cache": False}
            self.outputs[known] = self.text(torch.tensor([known]), **options)
        return self.outputs[known]

    def chain(self, states, tokens, guesses):
        """Row p joins token p to state p - 1, with zeros before the first."""
        states = torch.cat([torch.zeros_like(states[:1]), states])
        rows = []
        for count in range(len(guesses)):
            state, logits = self.step(torch.tensor([tokens + guesses[:count]]), states[None])
            states = torch.cat([states, state[0, -1:]])
            rows.append(logits[0, -1])
        return torch.stack(rows)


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


class Eagle3(Head):
    """Transformers' Llama layer, with an attention that reads twice the width."""

    TOKENS = 100

    def build(self):
        keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
        keys += ("vocab_size", "max_position_embeddings", "rms_norm_eps")
        self.own_config = {key: self.config[key] for key in keys}
        self.own_config |= {"model_type": "llama", "num_hidden_layers": 1, "rope_theta": 700.0}
        config = transformers.AutoConfig.for_model(**self.own_config, attn_implementation="eager")

        def norm(width):
            return modeling_llama.LlamaRMSNorm(width, config.rms_norm_eps)

        layer = modeling_llama.LlamaDecoderLayer(config, 0)
        layer.hidden_norm = norm(self.width)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, torch.nn.Linear(2 * self.width, outputs, bias=False))
        modules = {"midlayer": layer, "norm": norm(self.width)}
        modules["fc"] = torch.nn.Linear(3 * self.width, self.width, bias=False)
        modules["lm_head"] = torch.nn.Linear(self.width, self.TOKENS, bias=False)
        if self.settings.get("norm_before_fc"):
            modules["input_norm"] = norm(3 * self.width)
        if self.settings.get("fc_norm"):
            modules["fc_norm"] = torch.nn.ModuleList(norm(self.width) for _ in range(3))
        self.own = randomize(torch.nn.ModuleDict(modules), VARIANTS["llama"])
        self.tokens = torch.randperm(VOCABULARY)[: self.TOKENS].sort().values
        self.rotary = modeling_llama.LlamaRotaryEmbedding(config)
        self.depths = self.settings.get(
            "eagle_aux_hidden_state_layer_ids", [2, LAYERS // 2, LAYERS - 3]
        )

    @cached_property
    def safetensors(self):
        config = {"draft_vocab_size": self.TOKENS} | self.settings
        if self.settings:  # as the speculators library writes it
            config |= {"speculators_model_type": "eagle3"}
            config |= {"transformer_layer_config": self.own_config}
        else:
            config |= self.own_config
        tensors = self.own.state_dict() | {"d2t": self.tokens - torch.arange(self.TOKENS)}
        tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), self.tokens)
        return self.tiny.saved, save_folder(self.root / "eagle3", config, tensors)

    @cached_property
    def gguf(self):
        tensors = {}
        variant = dataclasses.replace(VARIANTS["llama"], config=self.own_config)
        for name, weight in self.own.state_dict().items():
            name = name.replace("midlayer.", "layers.0.")
            tensors |= tiny_gguf.laid_out("llama", variant, name, weight)
        own = {"fc.": "fc.", "lm_head": "output", "hidden_norm": "attn_norm_2"}
        tensors = gguf_names(tensors, own | {"input_norm": "enc.output_norm"})
        keys = tiny_gguf.model_keys("eagle3", self.own_config) | {"target_layers": self.depths}
        keys |= {key: True for key in self.settings if key.startswith("norm_before")}
        path = save_gguf(self.root / "head.gguf", "eagle3", keys, tensors | {"d2t": self.tokens})
        return self.tiny.gguf, path

    def step(self, tokens, states):
        layer = self.own.midlayer
        normed = layer.hidden_norm(states)
        both = torch.cat([layer.input_layernorm(self.text.embed_tokens(tokens)), normed], -1)
        turns = self.rotary(states, torch.arange(states.shape[1])[None])
        x = layer.self_attn(both, turns, causal_mask(states.shape[1]))[0]
        x = x + (normed if self.settings.get("norm_before_residual") else states)
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = torch.full((*x.shape[:2], VOCABULARY), -torch.inf)
        logits[..., self.tokens] = self.own.lm_head(self.own.norm(x))
        return self.own.norm(x) if self.settings.get("norm_output") else x, logits

    def logits(self, tokens, guesses):
        streams = self.run_model(tokens).hidden_states
        parts = [streams[depth][0] for depth in self.depths]
        if "fc_norm" in self.own:
            parts = [norm(part) for norm, part in zip(self.own.fc_norm, parts, strict=True)]
        joined = torch.cat(parts, -1)
        if "input_norm" in self.own:
            joined = self.own.input_norm(joined)
        return self.chain(self.own.fc(joined), tokens, guesses)


class DFlash(Head):
    """The authors' own classes."""

    BLOCK, MASK = 6, 7

    def build(self):
        self.own_config = VARIANTS["qwen3"].config | {"head_dim": 32, "num_target_layers": LAYERS}
        self.options = {"mask_token_id": self.MASK, "target_layer_ids": [1, 3, 6]} | self.settings
        self.own_config |= {"dflash_config": self.options, "block_size": self.BLOCK}
        if self.settings:
            self.own_config |= {"layer_types": [SLIDING, FULL], "sliding_window": 20}
            self.own_config |= {"use_sliding_window": True}
        kind = DFlash2DraftModel if self.settings else DFlashDraftModel
        config = transformers.AutoConfig.for_model(**self.own_config)
        self.own = randomize(kind(config), VARIANTS["qwen3"])
        for name, weight in self.own.state_dict().items():
            if "base_kernel" in name or "codebook" in name:
                weight.mul_(4)

    @cached_property
    def safetensors(self):
        tensors = self.own.state_dict()
        tensors = {name.replace("codebook.weight", "codebook"): tensors[name] for name in tensors}
        return self.tiny.saved, save_folder(self.root / "dflash", self.own_config, tensors)

    @cached_property
    def gguf(self):
        own = {"fc.": "fc.", "hidden_norm": "enc.output_norm"}
        own |= {"candidate_selector.hidden_projection": "selector_hidden"}
        own |= {"candidate_selector.": "selector_", "_codebook": ""}
        own |= {"attention_conv.": "attn_conv_", "mlp_conv.": "ffn_conv_"}
        own |= {"base_kernel": "base", "kernel_projection": "proj"}
        keys = tiny_gguf.model_keys("dflash", self.own_config) | self.settings
        keys |= {"block_size": self.BLOCK, "tokenizer.ggml.mask_token_id": self.MASK}
        keys["target_layers"] = [layer + 1 for layer in self.options["target_layer_ids"]]
        if self.settings:
            keys["attention.sliding_window"] = self.own_config["sliding_window"]
            keys["attention.sliding_window_pattern"] = [True, False]
        tensors = gguf_names(self.own.state_dict(), own)
        return self.tiny.gguf, save_gguf(self.root / "head.gguf", "dflash", keys, tensors)

    def block(self, tokens):
        streams = self.run_model(tokens).hidden_states
        context = torch.cat([streams[layer + 1] for layer in self.own.target_layer_ids], -1)
        block = torch.tensor([[tokens[-1]] + [self.MASK] * (self.BLOCK - 1)])
        positions = torch.arange(len(tokens) - 1 + self.BLOCK)[None]
        embedded = self.text.embed_tokens(block)
        return self.own(positions, noise_embedding=embedded, target_hidden=context)[:, 1:]

    def logits(self, tokens, guesses):
        return self.own.compute_logits(self.block(tokens), self.model.lm_head)[0, : len(guesses)]

    def selected(self, tokens):
        anchor = torch.tensor(tokens[-1:])
        return self.own.propose(self.block(tokens), anchor, self.model.lm_head, 0)[0][0].tolist()


class Assistant(Head):
    """Transformers' own class."""

    def build(self):
        text = self.config | {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2}
        text |= {"layer_types": [SLIDING, FULL], "num_kv_shared_layers": 2}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text["final_logit_softcapping"] = None
        self.own_config = {"model_type": "gemma4_assistant", "text_config": text}
        self.own_config["backbone_hidden_size"] = self.width
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(self.own_config)))
        self.own = transformers.Gemma4AssistantForCausalLM._from_config(
            config, attn_implementation="eager"
        )
        randomize(self.own, self.tiny.variant)

    @cached_property
    def safetensors(self):
        self.own.save_pretrained(self.root / "assistant")
        return self.tiny.saved, self.root / "assistant"

    @cached_property
    def gguf(self):
        text = self.own_config["text_config"]
        tensors = {name.removeprefix("model."): one for name, one in self.own.state_dict().items()}
        del tensors["lm_head.weight"]
        own = {"pre_projection": "nextn.pre_projection", "post_projection": "nextn.post_projection"}
        own["layer_scalar"] = "layer_output_scale.weight"
        tensors = gguf_names(tensors, own, gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 2))
        tensors["rope_freqs.weight"] = tiny_gguf.rope_divisors("gemma4", text, None)
        keys = tiny_gguf.model_keys("gemma4", text) | {"nextn_predict_layers": 2}
        return self.tiny.gguf, save_gguf(self.root / "head.gguf", "gemma4-assistant", keys, tensors)

    def logits(self, tokens, guesses):
        output = self.run_model(tokens, return_shared_kv_states=True)
        caches = dict(output.shared_kv_states)
        caches[SLIDING] = [part[:, :, -self.config["sliding_window"] :] for part in caches[SLIDING]]
        state, rows = output.last_hidden_state[:, -1:], []
        for token in [tokens[-1], *guesses[:-1]]:
            both = torch.cat([self.text.embed_tokens(torch.tensor([[token]])), state], -1)
            position = torch.tensor([[len(tokens) - 1]])
            own = self.own(inputs_embeds=both, position_ids=position, shared_kv_states=caches)
            state = own.last_hidden_state
            rows.append(own.logits[0, 0])
        return torch.stack(rows)


DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 8}
NORMED = {"norm_before_residual": True, "norm_before_fc": True}
HEADS = {
    "mtp": (Mtp, "qwen3_5_multimodal", {}),
    "mtp_experts": (Mtp, "qwen3_5_moe", {}),
    "mtp_deepseek": (LayerAfterLast, "deepseek_v3", {}),
    "mtp_glm": (LayerAfterLast, "glm4_moe", {}),
    "mtp_nemotron": (NemotronMtp, "nemotron_h_moe", {}),
    "mtp_streams": (StreamsMtp, "qwen4", {}),
    "eagle3": (Eagle3, "llama", {}),
    "eagle3_normed": (Eagle3, "qwen3", NORMED | {"eagle_aux_hidden_state_layer_ids": [1, 3, 7]}),
    "dflash": (DFlash, "qwen3_5", {}),
    "dflash2": (DFlash, "llama", DFLASH2),
    "assistant": (Assistant, "gemma4_donors", {}),
}


GGUF_HEADS = [name for name, (kind, *_) in HEADS.items() if hasattr(kind, "gguf")]
# These differ little from one above, so only their logits are compared.
OTHER_HEADS = {
    "mtp_next": (Mtp, "qwen3_next", {}),
    "mtp_glm_flash": (LayerAfterLast, "glm4_moe_lite", {}),
    "eagle3_each_normed": (Eagle3, "llama", {"fc_norm": True, "norm_output": True}),
}


def make_head(name, root, for_engine=False):
    kind, target, settings = (HEADS | OTHER_HEADS)[name]
    with torch.no_grad():
        return kind(target_model(target, root, for_engine), root, **settings)


def make_head_for_images(kind, name, root):
    """The files of a model with a vision tower, and of its head."""
    config = SEERS[name].config
    config = config | {"text_config": config["text_config"] | target_changes(name, for_engine=True)}
    with mock.patch.dict(SEERS, {name: dataclasses.replace(SEERS[name], config=config)}):
        seer = TinySeer(name, root)
    tiny = SimpleNamespace(variant=seer.variant, saved=seer.folder)
    tiny.model = lambda: seer.instantiate(torch.float32)
    with torch.no_grad():
        return kind(tiny, root).files("safetensors")
