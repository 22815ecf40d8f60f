"""Writes a tokenizer into a GGUF file, with its stop tokens and its chat template. exportable.py checks it first."""

import json
import re

import tokenizers
from gguf import GGUFWriter, TokenType

from harness.hf.exportable import stop_tokens_of
from harness.tokenizer import Tokenizer
from harness.tokenizer.spec import BYTE_FALLBACK_TOKEN, is_byte_level_bpe, merges_of
from harness.tokenizer.splits import known_split
from harness.tokenizer.template import OWN_TEMPLATE


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    spec = json.loads(tokenizer.spec)
    merges = merges_of(spec["model"])
    tokens = [tokenizer.id_to_token(id) or f"[PAD{id}]" for id in range(tokenizer.vocab_size)]
    types = [TokenType.NORMAL] * len(tokens)
    for id, added in tokenizer.added.items():
        types[id] = TokenType.CONTROL if is_control(added) else TokenType.USER_DEFINED

    if is_byte_level_bpe(spec):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(known_split(tokenizer) or "gpt-2")  # with no merges, any split gives the same tokens
        writer.add_token_merges([" ".join(merge) for merge in merges] or ["<no> <merge>"])  # llama.cpp insists on one
    else:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(sentencepiece_scores(tokens, merges))
        writer.add_add_space_prefix(tokenizer.adds_space)
        for id, token in enumerate(tokens):
            if re.fullmatch(BYTE_FALLBACK_TOKEN, token):
                types[id] = TokenType.BYTE
            elif types[id] == TokenType.USER_DEFINED and "▁" in token:  # or Gemma's runs of spaces would print as ▁▁
                types[id] = TokenType.NORMAL

    writer.add_token_list(tokens)
    writer.add_token_types(types)
    add_special_tokens(writer, tokenizer)
    add_chat_template(writer, tokenizer)


def is_control(token: tokenizers.AddedToken) -> bool:
    """Returns whether a token is special, or is written like one, as <|fim_prefix|> is. llama.cpp expects that."""
    return token.special or re.fullmatch(r"<[|｜].+[|｜]>", token.content) is not None


def sentencepiece_scores(tokens: list[str], merges: list[tuple[str, str]]) -> list[float]:
    """Returns a score for each token. SentencePiece merges by score, so an earlier merge gets a higher one."""
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(merges):
        ranks.setdefault(left + right, rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def add_special_tokens(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    """Writes the ids that start and stop a text. bos and eos are the publisher's, as the chat template reads them."""
    slots = [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id]
    for add_id, token in zip(slots, stop_tokens_of(tokenizer), strict=False):
        add_id(tokenizer.vocabulary[token])

    bos_token = tokenizer.template_tokens().get("bos_token")
    document_start = tokenizer.encode_prompt("")[0]
    writer.add_bos_token_id(tokenizer.vocabulary[bos_token] if bos_token else document_start)
    is_special = tokenizer.backend.encode("a").special_tokens_mask
    writer.add_add_bos_token(bool(is_special[0]))
    writer.add_add_eos_token(bool(is_special[-1]))


def add_chat_template(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    """Writes the format of the model's chats. Ollama puts every prompt into it, so a plain-text model gets none."""
    template = tokenizer.chat_template
    if not template and not tokenizer.only_plain_text:
        template = OWN_TEMPLATE
        if "bos_token" not in tokenizer.template_tokens():  # the file names a bos all the same, which chats never had
            template = template.replace("bos_token or ", "")
    if template:
        writer.add_chat_template(template)
