"""Reading a published tokenizer.json, and what the files beside it say of special tokens and chat."""

import base64
import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from harness.errors import UserError
from harness.files import read_json

# How published vocabularies spell their special tokens, likeliest first.
DOCUMENT_ENDS = ["<|endoftext|>", "<|end_of_text|>"]
USUAL = {
    "eos_token": [*DOCUMENT_ENDS, "</s>", "<eos>", "[EOS]", "[SEP]"],
    "bos_token": ["<|begin_of_text|>", "<s>", "<bos>", "[BOS]", "[CLS]"],
    "pad_token": ["<pad>", "[PAD]"],
    "unk_token": ["<unk>", "[UNK]"],
}
TURN_ENDS = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"]


def parse_spec(spec: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(spec)
    backend.no_truncation()
    backend.no_padding()
    return backend


def read_spec(path: Path) -> str:
    try:
        spec = path.read_text("utf-8-sig")
        tokenizers.Tokenizer.from_str(spec)
    except FileNotFoundError:
        cure = "If it has an older kind of tokenizer, transformers' AutoTokenizer and save_pretrained write one."
        raise UserError(f"{path.parent} has no {path.name}.\n{cure}") from None
    except Exception as error:  # the library raises nothing more specific
        raise UserError(f"{path} is not a tokenizer.json ({error}).\nGive a file that `tokenizers` saved.") from None
    return spec


def read_published(path: Path) -> dict[str, Any]:
    """The fields of a `Tokenizer`. A change to its spec, bos, eos or template changes its fingerprint."""

    def beside(file: str) -> dict[str, Any]:
        return read_json(path.with_name(file)) if path.with_name(file).exists() else {}

    backend = parse_spec(read_spec(path))
    config, model = beside("special_tokens_map.json") | beside("tokenizer_config.json"), beside("config.json")
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
    backend.add_tokens([tokenizers.AddedToken(**token) for _, token in listed if token["content"] not in known])
    vocabulary, named = backend.get_vocab(), {}
    for key, usual in USUAL.items():
        token = config.get(key, next((token for token in usual if token in vocabulary), None))
        if (token := token["content"] if isinstance(token, dict) else token) in vocabulary:
            named[key] = token
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    backend.add_special_tokens([token for token in named.values() if token not in special])
    ids = {key: vocabulary[token] for key, token in named.items()}

    # A chat model's own eos ends a turn, and its bos may start one. Documents keep the special tokens of pretraining.
    eos = next((vocabulary[token] for token in DOCUMENT_ENDS if token in special), ids.get("eos_token"))
    probe = backend.encode("a")
    bos = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else ids.get("bos_token")
    if bos is not None and backend.id_to_token(bos) == "<|im_start|>":
        bos = None
    if "bos_token" not in config and bos is None and model.get("model_type") == "gpt2":
        bos = eos

    template = config.get("chat_template")
    if path.with_name("chat_template.jinja").exists():
        template = path.with_name("chat_template.jinja").read_text("utf-8")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    generation = beside("generation_config.json")
    model_ids = {key: model[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in model}
    ends = (generation or model_ids).get("eos_token_id")
    stops = [eos, ids.get("eos_token"), *(ends if isinstance(ends, list) else [ends])]
    stops += [vocabulary[token] for token in TURN_ENDS if token in special]

    spec, original = backend.to_str(), path.with_name("tokenizer.model")
    core = json.loads(spec)["model"]
    cached = re.search(r"models--([\w.-]+?)--([\w.-]+).snapshots", str(path))  # the hub's cache
    return {
        "name": "/".join(cached.groups()) if cached else str(path.parent if path.name == "tokenizer.json" else path),
        "spec": spec,
        "bos_id": bos,
        "eos_id": eos,
        "pad_id": ids.get("pad_token"),
        "unk_id": core.get("unk_id", vocabulary.get(core.get("unk_token"))),
        "stop_ids": [id for id in dict.fromkeys(stops) if id is not None and id >= 0 and backend.id_to_token(id)],
        "chat_template": template,
        "named_tokens": named,
        "model_ids": model_ids,
        "generation": generation,
        "sentencepiece": base64.b64encode(original.read_bytes()).decode() if original.is_file() else None,
    }
