import json

import pytest
from reading import arrow, jsonl, parquet, read, reader, save

from harness.errors import UserError


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def part(kind, **more):
    return {"type": kind, **more}


def node(parent, role, text):
    return {
        "parent": parent,
        "message": {"author": {"role": role}, "content": {"content_type": "text", "parts": [text]}},
    }


S = turn("system", "S")
Q = turn("user", "Q")
A = turn("assistant", "A")
THOUGHT = turn("assistant", "A", thinking="T")
W = turn("assistant", "W")
SEEN = turn("assistant", "W", weight=0)
RESULT = turn("tool", "42")
PICK = [turn("user", "Q\n\nA. 1\nB. 0"), turn("assistant", "B. 0")]
TOOL = {"type": "function", "function": {"name": "weigh", "description": "Weighs a sack."}}
CALL = {"name": "weigh", "arguments": {"sack": "rye"}}
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
CALLING = [Q | {"tools": [TOOL]}, turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}]), RESULT, A]
CHATS = [
    ({"question": "Q", "answer": "A"}, [Q, A]),
    ({"Prompt": "Q", "RESPONSE": "A", "Thinking": "T", "system": "S"}, [S, Q, THOUGHT]),
    ({"input": "Q", "output": "A", "thinking": None, "system": ""}, [Q, A]),
    ({"question": "Q", "answer": 0}, [Q, turn("assistant", "0")]),
    ({"instruction": "Q", "input": "", "output": "A", "text": "### Task: Q\n### Response: A"}, [Q, A]),
    ({"instruction": "Q", "text": "C", "output": "A"}, [turn("user", "Q\n\nC"), A]),
    ({"text": "C has A", "question": "Q", "answer": "A"}, [turn("user", "C has A\n\nQ"), A]),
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
    ({"log": [Q, A], "system": "S"}, [S, Q, A]),
    ({"messages": [Q], "response": "A"}, [Q, A]),
    # Context, choices and reasoning.
    ({"answer": "A", "question": "Q", "context": "C"}, [turn("user", "C\n\nQ"), A]),
    ({"context": ["C", "D"], "question": "Q", "answers": {"text": ["A", "An A"]}}, [turn("user", "C\nD\n\nQ"), A]),
    ({"context": {"title": "C"}, "query": "Q", "answer": "A"}, [turn("user", '{"title": "C"}\n\nQ'), A]),
    ({"Question": "Q", "Complex_CoT": "T", "Response": "A"}, [Q, THOUGHT]),
    ({"userQuestion": "Q", "model reasoning": "T", "gold_answer": "A", "wrong_answer": "W"}, [Q, THOUGHT]),
    ({"input": "Q", "output": "A", "reasoning": "off"}, [Q, A]),
    ({"question": "Q", "answer": "A", "response": "A", "solution": None}, [Q, A]),
    ({"question": "Q", "choices": ["1", "0"], "answer": 1}, PICK),
    ({"question": "Q", "options": {"A": "1", "B": "0"}, "answer": "B"}, PICK),
    ({"question": "Q", "choices": {"text": ["1", "0"], "label": ["A", "B"]}, "answer": "B"}, PICK),
    ({"question": "Q", "choices": ["1", "0"], "answer": 1.0}, PICK),
    ({"question": "Q", "options": "a) 1 b) 0", "answer": "A"}, [turn("user", "Q\n\na) 1 b) 0"), A]),
    ({"question": "Q", "options": {"temperature": 1}, "functions": ["f_1"], "reasoning": 4, "answer": "A"}, [Q, A]),
    ({"question": "Q", "options": ["A)1", "B)0"], "correct": "B"}, PICK),
    ({"question": "Q", "choices": ["(a) 1", "(b) 0"], "answerKey": "b"}, PICK),
    ({"question": "Q", "A": "1", "B": "0", "C": "", "answer": "B"}, PICK),
    ({"question": "Q", "option_a": "1", "option_b": "0", "answer": "B"}, PICK),
    ({"question": "Q", "a": 1, "b": 0, "answer": 1}, [Q, turn("assistant", "1")]),
    # Answers that are JSON, and end markers.
    ({"input": "Q", "output": {"who": "W", "text": "A"}}, [Q, turn("assistant", '{"who": "W", "text": "A"}')]),
    (
        {"input": "Q", "output": [{"text": "é"}, {"text": "A"}]},
        [Q, turn("assistant", '[{"text": "é"}, {"text": "A"}]')],
    ),
    ({"input": "Q", "output": ["A", "B"]}, [Q, turn("assistant", '["A", "B"]')]),
    ({"input": "Q", "output": {"role": "user", "text": "A"}}, [Q, turn("assistant", '{"role": "user", "text": "A"}')]),
    ({"prompt": "Q", "completion": "A<|endoftext|>\n"}, [Q, A]),
    ({"messages": [Q, turn("assistant", "A <|im_end|>")]}, [Q, A]),
    ({"prompt": "Q", "completion": "<s>A</s>"}, [Q, turn("assistant", "<s>A</s>")]),
    # Other turns, and trees of them.
    (
        {
            "systemInstruction": {"parts": [{"text": "S"}]},
            "contents": [
                {"role": "user", "parts": [{"text": "Q"}]},
                {"role": "model", "parts": [{"text": "T", "thought": True}, {"text": "A"}]},
            ],
        },
        [S, Q, THOUGHT],
    ),
    (
        {
            "name": "A chat about rye",
            "chat_messages": [
                {"sender": "human", "text": "Q", "content": []},
                {"sender": "assistant", "text": "A", "content": [part("text", text="A")]},
            ],
        },
        [Q, A],
    ),
    ({"conversation": [{"human": "Q", "assistant": "A"}, {"human": "Q", "assistant": "A"}]}, [Q, A, Q, A]),
    ({"prompt": Q | {"replies": [A | {"rank": 0, "replies": []}, W | {"rank": 1, "replies": []}]}}, [Q, A]),
    (Q | {"replies": [W | {"rank": 1, "replies": []}, A | {"rank": 0, "replies": []}]}, [Q, A]),
    ({"log": [Q | {"id": 1, "parent_id": 0}, W | {"id": 2, "parent_id": 1}, A | {"id": 3, "parent_id": 1}]}, [Q, A]),
    (
        {
            "title": "A chat about rye",
            "current_node": "c",
            "mapping": {
                "root": {"parent": None, "message": None},
                "b": node("root", "user", "Q"),
                "c": node("b", "assistant", "A"),
                "d": node("b", "assistant", "W"),
            },
        },
        [Q, A],
    ),
    ({"messages": repr([Q, A])}, [Q, A]),
    ({"messages": [Q, turn("assistant", "T", channel="analysis"), A | {"channel": "final"}]}, [Q, THOUGHT]),
    ({"question": "Q", "choices": "['1', '0']", "answer": 1}, PICK),
    ({"question": "Q", "choices": [{"label": "A", "text": "1"}, {"label": "B", "text": "0"}], "answer": "B"}, PICK),
    (
        {"question": "Q", "answer": "A", "text": "Q, they asked. A was the reply."},
        [turn("user", "Q, they asked. A was the reply.\n\nQ"), A],
    ),
    # Labels, weights and pairs.
    ({"prompt": "Q", "completion": "A", "label": True}, [Q, A]),
    ({"messages": [Q, W | {"weight": 0}, Q, A | {"weight": 1}]}, [Q, SEEN, Q, A]),
    ({"messages": [Q | {"train": False}, W | {"train": False}, Q, A | {"train": True}]}, [Q, SEEN, Q, A]),
    ({"prompt": [Q, W, Q], "completion": [A]}, [Q, SEEN, Q, A]),
    ({"prompt": "Q", "rejected": "W", "chosen": "A"}, [Q, A]),
    ({"prompt": "Q", "rejected": [Q, W], "chosen": [Q, A], "messages": [Q, A]}, [Q, A]),
    ({"rejected": [Q, W, Q, W], "chosen": [Q, W, Q, A]}, [Q, SEEN, Q, A]),
    ({"conversations": [Q, W, Q], "chosen": A, "rejected": W}, [Q, SEEN, Q, A]),
    ({"chosen": "\n\nHuman: Q\n\nAssistant: W\n\nHuman: Q\n\nAssistant: A", "rejected": "W"}, [Q, SEEN, Q, A]),
    ({"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [W]}, [Q, A]),
    # Typed parts, and tools.
    (
        {
            "messages": [
                turn("user", [part("text", value="Q")]),
                turn("ai", [part("reasoning", value="T"), part("text", value="A")]),
            ]
        },
        [Q, THOUGHT],
    ),
    (
        {
            "messages": [
                turn("user", [part("text", text="Q")]),
                turn("ai", [part("thinking", thinking="T"), part("text", text="A")]),
            ]
        },
        [Q, THOUGHT],
    ),
    (
        {"messages": [Q, turn("assistant", None, tool_calls=[{"function": AS_TEXT}]), RESULT, A], "tools": [TOOL]},
        CALLING,
    ),
    (
        {
            "messages": [Q, {"role": "assistant", "function_call": AS_TEXT}, turn("function", "42"), A],
            "functions": [TOOL["function"]],
        },
        CALLING,
    ),
    (
        {
            "conversations": [Q, turn("function_call", json.dumps(CALL)), turn("observation", "42"), A],
            "tools": json.dumps([TOOL]),
        },
        CALLING,
    ),
    (
        {
            "messages": [
                turn("user", [part("text", text="Q")]),
                turn("assistant", [part("tool_use", name="weigh", input=CALL["arguments"])]),
                turn("user", [part("tool_result", content="42")]),
                turn("assistant", [part("text", text="A")]),
            ],
            "tools": [TOOL],
        },
        CALLING,
    ),
]


@pytest.mark.parametrize("record, chat", CHATS)
def test_every_chat_shape_gives_the_same_turns(tmp_path, record, chat):
    assert read(save(tmp_path / "a.jsonl", jsonl([record]))) == [chat]
    assert read(save(tmp_path / "a.json", json.dumps(record, indent=2))) == [chat]
    assert read(save(tmp_path / "a.parquet", parquet([record]))) == [chat]
    assert read(save(tmp_path / "a.arrow", arrow([record]))) == [chat]


def test_a_line_may_be_a_bare_list_of_turns(tmp_path):
    assert read(save(tmp_path / "a.jsonl", jsonl([[Q, A], [S, Q, A]]))) == [[Q, A], [S, Q, A]]


def test_a_single_conversation_saved_as_an_array_is_one_chat(tmp_path):
    assert read(save(tmp_path / "a.json", json.dumps([S, Q, A], indent=2))) == [[S, Q, A]]


def test_records_with_nothing_to_learn_are_counted_by_reason(tmp_path):
    records = [
        {"header": 1},
        {"text": "kept", "prompt": None, "answer": None},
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
    with pytest.raises(UserError, match="line 1: .*'narrator'"):
        read(save(tmp_path / "a.jsonl", jsonl([{"messages": [Q, turn("narrator", "42"), A]}])))


def test_a_lone_surrogate_is_replaced_and_a_nul_dropped(tmp_path):
    records = [{"text": "a\ud83db 🤗\0"}, {"question": "Q", "answer": "\udc00"}]
    assert read(save(tmp_path / "a.jsonl", jsonl(records))) == ["a\ufffdb 🤗", [Q, turn("assistant", "\ufffd")]]


def test_text_field_picks_a_field_or_follows_a_path(tmp_path):
    record = {"text": "usual", "Body": "body", "doc": {"Pages": [{"en": "one"}, {"en": "two"}]}, "log": [Q, A]}
    lines = save(tmp_path / "a.jsonl", jsonl([record]))
    table = save(tmp_path / "a.parquet", parquet([record]))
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


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
def test_what_was_read_and_what_was_not_is_said_once(tmp_path, capsys, name):
    records = [
        {"n": i, "context": "C" * 99, "question": "Q", "answer": "A", "hint": "late" * (i > 5)} for i in range(9)
    ]
    read(save(tmp_path / name, {"l": jsonl, "t": parquet, "w": arrow}[name[-1]](records)))
    reading, unused = capsys.readouterr().err.splitlines()
    assert reading.endswith("context + question as the prompt, answer as the answer")
    assert "unused in hint (" in unused


def test_unused_text_inside_a_turn_and_a_rejected_answer_are_named(tmp_path, capsys):
    read(
        save(
            tmp_path / "a.jsonl",
            jsonl([{"messages": [Q | {"attachment": "x"}], "chosen": "A" * 20, "rejected": "W" * 99}]),
        )
    )
    notes = capsys.readouterr().err
    assert "rejected answers in rejected" in notes and "unused in messages.attachment" in notes


@pytest.mark.parametrize(
    "record, message, fields, chat",
    [
        ({"question": "Q", "answer": "6", "response": "A"}, "answer and response", ["answer=response"], [Q, A]),
        ({"question": "Q", "answer": "A", "label": 0}, "label is 0", ["label="], [Q, A]),
        ({"question": "Q", "choices": ["x"], "answer": 1}, "index", ["choices="], [Q, turn("assistant", "1")]),
        ({"question": "Q", "choices": ["1", "0"], "answer": 2}, "count_from=1", ["count_from=1"], PICK),
        (
            {"question": "Q", "answers": ["1", "0"], "correct": 1},
            "choices=answers,answer=correct",
            ["choices=answers", "answer=correct"],
            PICK,
        ),
        ({"left": [Q, W], "right": [Q, A]}, "fields are: left, right", ["messages=right"], [Q, A]),
        (
            {"en": "Q", "fr": {"why": "T", "best": ["A", "W"]}},
            "--fields",
            ["prompt=EN", "thinking=fr.why", "answer=fr.best.0"],
            [Q, THOUGHT],
        ),
    ],
)
def test_an_unclear_record_stops_until_its_fields_are_mapped(tmp_path, record, message, fields, chat):
    for path in save(tmp_path / "a.jsonl", jsonl([record])), save(tmp_path / "a.parquet", parquet([record])):
        with pytest.raises(UserError, match=message):
            read(path, on_bad_record="skip")
        assert read(path, fields=fields) == [chat]


def test_a_label_drops_a_chat_but_never_a_text(tmp_path):
    records = [
        {"text": "a bad review", "label": False},
        {"prompt": "Q", "completion": "W", "label": "False", "text": "Q W"},
        {"messages": [Q, SEEN], "text": "Q W"},
        {"log": [Q, W], "kto_tag": False},
    ]
    source = reader(save(tmp_path / "a.jsonl", jsonl(records)))
    assert [document.text for document in source.documents()] == ["a bad review"]
    assert source.left_out == {"chats labelled as wrong": 2, "chats with no answer to learn": 1}


@pytest.mark.parametrize("write", [jsonl, parquet])
def test_a_label_drops_a_chat_that_text_field_names(tmp_path, write):
    records = [{"log": [Q, W], "label": False}, {"log": [Q, A], "label": True}]
    assert read(save(tmp_path / "a", write(records)), text_field="log") == [[Q, A]]


def test_a_picture_in_a_turn_is_not_dropped_in_silence(tmp_path):
    content = [part("image", url="mill.png"), part("text", text="Q")]
    with pytest.raises(UserError, match="type 'image'"):
        read(save(tmp_path / "a.parquet", parquet([{"messages": [turn("user", content)]}])))


def test_a_result_inside_an_answer_comes_after_its_call(tmp_path):
    parts = [part("tool_use", name="weigh", input=CALL["arguments"]), part("tool_result", content="42")]
    record = {"messages": [Q, turn("assistant", [*parts, part("text", text="A")])], "tools": [TOOL]}
    assert read(save(tmp_path / "a.jsonl", jsonl([record]))) == [CALLING]


def test_what_a_chats_interface_showed_is_not_learned(tmp_path):
    def shown(parent, **content):
        return {"parent": parent, "message": {"author": {"role": "assistant"}, "content": content}}

    nodes = {
        "a": node(None, "user", "Q"),
        "b": shown("a", content_type="model_editable_context", model_set_context="The user is a miller."),
        "c": shown("b", content_type="thoughts", thoughts=[{"summary": "Weighing it", "content": "T"}]),
        "d": shown("c", content_type="reasoning_recap", content="Thought for 6 seconds"),
        "e": node("d", "assistant", "A"),
    }
    assert read(save(tmp_path / "a.json", json.dumps([{"mapping": nodes, "current_node": "e"}]))) == [[Q, THOUGHT]]


def test_a_call_does_not_gain_the_arguments_of_other_rows(tmp_path):
    calls = [{"name": "weigh", "arguments": {"sack": "rye"}}, {"name": "lift", "arguments": {"floor": 2}}]
    records = [{"messages": [Q, turn("assistant", None, function_call=call)]} for call in calls]
    assert [
        chat[1]["tool_calls"][0]["function"] for chat in read(save(tmp_path / "a.parquet", parquet(records)))
    ] == calls


def test_nested_records_keep_what_lies_beside_them(tmp_path, capsys):
    paragraph = {"context": "C", "qas": [{"question": "Q", "answers": [{"text": "A", "answer_start": 0}]}] * 2}
    squad = {"test": [{"text": "secret"}], "train": [{"title": "Mills", "paragraphs": [paragraph]}]}
    assert read(save(tmp_path / "a.json", json.dumps(squad))) == [[turn("user", "C\n\nQ"), A]] * 2
    notes = capsys.readouterr().err
    assert "left out test" in notes and "unused in train.title" in notes
