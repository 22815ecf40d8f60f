import re
from pathlib import Path

import pytest
from helpers import config_of

from harness.errors import UserError
from harness.fitting import largest_microbatch
from harness.runs.command import parse_train_args, read_command
from harness.settings import cli
from harness.settings.keys import flatten
from harness.sizes import model_size
from prepare.__main__ import PrepareSettings
from sample import SampleSettings

pytestmark = pytest.mark.usefixtures("workspace")


TABLE = cli.command_table(SampleSettings) | cli.command_table(PrepareSettings)


def given(*args):
    return cli.read_given(cli.split_args(args, TABLE), TABLE)


def config_file(text, name="mine.py"):
    Path(name).write_text(text, encoding="utf-8")
    return name


@pytest.mark.parametrize(
    ("args", "key", "value"),
    [
        (["--learning_rate=1"], "learning_rate", 1.0),
        (["--learning-rate", "3e-4"], "learning_rate", 3e-4),
        (["--start=123"], "start", "123"),
        (["--start=a=b"], "start", "a=b"),
        (["--start", "None"], "start", "None"),
        (["--compile=false"], "compile", False),
        (["--compile", "False"], "compile", False),
        (["--total_tokens=3e9"], "total_tokens", 3_000_000_000),
        (["--stream"], "stream", True),
        (["--stream", "config/gpt2.py"], "n_layer", 12),
        (["--show", "-1"], "show", -1),
        (["--val_source=a,b"], "val_source", ["a", "b"]),
        (["--val_source=['a,b', 'c']"], "val_source", ["a,b", "c"]),
        (["--prompts=Well, then"], "prompts", ["Well, then"]),
        (["--prompts=[sic] he said"], "prompts", ["[sic] he said"]),
        (["--eval_texts="], "eval_texts", []),
        (["--source=a.txt,b.txt"], "source", ["a.txt", "b.txt"]),
        (["--source=http://127.0.0.1/a,b.txt"], "source", "http://127.0.0.1/a,b.txt"),
        (["--source={'a': 3, 'b': 1}"], "source", {"a": 3.0, "b": 1.0}),
    ],
)
def test_flags_are_parsed_by_their_keys_type(args, key, value):
    parsed = given(*args)[key]
    assert parsed == value and repr(parsed) == repr(value)  # 1, 1.0 and True are equal, but are not written alike


@pytest.mark.parametrize(
    ("arg", "message"),
    [
        ("--learnin_rate=1", "Did you mean learning_rate"),
        ("--n_layer=two", "a whole number"),
        ("--n_layer=2.5", "a whole number"),
        ("--batch_size=0", "at least 1"),
        ("--learning_rate=nan", "a number"),
        ("--dropout=1", "below 1"),
        ("--compile=maybe", "true or false"),
        ("--optimizer=sgd", "one of muon, adamw"),
        ("--max_iters", "needs a value"),
        ("corpus.txt", "--source=corpus.txt"),
        ("--source a.py b.py", "Put a glob in quotes"),
        ("--seed=1e20", "below"),
        ("max_iters=3", "--max_iters=3"),
        ("config/finweb.py", "Did you mean config/fineweb.py"),
    ],
)
def test_a_mistaken_flag_is_refused_with_its_cure(arg, message):
    with pytest.raises(UserError, match=message):
        given(*arg.split())


def test_flags_beat_files_and_later_files_beat_earlier_ones():
    first = config_file("import math\nfrom os import sep\n_half = 4\nn_layer = n_head = n_embd = 2 * _half", "a.py")
    values = given("--n_embd=32", first, config_file("\ufeffn_head = 2\r\nn_embd = 16\r\n"))
    assert values == {"n_layer": 8, "n_head": 2, "n_embd": 32}


def test_none_unsets_a_key_and_for_top_k_means_all():
    assert given(config_file("max_iters = 9\ntop_k = 5"), "--max_iters=None", "--top_k=None") == {"top_k": 0}


def test_a_tools_own_flag_is_refused_elsewhere_but_may_share_a_config():
    with pytest.raises(UserError, match="num_samples is a setting of sample.py"):
        parse_train_args(["--num_samples=3"])
    shared = config_file("num_samples = 3\nseed = 1")
    assert cli.read_config(shared) == {"seed": 1}
    assert given(shared) == {"seed": 1, "num_samples": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n_layers = 2", "n_layers in mine.py.\nDid you mean n_layer"),
        ("\nx = (", "line 2"),
        ("\n\nseed = 1 / 0", "line 3"),
    ],
)
def test_a_mistake_in_a_file_is_located(text, message):
    with pytest.raises(UserError, match=message):
        given(config_file(text))


def test_a_flag_gets_what_it_says_whatever_the_file_derived():
    cfg = config_of("config/fineweb.py", max_iters=10, n_embd=64, n_head=2)
    assert (cfg.max_iters, cfg.model.n_kv_head, cfg.model.n_hidden) == (10, 2, 192)
    plain = config_of("config/phimind_tiny.py", arch="gpt").model
    assert (plain.window, plain.soliton_n_modes, plain.rg_period) == (0, 0, 0)


def test_a_trial_gets_a_folder_of_its_own():
    def folder(*args):
        return read_command(["config/gpt2.py", "config/fineweb.py"], parse_train_args(args).flags).run.folder

    assert folder() == Path("out/fineweb")
    assert folder("--batch_size=1", "--compile=False", "--n_layer=12", "--init_from=resume", "--overwrite") == folder()
    assert folder("--on_bad_record=skip") == folder()  # the cure for a stream that met a broken record
    trials = ["--max_iters=10", "--seed=1", "--n_layer=2", "--learning_rate=1", "--source=a/x.txt", "--source=b/x.txt"]
    assert len({folder(), *map(folder, trials)}) == 1 + len(trials)
    assert (
        folder("--seed=1", "--n_layer=2") == folder("--n_layer=2", "--seed=1") == Path("out/fineweb-n_layer=2-seed=1")
    )
    assert folder("--source=" + "../x" * 200).parent == Path("out")


def test_help_gives_every_key(capsys):
    with pytest.raises(SystemExit) as exit:
        parse_train_args(["--help"])
    assert exit.value.code == 0
    assert sorted(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE)) == sorted(flatten(config_of()))


def test_rows_in_a_step_do_not_depend_on_the_number_of_processes():
    assert largest_microbatch(config_of(batch_size=16), 4) == 4
    assert largest_microbatch(config_of(batch_size=16, gradient_accumulation_steps=8), 4) == 16
    with pytest.raises(UserError, match="Try --gradient_accumulation_steps=9"):
        largest_microbatch(config_of(gradient_accumulation_steps=8), 3)


@pytest.mark.parametrize("path", sorted(cli.BUNDLED.glob("*.py")), ids=lambda path: path.stem)
def test_bundled_configs_leave_the_machine_and_the_folders_alone(path):
    assert not cli.read_config(f"config/{path.name}").keys() & {"dataset", "out_dir", "device", "dtype"}


@pytest.mark.parametrize(
    ("name", "vocab_size", "millions"),
    [
        ("fineweb", 50304, 153),
        ("fineweb_control", 50304, 114),
        ("gpt2", 50304, 124),
        ("phimind_tiny", 65536, 23),
        ("phimind_small", 65536, 73),
        ("phimind_base", 65536, 275),
        ("jirack_1b", 50257, 1177),
        ("jirack_7b", 32000, 6607),
    ],
)
def test_bundled_models_have_their_stated_sizes(name, vocab_size, millions):
    assert round(model_size(config_of(name, vocab_size=vocab_size, dry_run=True)).params / 1e6) == millions
