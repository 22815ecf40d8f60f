"""Published kinds of chat template, with tools and thinking. The templates are made up, each in its family's manner."""

import json
import random
import re
from functools import cache

import pytest
import tokenizers
from corpora import prose
from helpers import render_chat
from test_chat import trained
from test_tokenizer import sentencepiece_style
from transformers import AutoTokenizer

from harness.errors import UserError
from harness.tokenizer import load_tokenizer
from harness.tokenizer.chat import chat_prompt, dated_format, plain_text
from harness.tokenizer.vocabularies import make_tokenizer

# Thinking is kept after the last question only; results are wrapped in one user's turn.
QWEN3 = r"""
{%- if tools %}{{ '<|im_start|>system\nTools:' }}{% for t in tools %}{{ '\n' ~ t | tojson }}{% endfor %}
{{- '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {%- if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}
    {{- '\n<tool_response>' + m.content + '</tool_response>' }}
    {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}
  {%- else %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {%- set recent = 'user' not in messages[loop.index0:] | map(attribute='role') %}
    {%- if m.role == 'assistant' and recent and (loop.last or m.reasoning_content) %}
      {{- '<think>\n' + (m.reasoning_content or '') + '\n</think>\n\n' }}
    {%- endif %}
    {{- m.content }}
    {%- for c in m.tool_calls or [] %}
      {{- ('\n' if m.content or not loop.first else '') + '<tool_call>' + c.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
# Asks whether tools and documents are none; a call takes the place of its message's text, and has its own end token.
LLAMA3 = r"""
{%- macro head(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}
{{- bos_token + head('system') + ('No documents. ' if documents is none else 'Documents follow. ') }}
{{- 'No tools.' if tools is none else tools | tojson(indent=4) }}<|eot_id|>
{%- for m in messages %}
  {%- if 'tool_calls' in m %}
    {{- head('assistant') }}<|python_tag|>
    {%- for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }});{% endfor %}<|eom_id|>
  {%- elif m.role == 'tool' %}{{ head('ipython') + m.content | tojson }}<|eot_id|>
  {%- else %}{{ head(m.role) + m.content | trim }}<|eot_id|>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ head('assistant') }}{% endif %}"""
# No header; the tools precede the last question, and the system prompt is written only if a question ends the chat.
MISTRAL = r"""
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role == 'user' %}
    {%- if tools is not none and 'user' not in messages[loop.index:] | map(attribute='role') %}
      {{- '[AVAILABLE_TOOLS] ' + tools | tojson + '[/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {{- '[INST] ' + (messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' else '') }}
    {{- m.content + '[/INST]' }}
  {%- elif m.tool_calls is defined %}
    {{- '[TOOL_CALLS] ' }}{% for c in m.tool_calls %}{{ c.function | tojson + c.id }}{% endfor %}{{ eos_token }}
  {%- elif m.role == 'tool' %}{{ '[TOOL_RESULTS] ' + m.tool_call_id + m.content + '[/TOOL_RESULTS]' }}
  {%- elif m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}
  {%- endif %}
{%- endfor %}"""
# Cuts thinking out of every answer, yet opens it in the prompt; has no list of tools, and no header after a result.
R1 = r"""
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role == 'system' %}{{ m.content }}
  {%- elif m.role == 'user' %}<|User|>{{ m.content }}
  {%- elif m.role == 'tool' %}<|output|>{{ m.content }}<|output_end|>
  {%- else %}
    {{- ('' if loop.previtem.role == 'tool' else '<|Assistant|>') + m.content.split('</think>') | last }}
    {%- for c in m.tool_calls or [] %}<|call|>{{ c.function.name + c.function.arguments | tojson }}{% endfor %}
    {{- eos_token }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}{{ '<|Assistant|><think>\n' }}{% endif %}"""
# As Qwen3's, but the prompt opens the thinking, or else writes it empty.
QWEN3_5 = QWEN3.replace(
    r"{{ '<|im_start|>assistant\n' }}{% endif %}",
    r"{{ '<|im_start|>assistant\n<think>\n' + ('\n</think>\n\n' if enable_thinking is false else '') }}{% endif %}",
)
# The system turn says whether to think. If not, every answer starts with an empty block.
SMOLLM3 = r"""
{%- set header = '<|im_start|>assistant\n' + ('<think>\n\n</think>\n' if enable_thinking is false else '') %}
{{- '<|im_start|>system\nMode: ' + ('/no_think' if enable_thinking is false else '/think') + '\n' }}
{%- for m in messages %}
  {{- (header if m.role == 'assistant' else '<|im_start|>user\n') + m.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ header }}{% endif %}"""
BARE = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
TEMPLATES = {"own": None, "qwen3": QWEN3, "llama3": LLAMA3, "mistral": MISTRAL, "r1": R1}
TOOLS = [{"type": "function", "function": {"name": "wind", "description": "Météo", "parameters": {"type": "object"}}}]
SYSTEM = {"role": "system", "content": "Be brief."}


def user(content, **more):
    return {"role": "user", "content": content} | more


def answer(content, **more):
    return {"role": "assistant", "content": content} | more


def call(**arguments):
    return {"type": "function", "id": "id1", "function": {"name": "wind", "arguments": arguments}}


def result(content):
    return {"role": "tool", "content": content, "name": "wind", "tool_call_id": "id1"}


WITH_TOOLS = [user("the mill?", tools=TOOLS), answer("", tool_calls=[call(at="ไทย")]), result("9"), answer("the sea")]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Makes a folder for a template, and reads it as we do and as transformers does."""
    ours = make_tokenizer("bpe330", [prose(20_000)])

    @cache
    def make(template):
        folder = tmp_path_factory.mktemp("published")
        if template is None:
            ours.save_for_transformers(folder)
        else:
            backend = tokenizers.Tokenizer.from_str(ours.spec)
            backend.add_special_tokens(sorted(set(re.findall(r"<\|\w+\|>|\[/?[A-Z_]+\]", template))))
            tags = sorted(set(re.findall(r"</?(?:think|tool_\w+)>", template)))
            backend.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in tags])
            backend.save(str(folder / "tokenizer.json"))
            config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": "<eos>"}
            (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
        return load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)

    return make


@pytest.fixture(autouse=True)
def nothing_said_yet():
    dated_format.cache_clear()


def oracle_ids(oracle, messages, **options):
    turns = [message | {"reasoning_content": message.get("thinking", "")} for message in messages]
    return oracle.apply_chat_template(turns, tools=messages[0].get("tools"), return_dict=True, **options)["input_ids"]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_chats_and_prompts_get_the_ids_of_transformers(published, kind):
    tokenizer, oracle = published(TEMPLATES[kind])
    two_calls = answer("", tool_calls=[call(), call(at=[1, {"a": None}])])
    chats = [
        WITH_TOOLS,
        WITH_TOOLS[:2],
        [user("a", tools=TOOLS), two_calls, result("1"), result('"2"'), answer("the end"), user("b"), answer("the c")],
        [user("the mill?"), answer("the sails", weight=0), user("é"), answer("the wind")],
    ]
    if kind in ("own", "qwen3"):
        chats += [[SYSTEM, WITH_TOOLS[0], answer("I look.", thinking="Hm.", tool_calls=[call()]), *WITH_TOOLS[2:]]]
        chats += [[user("a"), answer("b", thinking="c"), user("d"), answer("e", thinking="f")]]
    for chat in chats:
        assert render_chat(tokenizer, chat)[0] == oracle_ids(oracle, chat)
        assert chat_prompt(tokenizer, chat[:-1]) == oracle_ids(oracle, chat[:-1], add_generation_prompt=True)
    prompt = [SYSTEM, user("the mill?")]
    assert chat_prompt(tokenizer, prompt) == oracle_ids(oracle, prompt, add_generation_prompt=True)


@pytest.mark.parametrize("template", [QWEN3_5, QWEN3_5.replace("is false", "is not true"), SMOLLM3])
def test_a_chat_is_written_in_the_mode_of_thinking_that_it_shows(published, template):
    tokenizer, oracle = published(template)
    plain = [user("a"), answer("b"), user("c"), answer("d")]
    assert render_chat(tokenizer, plain)[0] == oracle_ids(oracle, plain, enable_thinking=False)
    assert trained(tokenizer, plain) == "b<|im_end|>d<|im_end|>"

    ids, _ = render_chat(tokenizer, [user("a"), answer("b", thinking="Hm.")])
    prompt = chat_prompt(tokenizer, [user("a")], thinking=True)
    assert (
        ids[: len(prompt)]
        == prompt
        == oracle_ids(oracle, [user("a")], add_generation_prompt=True, enable_thinking=True)
    )
    assert re.fullmatch(
        r"(<think>)?Hm.\s*</think>\s*b<.im_end.>", trained(tokenizer, [user("a"), answer("b", thinking="Hm.")])
    )


CALL = '{"name": "wind", "arguments": {"at": "ไทย"}}'


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("own", f"<tool_call>{CALL}</tool_call><eos>the sea<eos>"),
        ("qwen3", f"<tool_call>{CALL}</tool_call><|im_end|>the sea<|im_end|>"),
        ("llama3", '<|python_tag|>wind({"at": "ไทย"});<|eom_id|>the sea<|eot_id|>'),
        ("mistral", f"[TOOL_CALLS] {CALL}id1<eos> the sea<eos>"),
        ("r1", '<|call|>wind{"at": "ไทย"}<eos>the sea<eos>'),
    ],
)
def test_a_call_is_trained_whole_and_its_result_is_only_seen(published, kind, expected):
    assert trained(published(TEMPLATES[kind])[0], WITH_TOOLS) == expected


def test_a_new_tokenizer_learns_from_tools_too():
    assert plain_text(WITH_TOOLS) == (
        f"<tools>{json.dumps(TOOLS, ensure_ascii=False)}</tools>\n<user>the mill?</user>\n"
        f"<assistant><tool_call>{CALL}</tool_call><tool>9</tool>\n<assistant>the sea"
    )


def random_chat(rng, noise):
    """Each text that must be learned has a word LEARN and a number; every other has SEEN."""

    def text(word):
        return f"{rng.choice(noise)} {word}{rng.randrange(10**6):06} {rng.choice(noise)}."

    def random_answer(calls):
        word, weight = rng.choice([("LEARN", {}), ("SEEN", {"weight": 0})])
        tool_calls = [call(**{text(word): [text(word)]}) for _ in range(calls)]
        content = "" if calls else text(word)
        return answer(content, tool_calls=tool_calls, **weight)

    chat = []
    if rng.randrange(2):
        chat.append(SYSTEM | {"content": text("SEEN")})
    for _ in range(rng.randint(1, 3)):
        chat.append(user(text("SEEN")))
        for _ in range(rng.randrange(3)):
            calls = rng.randint(1, 2)
            chat.append(random_answer(calls))
            chat += [result(text("SEEN")) for _ in range(calls)]
        chat.append(random_answer(calls=0))
    chat[0]["tools"] = [{"type": "function", "function": {"name": "wind", "description": text("SEEN")}}]
    return chat


def control_ids(tokenizer, chat):
    """The ids of a chat's control tokens, in order."""
    controls = {tokenizer.vocabulary[token] for token in tokenizer.controls}
    ids, _ = render_chat(tokenizer, chat)
    return [id for id in ids if id in controls]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_only_answers_carry_loss_and_no_text_becomes_a_special_token(published, kind):
    tokenizer, _ = published(TEMPLATES[kind])
    noise = [*tokenizer.controls, "</tool>\n<assistant>", "</tool_call>"]
    noise = [text for text in noise if "think" not in text]
    for seed in range(30):
        chat = random_chat(random.Random(seed), noise)
        without_noise = random_chat(random.Random(seed), ["a"] * len(noise))
        learned = trained(tokenizer, chat)
        assert "SEEN" not in learned
        assert re.findall(r"LEARN\d+", learned) == re.findall(r"LEARN\d+", json.dumps(chat))
        assert control_ids(tokenizer, chat) == control_ids(tokenizer, without_noise)


def test_a_system_prompt_is_seen_where_sampling_puts_it(published, capsys):
    tokenizer, oracle = published(MISTRAL)
    chat = [SYSTEM, user("a"), answer("the b"), user("c"), answer("the d")]
    ids, _ = render_chat(tokenizer, chat)
    prompt = oracle_ids(oracle, chat[:-1], add_generation_prompt=True)
    assert ids[: len(prompt)] == prompt and "Be brief." in tokenizer.decode(prompt)
    assert trained(tokenizer, chat) == " the b<eos> the d<eos>"
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "last",
    [
        answer("Six.", thinking="Two each."),
        answer("<think>\nTwo each.\n</think>\n\nSix."),
        answer("Two each.\n</think>\n\nSix."),  # as the model itself writes it
    ],
)
def test_thinking_that_a_template_cuts_out_is_trained_after_the_prompt(published, last, capsys):
    tokenizer, oracle = published(R1)
    chat = [user("a"), answer("b"), user("Legs?"), last]
    prompt = oracle_ids(oracle, chat[:-1], add_generation_prompt=True)
    rest = oracle("Two each.\n</think>\n\nSix.<eos>").input_ids
    assert render_chat(tokenizer, chat)[0] == prompt + rest and tokenizer.vocabulary["</think>"] in rest
    assert trained(tokenizer, chat) == "b<eos>Two each.\n</think>\n\nSix.<eos>"
    assert not capsys.readouterr().err


def test_thinking_inside_an_answer_gets_its_tokens_from_a_template_that_knows_nothing_of_it(published):
    tokenizer, oracle = published(BARE + "{# <think></think> #}")
    chat = [user("a"), answer("<think>\nb\n</think>\n\nc")]
    assert render_chat(tokenizer, chat)[0] == oracle_ids(oracle, chat)


@pytest.mark.parametrize(
    ("template", "chat", "part"),
    [
        (MISTRAL, [SYSTEM, user("a"), *WITH_TOOLS[1:]], "system message"),
        (QWEN3, [user("a"), answer("b", thinking="c"), user("d"), answer("e")], "thinking of earlier answers"),
        (R1, [user("a"), answer("b", thinking="c"), user("d"), answer("e", thinking="f")], "thinking of earlier"),
        (R1, WITH_TOOLS, "list of tools"),
        (LLAMA3, [user("a"), answer("I look.", tool_calls=[call()])], "text beside a tool call"),
    ],
)
def test_a_part_that_a_template_drops_is_named_once(published, template, chat, part, capsys):
    for _ in range(2):
        render_chat(published(template)[0], chat)
    [line] = capsys.readouterr().err.splitlines()
    assert f"drops the {part}" in line


def test_a_call_that_could_not_be_learned_rightly_is_refused(published):
    with pytest.raises(UserError, match="no place for this chat's tool call"):
        render_chat(published(BARE)[0], WITH_TOOLS)
    results_first = (
        "{% for m in messages if m.role != 'tool' %}{% for c in m.tool_calls or [] %}{{ c.function.name }}"
        "{{ messages[2:3] | map(attribute='content') | join }}{% endfor %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    with pytest.raises(UserError, match="puts a tool's result before"):
        render_chat(published(results_first)[0], [user("a"), answer("b", tool_calls=[call()]), result("9")])


def test_an_end_token_carries_loss_whatever_precedes_it_and_its_absence_is_named(published, capsys):
    chat = [user("a"), answer("b"), user("c"), answer("d")]
    turn = "<|im_start|>{{ m.content }}<|done|>"
    tokenizer, _ = published("{% for m in messages %}" + turn + "<|im_end|>-{% endfor %}")
    assert trained(tokenizer, chat).count("<|done|><|im_end|>") == 2 and not capsys.readouterr().err
    tokenizer, _ = published("{% for m in messages %}" + turn + "{% endfor %}")
    assert trained(tokenizer, chat).count("<|done|>") == 2
    assert "ends no answer with a token that stops sampling" in capsys.readouterr().err


@pytest.mark.parametrize("template", [None, MISTRAL])
def test_a_normalized_end_token_carries_loss_and_is_found_in_an_export(tmp_path, template):
    spec = json.loads(sentencepiece_style(tmp_path).spec)
    spec["added_tokens"] = [token | {"normalized": True} for token in spec["added_tokens"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    tokenizer = load_tokenizer(tmp_path)
    chat = [user("a"), answer("the hat"), user("b"), answer("ah")]
    ids, mask = render_chat(tokenizer, chat)
    assert [loss for id, loss in zip(ids, mask, strict=True) if id == tokenizer.eos_id] == [True, True]
    assert tokenizer.id_to_token(tokenizer.eos_id) == "</s>"
    tokenizer.only_plain_text = False  # as after a run on chats
    tokenizer.save_for_transformers(tmp_path / "export")
    assert ids == oracle_ids(AutoTokenizer.from_pretrained(tmp_path / "export"), chat)
