"""Tiny random embedders and rerankers, saved by sentence-transformers itself."""

import random

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)
from tokenizers import Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

WIDTH, CONTEXT = 64, 80
BERTS = ("bert", "nomic_bert")  # with WordPiece and two token types
WORDS = "the Quick brown fox, jumps över lazy dogs! 12 元 retrieval of passages; unaffable".split()


DECODER = {"num_key_value_heads": 1, "head_dim": 32}
LAYERS = ["sliding_attention", "full_attention"]
OWN_KEYS = {
    "qwen3": DECODER,
    "gemma3_text": DECODER
    | {"use_bidirectional_attention": True, "sliding_window": 12, "layer_types": LAYERS}
    | {"query_pre_attn_scalar": 32},
    "modernbert": {"local_attention": 12, "global_attn_every_n_layers": 2, "norm_eps": 1e-2}
    | {"global_rope_theta": 900.0, "local_rope_theta": 30.0, "classifier_pooling": "mean"},
}
PAIR = "<s>Does {query}\nfit {document}</s>so"
ANSWERS = 70, 90  # the tokens of yes and no
PAIR_TEMPLATE = PAIR.format(query="{{ messages[0].content }}", document="{{ messages[1].content }}")


def sentences(count, most_words, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, most_words))) for _ in range(count)]


def pieces(words):
    """Each letter, and the halves of each word.

    WordPiece and Unigram are not trained: their trainers give another vocabulary on each run.
    """
    found = set("".join(words))
    for word in words:
        found |= {word[: len(word) // 2], word[len(word) // 2 :]}
    return sorted(found - {""})


def make_tokenizer(family):
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    if family in BERTS:
        special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
        normalizer = normalizers.BertNormalizer()
        parts = pieces(normalizer.normalize_str(" ".join(WORDS)).split())
        names = special + parts + ["##" + part for part in parts]
        vocabulary = {name: index for index, name in enumerate(names)}
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
        tokenizer.normalizer = normalizer
        tokenizer.pre_tokenizer = pre.BertPreTokenizer()
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    elif family == "xlm-roberta":
        rng, parts = random.Random(0), pieces(["▁" + word for word in WORDS])
        scored = [(name, 0.0) for name in special] + [(part, -rng.uniform(2, 9)) for part in parts]
        tokenizer = Tokenizer(models.Unigram(scored, unk_id=special.index("<unk>")))
        tokenizer.pre_tokenizer = pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()])
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
        )
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
        tokenizer.post_processor = (
            processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
            if family in ("roberta", "modernbert")
            else processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
        )
        alphabet = pre.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator(sentences(200, 10), trainer)
    tokenizer.add_special_tokens(special)
    inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * (family in BERTS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=special[1],
        model_max_length=CONTEXT,
        model_input_names=inputs,
    )


def save_random_model(family, kind, folder, keys=None):
    tokenizer = make_tokenizer(family)
    own = {"type_vocab_size": 2 if family in BERTS else 1, "layer_norm_eps": 1e-2}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=96,
        num_attention_heads=2,
        max_position_embeddings=CONTEXT + 2 * ("roberta" in family),
        pad_token_id=1,
        num_labels=1,
        **{"num_hidden_layers": 2} | OWN_KEYS.get(family, own) | (keys or {}),
    )
    torch.manual_seed(0)
    model = kind.from_config(config)
    # Large enough that a missing bias or gain shows.
    for name, weight in model.named_parameters():
        is_gain = "norm.weight" in name.lower() and family != "gemma3_text"
        torch.nn.init.normal_(weight, float(is_gain), 0.3 if weight.dim() == 1 else WIDTH**-0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_embedder(folder, family, pooling, normalize, dense=False, keys=None, **options):
    source = save_random_model(family, transformers.AutoModel, folder / "source", keys)
    modules = [Transformer(source), Pooling(WIDTH, pooling)]
    if dense:
        first = (
            Dense(WIDTH, 96, False, torch.nn.Identity()) if dense == "bare" else Dense(WIDTH, 96)
        )
        modules += [first, Dense(96, 40, False, torch.nn.Identity())]
    modules += [Normalize()] * normalize
    model = SentenceTransformer(modules=modules, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model


def make_reranker(folder, family, **options):
    kind = transformers.AutoModelForSequenceClassification
    if family == "qwen3":
        kind = transformers.AutoModelForCausalLM
    source = save_random_model(family, kind, folder / "source")
    if family == "qwen3":
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        tokenizer.chat_template = PAIR_TEMPLATE
        tokenizer.save_pretrained(source)
        decoder = Transformer(source, transformer_task="text-generation")
        model = CrossEncoder(modules=[decoder, LogitScore(*ANSWERS)], device="cpu", **options)
    else:
        model = CrossEncoder(source, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model
