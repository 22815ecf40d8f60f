"""Fine-tuned models stop, keep their own tokens and ways of sampling, and answer any call from Python."""

import io
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from corpora import save
from helpers import render_chat, tensors
from hf_models import TEMPLATE, add_tokens, theirs, write_model
from test_chat_templates import QWEN3, answer, published, user  # noqa: F401 (a fixture)
from test_sample import BYTES, run_sample
from transformers import AutoTokenizer

import sample
from harness.checkpoints.models import find_model
from harness.checkpoints.untrained import untrained_rows
from harness.errors import UserError
from harness.tokenizer.chat import chat_prompt
from sample import load
from tools import export
from train import train

END = 2  # <|im_end|>
SWITCHED = (
    QWEN3 + r"{%- if add_generation_prompt and enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"
)
pytestmark = pytest.mark.usefixtures("workspace")


def write_chat_model(variant="llama"):
    write_model(Path("base"), variant)
    header = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    Path("base/chat_template.jinja").write_text(TEMPLATE + header)


@pytest.mark.parametrize("variant", ["llama", "qwen2"])
def test_lora_teaches_a_stop_token_that_the_model_never_met(variant):
    write_chat_model(variant)
    assert untrained_rows(find_model("base")) == []
    base = theirs("base")
    for table in (base.get_input_embeddings(), base.get_output_embeddings()):
        table.weight.data[[1, *range(300, 318)]] = table.weight.data[END].clone()
    base.save_pretrained("base")
    rows = [{"question": f"cat {n}?", "answer": "the mat"} for n in range(60)]
    train(
        init_from="base",
        source=save(Path("chats.jsonl"), rows),
        lora_rank=8,
        weight_decay=0.1,
        learning_rate=3e-3,
        max_iters=80,
    )
    export.main(["--to=merged"])
    export.main(["--to=adapter", "--adapter=True"])

    ids, _ = render_chat(find_model("base").tokenizer(), [user("cat 7?"), answer("the mat")])
    ids = torch.tensor([ids[:-2]])  # up to the stop token
    adapted = peft.PeftModel.from_pretrained(theirs("base"), "adapter")
    for logits in (load().model(ids), theirs("merged")(ids).logits, adapted(ids).logits):
        assert logits[0, -1].softmax(0)[END] > 0.9
    moved = (
        tensors(sample.chosen_model(sample.ModelChoice()).folder)["model/embed"] != base.get_input_embeddings().weight
    )
    assert moved.any(dim=1).nonzero().flatten().tolist() == [1, END]


@pytest.mark.slow
def test_published_models_have_untrained_turn_tokens_only_if_they_never_chatted(chat_model):
    instruct = find_model(chat_model)
    base = find_model("HuggingFaceTB/SmolLM2-135M")
    base.tokenizer = instruct.tokenizer
    assert untrained_rows(instruct) == [] and END in untrained_rows(base)


def test_a_models_own_added_tokens_are_learned_and_control_tokens_stay_text():
    write_chat_model()
    add_tokens(Path("base"), ["<flour>", "[SACK]", "<think>", "<|fim_pad|>"])
    tokenizer = find_model("base").tokenizer()
    text = "a <flour> in the [SACK]"
    expected = AutoTokenizer.from_pretrained("base").encode(text)
    ids, mask = render_chat(tokenizer, [user("?"), answer(text)])
    assert tokenizer.encode(text) == expected == np.array(ids)[mask][:-1].tolist()
    assert {tokenizer.vocabulary["<flour>"], tokenizer.vocabulary["[SACK]"]} <= set(expected)
    assert not tokenizer.added.keys() & set(tokenizer.encode("<think><|fim_pad|><|im_end|>"))


def test_an_empty_thinking_block_is_seen_and_not_learned(published):  # noqa: F811
    ours, reference = published(SWITCHED)
    messages = [user("the mill?"), answer("the sea")]
    ids, mask = render_chat(ours, messages)
    assert reference.decode(ids) == reference.apply_chat_template(messages, tokenize=False)
    assert reference.decode(np.array(ids)[mask]) == "the sea<|im_end|>"
    assert ids[: mask.index(True)] == chat_prompt(ours, messages[:1], thinking=False)
    assert "think" not in reference.decode(chat_prompt(ours, messages[:1]))
    ids, mask = render_chat(ours, [messages[0], answer("the sea", thinking="Wet.")])
    assert reference.decode(np.array(ids)[mask]).startswith("<think>\nWet.")
    with pytest.raises(UserError, match="no switch for thinking"):
        chat_prompt(published(QWEN3)[0], messages[:1], thinking=False)


def test_sampling_starts_from_the_published_settings_after_tuning_too():
    write_chat_model()
    own = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.3}
    Path("base/generation_config.json").write_text(json.dumps(own))
    train(init_from="base", source="corpus.txt", block_size=16, max_iters=1, out_dir="run")
    cfg = load("run", top_p=0.5).settings(top_k=3)
    assert (cfg.temperature, cfg.top_k, cfg.top_p, cfg.repetition_penalty) == (0.6, 3, 0.5, 1.3)

    model = load("base")
    ids = model.tokenizer.encode("the cat")
    greedy = {"do_sample": False, "max_new_tokens": 12, "suppress_tokens": list(range(model.tokenizer.vocab_size, 320))}
    expected = theirs("base").generate(torch.tensor([ids]), **greedy)[0, len(ids) :]
    assert [token for [token] in model.sampler(temperature=0, max_new_tokens=12).generate(ids)] == expected.tolist()


def test_a_reply_that_is_cut_short_says_so_and_its_open_thinking_is_forgotten(tiny, monkeypatch, capsys):
    train(tiny(tokenizer="byte", max_iters=0, block_size=256))
    prompts = []

    def generate(self, prompt, count):
        prompts.append(BYTES.decode(prompt))
        return ([token] for token in BYTES.encode("<think>Well"))

    monkeypatch.setattr(sample.Sampler, "generate", generate)
    monkeypatch.setattr("sys.stdin", io.StringIO("Why?\nHow?\n"))
    run_sample(monkeypatch, capsys, "run", "--chat")
    assert "Why?" in prompts[1] and "think" not in prompts[1]
    load("run").chat("Why?")
    assert "cut short" in capsys.readouterr().err


@pytest.mark.parametrize("stop", [["\n\n"], ["wheel", "น้ำ"], ["absent"], ["t"], ["end.", "nd"]])
def test_a_stop_text_ends_a_sample_and_is_never_shown(stop):
    text = "the น้ำ turns\n\nthe wheel. The end."
    drawn = sample.Sample(BYTES, [], stop)
    pieces = [drawn.add(token) for token in BYTES.encode(text)] + [drawn.rest()]
    first = min((word for word in stop if word in text), key=lambda word: text.index(word) + len(word), default="\0")
    assert "".join(pieces) == text.partition(first)[0]


def test_calls_from_python_are_done_or_refused(tiny):
    with torch.no_grad():
        result = train(tiny(seed=np.int64(1), learning_rate=np.float32(0.01), tokenizer="byte"))
    assert result["val_loss"] < result["val_loss_before"]
    model = load("run", temperature=0, max_new_tokens=20)
    assert model.generate(["the", "a"]) == [model.generate("the"), model.generate("a")]
    assert model.generate("the", stop=" ", max_new_tokens=40) == model.generate("the").partition(" ")[0]
    assert len(set(model.generate("the", num_samples=3, temperature=1))) == 3
    assert load("run", softcap=1).score("the wheel")["loss"] > model.score("the wheel")["loss"]
    model.export("folder")
    torch.testing.assert_close(theirs("folder")(torch.tensor([[5, 6]])).logits, model.model(torch.tensor([[5, 6]])))
    for call, message in [
        (lambda: model.export("folder"), "earlier export"),
        (lambda: model.generate("the", n_layer=3), "n_layer has no effect"),
        (lambda: load("run", learning_rate=1), "learning_rate has no effect"),
        (lambda: train(tiny(lora_alpha=8, out_dir="new")), "without LoRA"),
        (lambda: train(tiny(init_from="run", lora_rank=2, lora_alpha=0)), "above 0"),
        (lambda: train(tiny(source="the wheel " * 30)), "Give a path, and not the text"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
