"""Embedding, reranking and answering with real models, in memory that holds two of the three."""

import numpy as np
import pytest
from server.live_server import LiveServer

pytestmark = pytest.mark.long

MODELS = {
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
OPTIONS = [*(f"{name}={model}" for name, model in MODELS.items()), "--device", "cpu"]
OPTIONS += ["--context", 512, "--max-batch", 2]
DOCUMENTS = [
    "The lighthouse of Varn is painted green.",
    "The lighthouse of Varn was built by fishermen.",
    "The keeper's dog is named Biscuit.",
    "The ferry to Varn leaves at noon.",
    "Honey keeps for many years.",
]
# A question, the document that answers it, and a word that the answer must have.
CASES = [
    ("What color is the lighthouse of Varn?", DOCUMENTS[0], "green"),
    ("What is the name of the keeper's dog?", DOCUMENTS[2], "Biscuit"),
]


@pytest.fixture(scope="module")
def server(lanner):
    with LiveServer(lanner, *OPTIONS) as roomy:
        for name in MODELS:
            roomy.ollama.generate(name)
        sizes = sorted(model.size for model in roomy.ollama.ps().models)
    with LiveServer(lanner, *OPTIONS, "--memory", sizes[2] + sizes[1] * 6 // 5) as server:
        yield server


def best_of(server, question, documents):
    request = {"model": "rerank", "query": question, "documents": documents, "top_n": 1}
    return documents[server.json("/v1/rerank", request)["results"][0]["index"]]


def through_ollama(server):
    vectors = np.array(server.ollama.embed("embed", DOCUMENTS).embeddings)

    def search(question):
        scores = vectors @ server.ollama.embed("embed", question).embeddings[0]
        return [DOCUMENTS[i] for i in np.argsort(-scores)[:3]]

    def answer(prompt):
        messages, options = (
            [{"role": "user", "content": prompt}],
            {"temperature": 0, "num_predict": 16},
        )
        return server.ollama.chat("chat", messages, options=options).message.content

    return search, answer


def with_langchain(embeddings, chat):
    from langchain_core.output_parsers import StrOutputParser
    from langchain_core.vectorstores import InMemoryVectorStore

    retriever = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings).as_retriever(
        search_kwargs={"k": 3}
    )
    search = retriever | (lambda found: [document.page_content for document in found])
    return search.invoke, (chat | StrOutputParser()).invoke


def through_langchain_ollama(server):
    from langchain_ollama import ChatOllama, OllamaEmbeddings

    chat = ChatOllama(model="chat", base_url=server.url, temperature=0, num_predict=16)
    return with_langchain(OllamaEmbeddings(model="embed", base_url=server.url), chat)


def through_langchain_openai(server):
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    address = {"base_url": server.url + "/v1", "api_key": "none", "max_retries": 0}
    # Or it would send the token ids of OpenAI's own vocabulary.
    embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **address)
    return with_langchain(
        embeddings, ChatOpenAI(model="chat", temperature=0, max_tokens=16, **address)
    )


@pytest.mark.parametrize(
    "client", [through_ollama, through_langchain_ollama, through_langchain_openai]
)
def test_a_pipeline(server, client):
    search, answer = client(server)
    for question, document, word in CASES:
        assert best_of(server, question, search(question)) == document
        assert word in answer(f"{document}\n\nFrom that text: {question}")
        assert server.loaded() == {"rerank", "chat"}
