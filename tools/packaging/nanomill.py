"""nanomill, installed: `from nanomill.train import train` and `from nanomill.sample import load`.

The repository's files import each other by bare names, as `from model import Transformer`. Here they load as submodules
of this one, and those imports gain its name as they are compiled. So they never meet a user's own model.py or data.py.

A wheel holds this file as nanomill/__init__.py. An editable install puts its folder, and no other, on the path.
"""

import ast
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

HERE = Path(__file__).resolve()
ROOT = HERE.parent if HERE.name == "__init__.py" else HERE.parents[2]
OURS = {path.stem for path in ROOT.glob("*.py")} | {path.parent.name for path in ROOT.glob("*/__init__.py")}
__path__ = [str(ROOT)]


def prefixed(alias: ast.alias) -> list[ast.alias]:
    """`import a.b` loads a.b and binds a, so it becomes `import nanomill.a.b as a, nanomill.a as a`."""
    top = alias.name.partition(".")[0]
    if top not in OURS:
        return [alias]
    names = [alias.name] if alias.asname else [alias.name, top]
    return [ast.copy_location(ast.alias(f"nanomill.{name}", alias.asname or top), alias) for name in names]


class Importer(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("nanomill.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def get_code(self, fullname: str) -> CodeType:
        """Always from the source: __pycache__ holds the code with its bare names."""
        tree = ast.parse(self.get_data(self.path), self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                node.names = [new for alias in node.names for new in prefixed(alias)]
            elif isinstance(node, ast.ImportFrom) and not node.level and str(node.module).partition(".")[0] in OURS:
                node.module = f"nanomill.{node.module}"
        return compile(tree, self.path, "exec", dont_inherit=True)


sys.meta_path.insert(0, Importer)
