"""All of a file's text is learned, seen, left out on request, or named in an error whose --fields works as printed."""

import json
import random
import re

import pytest
from corpora import settings
from reading import jsonl, parquet, read, reader, save
from test_prepare import shown

from harness.errors import UserError

GRAINS = ["rye", "barley", "oats", "spelt", "millet", "maize"]
PAIRS = [(f"When do you grind {grain}?", f"We grind {grain} on day {day}.") for day, grain in enumerate(GRAINS)]
CHATS = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in PAIRS]
ANSWERS = [answer for _, answer in PAIRS]
QA = [{"question": q, "answer": a} for q, a in PAIRS]


def table(*rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def offered(path, **options):
    """Returns the values of --fields in the error that reading gives, each as the command line would split it."""
    with pytest.raises(UserError) as error:
        read(path, **options)
    return [value.split(",") for value in re.findall(r"--fields=(\S+)", str(error.value))]


def by_column(records):
    return {key: [record[key] for record in records] for key in records[0]}


def notebook(*cells):
    picture = {"output_type": "display_data", "data": {"image/png": "iVBORw0KGgo+" * 99, "text/plain": ["A figure."]}}
    cells = [{"cell_type": "code", "source": cell.splitlines(True), "outputs": [picture]} for cell in cells]
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}, indent=1)


TASK = {
    "Reasoning": ["Spelling"],
    "Definition": ["Write it backwards."],
    "Positive Examples": [{"input": "mill", "output": "llim", "explanation": "It is turned round."}],
    "Negative Examples": [{"input": "sack", "output": "sack", "explanation": "It is not."}],
    "Instances": [{"input": grain, "output": [grain[::-1]]} for grain in GRAINS],
}
WEB_PAGE = {
    "id": "<urn:uuid:39147604-bfbe-4ed5-b19c-54105f8ae8a7>",
    "dump": "CC-MAIN-2013-20",
    "url": "http://mill.example/wheels/overshot?page=2",
    "date": "Sat, 18 May 2013 05:48:59 GMT",
    "file_path": "s3://crawl/segments/1368696381249/warc/00000.warc.gz",
    "language": "en",
    "top_langs": '{"eng_Latn_score": 0.99}',
    "meta": {"pile_set_name": "Wikipedia (en)", "score": 0.5},
}
NEED_NO_FLAG = {
    "by_id.json": (json.dumps({str(1001 + i): record for i, record in enumerate(QA)}), CHATS),
    "by_name.json": (json.dumps({grain: {"text": a} for grain, a in zip(GRAINS, ANSWERS, strict=True)}), ANSWERS),
    "chats_by_id.json": (json.dumps({f"c{i}": chat for i, chat in enumerate(CHATS)}), CHATS),
    "two_lists.json": (json.dumps({"a": [{"text": ANSWERS[0]}], "sails": [{"text": ANSWERS[1]}]}), ANSWERS[:2]),
    "named_columns.json": (json.dumps({"columns": ["question", "answer"], "data": QA}), CHATS),
    "columns.json": (json.dumps(by_column(QA)), CHATS),
    "pandas.json": (json.dumps({key: dict(enumerate(column)) for key, column in by_column(QA).items()}), CHATS),
    "pandas_split.json": (json.dumps({"columns": ["question", "answer"], "index": [], "data": PAIRS}), CHATS),
    "lesson.ipynb": (
        notebook("# Sacks\nEight a cart.", 'print("sacks")'),
        ['# Sacks\nEight a cart.\n\nprint("sacks")'],
    ),
    "task.json": (
        json.dumps(TASK),
        [
            [
                {"role": "user", "content": f"Write it backwards.\n\n{grain}"},
                {"role": "assistant", "content": grain[::-1]},
            ]
            for grain in GRAINS
        ],
    ),
    "glossary.json": (
        json.dumps({word: {"text": f"On {word}."} for word in [*GRAINS, "train", "test", "bad"]}),
        [f"On {word}." for word in [*GRAINS, "train", "test", "bad"]],
    ),
    "web.jsonl": (jsonl([{"text": a} | WEB_PAGE for a in ANSWERS]), ANSWERS),
    "web.parquet": (parquet([{"text": a} | WEB_PAGE for a in ANSWERS]), ANSWERS),
    "labels.csv": (table(["text", "mood"], *((a, "very glad") for a in ANSWERS)), ANSWERS),
}


@pytest.mark.parametrize("name", NEED_NO_FLAG)
def test_common_shapes_need_no_flag(tmp_path, name):
    content, documents = NEED_NO_FLAG[name]
    assert read(save(tmp_path / name, content)) == documents


def dialogue(q, a, who="who", names=("Customer", "Help Desk")):
    return [{who: names[0], "text": q}, {who: names[1], "text": a}]


def flat_turns():
    return [{"chat_id": i, **turn} for i, chat in enumerate(CHATS) for turn in chat]


NEED_A_FLAG = {
    "names.jsonl": (jsonl([{"q": q, "a": a} for q, a in PAIRS]), CHATS),
    "names.parquet": (parquet([{"The Ask": q, "The Reply": a} for q, a in PAIRS]), CHATS),
    "thai.csv": (table(["คำถาม", "คำตอบ"], *PAIRS), CHATS),
    "punctuation.csv": (table(["Q (en) #1", "A.en+fr"], *PAIRS), CHATS),
    "no_header.csv": (table(*PAIRS), CHATS),
    "same_header.csv": (table(["text", "text"], *PAIRS), CHATS),
    "pairs.jsonl": (jsonl(PAIRS), CHATS),
    "pairs.json": (json.dumps(PAIRS), CHATS),
    "question_and_text.jsonl": (jsonl([{"question": q, "text": a} for q, a in PAIRS]), CHATS),
    "objects.jsonl": (jsonl([{"query": {"text": q}, "reply": {"text": a}} for q, a in PAIRS]), CHATS),
    "speakers.jsonl": (jsonl([{"dialogue": dialogue(q, a)} for q, a in PAIRS]), CHATS),
    "speakers.parquet": (parquet([{"dialogue": dialogue(q, a)} for q, a in PAIRS]), CHATS),
    "roles.jsonl": (jsonl([{"messages": dialogue(q, a, who="role")} for q, a in PAIRS]), CHATS),
    "bare_speakers.jsonl": (jsonl([dialogue(q, a) for q, a in PAIRS]), CHATS),
    "people.jsonl": (jsonl([{"log": dialogue(q, a, "speaker", (q[18:-1], a[9:-1]))} for q, a in PAIRS]), CHATS),
    "wrapped.json": (json.dumps({"all": {"items": [{"id": 1, "log": dialogue(q, a)} for q, a in PAIRS]}}), CHATS),
    "exchanges.jsonl": (jsonl([{"log": [{"heard": q, "said": a}]} for q, a in PAIRS]), CHATS),
    "turn_rows.jsonl": (jsonl(flat_turns()), CHATS),
    "turn_rows.csv": (table(["chat_id", "role", "content"], *(turn.values() for turn in flat_turns())), CHATS),
    "by_id.json": (json.dumps({f"n{i}": {"q": q, "a": a} for i, (q, a) in enumerate(PAIRS)}), CHATS),
    "faq.json": (json.dumps(dict(PAIRS)), CHATS),
    "examples.json": (json.dumps({"shots": QA[:1], "bad_shots": [QA[0] | {"answer": "No."}], "items": QA}), CHATS),
    "wrapped_chats.json": (json.dumps({"conversations": [{"messages": chat} for chat in CHATS]}), CHATS),
    "judged.jsonl": (jsonl([{"question": q, "student_answer": a} for q, a in PAIRS]), CHATS),
    "speaker_rows.jsonl": (
        jsonl([{"id": i, **t} for i, p in enumerate(PAIRS) for t in dialogue(*p, "speaker")]),
        CHATS,
    ),
    "short_question.jsonl": (
        jsonl([{"question": q, "text": a * 20} for q, a in PAIRS]),
        [[q, a | {"content": a["content"] * 20}] for q, a in CHATS],
    ),
    "gaps.csv": (table(*((a, "" if i < 2 else i) for i, a in enumerate(ANSWERS))), ANSWERS),
    "body.jsonl": (jsonl([{"id": i, "body": a} for i, a in enumerate(ANSWERS)]), ANSWERS),
    "texts.json": (json.dumps({"texts": ANSWERS}), ANSWERS),
    "texts_by_id.json": (json.dumps(dict(enumerate(ANSWERS))), ANSWERS),
    "title.jsonl": (jsonl([{"title": q[:-1], "text": a} for q, a in PAIRS]), [f"{q[:-1]}\n\n{a}" for q, a in PAIRS]),
    "article.jsonl": (
        jsonl([{"instruction": "Answer.", "article": q, "output": a} for q, a in PAIRS]),
        [[{"role": "user", "content": f"Answer.\n\n{q['content']}"}, a] for q, a in CHATS],
    ),
    "about.jsonl": (
        jsonl([{"document": "The mill's own calendar.", "messages": chat} for chat in CHATS]),
        [[{"role": "system", "content": "The mill's own calendar."}, *chat] for chat in CHATS],
    ),
}


@pytest.mark.parametrize("name", NEED_A_FLAG)
def test_any_other_shape_stops_and_the_first_flag_offered_reads_it(tmp_path, name):
    content, documents = NEED_A_FLAG[name]
    path = save(tmp_path / name, content)
    first, *others = offered(path)
    assert read(path, fields=first) == documents
    assert all(read(path, fields=other) for other in others)


def test_a_list_of_strings_is_offered_as_a_conversation(tmp_path):
    path = save(tmp_path / "a.jsonl", jsonl([{"dialog": pair} for pair in PAIRS]))
    assert CHATS in [read(path, fields=fields) for fields in offered(path)]


def test_whoever_names_a_field_has_chosen_and_is_told_of_the_rest(tmp_path, capsys):
    records = [{"text": q, "body": a} for q, a in PAIRS]
    for path in save(tmp_path / "a.jsonl", jsonl(records)), save(tmp_path / "a.parquet", parquet(records)):
        for options in ({"text_field": "text"}, {"fields": ["text=text"]}, {"fields": ["unused=body"]}):
            assert read(path, **options) == [q for q, _ in PAIRS]
            assert "unused in body" in capsys.readouterr().err


@pytest.mark.parametrize("fields", ["prompt=question+contxt", "thinking=why", "answer=answer.text", "records=data"])
def test_a_misspelled_field_is_refused(tmp_path, fields):
    with pytest.raises(UserError, match="has no field"):
        read(save(tmp_path / "a.jsonl", jsonl(QA)), fields=[fields])


@pytest.mark.parametrize("write", [jsonl, parquet])
def test_a_file_is_judged_before_its_first_document_and_again_as_it_goes(tmp_path, write):
    plain = [{"text": f"Sack {i} is full.", "body": f"id-{i}"} for i in range(3000)]
    doubled = [record | {"body": f"And sack {i} is not."} for i, record in enumerate(plain)]
    with pytest.raises(UserError, match="in body"):
        next(reader(save(tmp_path / "early", write(doubled))).documents())
    late = save(tmp_path / "late", write(plain + doubled))
    assert "And sack 2999 is not." in read(late, fields=offered(late)[0])[-1]


@pytest.mark.parametrize("name, write", [("a.jsonl", jsonl), ("a.parquet", parquet)])
def test_a_stream_that_goes_on_in_a_file_is_not_judged_by_the_rest_alone(tmp_path, name, write):
    records = [{"text": f"Sack {i} is full.", "note": "A longer remark." * (i > 97)} for i in range(99)]
    source = reader(save(tmp_path / name, write(records)))
    last = list(source.documents())[-1]
    assert list(source.documents(last.cursor)) == [last]


def test_a_folder_stops_for_a_corpus_with_unknown_fields_but_not_for_settings(tmp_path):
    save(tmp_path / "a.jsonl", jsonl([{"text": a} for a in ANSWERS]))
    save(tmp_path / "package.json", json.dumps({"name": "mill", "description": "Grinds all that it is given."}))
    assert read(tmp_path) == ANSWERS
    save(tmp_path / "b.jsonl", jsonl([{"body": q} for q, _ in PAIRS]))
    assert read(tmp_path, fields=offered(tmp_path)[0]) == ANSWERS + [q for q, _ in PAIRS]


def test_the_turns_of_a_chat_must_be_together(tmp_path):
    turns = flat_turns()
    with pytest.raises(UserError, match="Sort the file by chat_id"):
        read(save(tmp_path / "a.jsonl", jsonl(turns[::2] + turns[1::2])), fields=["group=chat_id"])


def test_a_json_answer_in_a_turn_and_an_end_marker_reach_the_bins_rightly(tmp_path, capsys):
    answers = [{"grain": "rye", "text": "fine"}, "Rye.<|endoftext|>"]
    records = [{"messages": [CHATS[0][0], {"role": "assistant", "content": answer}]} for answer in answers]
    cfg = settings(tmp_path, str(save(tmp_path / "a.jsonl", jsonl(records))), block_size=300, val_fraction=0)
    learned = sorted(row["trained"].strip() for row in shown(capsys, cfg))
    assert [text.removesuffix("</assistant>") for text in learned] == ["Rye.", json.dumps(answers[0])]


# The property


KEYS = """text content messages conversations system history instruction context question input choices thinking chosen
rejected answer answers output label title body note data items role from value parts replies A B 17 train test"""
KEYS = KEYS.split()


class Maker:
    """Makes random records, in which every piece of text is a sentence of its own."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.pieces = {}  # each with the keys that lead to it

    def value(self, path, depth):
        rng = self.rng
        kind = rng.choices(["text", "other", "list", "object", "turns"], [8, 1, depth, 2 * depth, depth])[0]
        if path[-1:] in (["messages"], ["conversations"]) and rng.random() < 0.8:
            kind = "turns"
        if kind == "text":
            piece = f"Piece {len(self.pieces)} of the text."
            self.pieces[piece] = path
            return piece
        if kind == "other":
            return rng.choice([None, "", 1, True, "2024-01-02", []])
        if kind == "list":
            return [self.value(path, depth - 1) for _ in range(rng.randint(1, 3))]
        if kind == "object":
            return self.record(path, depth - 1)
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(1, 2)
        return [self.turn(role, path, max(0, depth - 1)) for role in roles]

    def turn(self, role, path, depth):
        keys = [self.rng.choice(["content", "text", "parts"]), *self.rng.sample(KEYS, self.rng.random() < 0.2)]
        return {key: self.value([*path, key], depth) for key in dict.fromkeys(keys) if key != "role"} | {"role": role}

    def record(self, path, depth):
        keys = self.rng.choice([[], ["text"], ["messages"], ["question", "answer"], ["input", "chosen"]])
        keys = dict.fromkeys(keys + self.rng.sample(KEYS, self.rng.randint(not keys, 2)))
        return {key: self.value([*path, key], depth) for key in keys}


SET_ASIDE = {  # what a note may say was left out, and the fields that hold such text
    "the rejected": ["rejected"],
    "test": ["test"],
    "all but the first": ["answers"],
    "the abandoned": ["replies"],
    "the last answer": KEYS,
}


def check_accounted_for(maker, source, capsys):
    """Each piece is in a document, or else a note names its field or says why it was left out."""
    capsys.readouterr()
    text = json.dumps([document.messages or document.text for document in source.documents()])
    notes = capsys.readouterr().err
    if source.left_out.keys() - {"records with no text field"}:  # a whole record, which is counted with its reason
        return
    missing = {piece: path for piece, path in maker.pieces.items() if piece not in text}
    named = re.findall(r"unused in (.*) \(", notes)
    named = {field.rpartition(".")[2] for fields in named for field in fields.split(", ")}
    unused = [piece for piece, path in missing.items() if path[-1].lower() in named]
    set_aside = {key for remark, keys in SET_ASIDE.items() if f"left out {remark}" in notes for key in keys}
    for piece, path in missing.items():
        assert piece in unused or set_aside & set(path), (piece, path)
    if not source.fields and not set_aside:
        assert len(unused) <= 0.15 * len(maker.pieces)  # a tenth of the characters, among which are the roles


@pytest.mark.parametrize("seed", range(8))
def test_each_piece_of_a_random_record_is_accounted_for(tmp_path, capsys, seed):
    outcomes = set()
    for number in range(150):
        maker = Maker(1000 * seed + number)
        path = save(tmp_path / "a.jsonl", jsonl([maker.record([], depth=number % 3)]))
        try:
            check_accounted_for(maker, reader(path), capsys)
            outcomes.add("read")
        except UserError as error:
            outcomes.add("refused")
            assert "a.jsonl" in str(error)
            for value in re.findall(r"--fields=(\S+)", str(error)):
                outcomes.add("cured")
                check_accounted_for(maker, reader(path, fields=value.split(",")), capsys)
    assert outcomes == {"read", "refused", "cured"}
