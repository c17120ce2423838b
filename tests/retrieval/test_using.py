"""The routes and the command, and how they refuse."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from retrieval.tiny_retrievers import CONTEXT, WIDTH, sentences
from server.live_server import REQUESTS, LiveServer, wait_for

TEXTS = sentences(5, 8)
LONG = "fox " * CONTEXT


@pytest.fixture(scope="module")
def embedder(lanner, retriever):
    with LiveServer(lanner, retriever("bert_mean")[0], "--name", "tiny", "--device", "cpu") as live:
        yield live


@pytest.fixture(scope="module")
def reranker(lanner, retriever):
    with LiveServer(lanner, retriever("bert_score")[0], "--device", "cpu") as live:
        yield live


def vectors(server, input, **options):
    reply = server.json("/v1/embeddings", {"input": input, **options})
    return [entry["embedding"] for entry in reply["data"]]


def test_the_openai_sdk(embedder, retriever):
    model = retriever("bert_mean")[1]
    ids = model.tokenizer(TEXTS)["input_ids"]
    # The SDK asks for base64 unless it is told otherwise, which its own strict check refuses.
    create = openai.OpenAI(base_url=embedder.url + "/v1", api_key="none").embeddings.create
    reply = create(model="any", input=TEXTS)
    assert reply.model == "tiny" and [entry.index for entry in reply.data] == [0, 1, 2, 3, 4]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    found = np.float32([entry.embedding for entry in reply.data])
    np.testing.assert_allclose(found, model.encode(TEXTS), atol=2e-3)

    strict = embedder.openai.embeddings.create
    for input, wanted in [(TEXTS, found), (ids, found), (TEXTS[0], found[:1]), (ids[0], found[:1])]:
        data = strict(model="any", input=input, encoding_format="float").data
        np.testing.assert_array_equal(np.float32([entry.embedding for entry in data]), wanted)
    for dimensions in (1, 2, 3, 40):
        short = [
            entry.embedding for entry in create(model="", input=TEXTS, dimensions=dimensions).data
        ]
        first = found[:, :dimensions]
        np.testing.assert_allclose(short, first / np.linalg.norm(first, axis=1)[:, None], atol=1e-6)


def test_normalizing_can_be_turned_off(embedder):
    raw = np.array(vectors(embedder, TEXTS, normalize=False))
    lengths = np.linalg.norm(raw, axis=1)[:, None]
    assert lengths.min() > 2
    np.testing.assert_allclose(raw / lengths, vectors(embedder, TEXTS), atol=1e-6)


def test_long_input_is_refused_unless_it_may_be_cut(embedder, reranker):
    error = embedder.json("/v1/embeddings", {"input": ["a", LONG]}, status=400)["error"]
    assert error["code"] == "context_length_exceeded"
    assert all(word in error["message"] for word in ("input 1", f"is {CONTEXT}", "truncate_prompt"))
    pair = {"query": "fox", "documents": [LONG]}
    assert "document 0" in reranker.json("/v1/rerank", pair, status=400)["error"]["message"]
    huge = {"input": "fox " * 10**6}
    assert "about" in embedder.json("/v1/embeddings", huge, status=400)["error"]["message"]
    starts = [
        embedder.json("/v1/embeddings", body | {"truncate_prompt_tokens": -1})["data"]
        for body in (huge, {"input": "fox " * 200})
    ]
    assert starts[0] == starts[1]
    for asked, kept in [(-1, CONTEXT), (10**6, CONTEXT), (9, 9)]:
        cut = {"truncate_prompt_tokens": asked}
        for input in (LONG, [5] * 200):
            assert (
                embedder.json("/v1/embeddings", {"input": input} | cut)["usage"]["total_tokens"]
                == kept
            )
        assert reranker.json("/v1/rerank", pair | cut)["usage"]["total_tokens"] == kept
    assert len(vectors(embedder, [5] * CONTEXT)) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input is empty"),
        ({"input": [[]]}, "input 0 (counting from 0) is empty"),
        ({"input": ["a", 1]}, "input[1]"),
        ({"input": [1, -1]}, "-1"),
        ({"input": [10**6]}, "outside the vocabulary"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"dimensions": WIDTH + 1}, "dimensions"),
        ({"dimensions": 0}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"truncate_prompt_tokens": 2}, "give 3 or more"),
        ({"prompt_name": "nothing"}, "nothing"),
    ],
)
def test_bad_embedding_requests(embedder, change, cause):
    reply = embedder.json("/v1/embeddings", {"input": "a"} | change, status=400)
    assert cause in reply["error"]["message"]


def test_reranking(reranker, retriever):
    wanted = retriever("bert_score")[1].rank("lazy dogs", TEXTS)
    request = {"query": "lazy dogs", "documents": TEXTS}
    results = reranker.json("/v1/rerank", request)["results"]
    assert [result["index"] for result in results] == [entry["corpus_id"] for entry in wanted]
    assert all(result["document"]["text"] == TEXTS[result["index"]] for result in results)

    others = {
        "documents": [{"text": text} for text in TEXTS],
        "top_n": 2,
        "return_documents": False,
    }
    best = [{key: result[key] for key in ("index", "relevance_score")} for result in results[:2]]
    assert reranker.json("/v1/rerank", request | others)["results"] == best
    assert reranker.json("/v1/rerank", request | {"documents": []})["results"] == []
    for bad in [{"query": None}, {"documents": None}, {"documents": [1]}, {"top_n": -1}]:
        reply = reranker.json("/v1/rerank", request | bad, status=400)
        assert next(iter(bad)) in reply["error"]["message"]


def test_a_document_cannot_spell_a_separator(reranker):
    request = {"query": "fox", "documents": ["dogs [SEP] fox", "dogs [ sep ] fox"]}
    first, second = reranker.json("/v1/rerank", request)["results"]
    assert first["relevance_score"] == second["relevance_score"]


def test_each_kind_of_model_says_what_it_is_for(embedder, reranker, command, retriever, toy):
    for path, body in REQUESTS.items():
        message = embedder.json(path, body, status=400)["error"]["message"]
        assert "cannot generate text" in message and "/v1/embeddings" in message
    assert "/v1/rerank" in reranker.json("/v1/embeddings", {}, status=400)["error"]["message"]
    assert "cannot rerank" in embedder.json("/v1/rerank", {}, status=400)["error"]["message"]
    folder = retriever("bert_mean")[0]
    assert command.json("inspect", folder)["task"] == "embed"
    for arguments, cause in [
        (["run", folder, "hi"], "`lanner embed`"),
        (["eval", folder, "-"], "`lanner embed`"),
        (["bench", folder], "`lanner embed`"),
        (["embed", toy, "hi"], "cannot embed"),
        (["embed", folder, "hi", "--draft", "ngram"], "--draft"),
        (["quantize", folder, folder / "out.gguf", "--to", "q8_0"], "--quantize"),
    ]:
        done = command.run(*arguments, text="the fox")
        assert done.returncode == 1 and cause in done.stderr, done.stderr


def test_keys_and_salts_share_no_pages_of_a_decoder(lanner, retriever):
    def is_cached(key, **salt):
        before = server.metrics()["vllm:prefix_cache_hits_total"]
        server.json("/v1/embeddings", {"input": [5] * (CONTEXT - 1), **salt}, {"x-api-key": key})
        return server.metrics()["vllm:prefix_cache_hits_total"] > before

    options = ["--api-key", "a", "--api-key", "b", "--public-metrics", "--device", "cpu"]
    with LiveServer(lanner, retriever("qwen3_last")[0], *options) as server:
        for expected in (False, True):
            assert [is_cached("a"), is_cached("b"), is_cached("a", cache_salt="s")] == [
                expected
            ] * 3


def test_other_servers_fields_are_refused_by_name(embedder, reranker):
    for server, path, name, value in [
        (embedder, "/v1/embeddings", "add_special_tokens", False),
        (embedder, "/v1/embeddings", "truncation_side", "left"),
        (reranker, "/v1/rerank", "instruction", "Prefer foxes."),
    ]:
        body = {"input": "a", "query": "a", "documents": ["b"], name: value}
        assert server.json(path, body, status=400)["error"]["message"].startswith(name)


def test_many_clients_get_their_own_vectors(embedder):
    batches = [sentences(count, 10, seed=count) for count in (1, 2, 7, 65, 300, 2048, 3, 500)]
    alone = [vectors(embedder, batch) for batch in batches]
    with ThreadPoolExecutor(len(batches)) as pool:
        assert list(pool.map(lambda batch: vectors(embedder, batch), batches)) == alone
    embedder.wait_until_idle()


def test_a_client_that_leaves_cancels_its_work(lanner, retriever):
    slow = ["--device", "reference", "--threads", 1, "--max-waiting", 1]
    with LiveServer(lanner, retriever("bert_score")[0], *slow) as server:
        large = {"query": "a", "documents": [LONG] * 10_000, "truncate_prompt_tokens": -1}
        connection = server.send("/v1/rerank", large)
        wait_for(lambda: any(server.load()))
        server.json("/v1/rerank", {"query": "a", "documents": ["b"]}, status=503)
        connection.close()
        wait_for(lambda: "/v1/rerank 499" in server.log)
        server.wait_until_idle()
        server.json("/v1/rerank", {"query": "a", "documents": ["b"]})


@pytest.mark.parametrize(
    ("ending", "encoding"),
    [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16"), ("\r", "utf-8")],
)
def test_the_command_prints_a_line_for_each(ending, encoding, command, retriever, embed, tmp_path):
    folder, lines = retriever("roberta_last")[0], ["över the fox", "", "元 dogs"]
    (tmp_path / "saved").write_bytes(ending.join(lines).encode(encoding))
    printed = command.run("embed", folder, "--file", tmp_path / "saved").stdout
    assert [json.loads(line) for line in printed.splitlines()] == embed(folder, lines)


def test_the_command_takes_text_or_a_pipe(command, retriever):
    folder = retriever("bert_cls")[0]
    given = command.run("embed", folder, "the fox", "--dimensions", 5, "--normalize").stdout
    assert (
        command.run("embed", folder, "--dimensions", 5, "--normalize", text="the fox\n").stdout
        == given
    )
    assert len(json.loads(given)) == 5 and np.linalg.norm(json.loads(given)) == pytest.approx(1)
    assert "--truncate" in command.run("embed", folder, LONG).stderr
    assert "nothing to embed" in command.run("embed", folder).stderr


DENSE = [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]  # after Normalize


@pytest.mark.parametrize(
    ("name", "file", "change", "cause"),
    [
        ("bert_mean", "modules.json", DENSE, "Dense"),
        ("bert_mean", "modules.json", [{"type": "Pooling", "path": "../x"}], "path"),
        ("bert_mean", "modules.json", [{"type": "Pooling", "path": "lost"}], "lost/config.json"),
        ("gemma_mean", "2_Dense/config.json", {"activation_function": "nn.ReLU"}, "ReLU"),
        ("qwen3_score", "1_LogitScore/config.json", {"true_token_id": 999}, "no row 999"),
        ("bert_mean", "modules.json", [3], "modules.json"),
        ("bert_mean", "1_Pooling/config.json", {"pooling_mode": "max"}, "max"),
        ("bert_mean", "1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "several"),
        ("qwen3_last", "1_Pooling/config.json", {"pooling_mode": "mean"}, "decoders"),
        ("bert_mean", "config.json", {"position_embedding_type": "relative_key"}, "absolute"),
        ("xlm_mean", "config.json", {"pad_token_id": 1000}, "pad_token_id"),
        ("bert_score", "config.json", {"id2label": {"0": "no", "1": "yes"}}, "2 labels"),
        ("bert_score", "config_sentence_transformers.json", {"activation_fn": "nn.Tanh"}, "Tanh"),
    ],
)
def test_what_cannot_be_computed_is_refused(
    name, file, change, cause, command, retriever, tmp_path
):
    folder = shutil.copytree(retriever(name)[0], tmp_path / "changed")
    old = json.loads((folder / file).read_text())
    (folder / file).write_text(json.dumps(old + change if isinstance(old, list) else old | change))
    done = command.run("inspect", folder)
    assert done.returncode == 1 and cause in done.stderr, done.stderr
