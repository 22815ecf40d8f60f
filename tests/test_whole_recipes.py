"""From a corpus to a trained model, through train(): streams that fail, chats on an imported model, bundled configs."""

import json
import signal
from pathlib import Path

import pytest
import torch
from corpora import chats, jsonl, save, texts
from helpers import ROOT, assert_same_run, events, finish, losses, saved_steps, start, tensors, train_from_args
from hf_models import TEXT, theirs, write_model
from reading import parquet
from server import Server
from transformers import AutoTokenizer

from harness.errors import RunError, Stopped
from prepare.bins.stream import Stream
from train import train

CHAT = ["--init_from=base", "--source=chats.jsonl", "--device=cpu", "--block_size=256", "--batch_size=2"]
CHAT += ["--gradient_accumulation_steps=2", "--max_iters=6", "--eval_iters=0", "--log_interval=1"]


@pytest.mark.parametrize("ending", [RunError, Stopped])
def test_a_stalled_stream_saves_and_goes_on_exactly_in_an_empty_data_dir(tiny, monkeypatch, ending):
    files = {f"{i}.jsonl": jsonl(texts(50, 400, seed=i)) for i in range(12)}
    request = Stream.request

    def signal_in_the_stall(stream, shards):
        unanswered = server.down and not server.log[-1].status
        ready = request(stream, shards)
        if not ready and unanswered:
            signal.raise_signal(signal.SIGTERM)
        return ready

    with Server(files) as server:
        settings = {"source": list(map(server.url, files)), "stream": True, "shard_tokens": 2**14, "tokenizer": "byte"}
        settings |= {"n_layer": 1, "n_head": 1, "n_embd": 8, "block_size": 64, "batch_size": 128, "max_iters": 30}
        settings |= {"eval_interval": 30, "eval_iters": 1}
        server.down_after = sum(map(len, list(files.values())[:8])) + 100
        with monkeypatch.context() as patch, pytest.raises(ending):
            if ending is Stopped:
                patch.setattr(Stream, "request", signal_in_the_stall)
            train(tiny(**settings, outage_timeout=0 if ending is RunError else 5))
        assert 10 < saved_steps("run")[-1] == len(losses("run")) < 30
        server.down = False
        train(tiny(**settings, data_dir="empty"))
        train(tiny(**settings, data_dir="empty", out_dir="unbroken"))
    assert_same_run("run", "unbroken")


def test_an_imported_model_learns_from_its_answers_alone(workspace):
    write_model(workspace / "base", "qwen3")
    save(workspace / "chats.jsonl", [{"question": f"The cat {i}?", "answer": "The dog sat."} for i in (1, 2)])
    result = train_from_args(*CHAT, "--out_dir=run", "--export_interval=100")

    def losses_on_answers(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model = theirs(folder)
        for i in (1, 2):
            prompt = tokenizer.encode(f"<|im_start|>user\nThe cat {i}?<|im_end|>\n<|im_start|>assistant\n")
            answer = tokenizer.encode("The dog sat.<|im_end|>")
            labels = torch.tensor([[-100] * len(prompt) + answer])
            yield pytest.approx(model(torch.tensor([prompt + answer]), labels=labels).loss.item(), abs=1e-4)

    before = events("run", "eval")[0]["val_loss"]
    assert before in losses_on_answers("base")
    assert result["val_loss"] in losses_on_answers("run/export/final") and result["val_loss"] < before


@pytest.mark.slow
def test_two_sharded_ranks_tune_an_imported_model_on_chats_as_one_process_does(workspace):
    write_model(workspace / "base", "qwen3", shard_size="40KB", tie_word_embeddings=True)
    save(workspace / "chats.jsonl", chats(60))
    train_from_args(*CHAT, "--out_dir=one", "--export_interval=3")
    finish(start(*CHAT, "--out_dir=two", "--export_interval=3", "--fsdp", ranks=2))
    assert len(losses("two")) == 6 and losses("two") == pytest.approx(losses("one"), abs=1e-3)
    torch.testing.assert_close(tensors("two/final"), tensors("one/final"), atol=1e-3, rtol=0)
    ours, reference = (theirs(f"{run}/export/final").state_dict() for run in ("two", "one"))
    torch.testing.assert_close(ours, reference, atol=1e-3, rtol=0)


def test_the_french_config_reads_transcripts_once_and_exports_what_it_scored(workspace):
    write_model(workspace / "base", "qwen3")
    Path("transcripts").mkdir()
    Path("transcripts/0.parquet").write_bytes(parquet([{"id": i, "text": f"{i}. {TEXT}"} for i in range(40)]))
    save(workspace / "proust.txt", f"Combray\n\n{TEXT}")
    flags = ["--init_from=base", "--source=transcripts", "--eval_texts=proust.txt", "--out_dir=run", "--device=cpu"]
    flags += ["--block_size=128", "--gradient_accumulation_steps=2", "--max_new_tokens=3"]
    result = train_from_args(str(ROOT / "config/french_qwen.py"), *flags)

    corpus = json.loads(next(Path("data").glob("*/meta.json")).read_text())
    assert result["tokens"] == pytest.approx(corpus["train_tokens"], abs=2 * 128)
    assert [row["step"] for row in events("run", "sample")] == [0] * 4 + [result["steps"]] * 4
    before, after = (row["perplexity"] for row in events("run", "text"))
    ids = AutoTokenizer.from_pretrained("run/export/final")(TEXT, return_tensors="pt").input_ids
    assert before > after == pytest.approx(theirs("run/export/final")(ids, labels=ids).loss.exp().item(), rel=1e-3)
