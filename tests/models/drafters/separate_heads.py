"""Tiny random heads that have checkpoints of their own."""

import dataclasses
import json
from functools import cached_property

import gguf
import torch
import transformers
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from models.drafters.head_parts import (
    LAYERS,
    Head,
    causal_mask,
    gguf_names,
    randomize,
    save_folder,
    save_gguf,
)
from models.variants import FULL, SLIDING, VARIANTS, VOCABULARY
from transformers.models.llama import modeling_llama

from models import tiny_gguf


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
