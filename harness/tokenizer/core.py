"""The `Tokenizer`, which encodes, decodes and saves itself, and a `Decoder` for ids that come one at a time."""

import base64
import codecs
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers

from harness.errors import UserError
from harness.files import Json, write_file, write_json
from harness.tokenizer.encoders import SpecEncoder, TiktokenEncoder
from harness.tokenizer.spec import BYTE_FALLBACK_TOKEN, BYTE_OF, parse_spec, split_step, steps_of
from harness.tokenizer.template import OWN_HEADER_END, OWN_TEMPLATE
from harness.tokenizer.text import fix_surrogates

INFO = "tokenizer_info.json"  # holds every field of a Tokenizer but its spec
INFO_FORMAT = 1


@dataclass(eq=False)
class Tokenizer:
    """A tokenizer.json, with what that file does not say: the roles of its special tokens, and its chat template."""

    name: str
    spec: str = field(repr=False)  # the text of tokenizer.json
    bos_id: int | None = None
    eos_id: int | None = None  # ends a document
    pad_id: int | None = None
    unk_id: int | None = None
    stop_ids: list[int] = field(default_factory=list)  # each ends a sample or a chat turn
    chat_template: str | None = None
    named_tokens: dict[str, str] = field(default_factory=dict)  # bos_token and the like, as its publisher has them
    model_ids: Json = field(default_factory=dict)  # bos_token_id and the like in its model's config.json, for export
    generation: Json = field(default_factory=dict)  # its model's generation_config.json, for export
    tiktoken_pattern: str | None = None  # if set, tiktoken does the encoding
    sentencepiece: str | None = field(default=None, repr=False)  # its tokenizer.model in base64, for export
    batching: Json = field(default_factory=dict)  # model_max_length and the like in tokenizer_config.json, for export
    only_plain_text: bool = False  # its model was never trained on our chat format, so exports leave that out
    chat_date: str = "2024-07-26"  # the date that its template prints in training; stored, so bins are reproducible

    # The vocabulary

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        """Returns the tokenizer as transformers runs it, which finds special tokens in the text that it is given."""
        return parse_spec(self.spec)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab()

    @cached_property
    def vocab_size(self) -> int:
        return 1 + max(self.vocabulary.values())

    @cached_property
    def added(self) -> dict[int, tokenizers.AddedToken]:
        """Returns the added tokens, special or not, by id."""
        return self.backend.get_added_tokens_decoder()

    @cached_property
    def controls(self) -> list[str]:
        """Returns the tokens that text must never turn into.

        They are the special tokens, those that look like one, and the tags of the chat format, such as Qwen3's <think>.
        """
        chat_format = f"{self.chat_template or OWN_TEMPLATE} <think></think>"
        controls = []
        for token in self.added.values():
            looks_special = re.fullmatch(r"<\|.+\|>", token.content)
            is_in_format = is_tag(token.content) and token.content in chat_format
            if token.special or looks_special or is_in_format:
                controls.append(token.content)
        return controls

    @cached_property
    def own_tags(self) -> list[str]:
        """Returns the added tags that are not controls, such as <flour>. They are words, so text turns into them."""
        controls = set(self.controls)
        tags = [token.content for token in self.added.values() if is_tag(token.content)]
        return [tag for tag in tags if tag not in controls]

    def id_to_token(self, id: int) -> str:
        """Returns the token's string as the vocabulary writes it, or "" if no token has this id."""
        if id in self.added:
            return self.added[id].content
        return self.backend.id_to_token(id) or ""

    def template_tokens(self) -> dict[str, str]:
        """Returns the special tokens' strings, by the names that chat templates and transformers know them by."""
        ids = {"bos_token": self.bos_id, "eos_token": self.eos_id, "pad_token": self.pad_id, "unk_token": self.unk_id}
        tokens = {name: self.id_to_token(id) for name, id in ids.items() if id is not None}
        return tokens | self.named_tokens

    @cached_property
    def lossless(self) -> bool:
        """Returns whether any text is decoded to exactly what was encoded."""
        probe = " Aa  e\u0301é ﬁ\tน้ำ\r\n\x00\U0010fffd🤗 "
        return self.decode(self.encode(probe)) == probe

    @cached_property
    def adds_space(self) -> bool:
        """Returns whether a space is put before every text, as SentencePiece does."""
        return self.decode_bytes(self.encode("a")) == b" a"

    @cached_property
    def fingerprint(self) -> str:
        """Returns a hash of everything that decides which ids a text or a chat gets."""
        spec = json.loads(self.spec)
        rules = [spec["model"], spec["normalizer"], spec["pre_tokenizer"], spec["added_tokens"]]
        facts = json.dumps([rules, self.bos_id, self.eos_id, self.chat_template], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    # Encoding

    @cached_property
    def encoder(self) -> SpecEncoder | TiktokenEncoder:
        if self.tiktoken_pattern:
            special_tokens = {token: self.vocabulary[token] for token in self.controls}
            return TiktokenEncoder(self.tiktoken_pattern, self.pieces, special_tokens)
        return SpecEncoder(self.spec, set(self.controls))

    def encode(self, text: str, strict: bool = False) -> list[int]:
        """Returns the ids of a text, with no special tokens. With `strict`, what the vocabulary lacks is an error."""
        if strict:
            self.check(text)
        return self.encode_arrays([text])[0].tolist()

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in self.encode_arrays(texts)]

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the ids of each text as a uint32 array, using every core."""
        return self.encoder.encode_batch([fix_surrogates(text) for text in texts])

    def encode_prompt(self, text: str) -> list[int]:
        """Returns the ids that transformers gives for this text. An empty text starts a new document."""
        if text:
            self.check(text)
            return self.backend.encode(fix_surrogates(text)).ids
        if self.bos_id is not None:
            return [self.bos_id]
        if self.eos_id is not None:
            return [self.eos_id]
        return self.encode("\n") or [0]

    def check(self, text: str) -> None:
        """Raises a UserError if the text has a character or a word with no token."""
        if self.lossless:
            return
        unknown = self.unknown_parts(fix_surrogates(text))
        if unknown:
            distinct = list(dict.fromkeys(unknown))
            examples = ", ".join(repr(part) for part in distinct[:5])
            cure = "Use only what its corpus had, or train with a tokenizer that takes any text, as bpe2048 does."
            raise UserError(f"the {self.name} tokenizer has no token for {examples}.\n{cure}")

    def unknown_parts(self, text: str) -> list[str]:
        """Returns the characters or words of the text that have no token."""
        if self.name == "char" and self.unk_id is None:  # nanoGPT's, which drops what it lacks
            return [character for character in text if character not in self.vocabulary]
        encoding = self.backend.encode(text, add_special_tokens=False)
        unknown = []
        for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            part = text[start:end]
            if id == self.unk_id and part not in self.controls:
                unknown.append(part)
        return unknown

    # Decoding

    @cached_property
    def pieces(self) -> list[bytes]:
        """Returns the bytes that each id stands for in the middle of a text. A special token has none."""
        decoder = json.dumps(json.loads(self.spec)["decoder"])
        byte_level = '"ByteLevel"' in decoder
        byte_fallback = '"ByteFallback"' in decoder

        # A decoder may treat a text's first token differently, so tokens are decoded after an ordinary one.
        not_bytes = {id for token, id in self.vocabulary.items() if not token.startswith("<0x")}
        first_id = min(not_bytes - self.added.keys())
        first_text = self.backend.decode([first_id])

        pieces = [b""] * self.vocab_size
        for token, id in self.vocabulary.items():
            added = self.added.get(id)
            if added and added.special:
                continue
            if byte_level and added:
                pieces[id] = token.encode()
            elif byte_level and all(character in BYTE_OF for character in token):
                pieces[id] = bytes([BYTE_OF[character] for character in token])
            elif byte_fallback and re.fullmatch(BYTE_FALLBACK_TOKEN, token):
                pieces[id] = bytes.fromhex(token[3:5])
            else:
                text = self.backend.decode([first_id, id])
                pieces[id] = text[len(first_text) :].encode()
        return pieces

    def piece(self, id: int) -> bytes:
        """Returns the bytes of one id, or none if the id is beyond the vocabulary."""
        return self.pieces[id] if 0 <= id < self.vocab_size else b""

    def token_bytes(self) -> np.ndarray:
        """Returns the number of bytes that each id stands for."""
        return np.array([len(piece) for piece in self.pieces], np.int64)

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join(map(self.piece, ids))

    def decode(self, ids: Iterable[int]) -> str:
        text = self.decode_bytes(ids).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def decoder(self) -> "Decoder":
        return Decoder(self)

    # Saving

    def save(self, folder: Path) -> None:
        """Writes the two files from which `load_tokenizer` gives this tokenizer back."""
        info = {"format": INFO_FORMAT} | asdict(self)
        del info["spec"]
        folder.mkdir(parents=True, exist_ok=True)
        write_file(folder / "tokenizer.json", self.spec.encode())
        write_json(folder / INFO, info)

    def chat_spec(self) -> Json:
        """Returns the spec for chats and exports, changed to find its special tokens anywhere in a text.

        Early Llama 2 files mark them as `normalized`, and those would be found only after a space.
        """
        spec = json.loads(self.spec)
        spec["truncation"] = None
        spec["padding"] = None
        for token in spec["added_tokens"]:
            if token["content"] in self.controls:
                token["normalized"] = False
        return spec

    def save_for_transformers(self, folder: Path) -> None:
        """Writes files that transformers 4 and 5 both load, and that give the same ids there."""
        template = self.chat_template
        if not template and self.eos_id is not None and not self.only_plain_text:
            template = OWN_TEMPLATE

        spec = self.chat_spec()
        if template == OWN_TEMPLATE and not self.adds_space:
            spec["pre_tokenizer"] = with_split_after_header(spec["pre_tokenizer"])

        config = {
            # Versions 4 and 5 both take this class, and it follows tokenizer.json. Version 5's other classes rebuild
            # the tokenizer, and may split text differently.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self.template_tokens(),
            **self.batching,
        }
        if template:
            config["chat_template"] = template

        folder.mkdir(parents=True, exist_ok=True)
        write_file(folder / "tokenizer.json", json.dumps(spec, ensure_ascii=False).encode())
        write_json(folder / "tokenizer_config.json", config)
        if self.sentencepiece:
            write_file(folder / "tokenizer.model", base64.b64decode(self.sentencepiece))


def is_tag(token: str) -> bool:
    return re.fullmatch(r"<.+>|\[.+\]", token) is not None


def with_split_after_header(pre_tokenizer: Json | None) -> Json | None:
    """Returns the pre-tokenizer, made to end a token where a prompt in our own chat format ends."""
    if not pre_tokenizer or OWN_HEADER_END in json.dumps(pre_tokenizer):
        return pre_tokenizer
    split = split_step(OWN_HEADER_END, "MergedWithPrevious")
    return {"type": "Sequence", "pretokenizers": [split, *steps_of(pre_tokenizer)]}


class Decoder:
    """Decodes ids as they come, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.strip_space = tokenizer.adds_space  # true only until the text's first byte

    def step(self, id: int) -> str:
        """Returns the characters that this id completes."""
        piece = self.tokenizer.piece(id)
        if piece and self.strip_space:
            piece = piece.removeprefix(b" ")
            self.strip_space = False
        return self.utf8.decode(piece)

    def flush(self) -> str:
        """Returns U+FFFD if the last character was left unfinished, and otherwise nothing."""
        return self.utf8.decode(b"", final=True)
