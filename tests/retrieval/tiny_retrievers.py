"""Tiny random embedders and rerankers, saved by sentence-transformers itself."""

import random

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers import Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

WIDTH, CONTEXT = 64, 80
WORDS = "the Quick brown fox, jumps över lazy dogs! 12 元 retrieval of passages; unaffable".split()


def sentences(count, most_words, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, most_words))) for _ in range(count)]


def trained(tokenizer, trainer_type, special, **options):
    trainer = trainer_type(special_tokens=special, show_progress=False, **options)
    tokenizer.train_from_iterator(sentences(200, 10), trainer)
    return tokenizer


def make_tokenizer(family):
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    if family == "bert":
        special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre.BertPreTokenizer()
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
        trained(tokenizer, trainers.WordPieceTrainer, special, vocab_size=90)
    elif family == "xlm-roberta":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()])
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
        )
        trained(tokenizer, trainers.UnigramTrainer, special, vocab_size=60, unk_token="<unk>")
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
        tokenizer.post_processor = (
            processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
            if family == "roberta"
            else processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
        )
        alphabet = pre.ByteLevel.alphabet()
        trained(tokenizer, trainers.BpeTrainer, special, vocab_size=320, initial_alphabet=alphabet)
    inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * (family == "bert")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=special[1],
        model_max_length=CONTEXT,
        model_input_names=inputs,
    )


def save_random_model(family, kind, folder):
    tokenizer = make_tokenizer(family)
    own = {"type_vocab_size": 2 if family == "bert" else 1, "layer_norm_eps": 1e-2}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=CONTEXT + 2 * ("roberta" in family),
        pad_token_id=1,
        num_labels=1,
        **({"num_key_value_heads": 1, "head_dim": 32} if family == "qwen3" else own),
    )
    torch.manual_seed(0)
    model = kind.from_config(config)
    # Large enough that a missing bias or gain shows.
    for name, weight in model.named_parameters():
        is_gain = "norm.weight" in name.lower()
        torch.nn.init.normal_(weight, float(is_gain), 0.3 if weight.dim() == 1 else WIDTH**-0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_embedder(folder, family, pooling, normalize, **options):
    source = save_random_model(family, transformers.AutoModel, folder / "source")
    modules = [Transformer(source), Pooling(WIDTH, pooling)] + [Normalize()] * normalize
    model = SentenceTransformer(modules=modules, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model


def make_reranker(folder, family, **options):
    kind = transformers.AutoModelForSequenceClassification
    model = CrossEncoder(
        save_random_model(family, kind, folder / "source"), device="cpu", **options
    )
    model.save(str(folder), create_model_card=False)
    return model
