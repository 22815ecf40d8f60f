"""The texts whose perplexity a run reports."""

import re

from harness.errors import RunError, UserError
from harness.settings import Config
from prepare.readers.documents import read_text


def read_excerpts(cfg: Config) -> dict[str, str]:
    """Each of `eval_texts` by name, from `eval_text_start` on and cut to `eval_text_chars`."""
    names = [source.rstrip("/").rsplit("/", 1)[-1] for source in cfg.eval_texts]
    names = names if len(set(names)) == len(names) else cfg.eval_texts
    return {name: read_excerpt(source, cfg) for name, source in zip(names, cfg.eval_texts, strict=True)}


def read_excerpt(source: str, cfg: Config) -> str:
    """Any white space matches any other, since editions break their lines in different places."""
    try:
        text = read_text(source, cache_dir=cfg.downloads)
    except (UserError, RunError) as error:
        cure = "Pass a local copy with --eval_texts=FILE, or do without: --eval_texts=[]."
        raise UserError(f"cannot get the text to score: {str(error).splitlines()[0]}\n{cure}") from None
    starts = [cfg.eval_text_start] if isinstance(cfg.eval_text_start, str) else cfg.eval_text_start or [""]
    if source in cfg.eval_texts and len(starts) == len(cfg.eval_texts):  # or else, any one that it contains will do
        starts = [starts[cfg.eval_texts.index(source)]]
    if not (start := re.search("|".join(r"\s+".join(map(re.escape, words.split())) for words in starts), text)):
        cure = 'Name the right file in --eval_texts, or score this one from its beginning: --eval_text_start="".'
        raise UserError(f"{source} does not contain {' or '.join(map(repr, starts))}.\n{cure}")
    return text[start.start() :][: cfg.eval_text_chars or None]
