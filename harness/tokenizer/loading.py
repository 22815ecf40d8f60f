"""Reads a tokenizer from files: ours, or a published tokenizer.json and the configuration beside it.

A change to the spec, bos, eos or template that is read here changes a published tokenizer's fingerprint.
"""

import base64
import json
import re
from collections.abc import Container
from datetime import date
from pathlib import Path

import tokenizers

from harness.files import Json, read_json
from harness.tokenizer.core import INFO, INFO_FORMAT, Tokenizer
from harness.tokenizer.spec import parse_spec, read_spec

HUB_FILES = ["tokenizer.json", "tokenizer.model", "special_tokens_map.json", "chat_template.jinja", "*config.json"]

# What published vocabularies call their special tokens, likeliest first.
DOCUMENT_ENDS = ["<|endoftext|>", "<|end_of_text|>"]
TURN_ENDS = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"]
USUAL_TOKENS = {
    "eos_token": [*DOCUMENT_ENDS, "</s>", "<eos>", "[EOS]", "[SEP]"],
    "bos_token": ["<|begin_of_text|>", "<s>", "<bos>", "[BOS]", "[CLS]"],
    "pad_token": ["<pad>", "[PAD]"],
    "unk_token": ["<unk>", "[UNK]"],
}
MODEL_ID_KEYS = ["bos_token_id", "eos_token_id", "pad_token_id"]  # in a model's config.json
BATCHING_KEYS = ["model_max_length", "padding_side", "truncation_side"]  # in tokenizer_config.json


def load_tokenizer(folder: Path | str) -> Tokenizer:
    """Returns the tokenizer in one of our folders, in a Hugging Face one, or in a file."""
    path = Path(folder)
    if not path.is_file():
        path = path / "tokenizer.json"
    is_ours = path.name == "tokenizer.json" and path.with_name(INFO).exists()
    if not is_ours:
        return read_published(path)
    info = read_json(path.with_name(INFO), INFO_FORMAT)
    del info["format"]
    return Tokenizer(spec=read_spec(path), **info)


def read_published(path: Path) -> Tokenizer:
    """Returns the tokenizer in this file, with the special tokens and the chat template that its folder names."""
    folder = path.parent
    backend = parse_spec(read_spec(path))
    config = read_optional(folder / "special_tokens_map.json") | read_optional(folder / "tokenizer_config.json")
    model_config = read_optional(folder / "config.json")
    model_config = (model_config.get("text_config") or {}) | model_config  # a multimodal model has its ids there
    generation = read_optional(folder / "generation_config.json")
    model_ids = {key: model_config[key] for key in MODEL_ID_KEYS if key in model_config}

    add_listed_tokens(backend, config)
    vocabulary = backend.get_vocab()
    named_tokens = find_named_tokens(config, vocabulary)
    named_ids = {name: vocabulary[token] for name, token in named_tokens.items()}
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    backend.add_special_tokens([token for token in named_tokens.values() if token not in special])

    # A chat model's own eos ends a turn, and its bos may start one. Documents keep the special tokens of pretraining.
    document_end = first_known(DOCUMENT_ENDS, special)
    eos_id = vocabulary[document_end] if document_end else named_ids.get("eos_token")
    bos_id = find_document_start(backend, named_ids.get("bos_token"))
    is_gpt2 = model_config.get("model_type") == "gpt2"
    if is_gpt2 and bos_id is None and "bos_token" not in config:
        bos_id = eos_id

    stop_ids = [eos_id, named_ids.get("eos_token")]
    stop_ids += listed_eos_ids(generation or model_ids)
    stop_ids += [vocabulary[token] for token in TURN_ENDS if token in special]

    spec = backend.to_str()
    return Tokenizer(
        name=published_name(path),
        spec=spec,
        bos_id=bos_id,
        eos_id=eos_id,
        pad_id=named_ids.get("pad_token"),
        unk_id=find_unk_id(spec, vocabulary),
        stop_ids=distinct_valid_ids(stop_ids, backend),
        chat_template=read_chat_template(folder, config),
        named_tokens=named_tokens,
        model_ids=model_ids,
        generation=generation,
        sentencepiece=read_sentencepiece(folder),
        batching={key: config[key] for key in BATCHING_KEYS if key in config},
        only_plain_text=True,
        chat_date=date.today().isoformat(),
    )


def read_optional(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def add_listed_tokens(backend: tokenizers.Tokenizer, config: Json) -> None:
    """Adds the tokens that only tokenizer_config.json lists, in the order of their ids."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = config.get("added_tokens_decoder") or {}
    in_order = [listed[id] for id in sorted(listed, key=int)]
    backend.add_tokens([tokenizers.AddedToken(**token) for token in in_order if token["content"] not in known])


def first_known(candidates: list[str], known: Container[str]) -> str | None:
    for token in candidates:
        if token in known:
            return token
    return None


def find_named_tokens(config: Json, vocabulary: dict[str, int]) -> dict[str, str]:
    """Returns eos_token and the like. One that the config does not mention is looked for under its usual names."""
    named_tokens = {}
    for name, usual in USUAL_TOKENS.items():
        token = config.get(name, first_known(usual, vocabulary))
        if isinstance(token, dict):
            token = token["content"]
        if token in vocabulary:
            named_tokens[name] = token
    return named_tokens


def find_document_start(backend: tokenizers.Tokenizer, named_bos_id: int | None) -> int | None:
    """Returns the id that the tokenizer puts before a text, or else its named bos, unless that starts a chat turn."""
    probe = backend.encode("a")
    starts_with_special = probe.special_tokens_mask[:1] == [1]
    bos_id = probe.ids[0] if starts_with_special else named_bos_id
    if bos_id is None or backend.id_to_token(bos_id) == "<|im_start|>":
        return None
    return bos_id


def find_unk_id(spec: str, vocabulary: dict[str, int]) -> int | None:
    model = json.loads(spec)["model"]
    if "unk_id" in model:  # Unigram gives an id, and the other models a token
        return model["unk_id"]
    return vocabulary.get(model.get("unk_token"))


def listed_eos_ids(config: Json) -> list[int | None]:
    """Returns a config's eos_token_id, which may be one id or several, as a list."""
    ids = config.get("eos_token_id")
    return ids if isinstance(ids, list) else [ids]


def distinct_valid_ids(ids: list[int | None], backend: tokenizers.Tokenizer) -> list[int]:
    """Returns the ids that have a token, each once."""
    valid = []
    for id in dict.fromkeys(ids):
        if id is None or id < 0:
            continue
        if backend.id_to_token(id):
            valid.append(id)
    return valid


def read_chat_template(folder: Path, config: Json) -> str | None:
    path = folder / "chat_template.jinja"
    if path.exists():
        return path.read_text("utf-8")
    template = config.get("chat_template")
    if isinstance(template, list):  # of several named templates, only the default is used
        by_name = {entry["name"]: entry["template"] for entry in template}
        return by_name.get("default")
    return template


def read_sentencepiece(folder: Path) -> str | None:
    """Returns the folder's tokenizer.model in base64, if it has one."""
    path = folder / "tokenizer.model"
    if not path.is_file():
        return None
    return base64.b64encode(path.read_bytes()).decode()


def published_name(path: Path) -> str:
    """Returns the hub id of a file in the hub's cache, and the path of any other."""
    cached = re.search(r"models--([\w.-]+?)--([\w.-]+).snapshots", str(path))
    if cached:
        return "/".join(cached.groups())
    return str(path.parent if path.name == "tokenizer.json" else path)
