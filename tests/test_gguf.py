"""GGUF files: what they hold and, in the slow tests, what llama.cpp makes of them."""

import json
import random
import shutil
import subprocess
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from corpora import prose
from corpora import save as save_rows
from hf_models import LLAMA3, TEMPLATE, TEXT, VARIANTS, add_tokens, edit_config, theirs, write_model
from test_extend import GROW, THAI, WORDS
from test_hf_export import export, from_scratch, save, tensors_in
from test_lora import LORA
from test_tokenizer import random_texts, sentencepiece_style
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from harness.checkpoints.models import find_model
from harness.errors import UserError
from harness.tokenizer import BYTE_OF
from harness.tokenizer.chat import chat_prompt
from harness.tokenizer.extending import extend
from harness.tokenizer.splits import SPLITS
from harness.tokenizer.vocabularies import make_tokenizer
from sample import load, load_model
from train import train

pytestmark = pytest.mark.usefixtures("workspace")
MIXED = f"{TEXT}{THAI[:200]} It's 1984,  12 (or so)!\n\n\tif a|b:\r\n    नमस्ते। 中文，かな\u3000x " + prose(2000)
EXACT = ["--temp", "0", "-t", "1", "-c", "512", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-display-prompt"]


def in_llama_cpp(test):
    missing = not shutil.which("llama-completion")
    return pytest.mark.slow(pytest.mark.skipif(missing, reason="llama.cpp's programs are not on PATH")(test))


def to_gguf(model, *flags):
    return export(model, Path("model.gguf"), *flags)


def read(file):
    reader = gguf.GGUFReader(file)
    return {key: field.contents() for key, field in reader.fields.items()}, {t.name: t for t in reader.tensors}


def with_tokenizer(tokenizer, **changes):
    model = load_model(find_model(str(from_scratch(Path("plain"), vocab_size=tokenizer.vocab_size, **changes))))
    return save(Path("ours"), model, tokenizer)


def split_as(name):
    """A published tokenizer that splits text in one of llama.cpp's ways."""
    backend = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[name]]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = make_tokenizer("byte").backend.decoder
    options = {"special_tokens": ["<|endoftext|>"], "initial_alphabet": list(BYTE_OF), "show_progress": False}
    backend.train_from_iterator([MIXED], trainers.BpeTrainer(vocab_size=900, **options))
    backend.save("mine.json")
    return make_tokenizer("mine.json")


def write_chats():
    pairs = [random.Random(i).sample(WORDS, 2) for i in range(300)]
    rows = [[{"role": "user", "content": a + b}, {"role": "assistant", "content": f"{b} {a}"}] for a, b in pairs]
    return save_rows(Path("chats.jsonl"), [{"messages": row} for row in rows])


def llama(program, file, *args):
    command = [f"llama-{program}", "-m", str(file), "--no-escape", *args]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def assert_same_ids(tokenizer, file, text=MIXED):
    assert json.loads(llama("tokenize", file, "--ids", "-p", text)) == tokenizer.encode_prompt(text)


@torch.no_grad()
def assert_same_greedy_text(name, file, prompt, chat=False):
    """A chat must also stop. The ids are read from llama.cpp's cache, since it may exit before it has printed all."""
    count = 100 if chat else 20
    ours = load(str(name), temperature=0.0, max_new_tokens=count, device="cpu")
    tokenizer = ours.tokenizer
    question = [{"role": "user", "content": prompt}]
    start = chat_prompt(tokenizer, question) if chat else tokenizer.encode_prompt(prompt)
    steps = ours.sampler().generate(start)
    new = list(takewhile(lambda id: id not in tokenizer.stop_ids, (id for [id] in steps)))
    assert not chat or 0 < len(new) < count

    mode = ["--jinja", "--single-turn"] if chat else ["-no-cnv"]
    cache = ["--prompt-cache", "cache.bin", "--prompt-cache-all"]
    printed = llama("completion", file, *EXACT, *mode, *cache, "-n", str(count), "-p", prompt)
    _, _, length, *ids = np.fromfile("cache.bin", np.int32, 512).tolist()
    Path("cache.bin").unlink()
    assert ids[:length] == start + new[: count - 1]  # the last token is never read
    text = b"".join(map(tokenizer.piece, new)).replace(b"\0", b"")
    if len(new) < count:
        text += b" [end of text]\n"
    assert text.startswith(printed.partition(b"\nmain: saving")[0].rstrip(b"\n"))


@pytest.mark.parametrize(
    ("flags", "kind", "error"),
    [
        ([], "F32", 0),
        (["--dtype=float16"], "F16", 1e-3),
        (["--dtype=bfloat16"], "BF16", 1e-2),
        (["--bits=8"], "Q8_0", 1e-2),
    ],
)
def test_matrices_get_the_precision_asked_for_and_vectors_stay_exact(flags, kind, error):
    ours = from_scratch(Path("ours"), "qwen3", n_hidden=64)
    _, tensors = read(to_gguf(ours, *flags))
    plain = tensors_in(export(ours, Path("folder")))
    assert len(tensors) == len(plain)
    assert {(len(t.shape), t.tensor_type.name) for t in tensors.values()} == {(1, "F32"), (2, kind)}
    stored = tensors["blk.1.ffn_up.weight"]
    values = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    torch.testing.assert_close(values, plain["model.layers.1.mlp.up_proj.weight"], atol=error, rtol=0)


def test_rows_that_do_not_fit_eight_bits_keep_their_precision_aloud(capsys):
    tensors = read(to_gguf(from_scratch(Path("ours"), n_hidden=40), "--bits=8", "--dtype=float16"))[1]
    assert [tensors[f"blk.0.ffn_{name}.weight"].tensor_type.name for name in ("up", "down")] == ["Q8_0", "F16"]
    assert "2 matrices stay F16" in capsys.readouterr().err


def test_the_template_and_stop_tokens_go_along_and_padding_does_not(capsys):
    source = write_model(Path("source"), "qwen3")
    fields, tensors = read(to_gguf(source))
    tokenizer = find_model("source").tokenizer()
    assert fields["tokenizer.chat_template"] == TEMPLATE and "warning" not in capsys.readouterr().err
    assert [fields[f"tokenizer.ggml.{key}_token_id"] for key in ("eos", "eot")] == [2, 0]
    assert len(fields["tokenizer.ggml.tokens"]) == len(tensors["output.weight"].data) == tokenizer.vocab_size < 320


def test_sampling_settings_are_written_as_llama_cpps_converter_reads_them():
    source = write_model(Path("source"), "qwen3")
    assert not [key for key in read(to_gguf(source))[0] if "sampling" in key]
    published = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0, "repetition_penalty": 1.05}
    (source / "generation_config.json").write_text(json.dumps(published))
    fields = read(to_gguf(source, "--overwrite"))[0]
    converter = gguf.Metadata.load(model_path=source)
    for key in ("temp", "top_k", "top_p", "min_p"):
        assert fields[f"general.sampling.{key}"] == pytest.approx(getattr(converter, f"sampling_{key}"))
    assert fields[gguf.Keys.General.SAMPLING_PENALTY_REPEAT] == pytest.approx(1.05)


def test_qwens_normalizer_passes_and_its_fim_tokens_are_control_tokens(capsys):
    source = add_tokens(write_model(Path("source"), "qwen2"), ["<|fim_prefix|>", "<think>"])
    fields = read(to_gguf(source))[0]
    assert fields["tokenizer.ggml.token_type"][-2:] == [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED]
    assert "warning" not in capsys.readouterr().err


def test_only_a_model_that_has_met_chats_gets_our_template(tiny):
    def templates(model):
        in_gguf = read(to_gguf(model, "--overwrite"))[0].get("tokenizer.chat_template")
        in_folder = transformers.AutoTokenizer.from_pretrained(export(model, "folder", "--overwrite")).chat_template
        return [bool(in_gguf), bool(in_folder)]

    chats = write_chats()
    short = {"tokenizer": "byte", "block_size": 96, "max_iters": 1}
    train(tiny(**short, out_dir="text"))
    train(tiny(**short, out_dir="more_text", init_from="text"))
    train(tiny(**short, out_dir="chats", init_from="text", source=chats))
    train(tiny(**short, out_dir="text_after_chats", init_from="chats"))
    assert templates("text") == templates("more_text") == [False, False]
    assert templates("chats") == templates("text_after_chats") == [True, True]

    published = add_tokens(write_model(Path("published"), "gpt2"), [], chat_template=None)
    assert templates(published) == [False, False]
    stored_chat_model = Path(__file__).parent / "fixtures/format_1_more/chat"
    assert transformers.AutoTokenizer.from_pretrained(export(stored_chat_model, "stored")).chat_template


def test_a_token_with_no_row_is_spelled_out_in_training_and_in_exports(tiny):
    base = add_tokens(write_model(Path("base"), "llama", vocab_size=300), ["<pad>"], special=True, pad_token="<pad>")
    edit_config(add_tokens(base, ["meunier"]), pad_token_id=300)
    text = "le meunier <pad>"
    chat = [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
    source = save_rows(Path("chats.jsonl"), [{"messages": chat * turns} for turns in range(1, 9)])
    train(tiny(**LORA | {"source": source, "block_size": 96, "max_iters": 2, "prompts": [text], "max_new_tokens": 2}))

    for model in ("base", "run"):
        fields, tensors = read(to_gguf(model, "--overwrite"))
        assert len(fields["tokenizer.ggml.tokens"]) == len(tensors["token_embd.weight"].data) == 300
    ours = load("run")
    assert ours.tokenizer.decode(ours.tokenizer.encode_prompt(text)) == text and ours.score(text)["loss"] > 0
    inputs = transformers.AutoTokenizer.from_pretrained(export("run", "folder"))(text, return_tensors="pt")
    theirs("folder").generate(**inputs, max_new_tokens=2)


def split_in_file(tokenizer):
    return read(to_gguf(with_tokenizer(tokenizer), "--overwrite"))[0]["tokenizer.ggml.pre"]


@pytest.mark.parametrize("name", SPLITS)
def test_a_split_that_llama_cpp_knows_is_recognised_and_still_is_with_new_tokens(name):
    tokenizer = split_as(name)
    assert split_in_file(tokenizer) == split_in_file(extend(tokenizer, ["le café du meunier " * 9], 40)) == name
    assert split_in_file(extend(tokenizer, [THAI], 40)) in SPLITS


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "qwen2"])
def test_new_tokens_keep_combining_marks_with_their_letters(name):
    assert len(extend(split_as(name), ["ที่นี่ " * 9], 40).encode(" ที่นี่")) == 1


def test_our_own_tokenizers_split_in_a_known_way():
    new = make_tokenizer("bpe400", [MIXED])
    assert split_in_file(new) == split_in_file(extend(new, [THAI], 40)) == "bloom"
    assert split_in_file(extend(make_tokenizer("byte"), [TEXT * 9], 40)) == "bloom"


def test_no_token_is_learned_that_spells_a_special_one_or_spans_a_prompts_end():
    text = "<unk> <eos>\n<user>Hello</user>\n<assistant>Hello " * 50
    new = make_tokenizer("bpe400", [text])
    assert new.encode("<assistant>Hello") == new.encode("<assistant>") + new.encode("Hello")
    for tokenizer in (new, extend(new, ["<eos>\n" * 50], 10)):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_split_that_llama_cpp_lacks_is_said_before_training_and_refused(tiny, capsys):
    backend = split_as("qwen2").backend
    pairs = pre_tokenizers.Split(Regex(".."), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pairs, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.save("pairs.json")
    train(tiny(tokenizer="pairs.json", max_iters=1))
    plan = capsys.readouterr().err
    assert "  exportable to Hugging Face\n  not exportable to GGUF: the pairs.json tokenizer splits text" in plan
    with pytest.raises(UserError, match="splits text in a way that llama.cpp lacks"):
        to_gguf("run")


def test_a_normalizer_and_stop_tokens_that_llama_cpp_would_lose_are_refused():
    tokenizer = split_as("qwen2")
    to_gguf(with_tokenizer(replace(tokenizer, named_tokens={"eos_token": "a"}, stop_ids=[0, 1, 2])))  # it knows 0
    with pytest.raises(UserError, match="has 4 stop tokens"):
        to_gguf(with_tokenizer(replace(tokenizer, stop_ids=[0, 1, 2, 3])), "--overwrite")
    tokenizer.backend.normalizer = normalizers.Lowercase()
    with pytest.raises(UserError, match="Lowercase"):
        to_gguf(with_tokenizer(replace(tokenizer, spec=tokenizer.backend.to_str())), "--overwrite")


def test_a_window_bounds_the_files_context_and_the_plan_says_so(tiny, capsys):
    train(tiny(tokenizer="byte", window=5, max_iters=1))
    assert "exportable to GGUF, but with a context of only its window, 5 tokens" in capsys.readouterr().err
    assert read(to_gguf("run"))[0]["qwen3.context_length"] == 5


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        *(
            ({"tokenizer": name}, [], f"the {name} tokenizer")
            for name in ("char", "word", "unigram270", "wordpiece270")
        ),
        ({"token_shift": 1}, [], "token_shift=1"),
        ({"rope_scaling": LLAMA3}, [], "qwen3 with rope_scaling"),
        ({}, ["--bits=4"], "llama-quantize"),
        ({}, ["--adapter=True"], "Leave out --adapter"),
        ({}, ["--bits=8", "--to=folder"], "only a GGUF file"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused_by_name(changes, flags, message):
    ours = from_scratch(Path("ours"), **changes)
    before = set(Path().iterdir())
    with pytest.raises(UserError, match=message):
        to_gguf(ours, *flags)
    assert set(Path().iterdir()) == before


def test_only_an_earlier_export_is_replaced_and_only_by_a_whole_one():
    ours = from_scratch(Path("ours"))
    before = to_gguf(ours).read_bytes()
    with pytest.raises(UserError, match="--overwrite"):
        to_gguf(ours)
    saved = find_model("ours")
    model = load_model(saved)
    model.head.data[0, 0] = 1e5
    with pytest.raises(UserError, match="too large for float16"):
        to_gguf(save(Path("large"), model, saved.tokenizer()), "--dtype=float16", "--overwrite")
    assert Path("model.gguf").read_bytes() == before and not list(Path().glob(".*"))
    assert to_gguf(ours, "--bits=8", "--overwrite").stat().st_size < len(before)

    Path("theirs.gguf").write_bytes(b"GGUF of someone else's")
    Path("folder.gguf").mkdir()
    for target in ("theirs.gguf", "folder.gguf"):
        with pytest.raises(UserError, match="not an earlier export"):
            export(ours, target, "--overwrite")


@in_llama_cpp
@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_runs_each_architecture_as_we_do(variant):
    has_window = VARIANTS[variant][1].get("sliding_window")
    window = {"sliding_window": 200} if has_window and variant != "gemma3" else {}  # it ignores any other's
    source = write_model(Path("source"), variant, **window)
    assert_same_greedy_text(source, to_gguf(source), TEXT + "The")


@in_llama_cpp
@pytest.mark.parametrize("name", [*SPLITS, "byte", "sentencepiece"])
def test_llama_cpp_gives_our_ids(name):
    makers = {"byte": make_tokenizer, "sentencepiece": lambda name: sentencepiece_style(Path(name))}
    tokenizer = makers.get(name, split_as)(name)
    text = MIXED + "".join(random_texts(100)).replace("\0", "")
    assert_same_ids(tokenizer, to_gguf(with_tokenizer(tokenizer)), text)
    if name != "sentencepiece":
        larger = extend(tokenizer, [THAI, text], 200)
        assert_same_ids(larger, to_gguf(with_tokenizer(larger), "--overwrite"), text)


@in_llama_cpp
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_llama_cpp_runs_published_models_as_we_do(name, capsys):
    file = to_gguf(name, "--dtype=float32")
    assert "warning" not in capsys.readouterr().err
    assert_same_ids(find_model(name).tokenizer(), file)
    assert_same_greedy_text(name, file, "The king of France is")
    file.unlink()


@in_llama_cpp
def test_llama_cpp_chats_with_a_published_model_as_we_do(chat_model, capsys):
    file = to_gguf(chat_model, "--dtype=float32")
    assert "warning" not in capsys.readouterr().err
    assert_same_ids(find_model(chat_model).tokenizer(), file)
    assert_same_greedy_text(chat_model, file, "What is the capital of France?", chat=True)
    file.unlink()


@in_llama_cpp
def test_llama_cpp_chats_with_a_thai_model_of_our_own(tiny, capsys):
    train(tiny(source=write_chats(), tokenizer="bpe330", block_size=64, max_iters=100, eval_interval=100))
    capsys.readouterr()
    file = to_gguf("run")
    ours = load("run")
    assert "warning" not in capsys.readouterr().err
    assert_same_ids(ours.tokenizer, file, THAI + MIXED)
    assert_same_greedy_text("run", file, "<bos><user>แม่น้ำ")
    assert_same_greedy_text("run", file, "โรงสีข้าว", chat=True)


@in_llama_cpp
@pytest.mark.parametrize("changes", [LORA, GROW, GROW | {"lora_rank": 2}], ids=["lora", "extended", "both"])
def test_llama_cpp_runs_merged_adapters_and_new_tokens(tiny, changes):
    write_model(Path("base"), "qwen3")
    Path("thai.txt").write_text(THAI, encoding="utf-8")
    train(tiny(**changes))
    file = to_gguf("run")
    assert_same_ids(find_model("run").tokenizer(), file, THAI)
    assert_same_greedy_text("run", file, THAI[:40])


@in_llama_cpp
def test_llama_quantize_takes_an_export_and_its_copy_is_the_users():
    ours = from_scratch(Path("ours"), n_hidden=64)
    subprocess.run(["llama-quantize", to_gguf(ours), "small.gguf", "Q4_0"], check=True, capture_output=True)
    with pytest.raises(UserError, match="not an earlier export"):
        export(ours, "small.gguf", "--overwrite")
    for file in ("small.gguf", to_gguf(ours, "--bits=8", "--overwrite"), export(ours, "b.gguf", "--dtype=bfloat16")):
        llama("completion", file, *EXACT, "-no-cnv", "-n", "5", "-p", "the")
