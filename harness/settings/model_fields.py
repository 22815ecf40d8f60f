"""ModelConfig's fields, read from the text of model.py: importing it would make every command wait for torch."""

import ast
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


def model_fields() -> Iterator[tuple[str, Any, str]]:
    """Each one's name, type and help, which is its comment and its default."""
    text = (ROOT / "model.py").read_text("utf-8-sig")
    [config] = [node for node in ast.parse(text).body if isinstance(node, ast.ClassDef) and node.name == "ModelConfig"]
    for node in config.body:
        if isinstance(node, ast.AnnAssign):
            comment = text.split("\n")[node.lineno - 1].partition("# ")[2]
            default = f"unset, the preset's or {ast.unparse(node.value)}" if node.value else ""
            try:
                kind = eval(ast.unparse(node.annotation), dict(vars(typing)))
            except NameError:  # a type of the user's own: any literal will do
                kind = Any
            yield ast.unparse(node.target), kind, "; ".join(filter(None, [comment, default]))
