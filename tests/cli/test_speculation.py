import re

from checkpoint.mock_hub import REPOSITORY
from toy_model import write_toy_model

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_real_model_copies_in_few_steps_and_says_the_same(cli):
    prompt = "One, two, buckle my shoe. Three, four, knock at the door.\n" * 2 + "One,"
    command = ["run", CHAT_MODEL, prompt, "--raw", "--max-tokens", 16, "--temperature", 0]
    drafted = cli(*command, "--deterministic")
    plain = cli(*command, "--deterministic", "--draft", "none")
    assert drafted.stdout == plain.stdout and "draft" not in plain.stderr
    assert int(re.search(r"draft: (\d+) of \d+ tokens accepted", drafted.stderr)[1]) >= 10


def test_a_draft_with_another_vocabulary_is_refused(cli, toy, tmp_path):
    cats, dogs = (write_toy_model(tmp_path / word, words=[word]) for word in ("cat", "dog"))
    assert 'token 258 is "dog", and the model\'s is "cat"' in cli.error(
        "run", cats, "hi", "--draft", dogs
    )
    assert "another vocabulary: 49152 tokens" in cli.error("run", toy, "hi", "--draft", CHAT_MODEL)
    assert "takes auto, none, ngram, mtp or a model" in cli.error(
        "run", toy, "hi", "--draft", "ngrams"
    )
    assert "has no use" in cli.error("run", toy, "hi", "--draft", "none", "--draft-tokens", 4)


def test_such_a_draft_is_refused_before_its_weights_are_fetched(cli, hub, tmp_path):
    cats, dogs = (write_toy_model(tmp_path / word, words=[word]) for word in ("cat", "dog"))
    hub.publish(dogs)
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    assert "another vocabulary" in cli.error("run", cats, "hi", "--draft", REPOSITORY, env=env)
    assert not hub.downloads()
    cli("run", dogs, "hi", "--max-tokens", 1, "--draft", REPOSITORY, env=env)
    assert hub.downloads()


def test_a_draft_may_have_fewer_or_more_tokens(cli, toy, tmp_path):
    def cheap(name, words):
        return write_toy_model(tmp_path / name, words=words, num_hidden_layers=1)

    wide = write_toy_model(tmp_path / "wide", words=["cat"])
    for model, draft in [(wide, cheap("narrow", [])), (toy, cheap("wider", ["cat"]))]:
        command = ["run", model, "hi", "--max-tokens", 40, "--seed", 1, "--deterministic"]
        command += ["--ignore-eos", *(["--logit-bias", "258=3"] if model == wide else [])]
        drafted, plain = (cli.json(*command, "--draft", name) for name in (draft, "none"))
        assert drafted["tokens"] == plain["tokens"]


def test_bench_times_steps_that_check_drafts(cli, toy):
    results = cli.json("bench", toy, "--prompt", 8, "--generate", 8, "--check", "0,4")
    assert [result["check"] for result in results] == [0, 4]
    assert all(result["decode_tokens_per_s"] > 0 for result in results)
