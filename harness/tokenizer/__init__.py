"""Text to token ids and back. Every kind of tokenizer is one `tokenizer.json`, plus the ids of its special tokens.

vocabularies.py makes them from their names; published.py reads other people's; chat.py renders conversations with them.
"""

import base64
import codecs
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from harness.errors import UserError
from harness.files import read_json, write_file, write_json
from harness.tokenizer.published import parse_spec, read_published, read_spec

FORMAT = 1  # of INFO
INFO = "tokenizer_info.json"
HUB_FILES = ["tokenizer.json", "tokenizer.model", "special_tokens_map.json", "chat_template.jinja", "*config.json"]
FOR_TRANSFORMERS: dict[str, Any] = {
    "tokenizer_class": "PreTrainedTokenizerFast",  # the one name that versions 4 and 5 both take
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}
PIECE = 2**16  # the most characters that are encoded at once
os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # its default; left unsaid, the library warns at every fork

# Byte-level vocabularies spell each byte as a visible character, as GPT-2's did.
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
HIDDEN = [byte for byte in range(256) if byte not in VISIBLE]
BYTE_OF = {chr(byte): byte for byte in VISIBLE} | {chr(256 + i): byte for i, byte in enumerate(HIDDEN)}

# The chat format of tokenizers that bring none. Its tags are plain text; only bos and eos are special tokens.
OWN_TEMPLATE = (
    "{{ bos_token or '' }}{% if tools %}<tools>{{ tools | tojson }}</tools>{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{% if message['role'] == 'assistant' %}<assistant>"
    "{% set thinking = message['thinking'] or message['reasoning_content'] %}"
    "{% if thinking %}<think>{{ thinking }}</think>{{ '\\n' }}{% endif %}{{ message['content'] or '' }}"
    "{% for call in message['tool_calls'] or [] %}<tool_call>"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% else %}<{{ message['role'] }}>{{ message['content'] }}</{{ message['role'] }}>{{ '\\n' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
SEAM = r"(?<=<assistant)>"  # no token may span the end of this tag: a prompt stops there


@dataclass(eq=False)
class Tokenizer:
    name: str
    spec: str = field(repr=False)  # the text of tokenizer.json
    bos_id: int | None = None
    eos_id: int | None = None  # ends a document
    pad_id: int | None = None
    unk_id: int | None = None
    stop_ids: list[int] = field(default_factory=list)  # each ends a sample or a chat turn
    chat_template: str | None = None
    named_tokens: dict[str, str] = field(default_factory=dict)  # bos_token and the like, as its publisher has them
    model_ids: dict[str, Any] = field(default_factory=dict)  # bos_token_id and the like in its model's config.json
    generation: dict[str, Any] = field(default_factory=dict)  # its model's generation_config.json; both are for export
    tiktoken_pattern: str | None = None  # if set, tiktoken does the encoding: the same ids, several times sooner
    sentencepiece: str | None = field(default=None, repr=False)  # its tokenizer.model in base64, kept for export

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        """The tokenizer as transformers runs it, which reads a special token's spelling as the special token."""
        return parse_spec(self.spec)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab()

    @cached_property
    def vocab_size(self) -> int:
        return 1 + max(self.vocabulary.values())

    @cached_property
    def added(self) -> dict[int, tokenizers.AddedToken]:
        return self.backend.get_added_tokens_decoder()

    @cached_property
    def controls(self) -> list[str]:
        """The tokens that text must never turn into: special tokens, and added tags such as Qwen3's <think>."""
        return [t.content for t in self.added.values() if t.special or re.fullmatch(r"<.+>|\[.+\]", t.content)]

    @cached_property
    def lossless(self) -> bool:
        """Whether any text comes back as it went in."""
        probe = " Aa  e\u0301é ﬁ\tน้ำ\r\n\x00\U0010fffd🤗 "
        return self.decode(self.encode(probe)) == probe

    @cached_property
    def adds_space(self) -> bool:
        """Whether a space is put before every text, as SentencePiece does."""
        return b"".join(map(self.piece, self.encode("a"))) == b" a"

    @cached_property
    def fingerprint(self) -> str:
        spec = json.loads(self.spec)
        rules = [spec["model"], spec["normalizer"], spec["pre_tokenizer"], spec["added_tokens"]]
        facts = [rules, self.bos_id, self.eos_id, self.chat_template]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def engine(self) -> Any:
        """What encodes text as text, whatever it looks like."""
        if self.tiktoken_pattern:
            import tiktoken

            ranks = {piece: id for id in self.vocabulary.values() if (piece := self.piece(id))}
            special = {token: self.vocabulary[token] for token in self.controls}  # with none, it is twice as slow
            return tiktoken.Encoding("", pat_str=self.tiktoken_pattern, mergeable_ranks=ranks, special_tokens=special)
        spec, controls = json.loads(self.spec), set(self.controls)
        for token in spec["added_tokens"]:
            token["special"] = token["content"] in controls
        if spec["model"].get("type") == "Unigram":  # its pieces include the special tokens, and it would match them
            spec["model"]["vocab"] = [["\uffff" * (t in controls) + t, score] for t, score in spec["model"]["vocab"]]
            spec["added_tokens"] = [token for token in spec["added_tokens"] if not token["special"]]
        engine = parse_spec(json.dumps(spec))
        engine.encode_special_tokens = True
        return engine

    def encode(self, text: str, strict: bool = False) -> list[int]:
        """The ids of a text, with no special tokens. With `strict`, what the vocabulary lacks is an error."""
        if strict:
            self.check(text)
        return self.encode_arrays([text])[0].tolist()

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in self.encode_arrays(texts)]

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The same as uint32 arrays, using every core."""
        engine, texts = self.engine, [fix_surrogates(text) for text in texts]
        if not self.tiktoken_pattern:
            return [np.array(e.ids, np.uint32) for e in engine.encode_batch_fast(texts, add_special_tokens=False)]

        def encode(text: str) -> np.ndarray:
            if len(text) > PIECE:  # tiktoken's regex overflows its stack on a long enough run of spaces
                return np.concatenate([encode(piece) for piece in cut_text(text)])
            return engine.encode_to_numpy(text, disallowed_special=())

        if len(texts) < 2:
            return [encode(text) for text in texts]
        pool, size = threads(os.getpid()), 1 + len(texts) // 64  # a task for each tiny text would cost too much
        groups = pool.map(lambda i: [encode(text) for text in texts[i : i + size]], range(0, len(texts), size))
        return [ids for group in groups for ids in group]

    def encode_prompt(self, text: str) -> list[int]:
        """The ids that transformers gives for this text. An empty one starts a new document."""
        if not text:
            start = self.bos_id if self.bos_id is not None else self.eos_id
            return [start] if start is not None else self.encode("\n") or [0]
        self.check(text)
        return self.backend.encode(fix_surrogates(text)).ids

    def check(self, text: str) -> None:
        """Refuse a text that has a character or a word with no token."""
        if self.lossless:
            return
        text = fix_surrogates(text)
        encoding = self.backend.encode(text, add_special_tokens=False)
        spans = [span for id, span in zip(encoding.ids, encoding.offsets, strict=True) if id == self.unk_id]
        lacking = [text[start:end] for start, end in spans if text[start:end] not in self.controls]
        if self.name == "char" and self.unk_id is None:  # nanoGPT's, which drops what it lacks
            lacking = [character for character in text if character not in self.vocabulary]
        if lacking:
            some = ", ".join(map(repr, list(dict.fromkeys(lacking))[:5]))
            cure = "Use only what its corpus had, or train with a tokenizer that takes any text, as bpe2048 does."
            raise UserError(f"the {self.name} tokenizer has no token for {some}.\n{cure}")

    @cached_property
    def pieces(self) -> list[bytes]:
        """The bytes that each id stands for in the middle of a text; none for a special token."""
        backend, added = self.backend, self.added
        steps = json.dumps(json.loads(self.spec)["decoder"])
        byte_level, byte_fallback = '"ByteLevel"' in steps, '"ByteFallback"' in steps
        anchor = min(id for token, id in self.vocabulary.items() if id not in added and not token.startswith("<0x"))
        pieces, skip = [b""] * self.vocab_size, len(backend.decode([anchor]))
        for token, id in self.vocabulary.items():
            if id in added and (added[id].special or byte_level):
                pieces[id] = b"" if added[id].special else token.encode()
            elif byte_level and all(character in BYTE_OF for character in token):
                pieces[id] = bytes(map(BYTE_OF.__getitem__, token))
            elif byte_fallback and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                pieces[id] = bytes.fromhex(token[3:5])
            else:
                pieces[id] = backend.decode([anchor, id])[skip:].encode()
        return pieces

    def piece(self, id: int) -> bytes:
        return self.pieces[id] if 0 <= id < self.vocab_size else b""

    def spelling(self, id: int) -> str:
        """How the vocabulary writes an id. For a special token, that is its name."""
        return self.added[id].content if id in self.added else self.backend.id_to_token(id) or ""

    def token_bytes(self) -> np.ndarray:
        return np.array([len(piece) for piece in self.pieces], np.int64)

    def decoder(self) -> "Decoder":
        return Decoder(self)

    def decode(self, ids: Iterable[int]) -> str:
        text = b"".join(map(self.piece, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_file(folder / "tokenizer.json", self.spec.encode())
        write_json(folder / INFO, {"format": FORMAT} | {key: v for key, v in asdict(self).items() if key != "spec"})

    def template_tokens(self) -> dict[str, str]:
        """The special tokens' spellings, by the names that chat templates and transformers know them by."""
        ids = {"bos_token": self.bos_id, "eos_token": self.eos_id, "pad_token": self.pad_id, "unk_token": self.unk_id}
        return {key: self.spelling(id) for key, id in ids.items() if id is not None} | self.named_tokens

    def chat_spec(self) -> dict[str, Any]:
        """tokenizer.json, made to find its special tokens anywhere: a normalized one is found only after a space."""
        spec = json.loads(self.spec) | {"truncation": None, "padding": None}
        for token in spec["added_tokens"]:
            token["normalized"] &= token["content"] not in self.controls
        return spec

    def save_for_transformers(self, folder: Path) -> None:
        """Write the files that transformers 4 and 5 both load, with the same ids."""
        folder.mkdir(parents=True, exist_ok=True)
        spec = self.chat_spec()
        template = self.chat_template or (OWN_TEMPLATE if self.eos_id is not None else None)
        steps = spec["pre_tokenizer"]
        if template == OWN_TEMPLATE and steps and SEAM not in json.dumps(steps) and not self.adds_space:
            seam = {"type": "Split", "pattern": {"Regex": SEAM}, "behavior": "MergedWithPrevious", "invert": False}
            spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [seam, *steps.get("pretokenizers", [steps])]}
        write_file(folder / "tokenizer.json", json.dumps(spec, ensure_ascii=False).encode())
        chat = {"chat_template": template} if template else {}
        write_json(folder / "tokenizer_config.json", FOR_TRANSFORMERS | self.template_tokens() | chat)
        if self.sentencepiece:
            write_file(folder / "tokenizer.model", base64.b64decode(self.sentencepiece))


class Decoder:
    """Decodes ids as they come, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.utf8 = tokenizer, codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.unwanted = b" " if tokenizer.adds_space else b""

    def step(self, id: int) -> str:
        if piece := self.tokenizer.piece(id):
            piece, self.unwanted = piece.removeprefix(self.unwanted), b""
        return self.utf8.decode(piece)

    def flush(self) -> str:
        return self.utf8.decode(b"", final=True)


@cache
def threads(pid: int) -> ThreadPoolExecutor:
    """A process's own lasting threads: tiktoken warms a regex cache in each, and a fork inherits none of them."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16))


def fix_surrogates(text: str) -> str:
    """The text with U+FFFD for each lone surrogate, which UTF-8 cannot hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


# Greedy, so each finds the last such place: before a lone space, after a line, before any white space, at a mark.
CUTS = [re.compile(f".*{place}", re.DOTALL) for place in (r"\S(?= \S)", r"\S\n(?=\S)", r"\w(?=\s)", r"\w(?=[.,。，])")]


def cut_text(text: str) -> Iterator[str]:
    """Pieces of at most PIECE characters, cut where no token would have spanned the cut, if there is such a place."""
    start = 0
    while len(text) - start > PIECE:
        matches = (cut.match(text, start + PIECE // 2, start + PIECE) for cut in CUTS)
        end = next((match.end() for match in matches if match), start + PIECE)
        yield text[start:end]
        start = end
    yield text[start:]


def load_tokenizer(folder: Path | str) -> Tokenizer:
    """The tokenizer in one of our folders, in a Hugging Face one, or in a file."""
    path = Path(folder) if Path(folder).is_file() else Path(folder) / "tokenizer.json"
    if path.name != "tokenizer.json" or not path.with_name(INFO).exists():
        return Tokenizer(**read_published(path))
    info = read_json(path.with_name(INFO), FORMAT)
    del info["format"]
    return Tokenizer(spec=read_spec(path), **info)
