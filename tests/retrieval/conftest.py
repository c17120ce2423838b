import functools

import pytest
import torch
from models.conftest import command, device, present, tiny  # noqa: F401
from retrieval.tiny_retrievers import make_embedder, make_reranker

PROMPTS = {"query": "retrieval of: ", "passage": "passages; "}
TINY = {
    "bert_mean": (make_embedder, "bert", {"pooling": "mean", "normalize": True}),
    "bert_cls": (make_embedder, "bert", {"pooling": "cls", "normalize": False}),
    "roberta_last": (make_embedder, "roberta", {"pooling": "lasttoken", "normalize": False}),
    "xlm_mean": (make_embedder, "xlm-roberta", {"pooling": "mean", "normalize": False}),
    "nomic_mean": (make_embedder, "nomic_bert", {"pooling": "mean", "normalize": True}),
    "nomic_cls": (make_embedder, "nomic_bert", {"pooling": "cls", "normalize": False}),
    "qwen3_last": (
        make_embedder,
        "qwen3",
        {
            "pooling": "lasttoken",
            "normalize": True,
            "prompts": PROMPTS,
            "default_prompt_name": "passage",
        },
    ),
    "modern_mean": (make_embedder, "modernbert", {"pooling": "mean", "normalize": True}),
    "modern_cls": (make_embedder, "modernbert", {"pooling": "cls", "normalize": False}),
    "gemma_mean": (
        make_embedder,
        "gemma3_text",
        {"pooling": "mean", "normalize": True, "dense": True},
    ),
    # With the layers and the Dense modules that a GGUF implies.
    "gemma_published": (
        make_embedder,
        "gemma3_text",
        {"pooling": "mean", "normalize": True, "dense": "bare"}
        | {"keys": {"num_hidden_layers": 7, "layer_types": None}},
    ),
    "modern_score": (make_reranker, "modernbert", {}),
    "qwen3_score": (make_reranker, "qwen3", {}),
    "bert_score": (make_reranker, "bert", {"activation_fn": torch.nn.Identity()}),
    "roberta_score": (make_reranker, "roberta", {}),
    "xlm_score": (make_reranker, "xlm-roberta", {}),
}


@pytest.fixture(scope="session")
def retriever(tmp_path_factory):
    """By name, a tiny model's folder and sentence-transformers' own model of it."""

    @functools.cache
    def make(name):
        build, family, options = TINY[name]
        folder = tmp_path_factory.mktemp(name)
        return folder, build(folder, family, **options)

    return make


@pytest.fixture
def embed(command, tmp_path):  # noqa: F811
    def embed(model, texts, *options):
        (tmp_path / "lines").write_text("".join(text + "\n" for text in texts))
        return command.json("embed", model, "--file", tmp_path / "lines", *options)["embeddings"]

    return embed
