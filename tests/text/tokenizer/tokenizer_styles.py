"""Small tokenizers trained in the styles of real ones, and awkward text to try them on."""

import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

FRAGMENTS = [
    *"the quick brown fox It's WE'LL they've I'M 'S 'ſ camelCaseHTTPServer snake_case a/b".split(),
    *'0 12 12345 3.14 1,000,000 ٣٤ ²³ ½ Ⅷ ９ ... ?! <= // `~^ $+ (x) [y] | \\ " 。， । …'.split(),
    *"Việt é e\u0301 q\u0323\u0307 q\u0307\u0323 Å İ ß ǅ ΣΑΣ ﬁ （ 한글 \u1112\u1161\u11ab".split(),
    *"元 歪 日本語 カタカナ привет مرحبا नमस्ते ไทย 😀 👩‍👩‍👧 🇫🇷 𝒜 ▁ ▁▁ Ġ <0x41>".split(),
    *"<s> </s> <|end|> <|end <think> <mask> [L] [R] word Norm".split(),
    *[" ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", " \n ", "\t", "\x0b", "\x1c", "\x00"],
    *["\x7f", "\x85", "\xa0", "\xad", "\u180e", "\u200b", "\u2028", "\u3000", "\ufeff", "\ufffd"],
    *["\ue000", "\U0010ffff"],
]


def awkward_texts(count, seed):
    rng = random.Random(seed)

    def fragment():
        if rng.random() < 0.05:
            return chr(rng.choice([rng.randrange(0x500), rng.randrange(0x3041, 0xA000)]))
        return rng.choice(FRAGMENTS) * rng.choice([1, 1, 1, 2, 5])

    made = ("".join(fragment() for _ in range(rng.randrange(1, 12))) for _ in range(count))
    return ["", *FRAGMENTS, *made]


SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = SUFFIXES + "|" + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN2 = LLAMA3.replace("{1,3}", "")
QWEN35 = SUFFIXES + "|" + LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES
GPT_OSS = (
    f"{LEAD}{UPPER}*{LOWER}+{SUFFIXES}?|{LEAD}{UPPER}+{LOWER}*{SUFFIXES}?|"
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + SPACES
)
TEKKEN = GPT_OSS.replace(SUFFIXES + "?", "").replace("{1,3}", "")
BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"


DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
    + r" ?[\p{P}\p{S}]+[\r\n]*|"
    + SPACES,
]


def train(alphabet, spell):
    """Merges that ignore word boundaries, so that a wrong split changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=2500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(map(spell, awkward_texts(2000, 0)), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [tuple(merge) for merge in model["merges"]]


def spell_bytes(text):
    words = pre.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    return "".join(word for word, _ in words)


def make_styles():
    byte_level = train(pre.ByteLevel.alphabet(), spell_bytes)
    pieces, merges = train([], lambda text: text.replace(" ", "▁").replace("歪", ""))
    sentence = [*(f"<0x{b:02X}>" for b in range(256)), *(p for p in pieces if "<0x" not in p)]
    sentence = ["<unk>", *sentence], [m for m in merges if "<0x" not in "".join(m)]

    def build(trained, normalizer, splitter, decoder, extra=(), **options):
        vocabulary = {piece: id for id, piece in enumerate(dict.fromkeys([*trained[0], *extra]))}
        tokenizer = Tokenizer(models.BPE(vocabulary, trained[1], **options))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
        tokenizer.decoder = decoder
        tokenizer.add_special_tokens(["<s>", "</s>", "<|end|>"])
        tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
        )
        return tokenizer

    def bytes_after(*steps, normalizer=None, gpt2=False, space=False, **options):
        splitter = pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=space, use_regex=gpt2)])
        unmerged = [spell_bytes(word) for word in (" Việt", "WE", "'LL", " pay", "123", "45٣")]
        return build(byte_level, normalizer, splitter, decoders.ByteLevel(), unmerged, **options)

    def pieces_after(normalizer, splitter, strip, byte_fallback=True):
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strip)
        options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": byte_fallback}
        return build(sentence, normalizer, splitter, decoder, **options)

    def split(pattern, behavior="isolated", invert=False):
        return pre.Split(Regex(pattern), behavior, invert)

    metaspace = norm.Replace(" ", "▁")
    styles = {
        "llama-bpe": bytes_after(split(LLAMA3), ignore_merges=True),
        "qwen2": bytes_after(split(QWEN2), normalizer=norm.NFC()),
        "qwen35": bytes_after(split(QWEN35), normalizer=norm.NFC()),
        "gpt-4o": bytes_after(split(GPT_OSS), ignore_merges=True),
        "tekken": bytes_after(split(TEKKEN), ignore_merges=True),
        "bloom": bytes_after(split(BLOOM)),
        "deepseek-v3": bytes_after(*map(split, DEEPSEEK_V3)),
        "gpt-2": bytes_after(gpt2=True),
        "smollm": bytes_after(pre.Digits(individual_digits=True), gpt2=True),
        "gemma4": pieces_after(metaspace, pre.Split(" ", "merged_with_previous"), False),
        "llama2": pieces_after(norm.Sequence([norm.Prepend("▁"), metaspace]), None, True),
        "mistral": pieces_after(None, pre.Metaspace(prepend_scheme="first", split=False), True),
        "unknowns": pieces_after(norm.NFKD(), pre.Metaspace(), True, byte_fallback=False),
        "nfkc": bytes_after(pre.Punctuation("contiguous"), pre.Digits(), normalizer=norm.NFKC()),
        "behaviors": bytes_after(
            split("[a-e]", "merged_with_next"),
            split(r"\p{P}", "merged_with_previous"),
            split(r"\S+", "removed", invert=True),
            space=True,
        ),
        "flags": bytes_after(
            pre.WhitespaceSplit(),
            normalizer=norm.Sequence([norm.NFD(), norm.Lowercase(), norm.Strip(False, True)]),
        ),
    }
    styles["flags"].add_tokens(
        [
            AddedToken("[L]", lstrip=True, normalized=False),
            AddedToken("[R]", rstrip=True, normalized=False),
            AddedToken("word", single_word=True),
            AddedToken("Norm", normalized=True),
        ]
    )
    styles["flags"].add_special_tokens([AddedToken("<mask>", normalized=True)])
    return styles
