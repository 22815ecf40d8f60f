"""Removes the added tokens for which a model's embedding has no row, such as a <pad> that was added after training."""

import json
from dataclasses import replace

from harness.errors import UserError
from harness.files import Json
from harness.tokenizer.core import Tokenizer


def trimmed(tokenizer: Tokenizer, n_rows: int) -> Tokenizer:
    """Returns the tokenizer without the ids from `n_rows` on. Text that holds such a token is spelled out."""
    if tokenizer.vocab_size <= n_rows:
        return tokenizer
    spec = json.loads(tokenizer.spec)
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < n_rows]
    named_tokens = {
        name: token for name, token in tokenizer.named_tokens.items() if tokenizer.vocabulary[token] < n_rows
    }
    smaller = replace(
        tokenizer,
        spec=json.dumps(spec, ensure_ascii=False),
        pad_id=id_with_row(tokenizer.pad_id, n_rows),
        unk_id=id_with_row(tokenizer.unk_id, n_rows),
        named_tokens=named_tokens,
        model_ids=with_valid_pad_id(tokenizer.model_ids, n_rows),
        generation=with_valid_pad_id(tokenizer.generation, n_rows),
    )

    for id in range(n_rows, tokenizer.vocab_size):
        token = tokenizer.id_to_token(id)
        is_in_template = token and token in (tokenizer.chat_template or "")
        starts_or_ends_text = id in (tokenizer.bos_id, tokenizer.eos_id, *tokenizer.stop_ids)
        is_in_base_vocabulary = smaller.id_to_token(id) != ""  # only added tokens can be removed
        if is_in_template or starts_or_ends_text or is_in_base_vocabulary:
            problem = f"{tokenizer.name} needs the token {token} (id {id}), and its embedding has only {n_rows} rows"
            cure = "Give it its own tokenizer, or rows with transformers' resize_token_embeddings."
            raise UserError(f"{problem}.\n{cure}")
    return smaller


def id_with_row(id: int | None, n_rows: int) -> int | None:
    return id if id is not None and id < n_rows else None


def with_valid_pad_id(config: Json, n_rows: int) -> Json:
    """Returns a model's config, without a pad_token_id that has no row: transformers could not build that model."""
    return config | {"pad_token_id": id_with_row(config.get("pad_token_id"), n_rows)}
