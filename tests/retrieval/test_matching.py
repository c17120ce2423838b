"""Embeddings and scores against sentence-transformers."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from compare_embeddings import mixed_sentences
from models.comparison import Errors, Oracle
from models.tiny_models import edit_json
from retrieval.encoder_gguf import write_encoder_gguf
from retrieval.tiny_retrievers import ANSWERS, sentences
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from server.live_server import LiveServer

# Some are longer than the context.
TEXTS = ["", *sentences(40, 12), *sentences(4, 90, seed=1)]
QUERIES = ["the lazy fox", " ".join(sentences(30, 5, seed=2))]
EMBEDDERS = ["bert_mean", "bert_cls", "roberta_last", "xlm_mean", "qwen3_last"]
EMBEDDERS += ["nomic_mean", "nomic_cls", "modern_mean", "modern_cls", "gemma_mean"]
MANY_LANGUAGES = [
    "Der schnelle braune Fuchs springt über den faulen Hund.",
    "¿Dónde está la estación de tren más cercana?",
    "今天天气很好，我们去公园散步吧。",
    "Москва — столица России.",
    "مرحبا بالعالم",
    "नमस्ते दुनिया 😀",
    "ｆｕｌｌ　ｗｉｄｔｈ,  ﬁne\tspaces ½",
]


def oracle_of(model, compute):
    rough = copy.deepcopy(model).to(torch.bfloat16)
    return Oracle(*(np.ravel(compute(each)).astype(float) for each in (model, rough)))


def scores(lanner, model, queries, documents, *options):
    found = []
    with LiveServer(lanner, model, *options) as server:
        for query in queries:
            request = {"query": query, "documents": documents, "truncate_prompt_tokens": -1}
            results = server.json("/v1/rerank", request)["results"]
            found += [r["relevance_score"] for r in sorted(results, key=lambda r: r["index"])]
    return found


def pairs(queries, documents):
    return [(query, document) for query in queries for document in documents]


@pytest.mark.parametrize("name", EMBEDDERS)
def test_tiny_embedders(name, device, retriever, embed):
    folder, model = retriever(name)
    found = embed(folder, TEXTS, "--truncate", "--device", device)
    oracle_of(model, lambda each: each.encode(TEXTS)).check(np.ravel(found), device)


@pytest.mark.parametrize("name", ["bert_score", "roberta_score", "xlm_score", "modern_score"])
def test_tiny_rerankers(name, device, retriever, lanner):
    folder, model = retriever(name)
    found = scores(lanner, folder, QUERIES, TEXTS[1:], "--device", device)
    oracle_of(model, lambda each: each.predict(pairs(QUERIES, TEXTS[1:]))).check(found, device)


def test_a_decoder_reranks(device, retriever, lanner):
    folder, model = retriever("qwen3_score")
    found = scores(lanner, folder, QUERIES[:1], TEXTS[1:30], "--device", device)
    oracle_of(model, lambda each: each.predict(pairs(QUERIES[:1], TEXTS[1:30]))).check(
        found, device
    )


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("modern_mean", {"local_attention": 14}),
        ("gemma_mean", {"sliding_window": 10}),
        ("nomic_mean", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
    ],
)
def test_a_wrong_setting_would_show(name, change, retriever, embed, tmp_path):
    source, model = retriever(name)
    edit_json(shutil.copytree(source, tmp_path / "m") / "config.json", **change)
    oracle = oracle_of(model, lambda each: each.encode(TEXTS))
    found = np.ravel(embed(tmp_path / "m", TEXTS, "--truncate", "--device", "reference"))
    assert not Errors.between(found, oracle.exact).within(oracle.limits("cpu"))


def test_a_wrong_answer_token_would_show(retriever, lanner, tmp_path):
    source, model = retriever("qwen3_score")
    [settings] = shutil.copytree(source, tmp_path / "m").glob("*LogitScore/config.json")
    edit_json(settings, false_token_id=ANSWERS[1] + 1)
    oracle = oracle_of(model, lambda each: each.predict(pairs(QUERIES[:1], TEXTS[1:30])))
    found = scores(lanner, tmp_path / "m", QUERIES[:1], TEXTS[1:30], "--device", "reference")
    assert not Errors.between(found, oracle.exact).within(oracle.limits("cpu"))


@pytest.mark.parametrize("name", ["bert_mean", "qwen3_last"])
def test_split_among_ranks(name, retriever, embed):
    folder, model = retriever(name)
    found = embed(folder, TEXTS, "--truncate", "--device", "reference", "--tensor-parallel", 2)
    oracle_of(model, lambda each: each.encode(TEXTS)).check(np.ravel(found), "reference")


def test_nomic_bert_as_first_published(retriever, embed, command, tmp_path):
    source = retriever("nomic_mean")[0]
    path = shutil.copytree(source, tmp_path / "m") / "config.json"
    config = json.loads(path.read_text())
    config["rotary_emb_base"] = config.pop("rope_parameters")["rope_theta"]
    config |= {"n_embd": config.pop("hidden_size"), "n_inner": config.pop("intermediate_size")}
    config |= {"n_layer": config.pop("num_hidden_layers"), "activation_function": "swiglu"}
    config |= {"n_head": config.pop("num_attention_heads"), "rotary_emb_fraction": 1.0}
    path.write_text(json.dumps(config))
    assert embed(path.parent, TEXTS[:5]) == embed(source, TEXTS[:5])
    path.write_text(json.dumps(config | {"prenorm": True}))
    assert "prenorm must be false" in command.run("inspect", path.parent).stderr


@pytest.mark.long
@pytest.mark.usefixtures("lavapipe")
def test_on_emulated_vulkan(retriever, embed):
    folder, model = retriever("bert_mean")
    found = embed(folder, TEXTS[:12], "--truncate", "--device", "vulkan")
    oracle_of(model, lambda each: each.encode(TEXTS[:12])).check(np.ravel(found), "vulkan")


@pytest.mark.parametrize("name", ["bert_mean", "bert_cls", "qwen3_last"])
def test_the_same_bits_in_any_batch(name, device, retriever, embed):
    options = [retriever(name)[0], TEXTS, "--truncate", "--device", device, "--deterministic"]
    together = embed(*options)
    assert embed(*options, "--max-batch", 1, "--no-prefix-cache", "--threads", 1) == together
    assert embed(*options, "--prefill-chunk", 7, "--kv-memory", "200KiB") == together


@pytest.mark.parametrize(
    ("name", "pooling"), [("bert_cls", "cls"), ("xlm_mean", "mean"), ("nomic_mean", "mean")]
)
def test_embedders_as_gguf(name, pooling, retriever, embed, tmp_path):
    folder, model = retriever(name)
    path = write_encoder_gguf(folder, tmp_path / "model.gguf", pooling)
    found = embed(path, TEXTS, "--truncate", "--device", "reference")
    np.testing.assert_allclose(found, model.encode(TEXTS, normalize_embeddings=True), atol=1e-5)


def test_a_decoder_as_gguf(tiny, embed, command, tmp_path):
    path = tiny("qwen3").write_gguf(tmp_path / "model.gguf", keys={"pooling_type": 3})
    tokens = command.json("tokenize", path, TEXTS[1], "--add-special")["tokens"]
    last = tiny("qwen3").model().model(torch.tensor([tokens])).last_hidden_state[0, -1].detach()
    found = embed(path, TEXTS[1:2], "--device", "reference")
    np.testing.assert_allclose(found[0], last / last.norm(), atol=1e-5)


def test_rerankers_as_gguf(retriever, lanner, command, tmp_path):
    folder, model = retriever("xlm_score")
    path = write_encoder_gguf(folder, tmp_path / "model.gguf")
    found = scores(lanner, path, QUERIES, TEXTS[1:], "--device", "reference")
    np.testing.assert_allclose(found, model.predict(pairs(QUERIES, TEXTS[1:])), atol=1e-5)
    write_encoder_gguf(retriever("bert_score")[0], path)
    assert "without its pooler" in command.run("inspect", path).stderr


def test_a_named_prompt(retriever, embed):
    folder, model = retriever("qwen3_last")
    found = embed(folder, TEXTS[:9], "--prompt-name", "query", "--device", "reference")
    np.testing.assert_allclose(found, model.encode(TEXTS[:9], prompt_name="query"), atol=1e-5)


def test_a_bare_encoder_with_old_names_takes_the_mean(retriever, embed, tmp_path):
    folder = shutil.copytree(retriever("bert_cls")[0] / "source", tmp_path / "old")
    wanted = SentenceTransformer(str(folder), device="cpu").encode(TEXTS[:9])
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in load_file(folder / "model.safetensors").items()
    }
    tensors["cls.predictions.bias"] = np.zeros(3, np.float32)
    save_file(tensors, tmp_path / "renamed")
    shutil.move(tmp_path / "renamed", folder / "model.safetensors")
    np.testing.assert_allclose(embed(folder, TEXTS[:9], "--device", "reference"), wanted, atol=1e-5)


def test_older_files_set_the_length_case_and_pooling(retriever, embed, tmp_path):
    folder = shutil.copytree(retriever("roberta_last")[0], tmp_path / "old")
    older = {
        "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": 64, "pooling_mode_cls_token": True},
        "config_sentence_transformers.json": {"truncate_dim": 24},
    }
    for name, settings in older.items():
        (folder / name).write_text(json.dumps(settings))
    wanted = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    found = embed(folder, TEXTS, "--truncate", "--device", "reference")
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def cosines(found, wanted):
    return torch.cosine_similarity(torch.tensor(found), torch.tensor(wanted)).numpy()


@pytest.mark.parametrize(
    "name",
    [
        "all-MiniLM-L6-v2",
        pytest.param("paraphrase-multilingual-MiniLM-L12-v2", marks=pytest.mark.long),
    ],
)
def test_real_embedders(name, present, embed):
    name = f"sentence-transformers/{name}"
    texts = [*MANY_LANGUAGES, *mixed_sentences(24), " ".join(mixed_sentences(60))]
    wanted = SentenceTransformer(name, device="cpu").encode(texts, batch_size=4)
    for device in present & {"cpu", "cuda", "vulkan"}:
        found = embed(name, texts, "--truncate", "--device", device)
        print(f"{device}: least cosine {cosines(found, wanted).min():.7f}")
        assert cosines(found, wanted).min() >= 0.999
        lengths = np.linalg.norm([found, wanted], axis=2)
        np.testing.assert_allclose(*lengths, rtol=0.01)
    rounded = embed(name, texts, "--truncate", "--device", "cpu", "--quantize", "q8_0")
    print(f"q8_0: least cosine {cosines(rounded, wanted).min():.7f}")
    assert cosines(rounded, wanted).min() >= 0.995


def test_a_real_reranker(lanner, present):
    name, queries = "cross-encoder/ms-marco-MiniLM-L6-v2", ["How many people live in Berlin?"]
    documents = [
        "Berlin is well known for its museums.",
        "Berlin had a population of 3,520,031 registered inhabitants.",
        *mixed_sentences(12),
        " ".join(mixed_sentences(60)),
    ]
    model = CrossEncoder(name, device="cpu")
    oracle = oracle_of(model, lambda each: each.predict(pairs(queries, documents), batch_size=1))
    for device in present & {"reference", "cpu", "cuda", "vulkan"}:
        found = scores(lanner, name, queries, documents, "--device", device)
        oracle.check(found, device)
        assert np.argmax(found) == 1
