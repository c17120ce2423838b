"""The chat page in headless Chromium, against a real server with a scripted model.

With LANNER_SCREENSHOTS=FOLDER, the page is also saved there as light, dark and on a phone.
"""

import base64
import json
import os
import re
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from media.pictures import picture, saved
from playwright.sync_api import expect, sync_playwright
from server.live_server import PATIENCE_SECONDS, LiveServer, wait_for
from server.scripted_model import biases_for, words_of
from toy_model import CHATML, FIRST_WORD, toy_weights, write_toy_model

CHAT = "**/v1/chat/completions"
ENDLESS = {"120": 100}
SHOWCASE = """They want a short function. A **generator** keeps the memory constant.</think>\
## Fibonacci numbers

Each is the sum of the *two before it*, so `fib` needs only **two variables**:

```python
def fib():
    a, b = 0, 1
    while True:  # the caller decides when to stop, for instance with itertools.islice(fib(), 10)
        yield a
        a, b = b, a + b
```

The ratio tends to $\\varphi$:

$$F_n = \\frac{\\varphi^n - (-\\varphi)^{-n}}{\\sqrt 5}$$

| method | time | memory |
|---|---|--:|
| recursion | exponential | n |
| generator | linear | 1 |

1. Call `next` for each number.
2. See [the manual](https://docs.example/generators) for more."""
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>&amp;</b>'
MARKUP_REPLY = f"{MARKUP}</think>{MARKUP}\n\n```{MARKUP}\n{MARKUP}\n```"
WORDS = words_of([SHOWCASE, MARKUP_REPLY, "hm</think>One.", "hm</think>Two."])
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=60_000)
    no_names = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        options = ["--no-proxy-server", no_names]
        yield playwright.chromium.launch(executable_path=chromium, args=options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    weights = toy_weights(FIRST_WORD + len(WORDS), scale=0)
    folder = tmp_path_factory.mktemp("scripted")
    return write_toy_model(folder, template=CHATML + "<think>", words=WORDS, weights=weights)


@pytest.fixture(scope="module")
def server(lanner, model):
    options = "--name example/model-8B --threads 1 --device cpu --context 500000".split()
    with LiveServer(lanner, model, *options) as server:
        yield server


class Tab:
    """The page. Its requests reach the server with the biases added that script the reply."""

    def __init__(self, context, url):
        self.page = context.new_page()
        self.page.set_default_timeout(PATIENCE_SECONDS * 1000)
        self.requests, self.fetched, self.faults, self.biases = [], [], [], ENDLESS
        self.page.on("request", lambda request: self.fetched.append(request.url))
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on(
            "console", lambda line: "Policy" in line.text and self.faults.append(line.text)
        )
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.page.route(CHAT, self._script)
        self.response = self.page.goto(url)
        self.last = self.page.locator("article").last
        self.input = self.page.get_by_label("Message")

    def _script(self, route):
        self.requests.append(route.request.post_data_json)
        scripted = {"logit_bias": self.biases, "presence_penalty": 2, "temperature": 0}
        route.continue_(post_data=self.requests[-1] | scripted)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def will_say(self, script):
        self.biases = biases_for(script, WORDS) if script else ENDLESS

    def send(self, text, script=None):
        self.will_say(script)
        self.input.fill(text)
        self.button("Send").click()

    def ask(self, text, script):
        self.send(text, script)
        expect(self.last.locator(".statistics")).to_contain_text("tokens/s")
        expect(self.last).to_have_attribute("aria-busy", "false")

    def titles(self):
        return self.page.locator("#chats .title")

    def sent(self):
        return [(message["role"], message["content"]) for message in self.requests[-1]["messages"]]


@pytest.fixture
def open_tab(browser, server):
    opened = []

    def open_tab(url=server.url, **options):
        opened.append((Tab(browser.new_context(**options), url), url))
        return opened[-1][0]

    yield open_tab
    for tab, url in opened:
        tab.page.context.close()
        assert not tab.faults
        assert all(address.startswith(url + "/") for address in tab.fetched)


def test_the_files_are_served_as_written_under_a_strict_policy(server):
    for file in (Path(__file__).parents[2] / "src/server/page/assets").iterdir():
        response = server.open("/" if file.name == "index.html" else f"/page/{file.name}")
        assert response.read() == file.read_bytes()
        policy = response.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    for path in ("/page/", "/page/absent.js", "/page/../openapi.json"):
        assert server.open(path).status == 404


def test_a_conversation_by_keyboard_alone(open_tab):
    tab = open_tab()
    keyboard = tab.page.keyboard
    expect(tab.page.locator("#model")).to_have_text("example/model-8B")
    expect(tab.input).to_be_focused()
    tab.will_say("hm</think>One.")
    keyboard.type("é")
    keyboard.press("Shift+Enter")
    keyboard.type("b\n")
    expect(tab.page.get_by_role("status")).to_have_text("One.")
    expect(tab.last.locator(".statistics")).to_have_text(
        re.compile(r"^[\d,.]+ tokens/s · 8 tokens$")
    )
    assert set(tab.requests[0]) == {"messages", "stream", "stream_options"}

    tab.will_say("hm</think>Two.")
    for _ in range(2):
        keyboard.press("Shift+Tab")
    expect(tab.button("Regenerate")).to_be_focused()
    keyboard.press("Enter")
    expect(tab.page.get_by_role("status")).to_have_text("Two.")
    assert tab.sent() == [("user", "é\nb")]

    tab.will_say(None)
    keyboard.type("more\n")
    expect(tab.last.locator(".reasoning")).to_contain_text("xxx")
    keyboard.press("Escape")
    expect(tab.last.locator(".statistics")).to_contain_text("stopped")
    assert tab.sent() == [("user", "é\nb"), ("assistant", "Two."), ("user", "more")]


def test_a_reply_streams_until_it_is_stopped(open_tab, server):
    tab = open_tab()
    for stop in ("Stop", "New chat"):
        tab.send("Go on for ever")
        expect(tab.last.get_by_text("xxx")).to_be_visible()
        expect(tab.last.locator(".statistics")).to_contain_text("tokens/s")
        assert server.load()[0] == 1
        tab.button(stop).click()
        expect(tab.button("Send")).to_be_visible()
        server.wait_until_idle()
    assert tab.sent() == [("user", "Go on for ever")]  # the first had no answer to send back
    expect(tab.page.locator("article")).to_have_count(0)


def test_the_view_follows_the_reply_until_the_reader_scrolls_up(open_tab):
    tab = open_tab(viewport={"width": 300, "height": 300})
    main = tab.page.locator("main")

    def wait_for_growth():
        height = main.evaluate("node => node.scrollHeight") + 300
        wait_for(lambda: main.evaluate("node => node.scrollHeight") > height)

    tab.send("Go on for ever")
    wait_for_growth()
    expect(tab.last.locator(".statistics")).to_be_in_viewport()
    top = main.evaluate("node => (node.scrollTop -= 10, node.scrollTop)")
    wait_for_growth()
    assert main.evaluate("node => node.scrollTop") == top


def test_folding_copying_editing_and_reloading(open_tab):
    tab = open_tab(permissions=["clipboard-read", "clipboard-write"])
    tab.ask("Fibonacci, please", SHOWCASE)
    thought = tab.last.get_by_text("They want a short function")
    expect(thought).to_be_hidden()
    tab.last.get_by_text("Reasoning").click()
    expect(thought).to_be_visible()

    code, answer = SHOWCASE.split("```")[1][len("python\n") : -1], SHOWCASE.split("</think>")[1]
    for place, text in {".code": code, ".actions": answer}.items():
        tab.last.locator(place).get_by_text("Copy").click()
        expect(tab.last.locator(place)).to_contain_text("Copied")
        assert tab.page.evaluate("navigator.clipboard.readText()") == text

    tab.page.reload()
    expect(tab.last.get_by_role("cell", name="linear")).to_be_visible()
    tab.button("Edit").click()
    expect(tab.input).to_have_value("Fibonacci, please")
    expect(tab.page.locator("article")).to_have_count(0)


def test_settings_reach_the_request_and_last(open_tab):
    tab = open_tab(color_scheme="light")
    tab.button("Settings").click()
    numbers = {"Temperature": 0, "Max tokens": 6, "Top-p": 0.9, "Top-k": 7, "Min-p": 0.05}
    for label, value in (numbers | {"Repetition penalty": 1, "Seed": 3}).items():
        tab.page.get_by_label(label).fill(str(value))
    tab.page.get_by_label("System prompt").fill("Be brief.")
    tab.page.get_by_label("Reasoning effort").select_option("Low")
    tab.page.get_by_label("Theme").select_option("Dark")
    tab.button("Done").click()
    tab.page.reload()
    expect(tab.page.locator("body")).to_have_css("background-color", "rgb(23, 24, 25)")
    tab.ask("hi", "hm</think>One.")
    expect(tab.last).to_contain_text("6 tokens · cut off at the token limit")
    assert tab.sent() == [("system", "Be brief."), ("user", "hi")]
    expected = {"temperature": 0, "max_tokens": 6, "top_p": 0.9, "top_k": 7, "min_p": 0.05}
    expected |= {"repetition_penalty": 1, "seed": 3, "reasoning_effort": "low"}
    assert expected.items() < tab.requests[-1].items()

    tab.button("Settings").click()
    tab.button("Reset").click()
    expect(tab.page.locator("body")).to_have_css("background-color", "rgb(251, 250, 248)")


def test_the_key_and_errors(open_tab, lanner, model):
    options = "--api-key secret --threads 1 --device cpu --context 64 --drain-seconds 0".split()
    with LiveServer(lanner, model, *options, "--name", MARKUP) as guarded:
        tab = open_tab(guarded.url)
        key = tab.page.get_by_label("API key")
        key.fill("wrong")
        key.press("Enter")
        expect(tab.page.get_by_text("refused that key")).to_be_visible()
        key.press("Escape")
        expect(tab.page.locator("#about")).to_contain_text("needs a key")

        tab.send("hi", "hm</think>One.")
        key.fill(" secret ")
        key.press("Enter")
        expect(tab.last.locator(".answer")).to_have_text("One.")
        expect(tab.page.locator("#model")).to_have_text(MARKUP)
        assert "secret" not in str(tab.page.context.storage_state(indexed_db=True))
        tab.page.reload()
        tab.send("long " * 20)
        expect(tab.last.get_by_role("alert")).to_contain_text("64")
        assert guarded.open("/page/absent.js").status == 401
    tab.button("Regenerate").click()
    expect(tab.last.get_by_role("alert")).to_contain_text("cannot be reached")


def test_a_stream_that_breaks_keeps_its_text(open_tab):
    tab = open_tab()
    start = ': keep-alive\n\ndata: {"choices":[{"delta":{"content":"Half"}}]}\n\n'
    for end, error in {"": "closed", 'data: {"error":{"message":"shut down"}}\n\n': "shut"}.items():
        tab.page.route(CHAT, lambda route, _, end=end: route.fulfill(body=start + end))
        tab.send("hi")
        expect(tab.last.get_by_role("alert")).to_contain_text(error)
        expect(tab.last.locator(".answer")).to_have_text("Half")


def test_text_never_becomes_markup(open_tab):
    tab = open_tab()
    tab.ask(MARKUP, MARKUP_REPLY)
    for place in (".prompt", ".reasoning p", ".answer p", "pre"):
        assert tab.last.locator(place).text_content() == MARKUP
    assert tab.page.locator("main :is(img, script, b)").count() == 0
    assert tab.page.title() == "example/model-8B · lanner"
    with pytest.raises(Exception, match="TrustedHTML"):
        tab.page.evaluate("document.body.innerHTML = '<b>'")


def test_chats_are_kept_found_exported_and_deleted(open_tab, server):
    tab = open_tab()
    tab.ask("About pears", "hm</think>One.")
    tab.button("New chat").click()
    expect(tab.page.locator("article")).to_have_count(0)
    tab.ask("About plums", "hm</think>Two.")
    expect(tab.titles()).to_have_text(["About plums", "About pears"])

    later = Tab(tab.page.context, server.url)
    later.page.get_by_label("Search chats").fill("one. ABOUT")
    expect(later.titles()).to_have_text(["About pears"])
    later.titles().click()
    expect(later.last).to_contain_text("One.")
    with later.page.expect_download() as download:
        later.button("Export: About pears").click()
    exported = json.loads(Path(download.value.path()).read_text())
    assert (exported["format"], exported["version"]) == ("lanner-chat", 1)
    assert exported["messages"] == [
        {"role": "user", "content": "About pears"},
        {"role": "assistant", "content": "One.", "reasoning_content": "hm"},
    ]
    later.button("Delete: About pears").click()
    expect(later.page.locator("article")).to_have_count(0)
    expect(later.titles()).to_have_count(0)

    tab.page.reload()
    expect(tab.titles()).to_have_text(["About plums"])
    tab.button("Delete all").click()
    expect(tab.titles()).to_have_count(0)
    tab.page.reload()
    expect(tab.page.get_by_text("Chats are kept here")).to_be_visible()
    expect(tab.page.locator("article")).to_have_count(0)


def test_two_tabs_that_go_on_from_one_chat_lose_nothing(open_tab, server):
    first = open_tab()
    first.ask("Start", "hm</think>One.")
    second = Tab(first.page.context, server.url)
    second.titles().click()
    expect(second.last).to_contain_text("One.")
    first.ask("left", "hm</think>Two.")
    second.ask("right", "hm</think>Two.")
    expect(second.titles()).to_have_count(2)
    for word in "left", "right":
        second.page.get_by_label("Search chats").fill(word)
        expect(second.titles()).to_have_count(1)


def test_what_the_earlier_page_kept_is_still_there(open_tab):
    tab = open_tab()
    tab.page.evaluate("""() => {
      sessionStorage["lanner.conversation"] = '[{"prompt": "Old", "answer": "Yes."}]';
      localStorage["lanner.settings"] = '{"system": "Be brief."}';
    }""")
    tab.page.reload()
    expect(tab.titles()).to_have_text(["Old"])
    tab.ask("New", "hm</think>One.")
    assert [text for _, text in tab.sent()] == ["Be brief.", "Old", "Yes.", "New"]


def test_the_picker_lists_the_models_that_chat(open_tab):
    tab = open_tab()
    tasks = {"a": "generate", "vectors": "embed", "b": "generate"}
    models = [{"id": name, "task": task, "max_model_len": 9} for name, task in tasks.items()]
    tab.page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
    tab.page.reload()
    picker = tab.page.get_by_label("Model", exact=True)
    expect(picker.locator("option")).to_have_text(["a", "b"])
    picker.select_option("b")
    tab.page.reload()
    expect(picker).to_have_value("b")
    tab.ask("hi", "hm</think>One.")
    assert tab.requests[-1]["model"] == "b"


GIVE_FILE = """([kind, name, type, data]) => {
  const transfer = new DataTransfer();
  const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt());
  transfer.items.add(new File([bytes], name, { type }));
  const options = { clipboardData: transfer, dataTransfer: transfer, bubbles: true };
  const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options);
  document.getElementById("prompt").dispatchEvent(event);
}"""


def give_file(tab, kind, name, media_type, data):
    tab.page.evaluate(GIVE_FILE, [kind, name, media_type, base64.b64encode(data).decode()])


def test_files_are_chosen_pasted_and_dropped(open_tab):
    tab = open_tab()
    png = saved(picture())
    notes = {"name": "a.md", "mimeType": "text/plain", "buffer": "é\r\n```\r\n".encode("utf-16")}
    tab.page.locator("#files").set_input_files(notes)
    give_file(tab, "paste", "b.png", "image/png", png)
    give_file(tab, "drop", "c.png", "image/png", png)
    tab.button("Remove c.png").click()
    for name, kind, cause in ("d.gif", "image/gif", "convert it"), ("e.bin", "", "not UTF-8"):
        give_file(tab, "drop", name, kind, png)
        expect(tab.page.locator("#notice")).to_contain_text(re.compile(f"{name} .*{cause}"))

    tab.send("See?")
    expect(tab.last.get_by_role("alert")).to_contain_text("reads only text")
    text = "a.md:\n````\né\n```\n````\n\nSee?"
    image = {"url": "data:image/png;base64," + base64.b64encode(png).decode()}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": text}]
    assert tab.sent() == [("user", parts)]
    expect(tab.titles()).to_have_count(1)  # so it has been stored
    tab.page.reload()
    expect(tab.last.get_by_alt_text("b.png")).to_have_js_property("naturalWidth", 83)
    tab.button("Edit").click()
    tab.button("Remove b.png").click()
    tab.ask("See?", "hm</think>One.")
    assert tab.sent() == [("user", text)]


@pytest.mark.long
def test_a_trained_model_sees_a_pasted_photograph(open_tab, lanner):
    photo = (files("sklearn.datasets") / "images/flower.jpg").read_bytes()
    question, data = "What is in this picture? Answer briefly.", base64.b64encode(photo).decode()
    options = "--device cpu --context 1024 --image-tokens 64 --temperature 0".split()
    with LiveServer(lanner, "HuggingFaceTB/SmolVLM-256M-Instruct", *options) as seeing:
        tab = open_tab(seeing.url)
        tab.page.unroute(CHAT)
        give_file(tab, "paste", "flower.jpg", "image/jpeg", photo)
        tab.ask(question, None)
        answer = tab.last.locator(".answer").text_content()
        assert "flower" in answer.lower()

        def asking(image):
            return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]

        image = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}}
        completion = seeing.openai.chat.completions.create(model="m", messages=asking(image))
        source = {"type": "base64", "media_type": "image/jpeg", "data": data}
        messages = asking({"type": "image", "source": source})
        message = seeing.anthropic.messages.create(model="m", messages=messages, max_tokens=200)
        assert completion.choices[0].message.content == message.content[0].text
        assert message.content[0].text.strip() == answer


FORMULAS = """async (text) => {
  const { renderMarkdown } = await import("./page/markdown.js");
  const node = document.createElement("div");
  node.append(...renderMarkdown(text));
  const formulas = [...node.querySelectorAll("annotation")].map((tex) => tex.textContent.trim());
  return formulas.length ? formulas : node.textContent;
}"""


def test_formulas(open_tab):
    page = open_tab().page
    typeset = {
        r"So $\int x\,dx$, and \(a_1 * b_2 * c\).": [r"\int x\,dx", "a_1 * b_2 * c"],
        r"- **$x$** $$y$$ \[z\]": ["x", "y", "z"],
        "Then\n$$\na\n- b\n\n$$\n1. \\[\n   c\n   \\]": ["a\n- b", "c"],
    }
    for text, formulas in typeset.items():
        assert page.evaluate(FORMULAS, text) == formulas
    for text in "$5 or $6-$7", "$HOME/$USER", r"$\nosuch{x\,y}$", r"$\def\a{\a\a}\a$":
        assert page.evaluate(FORMULAS, text) == text
    assert page.evaluate(FORMULAS, "`$x$`") == "$x$"


RENDER = """async (texts) => {
  const { renderMarkdown } = await import("./page/markdown.js");
  return texts.map((text) => renderMarkdown(text).map((node) => node.outerHTML).join(""));
}"""
ORDINARY_MARKDOWN = [
    SHOWCASE.split("</think>")[1].replace("$", ""),
    "# One #\ntext\nmore\n\n---\n* * *\n###### six\n#tag",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ **g *h* i** *j **k** l* **m**n **Note:** o *p**q**r*",
    "snake_case_name, a * b * c, ~1 to ~2, \\*plain\\*, **unfinished `code",
    "`a*b*` ``a`b`` `` `c` `` **`d`** `<b>`",
    '[a *b*](https://a.example/x_(y)_z "t"), <https://b.example>, [c], [d](javascript:alert(1))',
    "- a\n- b\n  - c\n    1. d\n  - e\n- f\n\nafter\n+ g",
    "3. a\n\n   b\n\n4. c\n   ```sh\n   x\n\n     y\n   ```\n\n10) d",
    "> a\n> > b\n>\n> - c\n\nd",
    "````md\n```js\na\n```\n````\n~~~\n*b*\n~~~\n```\nunfinished\n  - x",
    "text\n\na | b\n:-: | -\n`c\\|d` | **e**\n| f |\n\nx | y\nnot a table",
    "a\r\nb\r\n\r\n- c\r\n",
]


def outline(html):
    """The tags and the text, less the page's own wrapping and what depends on a list's spacing."""
    html = re.sub(r"<span>[^<]*</span><button>Copy</button>|</?(div|p)\b[^>]*>", "\n", html)
    html = re.sub(r' (class|style|title|target|rel|tabindex)="[^"]*"| start="1"', "", html)
    html = re.sub(r"\n*(<[^>]*>)\n*", r"\1", html.replace("&quot;", '"'))
    return re.sub(r"\n+", "\n", html).strip()


def test_markdown(open_tab):
    page = open_tab().page
    oracle = MarkdownIt("commonmark", {"html": False, "breaks": True, "xhtmlOut": False})
    oracle.enable(["table", "strikethrough"])
    for text, html in zip(ORDINARY_MARKDOWN, page.evaluate(RENDER, ORDINARY_MARKDOWN), strict=True):
        assert outline(html) == outline(oracle.render(text))

    on_purpose = {
        "![a](https://a.example/b.png)": '<a href="https://a.example/b.png">a</a>',
        "[a](data:text/html,b) [c](//a.example)": "[a](data:text/html,b) [c](//a.example)",
        "(https://a.example/b).": '(<a href="https://a.example/b">https://a.example/b</a>).',
        "2*3*4": "2*3*4",
        "1. a\n  - b": "<ol><li>a<ul><li>b</li></ul></li></ol>",
    }
    rendered = page.evaluate(RENDER, list(on_purpose))
    assert [outline(html) for html in rendered] == list(on_purpose.values())

    page.evaluate(RENDER, [SHOWCASE[:end] for end in range(len(SHOWCASE))])
    runs = [unit * 20_000 for unit in ("> ", "- a ", "1. ", "*a ", "[", "[a](", "`a``", " ", "|-")]
    runs += [unit * 20_000 for unit in ("$a ", "\\[ a\n")]
    runs += ["*a " * 20_000 + "a* " * 20_000, "http://" * 20_000, "a line\n" * 20_000]
    assert sum(map(len, page.evaluate(RENDER, runs))) > sum(map(len, runs)) / 2


@pytest.mark.parametrize(
    "name, options, background",
    [
        ("light", {"color_scheme": "light"}, "rgb(251, 250, 248)"),
        ("dark", {"color_scheme": "dark"}, "rgb(23, 24, 25)"),
        ("phone", PHONE, "rgb(251, 250, 248)"),
    ],
    ids=["light", "dark", "phone"],
)
def test_looks(open_tab, name, options, background):
    tab = open_tab(**{"viewport": {"width": 1100, "height": 860}} | options)

    def check(state, *controls):
        if folder := os.environ.get("LANNER_SCREENSHOTS"):
            tab.page.screenshot(path=Path(folder) / f"{name}-{state}.png")
        for control in controls:
            expect(tab.button(control)).to_be_in_viewport(ratio=1)
        for frame in ("html", "main", "#settings"):
            assert tab.page.locator(frame).evaluate("node => node.scrollWidth <= node.clientWidth")

    expect(tab.page.locator("body")).to_have_css("background-color", background)
    expect(tab.page.locator("#about")).to_contain_text("500,000")
    check("empty", "Send", "Settings")
    tab.ask("How do I list the Fibonacci numbers in Python?", SHOWCASE)
    check("reply", "Send", "Settings", "Regenerate")
    tab.button("Settings").click()
    check("settings", "Done")
