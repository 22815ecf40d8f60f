"""Gemma 3, Qwen3.5 and SmolLM3, against transformers. Import, export and GGUF are tested with the other variants."""

import gc
import json
import shutil
from pathlib import Path

import peft
import psutil
import pytest
import tokenizers
import torch
import transformers
from corpora import chats, prose, save
from helpers import assert_same_run, events, finish, flags, losses, render_chat, start, train_from_args
from hf_models import FAMILIES, TEXT, assert_same_logits, edit_config, scramble, theirs, write_model, write_tokenizer
from safetensors.torch import load_file, save_file
from test_chat import trained
from test_gguf import MIXED, assert_same_greedy_text, assert_same_ids, in_llama_cpp, to_gguf
from test_hf_export import export, from_scratch, tensors_in
from test_lora import LORA
from test_resume import stop_at

from harness.checkpoints.models import find_model
from harness.errors import RunError, UserError
from harness.families.qwen3_5 import delta_rule
from harness.hf.layout import layout
from model import Cache, Documents
from sample import load, load_model
from tools import merge
from train import train

pytestmark = pytest.mark.usefixtures("workspace")
every_family = pytest.mark.parametrize("family", FAMILIES)
FULL = LORA | {"lora_rank": None, "learning_rate": 1e-3}
IDS = torch.randint(3, 300, (2, 200), generator=torch.Generator().manual_seed(0))


def ours(family, **changes):
    return load_model(find_model(str(write_model(Path("base"), family, **changes))))


@every_family
def test_gradients_are_those_of_transformers(family):
    model = ours(family)
    (model(IDS[:, :-1], IDS[:, 1:])["loss"] / IDS[:, 1:].numel()).backward()
    oracle = theirs("base")
    oracle(IDS, labels=IDS).loss.backward()
    for name, parts in layout(FAMILIES[family][0], model.config).items():
        expected = torch.cat([oracle.get_parameter(part).grad for part in parts])
        assert expected.any()
        torch.testing.assert_close(model.get_parameter(name).grad, expected, atol=1e-3 * expected.abs().max(), rtol=0)


@every_family
@pytest.mark.parametrize("pieces", [[1] * 70 + [130], [7, 1, 1, 100, 2, 89]], ids=["singly", "unevenly"])
@torch.no_grad()
def test_cached_decoding_equals_the_parallel_pass(family, pieces):
    model = ours(family)
    cache = Cache(200)
    decoded = [model(piece, cache=cache) for piece in IDS.split(pieces, dim=1)]
    torch.testing.assert_close(torch.cat(decoded, dim=1), model(IDS), atol=1e-3, rtol=0)


@every_family
def test_packed_chats_have_the_logits_and_gradients_that_they_have_alone(family):
    model = ours(family)
    lengths = [[1, 2, 61, 64, 3, 69], [130, 70]]  # they start on a chunk's edge, and next to one
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
    bounds = torch.tensor([0, *lengths[0], *lengths[1]]).cumsum(0).int()
    packed = model(IDS, documents=Documents(positions, bounds, 130))
    rows = [[model(chat[None])[0] for chat in ids.split(row)] for ids, row in zip(IDS, lengths, strict=True)]
    alone = torch.stack([torch.cat(row) for row in rows])
    torch.testing.assert_close(packed, alone, atol=1e-3, rtol=0)
    gradients = [torch.autograd.grad(logits.square().mean(), model.parameters()) for logits in (packed, alone)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_the_delta_rule_in_chunks_is_its_loop():
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 3, 150, 8), torch.randn(2, 3, 150, 8), torch.randn(2, 3, 150, 5)
    k = k / k.norm(dim=-1, keepdim=True)
    write, log_decay = torch.rand(2, 3, 150), -torch.rand(2, 3, 150) * torch.tensor([[0.01], [1], [50]])
    state = torch.randn(2, 3, 8, 5)
    outputs, last = delta_rule(q, k, v, write, log_decay, state)
    for t in range(150):
        state = log_decay[..., t, None, None].exp() * state
        correction = write[..., t, None, None] * (v[:, :, t, None] - k[:, :, t, None] @ state)
        state = state + k[:, :, t, :, None] * correction
        torch.testing.assert_close(outputs[:, :, t, None], q[:, :, t, None] @ state, atol=1e-4, rtol=0)
    torch.testing.assert_close(last, state, atol=1e-4, rtol=0)


@every_family
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_as_one_graph_equals_eager_on_packed_chats(family, backend):
    torch.compiler.reset()
    model = ours(family, num_hidden_layers=2, full_attention_interval=2, sliding_window_pattern=2)
    documents = Documents((torch.arange(80) % 50)[None], torch.tensor([0, 50, 80]).int(), 50)
    results = []
    for run in (model, torch.compile(model, fullgraph=True, backend=backend)):
        loss = run(IDS[:1, :80], documents=documents).square().mean()
        results.append([loss, *torch.autograd.grad(loss, model.parameters())])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_gemmas_large_activations_do_not_overflow_fp16():
    model = ours("gemma3")
    for name, p in model.named_parameters():
        if "post_norm" in name:
            p.fill_(50_000)
    with torch.autocast("cpu", torch.float16):
        halved = model(IDS[:1, :30])
    torch.testing.assert_close(halved, model(IDS[:1, :30]), atol=0.1, rtol=0)


@every_family
@pytest.mark.parametrize(
    "changes", [FULL | {"optimizer": "muon"}, LORA, LORA | {"quantize": "nf4"}], ids=["all", "lora", "nf4"]
)
def test_it_learns_chats_resumes_exactly_and_exports(tiny, monkeypatch, family, changes):
    write_model(Path("base"), family)
    settings = changes | {"source": save(Path("chats.jsonl"), chats(40)), "block_size": 96, "max_iters": 4}
    result = train(tiny(**settings, out_dir="whole"))
    assert result["val_loss"] < events("whole", "eval")[0]["val_loss"]
    stop_at(2, tiny(**settings), monkeypatch)
    train(tiny(**settings))
    assert_same_run("run", "whole")
    assert_same_logits("run", export("run", "merged"), length=100)
    if changes is LORA:
        adapted = peft.PeftModel.from_pretrained(theirs("base"), export("run", "adapter", "--adapter=True"))
        torch.testing.assert_close(load_model(find_model("run"))(IDS), adapted(IDS).logits, atol=1e-3, rtol=0)


@pytest.mark.slow
@every_family
def test_sharded_processes_learn_what_one_does(tiny, family):
    write_model(Path("base"), family)
    settings = FULL | {"source": save(Path("chats.jsonl"), chats(40)), "block_size": 96, "max_iters": 4}
    settings |= {"prompts": "the", "max_new_tokens": 3}
    train(tiny(**settings, out_dir="alone"))
    finish(start(*flags(**settings), "--fsdp", ranks=2))
    assert losses("run") == pytest.approx(losses("alone"), rel=1e-4)


@pytest.mark.parametrize(
    ("model_type", "family", "vision", "left_out"),
    [
        ("gemma3", "gemma3", {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}, "vision_tower.*"),
        ("qwen3_5", "qwen3_5", {"depth": 1, "num_heads": 2, "out_hidden_size": 32}, "visual.*"),
    ],
)
@torch.no_grad()
def test_the_text_part_of_a_model_that_sees_images_is_used_and_the_rest_named(
    capsys, model_type, family, vision, left_out
):
    text = json.loads(json.dumps(FAMILIES[family][1]))
    vision = vision | {"hidden_size": 16, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    whole = scramble(transformers.AutoModelForImageTextToText.from_config(config))
    whole.save_pretrained("whole")
    write_tokenizer(Path("whole"))
    save_file(load_file("whole/model.safetensors") | {"mtp.fc.weight": torch.ones(2, 2)}, "whole/model.safetensors")

    torch.testing.assert_close(load_model(find_model("whole"))(IDS), whole(IDS).logits, atol=1e-3, rtol=0)
    said = capsys.readouterr().err
    assert left_out in said and "mtp.* (1)" in said
    torch.testing.assert_close(theirs(export("whole", "text"))(IDS).logits, whole(IDS).logits, atol=1e-3, rtol=0)

    train(init_from="whole", source="corpus.txt", lora_rank=2, max_iters=2, block_size=32, out_dir="run")
    adapted = peft.PeftModel.from_pretrained(theirs("whole"), export("run/final", "adapter", "--adapter=True"))
    logits = load_model(find_model("run/final"))(IDS)
    assert (logits - whole(IDS).logits).abs().max() > 0.01
    torch.testing.assert_close(adapted(IDS).logits, logits, atol=1e-3, rtol=0)


def test_the_few_fp32_vectors_of_a_qwen3_5_in_bf16_stay_as_they_are():
    source = write_model(Path("source"), "qwen3_5")
    tensors = {name: t if name.endswith("A_log") else t.bfloat16() for name, t in tensors_in(source).items()}
    save_file(tensors, "source/model.safetensors")
    torch.testing.assert_close(tensors_in(export(source, Path("out"))), tensors, atol=0, rtol=0)
    merge.main(["source", "out", "--to=merged"])
    torch.testing.assert_close(tensors_in(Path("merged")), tensors, atol=0, rtol=0)


def test_the_index_of_shards_in_mixed_precision_gives_their_true_size(monkeypatch):
    source = write_model(Path("source"), "qwen3_5")
    tensors = {name: t if name.endswith("A_log") else t.bfloat16() for name, t in tensors_in(source).items()}
    save_file(tensors, "source/model.safetensors")
    monkeypatch.setattr("harness.hf.export.SHARD_BYTES", 20_000)
    index = json.loads((export(source, Path("out")) / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())


def test_gemmas_config_is_read_as_transformers_4_wrote_it():
    write_model(Path("new"), "gemma3")
    old = Path(shutil.copytree("new", "old"))
    edit_config(old, ["rope_parameters", "layer_types"], **FAMILIES["gemma3"][1])
    assert find_model("old").settings == find_model("new").settings


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention", "sliding_attention", "sliding_attention"]}),
        ("gemma3", {"num_hidden_layers": 2}),
        ("qwen3_5", {"linear_value_head_dim": 6, "linear_conv_kernel_dim": 2, "partial_rotary_factor": 0.5}),
        ("qwen3_5", {"layer_types": ["full_attention", "linear_attention", "linear_attention", "full_attention"]}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": True, "sliding_window": 5}),
    ],
)
def test_an_unusual_model_goes_to_a_folder_and_is_refused_by_gguf(family, changes):
    source = write_model(Path("source"), family, **changes)
    out = export(source, Path("out"))
    torch.testing.assert_close(tensors_in(out), tensors_in(source), atol=0, rtol=0)
    assert_same_logits(source, source)
    assert_same_logits(source, out)
    with pytest.raises(UserError, match="llama.cpp has no"):
        to_gguf(source)


@pytest.mark.slow
@torch.no_grad()
def test_the_published_smollm3_has_the_tokens_and_logits_of_transformers():
    name = "HuggingFaceTB/SmolLM3-3B"
    if psutil.virtual_memory().available < 15e9:
        pytest.skip("it takes 13 GB in fp32")
    try:
        saved = find_model(name)
        saved.weights()
    except (UserError, RunError) as error:  # not every mirror of the hub serves it
        pytest.skip(str(error))
    tokenizer = saved.tokenizer()
    chat = [{"role": "user", "content": "Où est le moulin ?"}, {"role": "assistant", "content": "Près de la rivière."}]
    ids, _ = render_chat(tokenizer, chat)
    oracle = transformers.AutoTokenizer.from_pretrained(name)
    assert ids == oracle.apply_chat_template(chat, enable_thinking=False)["input_ids"]
    assert trained(tokenizer, chat) == "Près de la rivière.<|im_end|>"

    logits = load_model(saved)(torch.tensor([ids]))
    gc.collect()  # there is room for one model at a time
    torch.testing.assert_close(logits, theirs(name)(torch.tensor([ids])).logits, atol=1e-3, rtol=1e-5)


# ---- Patterns of one's own ----


@pytest.mark.parametrize(
    ("arch", "changes", "model_type"),
    [
        ("gpt", {"window": 5, "layer_pattern": [{}, {}, {}, {"window": 0}]}, "qwen3"),
        ("gpt", {"layer_pattern": [{"window": 5}, {}]}, "qwen3"),
        ("llama", {"layer_pattern": [{"window": 5}, {"positions": "none"}]}, "smollm3"),
        (
            "gpt",
            {"norm": "rms_centred", "layer_pattern": [{"mixer": "delta"}, {"mixer": "gated_attention"}]},
            "qwen3_5_text",
        ),
    ],
)
def test_a_pattern_from_scratch_exports_as_the_family_that_has_it(arch, changes, model_type):
    out = export(from_scratch(Path("ours"), arch, n_layer=5, **changes), Path("out"))
    assert json.loads((out / "config.json").read_text())["model_type"] == model_type
    assert_same_logits("ours", out)


@pytest.mark.parametrize("pattern", [[{"window": 5}, {"window": 9}], [{}, {"rope_theta": 50.0}], [{}, {"mlp": "gelu"}]])
def test_a_pattern_that_no_family_has_is_not_exported(pattern):
    with pytest.raises(UserError, match="layer_pattern="):
        export(from_scratch(Path("ours"), layer_pattern=pattern), "out")


def test_a_pattern_is_a_flag_and_changing_it_is_refused_in_a_stopped_run(tiny):
    pattern = "[{'window': 4}, {'mixer': 'delta'}]"
    result = train_from_args(*flags(layer_pattern=pattern, max_iters=10))
    assert result["val_loss"] < result["val_loss_before"] - 0.3
    assert [type(block.mixer).__name__ for block in load("run").model.blocks] == ["Attention", "GatedDelta"]
    with pytest.raises(UserError, match="layer_pattern"):
        train(tiny(layer_pattern=[{"window": 8}, {"mixer": "delta"}]))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_pattern": [{"n_embd": 8}]}, "cannot change n_embd"),
        ({"layer_pattern": [{}, {"mixer": "atention"}]}, "attention"),
        ({"layer_pattern": [{"window": -1}]}, "window=-1"),
        ({"layer_pattern": [{"window": None}]}, "window=None"),
        ({"layer_pattern": [{"positions": "learned"}]}, "learned"),
        ({"layer_pattern": [{}, {}, {"window": 4}]}, "n_layer=2"),
        ({"layer_pattern": [4, 0]}, "layer_pattern"),
        ({"mixer": "delta", "mixer_options": {"heads": 3}}, "heads"),
        ({"mixer": "delta", "mixer_options": {"linear_key_head_dim": 8.0}}, "whole number"),
        ({"mixer": "gemma", "mixer_options": {"query_pre_attn_scalar": 0}}, "positive"),
        ({"layer_pattern": [{}, {"rope_scaling": {"x": 1}}]}, "rope_scaling"),
    ],
)
def test_a_wrong_pattern_is_refused_by_name(tiny, changes, cause):
    with pytest.raises(UserError, match=cause):
        train(tiny(**changes))


# ---- Gemma's tokenizer ----

GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\\n' + m.content | trim }}"
    "{{ '<end_of_turn>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)


def write_gemma():
    """A model with a tokenizer of Gemma's kind, whose runs of spaces and line ends are added tokens."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
    learned = tokenizers.SentencePieceBPETokenizer()
    learned.train_from_iterator([prose(3000).replace("\n", " ")], 90, special_tokens=[], show_progress=False)
    model = json.loads(learned.to_str())["model"]
    tokens = [*special, "\n", "▁▁", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    merges = [("▁", "▁"), *map(tuple, model["merges"])]
    vocab = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = transformers.GemmaTokenizer(vocab, merges, add_bos_token=True, chat_template=GEMMA_TEMPLATE)
    tokenizer.add_tokens(special[5:], special_tokens=True)
    tokenizer.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in ("\n", "▁▁")])
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)  # the 1B has no row for it
    write_model(Path("base"), "gemma3", vocab_size=len(vocab), bos_token_id=2, eos_token_id=1)
    tokenizer.save_pretrained("base")
    return tokenizer


def tune_gemma(tiny):
    rows = [
        {"messages": [{"role": "user", "content": f"the {i}"}, {"role": "assistant", "content": "a    cat"}]}
        for i in range(60)
    ]
    train(
        tiny(
            **FULL
            | {"source": save(Path("chats.jsonl"), rows), "block_size": 64, "max_iters": 60, "learning_rate": 0.01}
        )
    )


def test_gemma_chats_in_its_own_template_and_stops_at_the_end_of_its_turn(tiny):
    original = write_gemma()
    tune_gemma(tiny)
    assert load("run").chat("the 7", temperature=0) == "a    cat"
    exported = transformers.AutoTokenizer.from_pretrained(export("run", "out"))
    assert exported.encode(TEXT) == original.encode(TEXT) == load("run").tokenizer.encode_prompt(TEXT)
    question = [{"role": "user", "content": "the 7"}]
    inputs = exported.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    written = theirs("out").generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].size(1) :]
    assert exported.decode(written) == "a    cat<end_of_turn>"


def test_new_tokens_for_gemma_are_refused_by_name(tiny):
    write_gemma()
    with pytest.raises(UserError, match="not a byte-level BPE"):
        train(tiny(**LORA, extend_vocab=10))


@in_llama_cpp
def test_llama_cpp_chats_with_gemma_as_we_do(tiny):
    write_gemma()
    tune_gemma(tiny)
    file = to_gguf("run")
    assert_same_ids(find_model("run").tokenizer(), file, MIXED)
    assert_same_greedy_text("run", file, "the 7", chat=True)
