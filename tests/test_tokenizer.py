import json
import random
import socket
import threading
from functools import cache

import pytest
import tiktoken
import tokenizers
from corpora import prose
from server import Server
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from harness.errors import UserError
from harness.hf import hub
from harness.tokenizer import PIECE, cut_text, load_tokenizer
from harness.tokenizer.spec import GPT2_PATTERN
from harness.tokenizer.vocabularies import from_characters, from_encoding, kind_of, make_tokenizer

CORPUS = prose(20_000)
SUBWORDS = ["bpe330", "unigram300", "wordpiece330"]
LOSSLESS = ["byte", *SUBWORDS, "tiktoken", "sentencepiece"]
KINDS = ["char", "word", "nanogpt", *LOSSLESS]
AWKWARD = ["", " ", "  a", "é ไทย 🤗", "a\r\n\tb\x00", "<eos> <|endoftext|> </s> <pad>", "ﬁ e\u0301 नमस्ते", "x" * 500]


def toy_encoding():
    trained = make_tokenizer("bpe330", [CORPUS])
    ranks = {trained.piece(id): id - 4 for id in range(4, trained.vocab_size)}
    special = {"<|endoftext|>": len(ranks) + 3}  # after a hole, as in cl100k_base
    return tiktoken.Encoding("toy", pat_str=GPT2_PATTERN, mergeable_ranks=ranks, special_tokens=special)


def sentencepiece_style(folder):
    """As Llama 2's: a space before the text, bytes for what it lacks, and a start token."""
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = ["<unk>", "<s>", "</s>"] + byte_tokens + list("▁abehilmt") + ["▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    model = models.BPE({token: id for id, token in enumerate(tokens)}, merges, unk_token="<unk>", byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(tokens[:3])
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Makes each of KINDS, once."""

    @cache
    def make(kind):
        if kind == "tiktoken":
            return from_encoding("gpt2-toy", toy_encoding())
        if kind == "nanogpt":
            return from_characters(sorted(set(CORPUS)))
        if kind == "sentencepiece":
            return sentencepiece_style(tmp_path_factory.mktemp("llama"))
        return make_tokenizer(kind, [CORPUS])

    return make


def random_texts(count):
    """Texts of ASCII, spaces, Thai, combining marks, Chinese and emoji."""
    rng = random.Random(0)
    ranges = [(0, 128), (0x20, 0x21), (0xE00, 0xE60), (0x300, 0x370), (0x4E00, 0x4F00), (0x1F600, 0x1F650)]
    texts = []
    for _ in range(count):
        text = ""
        for _ in range(rng.randrange(60)):
            start, stop = rng.choice(ranges)
            text += chr(rng.randrange(start, stop))
        texts.append(text)
    return texts


@pytest.mark.parametrize("kind", LOSSLESS)
def test_any_text_comes_back_and_never_as_a_special_token(made, kind):
    tokenizer = made(kind)
    texts = AWKWARD + random_texts(100)
    assert tokenizer.lossless
    for text, ids in zip(texts, tokenizer.encode_batch(texts), strict=True):
        assert tokenizer.decode(ids) == text
        assert ids == tokenizer.encode(text, strict=True)
        assert not {tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id, tokenizer.unk_id} & set(ids)
        added_space = " " if text and tokenizer.adds_space else ""
        assert tokenizer.token_bytes()[ids].sum() == len((added_space + text).encode())
    assert tokenizer.decode(tokenizer.encode("a\ud800b")) == "a\ufffdb"


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_token_by_token_equals_the_whole(made, kind):
    tokenizer = made(kind)
    rng = random.Random(0)
    noise = [rng.choices(range(tokenizer.vocab_size + 5), k=30) for _ in range(50)]
    for ids in [tokenizer.encode(CORPUS[:300]), *noise]:
        decoder = tokenizer.decoder()
        assert "".join(map(decoder.step, ids)) + decoder.flush() == tokenizer.decode(ids)
    decoder = tokenizer.decoder()
    assert "".join(map(decoder.step, tokenizer.encode(CORPUS))) == CORPUS


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_tokenizer_is_the_same_here_and_in_transformers(made, kind, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = made(kind)
    text = CORPUS[:2000]
    tokenizer.save(tmp_path / "ours")
    tokenizer.save_for_transformers(tmp_path / "theirs")
    loaded = load_tokenizer(tmp_path / "ours")
    assert loaded.fingerprint == tokenizer.fingerprint
    assert loaded.encode(text) == tokenizer.encode(text)

    oracle = AutoTokenizer.from_pretrained(tmp_path / "theirs")
    text = text.rpartition(" ")[0]
    assert oracle(text).input_ids == tokenizer.encode_prompt(text)
    assert oracle(text, add_special_tokens=False).input_ids == tokenizer.encode(text)
    assert oracle.decode(tokenizer.encode(text)) == text
    assert oracle.eos_token_id == tokenizer.eos_id == load_tokenizer(tmp_path / "theirs").eos_id


@pytest.mark.parametrize("kind", ["char", "byte", "word", *SUBWORDS])
def test_our_own_reserve_four_ids_and_add_none_to_a_prompt(made, kind):
    tokenizer = made(kind)
    assert [tokenizer.vocabulary[token] for token in ("<pad>", "<unk>", "<bos>", "<eos>")] == [0, 1, 2, 3]
    assert sorted(tokenizer.vocabulary.values()) == list(range(tokenizer.vocab_size))
    assert tokenizer.encode_prompt("the mill") == tokenizer.encode("the mill")
    assert tokenizer.encode_prompt("") == [2]
    assert tokenizer.token_bytes()[:4].tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("kind", ["word", *SUBWORDS])
def test_training_again_gives_the_same_tokenizer(made, kind):
    assert make_tokenizer(kind, [CORPUS]).fingerprint == made(kind).fingerprint


def test_tiktokens_ranks_become_merges_with_the_same_ids(made):
    oracle = toy_encoding()
    tokenizer = made("tiktoken")
    assert tokenizer.vocab_size == oracle.n_vocab
    for text in [CORPUS, *random_texts(50)]:
        assert tokenizer.backend.encode(text).ids == tokenizer.encode(text) == oracle.encode_ordinary(text)


@pytest.mark.parametrize("kind", ["tiktoken", "bpe330"])
def test_a_million_spaces_before_a_letter_are_encoded(made, kind):
    text = " " * 10**6 + "a"
    assert made(kind).decode(made(kind).encode(text)) == text


@pytest.mark.parametrize("kind", SUBWORDS)
def test_marks_stay_with_their_letters(made, kind):
    for word in ("น้ำท่วม", "नमस्ते"):
        assert len(made(kind).backend.pre_tokenizer.pre_tokenize_str(word)) == 1


@pytest.mark.parametrize(
    ("kind", "text", "lacking"), [("char", "the Ω", "Ω"), ("nanogpt", "Ω", "Ω"), ("word", "the miller", "miller")]
)
def test_what_a_prompt_lacks_is_named(made, kind, text, lacking):
    assert not made(kind).lossless
    with pytest.raises(UserError, match=f"no token for '{lacking}'"):
        made(kind).encode_prompt(text)


@pytest.mark.parametrize("kind", ["word", "tiktoken", *SUBWORDS])
def test_cutting_a_long_text_changes_no_token(made, kind):
    text = prose(3 * PIECE)
    pieces = list(cut_text(text))
    assert len(pieces) > 3 and max(map(len, pieces)) <= PIECE
    assert sum(made(kind).encode_batch(pieces), []) == made(kind).backend.encode(text).ids


def test_a_published_unigram_does_not_find_its_special_tokens_in_text(tmp_path):
    characters = [(character, -5) for character in "▁</s>a"]
    backend = tokenizers.Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0)] + characters, 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.save(str(tmp_path / "mine.json"))
    tokenizer = make_tokenizer(str(tmp_path / "mine.json"))
    assert (tokenizer.eos_id, tokenizer.unk_id) == (1, 0)
    assert tokenizer.decode(tokenizer.encode("a</s> a")) == "a</s> a"


def test_tokens_listed_only_in_the_config_get_the_ids_of_transformers(made, tmp_path):
    from transformers import AutoTokenizer

    made("bpe330").save_for_transformers(tmp_path)
    before = load_tokenizer(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    listed = {"3": {"content": "<eos>", "special": True, "normalized": False}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": listed}))
    assert load_tokenizer(tmp_path).fingerprint == before.fingerprint

    size = before.vocab_size
    listed[str(size + 1)] = {"content": "<|im_end|>", "special": True, "normalized": False, "rstrip": True}
    listed[str(size)] = {"content": "millstone", "special": False}
    config |= {"added_tokens_decoder": listed, "eos_token": "<|im_end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = load_tokenizer(tmp_path)
    text = "a millstone<|im_end|> b"
    assert tokenizer.encode_prompt(text) == AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert tokenizer.eos_id == size + 1 and tokenizer.eos_id not in tokenizer.encode(text)
    assert size in tokenizer.encode(text)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gtp2", "Did you mean gpt2"),
        ("BPE512", "Did you mean bpe512"),
        ("bpe", "bpe2048"),
        ("bpe100", "from 260"),
        ("unigram99999999", "out of range"),
        ("mine/tokenizer.json", "no tokenizer at"),
    ],
)
def test_a_bad_name_is_refused_with_a_cure(name, message):
    with pytest.raises(UserError, match=message):
        kind_of(name)


def test_a_damaged_or_newer_tokenizer_is_refused(made, tmp_path):
    made("byte").save(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(UserError, match="is not a tokenizer.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer_info.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        load_tokenizer(tmp_path)


@pytest.fixture
def stand_in_hub(monkeypatch, tmp_path):
    from huggingface_hub import constants

    with Server() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url())
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server


def test_the_hub_tells_missing_from_unreachable_and_falls_back_to_its_cache(stand_in_hub, tmp_path):
    with pytest.raises(UserError, match="some/model.*\n.*HF_TOKEN"):
        hub.fetch("some/model", ["*.json"])
    stand_in_hub.down = True
    with pytest.raises(UserError, match="cannot reach the hub for openai-community/gpt2"):
        hub.fetch("gpt2", ["*.json"])
    repo = tmp_path / "models--openai-community--gpt2"
    commit = "a" * 40
    for name, content in {"refs/main": commit, f"snapshots/{commit}/config.json": "{}"}.items():
        (repo / name).parent.mkdir(parents=True)
        (repo / name).write_text(content)
    assert hub.fetch("gpt2", ["*.json"]) == repo / "snapshots" / commit


def test_a_silent_host_does_not_hang_a_download(stand_in_hub, monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT", 0.1)
    monkeypatch.setattr("harness.tokenizer.vocabularies.TIKTOKEN_TIMEOUT", 0.1)
    answered = threading.Event()
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: answered.wait())
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(UserError, match="cannot reach the hub.*Timeout"):
            hub.fetch("some/model", ["*.json"])
        with pytest.raises(UserError, match="tiktoken cannot download gpt2"):
            make_tokenizer("gpt2")
    answered.set()


def test_offline_the_hub_is_never_asked(stand_in_hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        hub.fetch("some/model", ["*.json"])
    assert not stand_in_hub.log


def test_a_gated_model_is_named(stand_in_hub, monkeypatch):
    def gated(handler):
        handler.send_response(403)
        handler.send_header("X-Error-Code", "GatedRepo")
        handler.send_header("Content-Length", "0")
        handler.end_headers()

    monkeypatch.setattr("server.Handler.do_GET", gated)
    with pytest.raises(UserError, match="some/model is gated"):
        hub.fetch("some/model", ["*.json"])


def test_gpt2_comes_from_tiktoken_when_the_hub_is_down(stand_in_hub, monkeypatch):
    def blocked(name):
        raise ConnectionError

    stand_in_hub.down = True
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: toy_encoding())
    assert make_tokenizer("gpt2").encode(CORPUS) == toy_encoding().encode_ordinary(CORPUS)
    monkeypatch.setattr(tiktoken, "get_encoding", blocked)
    with pytest.raises(UserError, match="tiktoken cannot download cl100k_base"):
        make_tokenizer("cl100k_base")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_published_tokenizers_give_transformers_ids(name):
    from transformers import PreTrainedTokenizerFast  # version 5's AutoTokenizer drops SmolLM2's rule for digits

    tokenizer = make_tokenizer(name)
    oracle = PreTrainedTokenizerFast.from_pretrained("openai-community/gpt2" if name == "gpt2" else name)
    assert tokenizer.eos_id == oracle.convert_tokens_to_ids("<|endoftext|>")
    assert oracle.eos_token_id in [None, *tokenizer.stop_ids]
    for text in [CORPUS, *AWKWARD[1:]]:
        assert tokenizer.encode_prompt(text) == oracle(text).input_ids
        assert tokenizer.encode(text) == oracle(text, split_special_tokens=True).input_ids
