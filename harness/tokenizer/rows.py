"""Fits a chat of any length into rows of one length, so that each token of its answers is a target exactly once."""

import numpy as np

from harness.errors import UserError
from harness.tokenizer.chat import chat_format
from harness.tokenizer.core import Tokenizer
from harness.tokenizer.layout import ANSWER, QUESTION
from harness.tokenizer.template import Messages

MaskedRow = tuple[np.ndarray, np.ndarray]  # ids, and for each whether it is a target


def cut_chat(ids: np.ndarray, loss: np.ndarray, width: int) -> list[MaskedRow]:
    """Returns a chat as rows of at most `width` tokens. One that has no target gives none.

    The first row is as much of the chat as fits. In each further row, up to half is new targets, and the rest is their
    context: the chat's opening, which usually says what the task is, and then what came just before them.
    """
    targets = 1 + np.flatnonzero(loss[1:])  # their positions; nothing predicts the first token
    if len(targets) and len(ids) <= width:
        return [(ids, loss)]

    rows = []
    while len(targets):
        first = targets[0]
        reach = width if first < width else first + width // 2
        count = np.searchsorted(targets, reach)
        end = targets[count - 1] + 1
        targets = targets[count:]

        if end <= width:
            kept = np.arange(end)
        else:
            opening = np.arange(width // 4)
            latest = np.arange(end - (width - len(opening)), end)
            kept = np.concatenate([opening, latest])
        rows.append((ids[kept], loss[kept] & (kept >= first)))
    return rows


def chat_rows(tokenizer: Tokenizer, messages: Messages, block_size: int) -> list[MaskedRow]:
    """Returns a chat as training sees it."""
    format = chat_format(tokenizer)
    [(ids, loss)] = format.encode([format.render(messages)])
    return cut_chat(ids, loss, block_size + 1)


def template_ids(tokenizer: Tokenizer) -> list[int]:
    """Returns the control tokens that the chat template may write, such as those that start and end a turn."""
    try:
        text, _ = chat_format(tokenizer).render([QUESTION, ANSWER])
    except UserError:  # it wants other turns than these
        text = ""
    text += tokenizer.chat_template or ""
    return sorted(tokenizer.vocabulary[token] for token in tokenizer.controls if token in text)
