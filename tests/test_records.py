import json

import pytest
from reading import jsonl, parquet, read, reader, save

from harness.errors import UserError


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


S, Q, A = turn("system", "S"), turn("user", "Q"), turn("assistant", "A")
THOUGHT = turn("assistant", "A", thinking="T")
CHATS = [
    ({"question": "Q", "answer": "A"}, [Q, A]),
    ({"Prompt": "Q", "RESPONSE": "A", "Thinking": "T", "system": "S"}, [S, Q, THOUGHT]),
    ({"input": "Q", "output": "A", "thinking": None, "system": ""}, [Q, A]),
    ({"question": "Q", "answer": 0}, [Q, turn("assistant", "0")]),
    ({"instruction": "Q", "input": "", "output": "A", "text": "the same in a template"}, [Q, A]),
    ({"instruction": "Q", "input": "I", "output": "A", "history": [["Q", "A"]]}, [Q, A, turn("user", "Q\n\nI"), A]),
    ({"instruction": "Q", "context": "C", "response": "A"}, [turn("user", "Q\n\nC"), A]),
    ({"messages": [S, Q, THOUGHT, Q, A]}, [S, Q, THOUGHT, Q, A]),
    ({"messages": [Q, turn("assistant", "A", reasoning_content="T")]}, [Q, THOUGHT]),
    (
        {
            "messages": [
                {"Role": "User", "Content": [{"type": "text", "text": "Q"}]},
                {"Role": "assistant", "Content": [{"type": "text", "text": "A"}]},
            ]
        },
        [Q, A],
    ),
    ({"messages": json.dumps([Q, A])}, [Q, A]),
    ({"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, [S, Q, A]),
    ({"prompt": [S, Q], "completion": [A]}, [S, Q, A]),
]


@pytest.mark.parametrize("record, chat", CHATS)
def test_every_chat_shape_gives_the_same_turns(tmp_path, record, chat):
    assert read(save(tmp_path / "a.jsonl", jsonl([record]))) == [chat]
    assert read(save(tmp_path / "a.json", json.dumps(record, indent=2))) == [chat]
    assert read(save(tmp_path / "a.parquet", parquet([record]))) == [chat]


def test_a_line_may_be_a_bare_list_of_turns(tmp_path):
    assert read(save(tmp_path / "a.jsonl", jsonl([[Q, A], [S, Q, A]]))) == [[Q, A], [S, Q, A]]


def test_a_single_conversation_saved_as_an_array_is_one_chat(tmp_path):
    assert read(save(tmp_path / "a.json", json.dumps([S, Q, A], indent=2))) == [[S, Q, A]]


def test_records_with_nothing_to_learn_are_counted_by_reason(tmp_path):
    records = [
        {"header": 1},
        {"text": "kept", "prompt": "not a chat without an answer"},
        *({"text": text} for text in ("", " \n", None, float("nan"))),
        {"question": "Q", "answer": None},
        {"messages": [S, Q]},
        {"question": "", "answer": "A"},
        {"id": 3},
    ]
    source = reader(save(tmp_path / "a.jsonl", jsonl(records)))
    assert [document.text for document in source.documents()] == ["kept"]
    assert source.left_out == {
        "records with empty text": 4,
        "chats with no answer": 2,
        "chats with no question": 1,
        "records with no text field": 2,
    }


def test_an_unknown_role_is_a_broken_record(tmp_path):
    with pytest.raises(UserError, match="line 1: .*'tool'"):
        read(save(tmp_path / "a.jsonl", jsonl([{"messages": [Q, turn("tool", "42"), A]}])))


def test_a_lone_surrogate_is_replaced_and_a_nul_dropped(tmp_path):
    records = [{"text": "a\ud83db 🤗\0"}, {"question": "Q", "answer": "\udc00"}]
    assert read(save(tmp_path / "a.jsonl", jsonl(records))) == ["a\ufffdb 🤗", [Q, turn("assistant", "\ufffd")]]


def test_text_field_picks_a_field_or_follows_a_path(tmp_path):
    record = {"text": "usual", "Body": "body", "doc": {"Pages": [{"en": "one"}, {"en": "two"}]}, "log": [Q, A]}
    lines, table = save(tmp_path / "a.jsonl", jsonl([record])), save(tmp_path / "a.parquet", parquet([record]))
    for path in (lines, table):
        assert read(path, text_field="body") == ["body"]
        assert read(path, text_field="doc.pages.1.en") == ["two"]
        assert read(path, text_field="log") == [[Q, A]]
    assert read(lines, text_field="doc.pages.en") == ["one", "two"]
    assert read(table, text_field="doc.pages.en") == ["one\n\ntwo"]


@pytest.mark.parametrize("text_field", [None, "bdy", "meta.url"])
def test_a_file_with_no_usable_field_lists_the_ones_it_has(tmp_path, text_field):
    records = [{"body": "text", "meta": {"id": 1}}]
    for name, content in {
        "a.jsonl": jsonl(records),
        "a.parquet": parquet(records),
        "a.csv": "body;meta\na;b\n",
    }.items():
        with pytest.raises(UserError, match=f"(?s){name} has no .*body, meta.*--text_field"):
            read(save(tmp_path / name, content), text_field=text_field, on_bad_record="skip")


@pytest.mark.parametrize("name, content", [("a.txt", ""), ("a.txt", " \n"), ("a.json", "[]"), ("a.csv", "text\n")])
def test_a_source_with_nothing_in_it_is_an_error(tmp_path, name, content):
    with pytest.raises(UserError, match=f"nothing to read in .*{name}"):
        read(save(tmp_path / name, content))
