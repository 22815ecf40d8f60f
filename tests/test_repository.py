"""The layout, and the commands as a new user meets them."""

import ast
import json
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
from helpers import LOOPBACK, ROOT, finish, flags, start

ROOT_FILES = {"data", "model", "optim", "sample", "train"}
MAY_IMPORT = {  # besides itself
    "harness": [],
    "model": ["harness.kernels", "harness.errors"],
    "optim": ["harness"],
    "data": ["harness"],
    "prepare": ["harness", "data"],
    "sample": ["harness", "model"],
    "train": ["harness", "prepare", *ROOT_FILES],
    "tools": ["harness", "prepare", *ROOT_FILES],
}
ORACLES = {"transformers", "peft", "lm_eval"}
COMPAT = "harness.compat"


def within(module, package):
    return f"{module}.".startswith(f"{package}.")


def import_faults(root):
    """Each import, those inside functions too, that breaks the design's directions or closes a cycle."""
    paths = [path for name in MAY_IMPORT for path in [*root.glob(f"{name}.py"), *root.glob(f"{name}/**/*.py")]]
    files = {".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    graph, faults = {}, []
    for module, path in files.items():
        if within(module, COMPAT):
            continue
        nodes, imported, top = list(ast.walk(ast.parse(path.read_bytes()))), set(), module.partition(".")[0]
        for node in nodes:
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                package = module if path.stem == "__init__" else module.rpartition(".")[0]
                origin = resolve_name("." * node.level + (node.module or ""), package)
                imported |= {name if (name := f"{origin}.{alias.name}") in files else origin for alias in node.names}
        uses = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute | ast.Call)]
        uses = [use for use in uses if re.match(r"(harness\.)?compat\.", use)]
        if uses not in ([], ["compat.keep_old_names(globals())", "compat.keep_old_names"]):
            faults.append(f"{module} uses {uses[0]}")
        for name in sorted(imported - {COMPAT}):
            ours = name.partition(".")[0] in MAY_IMPORT
            if ours and (name not in files or within(name, COMPAT)):
                faults.append(f"{module} imports the old name {name}")
            elif ours and path.stem != "__main__" and not any(within(name, p) for p in [top, *MAY_IMPORT[top]]):
                faults.append(f"{module} imports {name}")
            elif name.partition(".")[0] in ORACLES and not within(module, "tools.bench"):
                faults.append(f"{module} imports the oracle {name}")
        graph[module] = imported & files.keys()
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        faults.append(f"a cycle: {', '.join(sorted(set(error.args[1])))}")
    return faults


def test_imports_point_one_way_and_the_root_has_five_files():
    assert {path.stem for path in ROOT.glob("*.py")} == ROOT_FILES
    assert import_faults(ROOT) == []


@pytest.mark.parametrize(
    ("file", "addition", "fault"),
    [
        ("model.py", "from harness import files", "model imports harness.files"),
        ("harness/errors.py", "def f():\n    from .files import sync", "a cycle: harness.errors, harness.files"),
        ("data.py", "from harness.cli import parse_args", "data imports the old name harness.cli"),
        ("data.py", "from harness.compat import moved", "data imports the old name harness.compat.moved"),
        ("optim.py", "from harness import compat; compat.PREFIX", "optim uses compat.PREFIX"),
        ("sample.py", "import transformers", "sample imports the oracle transformers"),
    ],
)
def test_a_wrong_import_would_be_noticed(tmp_path, file, addition, fault):
    (tmp_path / "harness/compat").mkdir(parents=True)
    (tmp_path / "harness/compat/__init__.py").touch()
    (tmp_path / "harness/compat/moved.py").touch()
    (tmp_path / "harness/errors.py").touch()
    (tmp_path / "harness/files.py").write_text("from harness.errors import UserError")
    (tmp_path / file).write_text(addition)
    assert import_faults(tmp_path) == [fault]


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
from nanomill.harness.cli import parse_args  # a released name

import data, tools.mine, train as theirs

assert train(parse_args(sys.argv[1:]))["steps"] == 20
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
