"""The layout, and the commands as a new user meets them."""

import ast
import json
import os
import shutil
import site
import subprocess
import sys
import venv
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from itertools import chain
from pathlib import Path

import pytest
from helpers import LOOPBACK, ROOT, finish, flags, start

# From the top down. Each row may import only those below it.
LAYOUT = [["tools"], ["train"], ["sample"], ["prepare"], ["optim", "data"], ["harness"], ["model"]]
ORACLES = {"transformers", "peft", "lm_eval"}


def top_level(module):
    return module.partition(".")[0]


def source_files():
    """Each module of the layout, by its dotted name."""
    files = {}
    for name in chain(*LAYOUT):
        for path in [*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/**/*.py")]:
            parts = path.relative_to(ROOT).with_suffix("").parts
            files[".".join(parts).removesuffix(".__init__")] = path
    return files


def imported_by(module, files):
    """The modules that one imports, inside its functions too."""
    path = files[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    imported = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{origin}.{alias.name}"
                imported.add(submodule if submodule in files else origin)
    return imported


@pytest.fixture(scope="module")
def imports():
    files = source_files()
    return {module: imported_by(module, files) for module in files}


def test_the_root_holds_the_five_files_that_a_user_edits():
    assert {path.stem for path in ROOT.glob("*.py")} == {"data", "model", "optim", "sample", "train"}


def test_the_layout_names_every_package(imports):
    packages = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    assert packages <= {top_level(module) for module in imports}


@pytest.mark.parametrize("row", LAYOUT, ids="+".join)
def test_a_row_of_the_layout_imports_only_those_below_it(imports, row):
    not_below = set(chain(*LAYOUT[: LAYOUT.index(row) + 1]))
    modules = [module for module in imports if top_level(module) in row]
    assert modules
    for module in modules:
        others = {top_level(name) for name in imports[module]} - {top_level(module)}
        assert not others & not_below, module


def test_model_py_imports_only_torch_and_the_standard_library(imports):
    assert {top_level(name) for name in imports["model"]} - sys.stdlib_module_names == {"torch"}


def test_no_imports_form_a_cycle(imports):
    order = list(TopologicalSorter(imports).static_order())  # a CycleError names the modules
    assert order.index("model") < order.index("optim") < order.index("train")


def test_every_module_of_ours_that_is_imported_exists(imports):
    ours = set(chain(*LAYOUT))
    for module, names in imports.items():
        assert {name for name in names if top_level(name) in ours} <= imports.keys(), module


def test_only_the_benchmark_imports_the_tests_oracles(imports):
    for module, names in imports.items():
        if not module.startswith("tools.bench"):
            assert not {top_level(name) for name in names} & ORACLES, module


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
from nanomill.sample import load
from nanomill.harness.added import FOUND
from nanomill.harness.runs.command import parse_train_args

import data, tools.mine, train as theirs

arguments = parse_train_args(sys.argv[1:])
assert train(*arguments.words, **arguments.flags)["steps"] == 20
result = train("config/shakespeare_char.py", source="corpus.txt", max_iters=2, n_layer=1, eval_iters=1, device="cpu")
assert len(load(result["out_dir"]).generate("the mi", max_new_tokens=3, temperature=0)) == 3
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
