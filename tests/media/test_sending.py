"""Every way to send an image gives the model the same prompt."""

import base64
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cli.test_terminal_chat import Terminal
from lanner import LLM, InvalidRequest
from lanner._library import Params, Result, library
from media.pictures import exif, picture, raw_png, saved
from models.tiny_vision import TinySeer
from PIL import Image
from server.live_server import LiveServer

CHAT = "/v1/chat/completions"
PHOTO = saved(picture(), "JPEG", exif=exif(6))
OTHER = saved(picture(70, 83, seed=1))  # as large as the photo, once that is upright
QUESTION = "What is this? " * 4
ASKED = {"type": "text", "text": QUESTION}
SMALL = ["--threads", "1", "--device", "cpu", "--context", "1024"]
GREEDY = {"max_tokens": 8, "temperature": 0}


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/jpeg;base64,{encoded(data)}"


def showing(url, **detail):
    image = {"type": "image_url", "image_url": {"url": url, **detail}}
    return [{"role": "user", "content": [image, ASKED]}]


class ImageHost(BaseHTTPRequestHandler):
    """/photo, or /to/ADDRESS for a redirect."""

    def do_GET(self):
        self.server.asked.append(self.headers)
        target = self.path.partition("/to/")[2]
        body = {"/photo": PHOTO, "/huge": PHOTO + bytes(self.path == "/huge" and 65 << 20)}
        self.send_response(302 if target else 200 if self.path in body else 404)
        self.send_header("Location", target)
        self.end_headers()
        self.wfile.write(body.get(self.path, b""))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """The first is allowed, and the second is not."""
    both = [ThreadingHTTPServer(("127.0.0.1", 0), ImageHost) for _ in range(2)]
    for host in both:
        host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
        host.handle_error = lambda *_: None  # lanner hangs up on a file that is too large
        threading.Thread(target=host.serve_forever, args=[0.02], daemon=True).start()
    yield both
    for host in both:
        host.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return TinySeer("qwen3_vl", tmp_path_factory.mktemp("seer")).folder


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    path = tmp_path_factory.mktemp("pictures") / "a photo.jpg"
    path.write_bytes(PHOTO)
    return path


@pytest.fixture(scope="module")
def expected(lanner, model, photo):
    """What `run` gives, which the tests of the models hold to Transformers."""
    options = ["--image", photo, "--max-tokens", "8", "--temperature", "0", "--json", "--logprobs"]
    command = [lanner, "run", model, QUESTION, *options, *SMALL]
    return json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))


@pytest.fixture(scope="module")
def server(lanner, model, hosts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", "not for images")
        patch.setenv("no_proxy", "127.0.0.1")
        live = LiveServer(lanner, model, *SMALL, "--allow-image-host", hosts[0].name)
    with live:
        yield live


def logprobs(server, messages):
    reply = server.json(CHAT, {"messages": messages, "logprobs": True, **GREEDY})
    return pytest.approx([entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]])


def refusal(server, messages):
    return server.json(CHAT, {"messages": messages}, status=400)["error"]["message"]


def test_each_dialect(server, expected):
    assert logprobs(server, showing(data_url(PHOTO))) == expected["logprobs"]
    assert logprobs(server, showing(data_url(OTHER))) != expected["logprobs"]
    wanted = expected["text"], len(expected["prompt_tokens"])

    parts = [{"type": "input_image", "image_url": data_url(PHOTO)}, ASKED | {"type": "input_text"}]
    response = server.openai.responses.create(
        model="m", input=[{"role": "user", "content": parts}], max_output_tokens=8, temperature=0
    )
    assert (response.output_text, response.usage.input_tokens) == wanted
    later = server.openai.responses.create(
        model="m", input="And?", previous_response_id=response.id, max_output_tokens=1
    )
    assert later.usage.input_tokens_details.cached_tokens > wanted[1] / 2

    source = {"type": "base64", "media_type": "image/jpeg", "data": encoded(PHOTO)}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, ASKED]}]
    message = server.anthropic.messages.create(
        model="m", messages=messages, max_tokens=8, extra_body={"temperature": 0}
    )
    count = server.anthropic.messages.count_tokens(model="m", messages=messages)
    assert (message.content[0].text, count.input_tokens) == wanted
    assert server.json("/tokenize", {"messages": messages})["tokens"] == expected["prompt_tokens"]

    messages = [{"role": "user", "content": QUESTION, "images": [PHOTO]}]
    answer = server.ollama.chat("m", messages, options={"num_predict": 8, "temperature": 0})
    assert (answer.message.content, answer.prompt_eval_count) == wanted
    assert "vision" in server.ollama.show("m").capabilities


def test_tool_results_in_each_dialect(server):
    def chat(data):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = showing(data_url(data))[0] | {"role": "tool", "tool_call_id": "1"}
        messages = [asking, {"role": "assistant", "tool_calls": [call]}, result]
        return server.json(CHAT, {"messages": messages, **GREEDY})["choices"][0]["message"]

    asking = {"role": "user", "content": "Look."}
    wanted = chat(PHOTO)["content"]
    assert chat(OTHER)["content"] != wanted

    output = [{"type": "input_image", "image_url": data_url(PHOTO)}, ASKED | {"type": "input_text"}]
    items = [
        asking,
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": output},
    ]
    options = {"model": "m", "max_output_tokens": 8, "temperature": 0}
    assert server.openai.responses.create(input=items, **options).output_text == wanted

    image = {"type": "image", "source": {"type": "base64", "data": encoded(PHOTO)}}
    use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image, ASKED]}
    turns = [asking, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert (
        server.json("/v1/messages", {"messages": turns, **GREEDY})["content"][0]["text"] == wanted
    )


def test_low_detail_fits_512_pixels(server):
    large = picture(1024, 300)
    small = data_url(saved(large.resize((512, 150), Image.BICUBIC)))
    low = logprobs(server, showing(data_url(saved(large)), detail="low"))
    assert low.expected == logprobs(server, showing(small))


def test_truncation_counts_and_drops_images(server):
    turn = [*showing(data_url(OTHER)), {"role": "assistant", "content": "No."}]
    body = {"input": turn * 9 + showing(data_url(PHOTO)), "max_output_tokens": 1}
    server.json("/v1/responses", body, status=400)
    usage = server.json("/v1/responses", body | {"truncation": "auto"})["usage"]
    assert 512 < usage["input_tokens"] <= 768


def test_bad_images_are_named(server, photo):
    causes = {
        data_url(saved(picture(), "GIF")): "is a GIF file",
        data_url(PHOTO[:-300]): "cut short",
        data_url(raw_png(9000, 9000, 8, 2, [])): "9000x9000",
        "data:image/png;base64,?": "is not base64",
        str(photo): "no file is read",
        photo.as_uri(): "no file is read",
        "": "without data",
    }
    for url, cause in causes.items():
        message = refusal(server, showing(url))
        assert message.startswith("messages[0].content[0] ") and cause in message
    assert "at most 256 images" in refusal(server, showing(data_url(saved(picture(1, 1)))) * 257)
    vast = data_url(raw_png(8192, 8192, 8, 2, []))
    assert "pixels in all" in refusal(server, showing(vast, detail="low") * 17)


def test_only_an_allowed_host_is_asked(server, expected, hosts, photo):
    allowed, other = (f"http://{host.name}" for host in hosts)
    for path in "/photo", "/to//photo":
        assert logprobs(server, showing(allowed + path)) == expected["logprobs"]
    assert not any("Authorization" in headers for headers in hosts[0].asked)
    causes = {
        f"{other}/photo": f"it is on {hosts[1].name}",
        f"{allowed}@{hosts[1].name}/photo": "without a login",
        f"{allowed}/to/{other}/photo": f"it redirects to {hosts[1].name}",
        f"{allowed}/to/{photo.as_uri()}": "not an http or https URL",
        f"{allowed}{'/to/' * 7}/photo": "more than 5 times",
        f"{allowed}/absent": "status 404",
        f"{allowed}/huge": "larger than",
    }
    for url, cause in causes.items():
        assert cause in refusal(server, showing(url))
    assert not hosts[1].asked


def test_by_default_no_host_is_asked(lanner, model, hosts):
    with LiveServer(lanner, model, *SMALL) as plain:
        assert "--allow-image-host" in refusal(plain, showing(f"http://{hosts[1].name}/photo"))
    assert not hosts[1].asked
    command = [lanner, "serve", model, "--allow-image-host", f"http://{hosts[1].name}/"]
    assert subprocess.run(command, capture_output=True).returncode == 2


def test_python(model, photo, expected, hosts):
    with LLM(model, device="cpu", threads=1, context=1024) as llm:

        def answer(messages, **options):
            output = llm.chat(messages, logprobs=True, **GREEDY, **options)
            return pytest.approx([entry.logprob for entry in output.logprobs])

        for image in photo, str(photo), PHOTO, Image.open(photo), data_url(PHOTO):
            messages = [{"role": "user", "content": [{"type": "image", "image": image}, ASKED]}]
            assert answer(messages) == answer(QUESTION, images=[image]).expected
            assert answer(messages) == expected["logprobs"]
        assert llm.tokenize(messages) == expected["prompt_tokens"]
        each = [{"images": [OTHER]}, {"images": [photo]}]
        other, same = llm.chat([QUESTION] * 2, per_prompt=each, logprobs=True, **GREEDY)
        first = pytest.approx(expected["logprobs"][0])
        assert other.logprobs[0].logprob != first == same.logprobs[0].logprob

        causes = {b"text": "image 1 is not a JPEG", photo.parent / "absent": "absent", 5: "not int"}
        for image, cause in (causes | {f"http://{hosts[1].name}/photo": "not fetched"}).items():
            with pytest.raises(InvalidRequest, match=cause):
                llm.chat(QUESTION, images=[image])
    assert not hosts[1].asked


def test_c_shows_an_image_in_the_next_message(model, expected):
    with LLM(model, device="cpu", threads=1, context=1024) as llm:
        params, result = Params({}), Result()
        library.lanner_params_add_image(params, PHOTO, len(PHOTO))
        library.lanner_params_add_message(params, b"user", QUESTION.encode())
        result.fill(library.lanner_tokenize, llm._model(), params)
        assert result.tokens() == expected["prompt_tokens"]
        library.lanner_params_add_image(params, OTHER, len(OTHER))
        with pytest.raises(InvalidRequest, match="image 2 is in no message"):
            Result().fill(library.lanner_tokenize, llm._model(), params)


def test_the_terminal(lanner, model, photo, expected, tmp_path):
    terminal = Terminal([lanner, "run", str(model), "--max-tokens", "1", *SMALL])
    terminal.expect("> ")
    assert "not a JPEG" in terminal.say(f"/image {model}/config.json")
    assert "(70x83)" in terminal.say(f"/image '{photo}'")
    first = terminal.prompt_tokens(QUESTION.strip() + "!")
    assert first == len(expected["prompt_tokens"])
    for command in f"/save {tmp_path}/chat", "/clear", f"/load {tmp_path}/chat":
        terminal.say(command)
    assert first < terminal.prompt_tokens("And?") < first + 30
    assert terminal.leave() == 0
