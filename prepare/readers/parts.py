"""Reads one record as a text or as a chat."""

from dataclasses import dataclass, replace

from harness.files import Json
from harness.tokenizer.chat import LONGEST_CHAT
from prepare.readers.branches import main_branch
from prepare.readers.fields import REJECTED, is_chat, is_pair
from prepare.readers.formats import Broken, Unclear
from prepare.readers.ledger import Taken
from prepare.readers.questions import answered, paragraphs, spells_out
from prepare.readers.records import Record
from prepare.readers.turns import Message, TurnReader, is_turns
from prepare.readers.values import by_name, from_cell, is_objects, snake

WRONG_LABELS = ("false", "bad", "wrong", "incorrect", "rejected", "undesirable")
UNCLEAR_LABELS = ("0", "0.0", "-1", "no")  # each may as well be a class, or the answer itself
END_MARKERS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "</s>")


@dataclass
class Empty(Exception):
    """A record is sound, but has nothing to train on. The summary counts such records by `reason`."""

    reason: str


def read_record(record: Record, taken: Taken) -> str | list[Message]:
    """Returns the record's text or chat. It raises Empty, Broken or Unclear."""
    if isinstance(record.value, Broken):
        raise record.value
    if not isinstance(record.value, dict):
        raise Broken(f"expected a JSON object, found {str(record.value)[:20]}")
    if not record.parts:
        raise Empty("records with no text field")
    if holds_chat(record):
        return read_chat(record, taken)
    values = record.values("text")
    if len(values) == 1 and is_turns(values[0]):
        return read_chat(replace(record, parts=record.parts | {"messages": record.parts["text"]}), taken)
    text = "\n\n".join(filter(None, map(taken.text, values)))
    if not text or text.isspace():
        raise Empty("records with empty text")
    return text


def holds_chat(record: Record) -> bool:
    """Returns whether a record is a chat. A table may have columns for both, and fill only one kind in a row."""
    if not is_chat(record.parts):
        return False
    if "text" not in record.parts or not record.values("text"):
        return True
    return isinstance(from_cell(record.one("messages")), list | dict) or bool(record.values("answer"))


def read_chat(record: Record, taken: Taken) -> list[Message]:
    check_label(record, taken)
    turns = TurnReader(record.fields, taken)
    messages = []
    if "messages" in record.parts:
        messages = turns.messages(main_branch(record.one("messages"), record.value.get("current_node"), taken))
    if "answer" in record.parts:
        is_answered = messages and messages[-1]["role"] == "assistant"
        if not is_answered or is_pair(record.parts) or record.fields.paths("answer"):
            messages = answered(record, messages, turns)
    messages = with_system(record, messages, turns)
    tools = read_tools(record, taken)
    if tools and messages:
        messages[0]["tools"] = tools

    contents = [turn["content"] for turn in messages]
    length = sum(map(len, contents))
    if length > LONGEST_CHAT:  # now, before any tokenizer meets it
        raise Broken(f"a chat has {length:,} characters, and the most is {LONGEST_CHAT:,}", may_be_sound=False)
    leave_rejected_and_copies(record, contents, taken)
    drop_end_markers(messages, taken)
    check_has_answer(messages)
    return messages


def leave_rejected_and_copies(record: Record, contents: list[str], taken: Taken) -> None:
    """Sets aside the unread fields that hold rejected answers, or that repeat the chat's `contents` in a template."""
    for key, value in record.value.items():
        if isinstance(value, str) and value in taken.read:
            continue
        if REJECTED.fullmatch(snake(key)) and not record.fields.is_chosen:
            taken.leave(value, f"the rejected answers in {key}")
        elif isinstance(value, str) and spells_out(value, contents):
            taken.leave(value, f"{key}, which spells each chat out again")


def check_label(record: Record, taken: Taken) -> None:
    """Raises Empty if a label marks the answer as wrong, and asks the user if a label is unclear."""
    for path in record.parts.get("label", ()):
        label = str(record.at(path)).strip().lower()
        if label in UNCLEAR_LABELS and "label" not in record.fields.named:
            cures = {f"label={snake(path)}": "leaves such chats out", "label=": "trains on them"}
            raise Unclear(f"{path} is {label}, which may or may not mark a wrong answer", cures)
        if label in UNCLEAR_LABELS or label in WRONG_LABELS:
            taken.leave(record.value)
            raise Empty("chats labelled as wrong")


def with_system(record: Record, messages: list[Message], turns: TurnReader) -> list[Message]:
    """Returns the chat with the record's system prompt before any of its own, and without a blank one."""
    texts = []
    for value in record.values("system"):
        has_parts = isinstance(value, dict) and "parts" in value
        texts.append(turns.turn("system", value if has_parts else {"content": value})[-1]["content"])
    if texts and messages and messages[0]["role"] == "system":
        texts.append(messages[0]["content"])
        messages = messages[1:]
    if texts:
        messages = [{"role": "system", "content": paragraphs(texts)}, *messages]
    return [turn for turn in messages if turn["role"] != "system" or turn["content"].strip()]


def read_tools(record: Record, taken: Taken) -> list[Json]:
    """Returns the tools' descriptions in OpenAI's shape. A field of that name may hold something else."""
    value = from_cell(record.one("tools"))
    entries = [from_cell(entry) for entry in value] if isinstance(value, list) else [value]
    if not all(isinstance(entry, dict) for entry in entries):
        return []
    tools: list[Json] = []
    for entry in taken.whole(entries):
        declared = by_name(entry).get("function_declarations", [])  # Gemini's
        tools += declared if is_objects(declared) else [entry]
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def drop_end_markers(messages: list[Message], taken: Taken) -> None:
    """Removes another trainer's end token from the end of each answer. The chat's template adds the model's own.

    A token that the question has too is kept, since the chat may be about it.
    """
    question = next((turn["content"] for turn in messages if turn["role"] == "user"), "")
    mentioned = [marker for marker in END_MARKERS if marker in question]
    for turn in messages:
        answer = turn["content"].rstrip()
        if turn["role"] != "assistant" or not answer.endswith(END_MARKERS):
            continue
        marker = next(marker for marker in END_MARKERS if answer.endswith(marker))
        answer = answer.removesuffix(marker).rstrip()
        is_meant_as_text = not answer or marker in mentioned or (marker == "</s>" and "<s>" in answer)
        if not is_meant_as_text:
            turn["content"] = answer
            taken.remarks.append(f"dropped {marker} from the ends of answers, where the model's own stop token goes")


def check_has_answer(messages: list[Message]) -> None:
    """Raises Empty for a chat that lacks a question, or an answer to learn."""
    filled = [turn for turn in messages if turn["content"].strip() or "tool_calls" in turn]
    answers = [turn for turn in filled if turn["role"] == "assistant"]
    if not answers:
        raise Empty("chats with no answer")
    if all("weight" in turn for turn in answers):
        raise Empty("chats with no answer to learn")
    if len(filled) == len(answers) and any(turn["role"] == "user" for turn in messages):
        raise Empty("chats with no question")
