import gzip
import random
import re

import pytest
from reading import jsonl, read, reader, save

from harness.encoding import read_text_file
from harness.errors import UserError
from prepare.bins.pieces import read_pieces
from prepare.readers.documents import read_text
from prepare.readers.text import MARGIN, PIECE

FRENCH = "Longtemps, je me suis couché de bonne heure. «\xa0Déjà l'été\xa0»\nÀ Noël, où ça?\n"
THAI = "ภาษาไทยเป็นภาษาที่มีวรรณยุกต์ และมีสระหลายตัว\n"
CHINESE = "从前有一座山，山里有一座庙，庙里有一个老和尚。\n"
HEADER = "The Project Gutenberg EBook of A Book\n\n*** START OF THIS PROJECT GUTENBERG EBOOK A\nBOOK ***\n\n\n"
FOOTER = (
    "\n\nEnd of Project Gutenberg's A Book\n\n***END OF THE PROJECT GUTENBERG EBOOK A BOOK***\n" + "Terms.\n" * 2500
)


def prose(words, seed=0):
    rng = random.Random(seed)
    return "".join(rng.choice(FRENCH.split(" ")) + rng.choice([" ", " ", "  ", "\n", "\n\n"]) for _ in range(words))


def pieces_of(path):
    return [piece.text for piece in read_pieces(reader(path))]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "latin-1"]
)
def test_every_way_of_saving_gives_the_clean_files_pieces(tmp_path, encoding, newline):
    text = prose(30_000)
    clean = pieces_of(save(tmp_path / "clean.txt", text))
    saved = text.replace("\n", newline).encode(encoding)
    assert len(clean) > 2 and "".join(clean) == text
    assert pieces_of(save(tmp_path / "a.txt", saved)) == clean
    assert pieces_of(save(tmp_path / "a.txt.gz", gzip.compress(saved, 1))) == clean


@pytest.mark.parametrize("text", [THAI, CHINESE, "hi there", "emoji 🤗\n"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_text_without_a_mark_is_recognised_in_any_script(tmp_path, text, encoding):
    assert read(save(tmp_path / "a.txt", text.encode(encoding))) == [text]


@pytest.mark.parametrize(
    "text", [FRENCH, "It’s 5 € — “café”", "Größe, señor, São João, Århus, naïve", "ação", "Þórður á því"]
)
def test_cp1252_is_guessed_with_one_note_however_late_it_shows(tmp_path, capsys, text):
    text = "plain\n" * 100_000 + text
    source = reader(save(tmp_path / "a.txt", text.encode("cp1252")))
    assert ["".join(document.text for document in source.documents()) for _ in range(2)] == [text, text]
    assert capsys.readouterr().err.count("as cp1252") == 1


@pytest.mark.parametrize("before", ["", "plain\n" * 30_000], ids=["early", "late"])
@pytest.mark.parametrize(
    "encoding, text",
    [
        ("tis-620", THAI),
        ("gbk", CHINESE),
        ("big5", "從前有一座山，山裡有一座廟。\n"),
        ("shift_jis", "吾輩は猫である。名前はまだ無い。\n"),
        ("euc-kr", "옛날 옛적에 호랑이가 살았습니다.\n"),
        ("cp1251", "Все счастливые семьи похожи друг на друга.\n"),
        ("cp1250", "Właśnie wczoraj pojechał do miasta, gdzie książki są tańsze.\n"),
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy, řekl děda při večeři.\n"),
        ("cp1254", "Pijamalı hasta yağız şoföre çabucak güvendi, dışarı çıktı ve başını eğdi.\n"),
        ("mac-roman", "Les élèves préfèrent le théâtre à la récréation.\n"),
        ("iso8859-15", "Le cœur a ses raisons, déjà.\n"),
        ("cp850", "Les élèves préfèrent le théâtre à la récréation.\n"),
    ],
)
def test_other_encodings_are_read_rightly_or_ask_for_their_name(tmp_path, encoding, text, before):
    path = save(tmp_path / "a.txt", (before + text * 20).encode(encoding))
    try:
        assert read(path) == [before + text * 20]
    except UserError as error:
        assert "--encoding" in str(error)
    assert read(path, encoding=encoding) == [before + text * 20]


def test_a_wrong_or_unknown_encoding_is_refused(tmp_path):
    path = save(tmp_path / "a.txt", FRENCH.encode("latin-1"))
    for encoding in ("utf-8", "latin-99", "hex"):
        with pytest.raises(UserError, match=encoding):
            read(path, encoding=encoding)


def test_utf8_files_beside_legacy_ones_stay_utf8(tmp_path):
    save(tmp_path / "new.txt", THAI)
    save(tmp_path / "old.txt", THAI.encode("tis-620"))
    assert read(tmp_path, encoding="tis-620") == [THAI, THAI]


@pytest.mark.parametrize("text", [FRENCH, THAI])
@pytest.mark.parametrize("damage", [b"\xff", b"\xe0\xb8"])
def test_one_damaged_character_costs_one_character_once_the_encoding_is_named(tmp_path, capsys, text, damage):
    path = save(tmp_path / "a.txt", text.encode() + damage + text.encode())
    with pytest.raises(UserError, match="--encoding=utf-8"):
        read(path)
    assert read(path, encoding="utf-8") == [f"{text}\ufffd{text}"]
    assert "warning" in capsys.readouterr().err


@pytest.mark.parametrize("encodings", [("utf-8", "latin-1"), ("latin-1", "utf-8")])
@pytest.mark.parametrize("lines", [10, 1000])
def test_files_joined_in_two_encodings_are_refused(tmp_path, encodings, lines):
    joined = b"".join(FRENCH.encode(encoding) * lines for encoding in encodings)
    with pytest.raises(UserError, match="UTF-8|utf-8"):
        read(save(tmp_path / "a.txt", joined))


def test_a_prompt_file_is_read_like_a_corpus(tmp_path):
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        assert read_text_file(save(tmp_path / "a.txt", FRENCH.replace("\n", "\r\n").encode(encoding)), None) == FRENCH
    with pytest.raises(UserError, match="cannot read"):
        read_text_file(tmp_path / "missing.txt", None)


@pytest.mark.parametrize("before", [0, 2**16 - 4])
def test_a_first_accent_at_the_end_of_a_chunk_is_read_rightly(tmp_path, before):
    text = "x" * before + "café et thé"
    for encoding in ("utf-8", "cp1252"):
        assert read(save(tmp_path / "a.txt", text.encode(encoding)), encoding="cp1252") == [text]
    assert read(save(tmp_path / "a.txt", text.encode())) == [text]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-7", "iso2022_jp"])
def test_a_named_encoding_is_used_where_nothing_could_tell_it(tmp_path, encoding):
    text = "Всесчастливыесемьи" * 9
    assert read(save(tmp_path / "a.txt", text.encode(encoding)), encoding=encoding) == [text]


@pytest.mark.parametrize("named", ["utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("stored", ["ascii", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_named_wide_encoding_spares_plain_files_and_those_with_a_mark(tmp_path, stored, named):
    text = "The mill grinds rye.\n" if stored == "ascii" else FRENCH
    mark = "" if stored == "ascii" else "\ufeff"
    assert read(save(tmp_path / "a.txt", (mark + text).encode(stored)), encoding=named) == [text]


def test_a_picture_in_a_folder_is_left_out_whatever_encoding_is_named(tmp_path):
    save(tmp_path / "a.txt", FRENCH.encode("latin-1"))
    save(tmp_path / "b.png", random.Random(0).randbytes(5000))
    assert read(tmp_path, encoding="latin-1") == [FRENCH]


def test_stray_nuls_are_dropped_and_binary_is_refused(tmp_path):
    assert read(save(tmp_path / "a.unknown", "one\0 two\n" + "\0" * 500)) == ["one two\n"]
    with pytest.raises(UserError, match="binary"):
        read(save(tmp_path / "a.txt", random.Random(0).randbytes(5000)))


@pytest.mark.parametrize("text", [prose(60_000), prose(60_000).replace("\n", " ")], ids=["lines", "one line"])
def test_pieces_split_into_the_same_words_as_the_whole(tmp_path, text):
    split = re.compile(r" ?\w+| ?[^\s\w]+|\s+(?!\S)|\s+").findall  # GPT-2's rule
    pieces = pieces_of(save(tmp_path / "a.txt", text))
    words = []
    for piece in pieces:
        words += split(piece)
    assert len(pieces) > 3
    assert words == split(text)


@pytest.mark.parametrize("unit", [" ", "x", "ที่"])
def test_text_without_seams_still_comes_in_bounded_pieces(tmp_path, unit):
    text = "a" + unit * 300_000 + "z"
    pieces = pieces_of(save(tmp_path / "a.txt", text))
    assert "".join(pieces) == text and max(map(len, pieces)) <= PIECE


@pytest.mark.parametrize("length", [10, *range(PIECE - 100, PIECE + MARGIN + 100, 97)])
def test_gutenbergs_wrapping_is_removed_wherever_the_book_ends(tmp_path, length):
    book = ("word " * length)[:length] + ".\n"
    assert read(save(tmp_path / "a.txt", HEADER + book + FOOTER)) == [book]


def test_books_joined_in_one_file_each_lose_their_wrapping(tmp_path):
    assert read(save(tmp_path / "a.txt", f"{HEADER}One.{FOOTER}{HEADER}Two.{FOOTER}")) == ["One.\nTwo.\n"]


def test_a_stray_end_marker_does_not_swallow_a_corpus(tmp_path):
    text = "One." + FOOTER + prose(30_000)
    assert read(save(tmp_path / "a.txt", text)) == [text]


def test_read_text_joins_documents_by_blank_lines(tmp_path):
    text = prose(30_000)
    save(tmp_path / "a.txt", text)
    save(tmp_path / "b.jsonl", jsonl([{"text": "one"}, {"question": "Q", "answer": "A"}]))
    assert read_text(reader(tmp_path)) == f"{text}\n\none\n\nQ\n\nA"
    assert read_text(reader(tmp_path), limit=70_000) == text[:70_000]
