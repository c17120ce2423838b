"""Sound inputs for each fuzzer to start from. Each NAME_fuzzer.cpp says what its parts are."""

import base64
import json
import struct
from pathlib import Path

import gguf
import numpy as np
from checkpoint.model_writers import random_blocks
from checkpoint.model_writers import write_gguf as write_plain_gguf
from checkpoint.quantized_writers import METHODS, quantize_folder
from media.pictures import ordinary_files
from models.tiny_gguf import write_gguf
from models.tiny_models import TinyModel
from models.variants import VARIANTS
from retrieval.encoder_gguf import write_encoder_gguf
from safetensors.numpy import save_file
from text.chat.chat_cases import CLOCK, call, requests, result, say
from text.grammar.lark_grammars import GRAMMARS
from text.grammar.random_schemas import PATTERNS, SchemaMaker
from text.jinja.test_jinja import EXPRESSIONS, STATEMENTS, VARIABLES
from text.tokenizer.tokenizer_styles import awkward_texts, make_styles
from toy_model import CHATML, FIRST_WORD, toy_weights, write_toy_model

PIECES = ["a", "b", "ab", "▁", "▁a", "Ġ", "Ġa", "<unk>", "<0xFF>"]
MERGES = [["a", "b"], ["▁", "a"], ["Ġ", "a"]]
VOCABULARY = {piece: id for id, piece in enumerate(PIECES)}


# A trie of one key, "a", which becomes "b": the root, its child, and the child's value.
TRIE = struct.pack("<3I", (ord("a") ^ 1) << 10, 3 << 10 | 1 << 8 | ord("a"), 1 << 31)
CHARACTER_MAP = struct.pack("<I", len(TRIE)) + TRIE + b"b\0"
BERT_STEPS = ["clean_text", "handle_chinese_chars", "lowercase"]
WORD_PIECE = {
    "normalizer": {"type": "BertNormalizer"} | dict.fromkeys(BERT_STEPS, True),
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 0], "sep": ["[SEP]", 1]},
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 9,
        "vocab": {"[CLS]": 0, "[SEP]": 1, "[UNK]": 2, "a": 3, "##b": 4, "ab": 5},
    },
}
UNIGRAM = {
    "normalizer": {
        "type": "Precompiled",
        "precompiled_charsmap": base64.b64encode(CHARACTER_MAP).decode(),
    },
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"},
    "model": {"unk_id": 7, "byte_fallback": True, "vocab": [[piece, -1.5] for piece in PIECES]},
}
TEXT = "<s> ab abb é元! a"


def joined(*parts):
    def encoded(part):
        if isinstance(part, dict | list):
            part = json.dumps(part, separators=(",", ":"), ensure_ascii=False)
        return part if isinstance(part, bytes) else part.encode()

    return b"\0".join(map(encoded, parts))


def gguf_header(path):
    return path.read_bytes()[: gguf.GGUFReader(path).data_offset]


def add_sentencepiece(writer, model="llama"):
    writer.add_tokenizer_model(model)
    writer.add_token_list([*PIECES, "<s>", "</s>"])
    writer.add_token_scores([-float(i) for i in range(11)])
    writer.add_token_types([1] * 7 + [2, 6, 3, 3])
    writer.add_bos_token_id(9)
    writer.add_eos_token_id(10)
    writer.add_chat_template(CHATML)


def add_unigram(writer):
    add_sentencepiece(writer, "t5")
    writer.add_precompiled_charsmap(CHARACTER_MAP)


def write_bert(folder, reranks):
    """Two wide, like the served decoder."""
    layer = "encoder.layer.0"
    matrices = [f"attention.self.{part}" for part in ("query", "key", "value")]
    matrices += [f"{part}.dense" for part in ("attention.output", "intermediate", "output")]
    norms = ["embeddings", f"{layer}.attention.output", f"{layer}.output"]
    shapes = {f"{layer}.{name}": (2, 2) for name in matrices}
    shapes |= {f"{name}.LayerNorm": (2,) for name in norms}
    shapes |= {"pooler.dense": (2, 2), "classifier": (1, 2)} if reranks else {}
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    weights |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    for name, rows in {"word": 6, "position": 16, "token_type": 2}.items():
        weights[f"embeddings.{name}_embeddings.weight"] = (rows, 2)
    config = {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification" if reranks else "BertModel"],
        "id2label": {"0": "score"},
        "hidden_size": 2,
        "intermediate_size": 2,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "vocab_size": 6,
        "max_position_embeddings": 16,
        "layer_norm_eps": 1e-5,
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(WORD_PIECE))
    tensors = {name: np.ones(shape, np.float32) for name, shape in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def gguf_seeds(scratch):
    tokenizer = {
        "model": {"vocab": VOCABULARY, "merges": MERGES},
        "added_tokens": [{"id": len(PIECES), "content": "</s>"}],
    }
    path = scratch / "model.gguf"
    for name in (name for name, variant in VARIANTS.items() if variant.gguf):
        write_gguf(path, TinyModel(name, scratch), tokenizer)
        yield gguf_header(path)
    tensors = {
        f"{kind.name}.weight": (random_blocks(kind, 2, 256), kind)
        for kind in gguf.GGML_QUANT_SIZES
        if kind.name.startswith(("IQ", "TQ", "NVFP4", "Q1_"))
    }
    yield gguf_header(write_plain_gguf(path, tensors | {"NVFP4.scale": np.ones(1, np.float32)}))
    for add_keys in (add_sentencepiece, add_unigram):
        yield gguf_header(write_plain_gguf(path, add_keys=add_keys))
    yield gguf_header(write_encoder_gguf(write_bert(scratch / "bert", False), path, "mean"))


def safetensors_seeds(scratch):
    folders = [TinyModel(name, scratch).published for name in VARIANTS]
    for name, method in METHODS.items():
        if method.file == "config.json":
            folders.append(scratch / name)
            quantize_folder(TinyModel("llama", scratch).saved, folders[-1], method, "down_proj")
    for folder in [*folders, write_bert(scratch / "bert", True)]:
        stored = (folder / "model.safetensors").read_bytes()
        config = json.loads((folder / "config.json").read_text())
        header = json.loads(stored[8 : 8 + int.from_bytes(stored[:8], "little")])
        # The fuzzer's tensors are all zeros, which these two may not be.
        header = {k: v for k, v in header.items() if not k.endswith(("weight_shape", "g_idx"))}
        index = {"weight_map": {"lm_head.weight": "shard.safetensors"}}
        yield joined(config, header, index, {"eos_token_id": [1], "top_k": 5})


def tokenizer_seeds(scratch):
    config = {"bos_token": "<s>", "add_eos_token": True, "eos_token": {"content": "</s>"}}
    for text, style in zip(awkward_texts(99, 1)[::-1], make_styles().values(), strict=False):
        tokenizer = json.loads(style.to_str())
        tokenizer["model"] |= {"vocab": VOCABULARY, "merges": MERGES}
        for id, token in enumerate(tokenizer["added_tokens"], len(PIECES)):
            token["id"] = id
        tokenizer["post_processor"]["special_tokens"]["<s>"]["ids"] = [len(PIECES)]
        yield joined(tokenizer, config, {"pad_token": "<|end|>"}, TEXT + text)
    for tokenizer in (WORD_PIECE, UNIGRAM):
        yield from (joined(tokenizer, "", "", TEXT + text) for text in awkward_texts(4, 1)[-4:])


def jinja_seeds(scratch):
    expressions = [part for line in EXPRESSIONS.strip().split("\n") for part in line.split("¦")]
    for source in [*("{{" + expression + "}}" for expression in expressions), *STATEMENTS]:
        used = {name: value for name, value in VARIABLES.items() if name in source}
        yield joined(source, used)
    agent = (Path(__file__).parent.parent / "text/chat/agent.jinja").read_text()
    yield joined(agent, requests()["call, tools"])


def grammar_seeds(scratch):
    yield from (joined(schema) for seed in range(60) if (schema := SchemaMaker(seed).make()[0]))
    bounds = {"minimum": -9.5, "exclusiveMaximum": 100, "multipleOf": 5}
    yield from (joined({"type": kind, **bounds}) for kind in ("integer", "number"))
    yield joined({"type": "string", "format": "date", "minLength": 1, "maxLength": 12})
    yield joined({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": {"items": {"$ref": "#"}}}})
    yield from map(joined, [*PATTERNS, *GRAMMARS])
    yield joined(r"(?i)(?P<x>\x61|\u00e9){2,3}?[^\d\-a-f]\p{Lu}(?=a.)(?!.b)(?s:.)*$")


TOOL = {
    "name": "f",
    "description": "Does.",
    "parameters": {
        "type": "object",
        "properties": {"s": {"type": "string"}, "n": {"type": ["integer", "null"]}},
        "required": ["s"],
    },
}
TOOLS = {"tools": [{"type": "function", "function": TOOL}, CLOCK]}
REPLIES = {
    "<think> <tool_call> <arg_key>": (
        "a</think><tool_call>f<arg_key>s</arg_key><arg_value>b</arg_value></tool_call>c"
    ),
    "<|tool_call_argument_begin|>": (
        '<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"s": "b"}<|tool_call_end|>'
    ),
    "<think> <tool_call>": '<think>a</think>b<tool_call>\n{"name": "f", "arguments": {"s": "é\\""}}'
    '\n</tool_call><tool_call>{"arguments": "{\\"n\\": 1}", "name": "f"}</tool_call>',
    "<think> <tool_call> <function= <parameter=": "<tool_call>\n<function=f>\n<parameter=s>\né\n"
    '</parameter>\n<parameter=n>\n["x", 1]\n</parameter>\n</function>\n</tool_call>',
    "<|start_header_id|>": '<|python_tag|>{"name": "f", "parameters": {"n": 1}}; {"name": "g"}',
    "[TOOL_CALLS][": '[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "abcdefghi"}]',
    "[TOOL_CALLS] [ARGS] [THINK]": '[THINK]a[/THINK]b[TOOL_CALLS]f[CALL_ID]abc[ARGS]{"n": 1}',
    "<|tool_call>": '<|channel>thought\na<channel|><|tool_call>call:f{s:<|"|>é<|"|>,'
    'o:{a:[1,-2.5e3,[],true]},w: bare ,q:"a,b"}<tool_call|>',
    "<|channel|> <|message|>": "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
    '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}<|call|>',
}


def reply_seeds(scratch):
    for markup, reply in REPLIES.items():
        yield joined(markup, TOOLS, "", reply)
        yield joined(markup, TOOLS | {"tool_choice": "required"}, "<think>\n", reply)


def write_decoder(folder):
    """So narrow that a request's time goes to reading it."""
    template = (
        "{# <think> <tool_call> #}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    )
    weights = {
        name: np.ascontiguousarray(weight[tuple(slice(n if n == FIRST_WORD else 2) for n in shape)])
        for name, weight in toy_weights().items()
        if "layers.1" not in name and (shape := weight.shape)
    }
    sizes = {"hidden_size": 2, "intermediate_size": 2, "max_position_embeddings": 192}
    counts = dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    write_toy_model(folder, template=template + CHATML, weights=weights, **sizes, **counts)


def request_seeds(scratch):
    write_decoder(scratch / "decoder")
    write_bert(scratch / "embedder", False)
    write_bert(scratch / "reranker", True)
    hello, text = say("user", "Hé"), {"type": "text", "text": "a"}
    schema = {"type": "json_schema", "name": "n", "schema": TOOL["parameters"]}
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "min_p": 0.1, "seed": 1, "n": 2}
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1}
    stops = {"stop": ["a"], "stop_token_ids": [5], "min_tokens": 1, "ignore_eos": True}
    past_call = [hello, say("assistant", None, tool_calls=[call("f", {})]), result("r")]
    blocks = [
        hello,
        say("assistant", [{"type": "tool_use", "id": "i", "name": "f", "input": {"n": 1}}]),
        say("user", [{"type": "tool_result", "tool_use_id": "i", "content": [text]}]),
    ]
    items = [
        say("user", [{"type": "input_text", "text": "a"}]),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "a"}]},
        {"type": "function_call", "call_id": "i", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "i", "output": "r"},
    ]
    function = {"type": "function", **TOOL}
    anthropic_tools = {"tools": [{"name": "f", "input_schema": TOOL["parameters"]}]}
    bodies = {
        "/v1/chat/completions": [
            {"messages": [say("system", [text]), hello], **sampling, **penalties, **stops},
            {"messages": past_call, **TOOLS, "tool_choice": "required", "reasoning_effort": "low"},
            {"messages": [hello], "response_format": schema, "logprobs": True, "top_logprobs": 2},
            {"messages": [hello, say("assistant", "a")], "continue_final_message": True},
            {"messages": [hello], "chat_template_kwargs": {"a": 1}, "logit_bias": {"5": 1}},
        ],
        "/v1/completions": [
            {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 1, **sampling},
            {"prompt": ["é"], "structured_outputs": {"regex": "a+b"}, **penalties, **stops},
            {"prompt": "a", "structured_outputs": {"choice": ["a", "b"]}},
        ],
        "/v1/responses": [
            {"input": items, "instructions": "a", "tools": [function], "tool_choice": "auto"},
            {"input": "a", "tools": [{"type": "namespace", "name": "n", "tools": [function]}]},
            {"input": "a", "text": {"format": schema}, "reasoning": {"effort": "none"}},
        ],
        "/v1/messages": [
            {"messages": blocks, "system": [text], **anthropic_tools, "stop_sequences": ["a"]},
            {"messages": [hello], **anthropic_tools, "tool_choice": {"type": "tool", "name": "f"}},
            {"messages": [hello], "thinking": {"type": "enabled"}, "output_format": schema},
        ],
        "/v1/messages/count_tokens": [{"messages": blocks, "system": "a", **anthropic_tools}],
        "/v1/embeddings": [
            {"input": ["ab", "a é"], "dimensions": 1, "truncate_prompt_tokens": 3},
            {"input": [[3, 4], [5]], "encoding_format": "base64", "normalize": True},
        ],
        "/v1/rerank": [
            {"query": "a", "documents": ["ab", text], "top_n": 1, "truncate_prompt_tokens": -1}
        ],
        "/api/chat": [
            {"messages": past_call, **TOOLS, "think": "low", "options": {"num_predict": 2}},
            {"messages": [hello], "format": "json", "keep_alive": "1h30m", "logprobs": True},
        ],
        "/api/generate": [{"prompt": "a", "system": "b", "context": [1, 0x5B5D20]}],
        "/api/embed": [{"input": ["ab"], "truncate": False}],
        "/infill": [{"input_prefix": "a", "input_suffix": "b", "n_indent": 1}],
        "/tokenize": [{"prompt": "é", "add_special_tokens": False}, {"messages": [hello]}],
        "/detokenize": [{"tokens": [195, 256]}],
    }
    for route, examples in bodies.items():
        for body in examples:
            for stream in (False, True):
                yield joined(
                    route, body | {"stream": stream, "max_tokens": 2, "max_output_tokens": 2}
                )


SEEDS = {
    "gguf": gguf_seeds,
    "safetensors": safetensors_seeds,
    "tokenizer": tokenizer_seeds,
    "jinja": jinja_seeds,
    "grammar": grammar_seeds,
    "reply": reply_seeds,
    "image": lambda _: ordinary_files(19, 11).values(),
    "request": request_seeds,
}
