"""Reads the texts and the chats whose perplexity a run reports."""

import re

from harness.errors import RunError, UserError, note, warn
from harness.scoring import Excerpt
from harness.settings import DataSettings
from prepare.chats import read_chats
from prepare.readers.documents import Reader, read_text
from prepare.sources.find import list_files


def read_excerpts(cfg: DataSettings) -> dict[str, Excerpt]:
    """Returns the excerpt of each of `eval_texts`, by its file's name, or its whole path if two have the same."""
    names = [source.rstrip("/").split("/")[-1] for source in cfg.eval_texts]
    if len(set(names)) < len(names):
        names = cfg.eval_texts
    return {name: read_excerpt(source, cfg) for name, source in zip(names, cfg.eval_texts, strict=True)}


def read_excerpt(source: str, cfg: DataSettings) -> Excerpt:
    """Returns the first `eval_text_chars` of a source's chats, or else of its text from `eval_text_start` on."""
    try:
        reader = Reader(list_files(source), encoding=cfg.encoding, cache_dir=cfg.downloads, may_leave_text=True)
        chats = read_chats(reader, cfg.eval_text_chars or None)
        if chats:
            return chats
        text = read_text(reader)  # again, and to the end: the phrase may lie beyond what was searched for chats
    except (UserError, RunError) as error:
        cause = str(error).splitlines()[0]
        cure = "Pass a local file of text or of messages with --eval_texts=FILE, or do without: --eval_texts=[]."
        raise UserError(f"cannot get the text to score: {cause}\n{cure}") from None
    excerpt = text[find_start(text, source, cfg) :]
    return excerpt[: cfg.eval_text_chars or None]


def find_start(text: str, source: str, cfg: DataSettings) -> int:
    """Returns where the excerpt starts: at the text's own phrase, or else at the earliest of all the phrases.

    A text has its own if there is one phrase for each text. Any other will do too, since the phrases may come from a
    config and the texts from a flag. That could hide a misspelled phrase, so the user is told which one was found.
    """
    phrases = [cfg.eval_text_start] if isinstance(cfg.eval_text_start, str) else cfg.eval_text_start
    own_phrase = None
    if source in cfg.eval_texts and len(phrases) == len(cfg.eval_texts):
        own_phrase = phrases[cfg.eval_texts.index(source)]
        match = re.search(words_pattern(own_phrase), text)
        if match:
            return match.start()

    match = re.search("|".join(map(words_pattern, phrases)), text)
    if not match:
        wanted = " or ".join(map(repr, phrases))
        cure = 'Name the right file in --eval_texts, or score this one from its beginning: --eval_text_start="".'
        raise UserError(f"{source} does not contain {wanted}.\n{cure}")
    found = " ".join(match[0].split())
    if own_phrase:
        warn(f"{source} does not contain {own_phrase!r}, its phrase in --eval_text_start; scoring it from {found!r}")
    elif len(phrases) > 1:
        note(f"scoring {source} from {found!r}")
    return match.start()


def words_pattern(words: str) -> str:
    """Returns a pattern in which any white space matches any other: editions break their lines in different places."""
    return r"\s+".join(re.escape(word) for word in words.split())
