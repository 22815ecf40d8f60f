"""The layout, and the commands as a new user meets them."""

import ast
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from helpers import ROOT, finish, flags, start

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
            assert "transformers" not in imported or path.stem.startswith("bench"), path


def test_a_mistake_exits_2_without_a_traceback(workspace):
    assert finish(start("--n_layers=2"), status=2) == "error: unknown setting n_layers.\nDid you mean n_layer?\n"


def test_the_defaults_train_and_sample_with_no_download_in_any_locale(workspace):
    env = {"HF_HUB_OFFLINE": "1", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    finish(start("--max_iters=2", "--eval_iters=1", "--max_chars=300000", env=env))
    Path("prompt.txt").write_text("def ไทย", encoding="utf-8")
    assert "def ไทย" in finish(start("--start=FILE:prompt.txt", "--max_new_tokens=5", script="sample.py", env=env))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_outside_the_checkout_it_trains_and_samples(workspace, route):
    def run(*command, cwd=workspace):
        env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source = workspace / "source"
    unwanted = {"data", "out", "build", "dist", "nanomill.egg-info", *(path.name for path in ROOT.glob(".*"))}
    shutil.copytree(ROOT, source, ignore=lambda folder, names: unwanted if Path(folder) == ROOT else ["__pycache__"])
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir=dist", source)  # the sdist, then the wheel from that
        [target] = workspace.glob("dist/*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "all"],
        ):
            run("git", *words, cwd=source)
        target = f"git+{source.as_uri()}"
    venv.create("env", symlinks=True)
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", target)
    shutil.rmtree(source)
    [packages] = workspace.glob("env/lib/*/site-packages")
    assert {path.name.split("-")[0] for path in packages.iterdir()} == {"nanomill"}
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    run("env/bin/nanomill", "train", "config/shakespeare_char.py", *flags(out_dir="out/run"))
    assert run("env/bin/nanomill", "sample", "--start=the mi", "--max_new_tokens=9").startswith("the mi")
