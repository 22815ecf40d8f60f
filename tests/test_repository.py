"""The layout, and the commands as a new user meets them."""

import ast
import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from helpers import LOOPBACK, ROOT, finish, flags, start

ROOT_FILES = {"data", "model", "optim", "sample", "train"}
MAY_IMPORT = {
    "harness": set(),
    "data": {"harness"},
    "model": {"harness"},
    "optim": {"harness"},
    "prepare": {"harness", "data"},
    "sample": {"harness", "model"},
    "train": {"harness", "prepare", *ROOT_FILES},
    "tools": {"harness", "prepare", *ROOT_FILES},
}


def test_imports_point_one_way_and_the_root_has_five_files():
    assert {path.stem for path in ROOT.glob("*.py")} == ROOT_FILES
    for name, allowed in MAY_IMPORT.items():
        for path in [ROOT / f"{name}.py"] if name in ROOT_FILES else (ROOT / name).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
            modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
            modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
            imported = {module.split(".")[0] for module in modules}
            assert imported & MAY_IMPORT.keys() <= allowed | {name}, path
            assert "transformers" not in imported or path.parent.name == "bench", path


def test_a_mistake_exits_2_without_a_traceback(workspace):
    assert finish(start("--n_layers=2"), status=2) == "error: unknown setting n_layers.\nDid you mean n_layer?\n"


def test_the_defaults_train_and_sample_with_no_download_in_any_locale(workspace):
    env = {"HF_HUB_OFFLINE": "1", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    finish(start("--max_iters=2", "--eval_iters=1", "--max_chars=300000", env=env))
    Path("prompt.txt").write_text("def ไทย", encoding="utf-8")
    assert "def ไทย" in finish(start("--start=FILE:prompt.txt", "--max_new_tokens=5", script="sample.py", env=env))


USERS_SCRIPT = """
import sys

import model
from nanomill.train import train
from nanomill.harness.added import FOUND
from nanomill.harness.cli import parse_args  # a released name

import data, tools.mine, train as theirs

assert train(parse_args(sys.argv[1:]))["steps"] == 20
assert model.OWNER == data.OWNER == theirs.OWNER == tools.mine.OWNER == "the user"
assert FOUND == ["nanomill.harness", "nanomill.harness.report.plots", "nanomill.data"]
assert not {"harness", "prepare", "optim", "sample"} & sys.modules.keys()
"""
ADDED_PACKAGE = """
import os.path, harness.report.plots, data as bins

FOUND = [harness.__name__, harness.report.plots.__name__, bins.__name__]
"""


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git", "editable"])
def test_installed_it_works_beside_the_users_own_modules(workspace, route):
    def run(*command, cwd=workspace):
        env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | LOOPBACK
        done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source = workspace / "nanomill"  # a clone in the current folder must not be taken for the package
    unwanted = {"data", "out", "build", "dist", *(path.name for path in ROOT.glob(".*"))} - {".gitignore"}
    shutil.copytree(ROOT, source, ignore=lambda folder, names: unwanted if Path(folder) == ROOT else ["__pycache__"])
    (source / "harness/added").mkdir()
    (source / "harness/added/__init__.py").write_text(ADDED_PACKAGE)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir=dist", source)  # the sdist, then the wheel from that
        [target] = workspace.glob("dist/*.whl")
    elif route == "git":
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"):
            run("git", *words.split(), cwd=source)
        target = f"git+{source.as_uri()}"
    else:
        target = f"--editable={source}"
    venv.create("env", symlinks=True)
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", target)
    [packages] = workspace.glob("env/lib/*/site-packages")
    assert all("nanomill" in path.name for path in packages.iterdir())
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    if route != "editable":
        shutil.rmtree(source)

    Path("tools").mkdir()
    for name in ("model.py", "data.py", "train.py", "tools/mine.py"):
        Path(name).write_text('OWNER = "the user"')
    Path("script.py").write_text(USERS_SCRIPT)
    run("env/bin/python", "script.py", "config/shakespeare_char.py", *flags(out_dir="out/run"))
    assert run("env/bin/nanomill", "sample", "--start=the mi", "--max_new_tokens=9").startswith("the mi")
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "nanomill.tools.launcher"]
    assert json.loads(run("env/bin/python", *torchrun, "train", *flags(max_iters=2)))["steps"] == 2
