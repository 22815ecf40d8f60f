"""Which run a command means. A trial never takes over the real run, and an edit never gets the old answer."""

import ast
import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.checkpoints.folders import saved_result, saved_state
from harness.errors import UserError, note
from harness.settings import ROOT, Config, cli, defaults

CODE = ("model.py", "optim.py", "data.py", "train.py")  # what decides what is learned
NAMING = [key for key, field in cli.FIELDS.items() if field.metadata["names_run"]]  # the settings that do
MAY_CHANGE = {"seed", "dropout", "softcap", *CODE, *cli.keys_of("Length", "Batch", "Optimizer")} - {"optimizer"}
START_AGAIN = "Choose another --out_dir, or pass --overwrite to start again there."
USUAL = "source init_from out_dir tokenizer max_iters batch_size block_size n_layer n_embd learning_rate device dry_run"


def code_fingerprints() -> dict[str, str]:
    """A hash of each file in CODE, comments and layout aside. None if installed, since an upgrade is not an edit."""
    if any(ROOT.parent.glob("nanomill-*.dist-info")):
        return {}
    trees = {name: ast.parse((ROOT / name).read_bytes()) for name in CODE}
    for node in [node for tree in trees.values() for node in ast.walk(tree)]:
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return {name: cli.digest(ast.unparse(tree), 16) for name, tree in trees.items()}


def origin(given: Config, cfg: Config, tokenizer: str, corpus: str) -> dict[str, Any]:
    """What a checkpoint records of how it came about: the settings as given and as filled in, and fingerprints."""
    settings = {"given": asdict(given), "settings": asdict(cfg)}
    return settings | {"code": code_fingerprints(), "tokenizer": tokenizer, "corpus": corpus}


def changes(old: Mapping[str, Any], new: Mapping[str, Any], *sections: str) -> dict[str, str]:
    """Each key whose value differs, as "key old → new". With `sections`, only the settings in those."""
    keys, new = cli.keys_of(*sections) if sections else list(new), json.loads(json.dumps(new))  # as it would be stored
    return {key: f"{key} {old[key]} → {new[key]}" for key in keys if key in old and old[key] != new[key]}


def edited_code(state: Mapping[str, Any]) -> dict[str, str]:
    return {name: f"the code of {name}" for name in changes(state.get("code", {}), code_fingerprints())}


def edits(state: Mapping[str, Any], cfg: Config) -> dict[str, str]:
    """What would make this command learn otherwise than the run of this state.json did."""
    new = {key: value for key, value in vars(as_begun(state, cfg)).items() if key in NAMING}
    new["init_from"] = state["given"]["init_from"] if cfg.init_from == "resume" else cfg.init_from
    unset = {key: getattr(Config(), key) for key in new}  # for the settings that are newer than the run
    spelled_out = new.keys() - changes(unset | state["settings"], new).keys()  # a default, now given
    found = {key: text for key, text in changes(unset | state["given"], new).items() if key not in spelled_out}
    if state["given"]["batch_size"] * (state["given"]["gradient_accumulation_steps"] or 1) != cfg.rows_per_step:
        found |= changes(state["given"], asdict(cfg), "Batch")
    return found | edited_code(state)


def as_begun(state: Mapping[str, Any], cfg: Config) -> Config:
    """The settings for going on. `init_from` then says only where the run came from."""
    if state["given"].get("as_released", True):  # 0.1.0 recorded its defaults as if they had been given
        unset: Any = {key: value for key, value in defaults.MOMENTA.items() if getattr(cfg, key) is None}
        cfg = replace(cfg, as_released=True, **unset)
    return replace(cfg, init_from=state["given"]["init_from"])


def still_chosen(state: Mapping[str, Any], cfg: Config) -> dict[str, Any]:
    """What `max_minutes` chose for this run, less what this command now says otherwise."""
    changed = changes(state.get("given", {}), asdict(cfg)).keys()
    outdated = changed | ({"max_iters"} if changed & {*cli.keys_of("Length")} else set())
    return {key: value for key, value in state.get("chosen", {}).items() if key not in outdated}


def has_ended(folder: Path, state: Mapping[str, Any], cfg: Config) -> bool:
    """Whether the run finished, and this command does not make it longer."""
    step, chosen = state["progress"]["step"], still_chosen(state, cfg)
    if cfg.max_minutes and "max_iters" not in chosen:  # a new budget
        return False
    cfg = replace(as_begun(state, cfg), block_size=state["settings"]["block_size"], **chosen)
    end = defaults.last_step(cfg, state["epoch_rows"], step, state["progress"]["tokens"])
    return saved_result(folder).get("steps") == step and end <= step


def pick_folder(name: str, cfg: Config) -> str:
    """out/NAME or, once an edit has followed a finished run there, out/NAME-2 and so on."""
    matches = (re.fullmatch(rf"{re.escape(name)}(?:-(\d+))?", path.name) for path in Path("out").glob("*"))
    folders = sorted((int(match[1] or 1), Path("out", match[0])) for match in matches if match)
    found = [(number, folder, state) for number, folder in reversed(folders) if (state := saved_state(folder))]
    if not found:
        return str(Path("out", name))
    number, folder, state = next((run for run in found if not edits(run[2], cfg)), found[0])
    changed, unfinished = edits(state, cfg), not saved_result(folder)
    longer = not has_ended(folder, state, cfg) and changed.keys() <= MAY_CHANGE
    if not changed or unfinished or longer or cfg.overwrite or cfg.eval_only or cfg.init_from == "resume":
        return str(folder)
    new = Path("out", f"{name}-{number + 1}")
    note(f"changed since {folder} finished: {', '.join(changed.values())}. So this run is {new}")
    return str(new)


def named_run(files: Sequence[str], flags: dict[str, Any]) -> Config:
    """The settings of config files and flags. An unset `out_dir` is named after what makes this run differ."""
    layers = [cli.read_config(file) for file in files]
    cfg, base = cli.build_config([*layers, flags]), cli.build_config(layers)
    if cfg.out_dir is None:
        keys = sorted(key for key in flags if key in NAMING and flags[key] not in (getattr(base, key), "resume"))
        name = "-".join([Path(files[-1]).stem if files else "default", *(f"{key}={slug(flags[key])}" for key in keys)])
        cfg.out_dir = pick_folder(name if len(name) <= 120 else f"{name[:110]}-{cli.digest(name)}", cfg)
    if cfg.init_from == "resume":  # the run's own settings go underneath
        inherited = cli.FIELDS.keys() - {"overwrite", "device", "backend"}
        saved = {key: value for key, value in saved_state(cfg.folder).get("given", {}).items() if key in inherited}
        cfg = cli.build_config([saved, *layers, flags, {"out_dir": cfg.out_dir}, {"init_from": "resume"}])
    return cfg


def slug(value: Any) -> str:
    """A value as part of a folder's name. Where that loses something, a hash keeps unlike values apart."""
    text = str(value)
    if re.fullmatch(r"[\w.+-]{1,32}", text):
        return text
    last = re.findall(r"[\w-]+", text.rstrip("/").rsplit("/", 1)[-1]) or [""]
    return f"{last[0][:24]}.{cli.digest(text)}"


def parse_run_args(argv: Sequence[str] | None = None, about: str | None = None) -> Config:
    argv = sys.argv[1:] if argv is None else argv
    cli.parse_args(argv, about, [*USUAL.split(), *(field.metadata["section"] for field in cli.FIELDS.values())])
    return named_run(*cli.split_args(argv))


def run_config(cfg: Config | str | Path | None, *files: str | Path, **settings: Any) -> Config:
    """The checked settings of `train`'s arguments, with an `out_dir` that holds no other run's result."""
    flags = cli.checked_flags(settings)
    if isinstance(cfg, Config):
        given = cli.build_config([cli.checked_flags(vars(cfg)), *(cli.read_config(str(file)) for file in files), flags])
        given.out_dir = given.out_dir or pick_folder("default", given)
    else:
        given = named_run([str(file) for file in (cfg, *files) if file], flags)
    if given.overwrite or not (state := saved_state(given.folder)) or (given.dry_run and given.init_from != "resume"):
        return given
    if not (given.eval_only or given.dry_run) and has_ended(given.folder, state, given) and edits(state, given):
        changed = ", ".join(edits(state, given).values())
        raise UserError(f"{given.folder} has finished, and since then this has changed: {changed}.\n{START_AGAIN}")
    return as_begun(state, given)
