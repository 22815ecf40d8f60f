"""A tokenizer as GGUF holds it. llama.cpp takes the tokens and merges, but splits text only in ways that it names."""

import json
import re

from gguf import GGUFWriter, TokenType
from tokenizers import Regex, pre_tokenizers

from harness.errors import UserError, warn
from harness.tokenizer import OWN_TEMPLATE, Tokenizer
from harness.tokenizer.published import parse_spec
from harness.tokenizer.vocabularies import BLOOM_PATTERN, GPT2_PATTERN

QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLITS = {  # by llama.cpp's names, the patterns that it applies in turn
    "gpt-2": [GPT2_PATTERN],
    "bloom": [BLOOM_PATTERN],
    "smollm": [r"\p{N}", GPT2_PATTERN],
    "qwen2": [QWEN2],
    "qwen35": [QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")],
    "llama-bpe": [QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")],
}
PROBE = f"It's I'LL (camelCase) a_b,  1234567 x2.5!\n\n\tif a/b:\r\n    é—“น้ำท่วม” नमस्ते। 中文，かな 🤗 {'a' * 99}  \n"


def nearest_split(tokenizer: Tokenizer) -> str:
    """The one that gives most of the same tokens, on a probe and on the words that the vocabulary learned last."""
    text = PROBE + " ".join(piece.decode(errors="ignore") for piece in tokenizer.pieces[-500:])
    backend, distances = parse_spec(tokenizer.spec), {}

    def cuts() -> tuple[set[tuple[int, int]], set[tuple[int, int]]]:
        words = backend.pre_tokenizer.pre_tokenize_str(PROBE)
        return set(backend.encode(text).offsets), {span for _, span in words}

    ours, to_bytes = cuts(), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for name, patterns in SPLITS.items():
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
        distances[name] = [len(mine ^ theirs) for mine, theirs in zip(ours, cuts(), strict=True)]
    if any(distances[nearest := min(distances, key=distances.__getitem__)]):
        problem = f"llama.cpp lacks the split pattern of this model's tokenizer, and will use {nearest}'s"
        warn(f"{problem}: some text gets other tokens. docs/huggingface.md lists the patterns that it has")
    return nearest


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    spec, ids = json.loads(tokenizer.spec), range(tokenizer.vocab_size)
    model, tokens = spec["model"], [tokenizer.spelling(id) or f"[PAD{id}]" for id in ids]
    types = {id: TokenType.CONTROL if t.special else TokenType.USER_DEFINED for id, t in tokenizer.added.items()}
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", [])]
    normalizers = set(re.findall(r'"type": "(\w+)"', json.dumps(spec["normalizer"]))) - {"Sequence"}
    if model["type"] == "BPE" and "ByteLevel" in str(spec["pre_tokenizer"]):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(nearest_split(tokenizer) if merges else "gpt-2")
        writer.add_token_merges([" ".join(merge) for merge in merges] or ["<no> <merge>"])  # it insists on one
    elif model["type"] == "BPE" and model.get("byte_fallback") and "▁" in tokens:  # SentencePiece merges by score
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.adds_space)
        types |= {id: TokenType.BYTE for id in ids if re.fullmatch(r"<0x[0-9A-F]{2}>", tokens[id])}
        normalizers -= {"Prepend", "Replace"}  # which write the ▁
    else:
        problem = f"llama.cpp cannot run the {tokenizer.name} tokenizer: it is no byte-level or SentencePiece BPE"
        raise UserError(f"{problem}.\nExport to a folder, or train with one that is, such as bpe2048.")
    if normalizers:
        warn(f"llama.cpp has no normalizer: text that {', '.join(sorted(normalizers))} would change gets other tokens")
    writer.add_token_list(tokens)
    writer.add_token_types([types.get(id, TokenType.NORMAL) for id in ids])
    add_special_tokens(writer, tokenizer)


def add_special_tokens(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    """And the chat template, which reads bos and eos: those two are the publisher's."""
    named = {key: tokenizer.vocabulary[token] for key, token in tokenizer.template_tokens().items()}
    stops = [id for id in dict.fromkeys([named.get("eos_token"), *tokenizer.stop_ids]) if id is not None]
    if not 1 <= len(stops) <= 3:
        warn(f"GGUF holds one to three stop tokens, and {tokenizer.name} has {len(stops)}: it may stop elsewhere")
    for add, id in zip([writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id], stops):  # noqa: B905
        add(id)
    writer.add_bos_token_id(named.get("bos_token", tokenizer.encode_prompt("")[0]))
    added = tokenizer.backend.encode("a").special_tokens_mask
    writer.add_add_bos_token(bool(added[0]))
    writer.add_add_eos_token(bool(added[-1]))
    own = OWN_TEMPLATE if "bos_token" in named else OWN_TEMPLATE.replace("bos_token or ", "")
    writer.add_chat_template(tokenizer.chat_template or own)
