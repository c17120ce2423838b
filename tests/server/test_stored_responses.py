"""previous_response_id, against the same conversation sent whole."""

import openai
import pytest
from server.live_server import HI, LiveServer, events, wait_for

RESPONSES = "/v1/responses"
GREEDY = {"model": "any", "max_output_tokens": 8, "temperature": 0}


def user(text):
    return {"role": "user", "content": text}


def test_a_chain_is_its_whole_conversation_without_old_instructions(tiny):
    create = tiny.openai.responses.create
    first = create(input="hi", instructions="Only for this turn.", **GREEDY)
    request = GREEDY | {"input": [user("two")], "previous_response_id": first.id, "stream": True}
    *_, (_, last) = events(tiny.open(RESPONSES, request))
    second = tiny.openai.responses.retrieve(last["response"]["id"])
    assert second.previous_response_id == first.id and last["response"]["store"]
    tiny.openai.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        tiny.openai.responses.retrieve(first.id)

    turns = [*HI, *first.output, user("two")]
    whole = create(input=[*turns, *second.output, user("three")], **GREEDY)
    chained = create(input="three", previous_response_id=second.id, **GREEDY)
    reference = {"type": "item_reference", "id": second.output[0].id}
    referred = create(input=[*turns, reference, user("three")], **GREEDY)
    for other in (chained, referred):
        assert other.output_text == whole.output_text
        assert other.usage.input_tokens == whole.usage.input_tokens


def test_only_its_key_finds_a_response_and_only_while_it_is_kept(lanner, toy):
    def make(key="a", status=200, **fields):
        request = GREEDY | {"input": "x" * 500} | fields
        return server.json(RESPONSES, request, {"x-api-key": key}, status=status)

    def status_of(response, key="a", method="GET"):
        path = f"{RESPONSES}/{response['id']}"
        return server.open(path, headers={"x-api-key": key}, method=method).status

    options = ["--threads", 1, "--api-key", "a", "--api-key", "b", "--response-memory", "8K"]
    with LiveServer(lanner, toy, *options) as server:
        first = make()
        assert [status_of(first, "b"), status_of(first, "b", "DELETE"), status_of(first)] == [
            404,
            404,
            200,
        ]
        error = make("b", 400, previous_response_id=first["id"])["error"]
        assert error["code"] == "previous_response_not_found"
        make("b", 404, input=[{"id": first["output"][0]["id"]}])
        for unstored in (make(store=False), make(input="x" * 3000)):
            assert not unstored["store"] and status_of(unstored) == 404
        newest = [make() for _ in range(8)][-1]
        assert (status_of(first), status_of(newest)) == (404, 200)
    with LiveServer(lanner, toy, *options, "--response-seconds", 1) as server:
        made = make()
        wait_for(lambda: status_of(made) == 404)
    with LiveServer(lanner, toy, *options, "--no-response-store") as server:
        assert status_of(make()) == 404
