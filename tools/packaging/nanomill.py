"""This is the installed package: `from nanomill.train import train` and `from nanomill.sample import load`.

The repository's files import each other by bare names, as in `from model import Transformer`. Here they load as
submodules of `nanomill`, and those imports gain that prefix as they are compiled. So they never pick up a user's own
model.py or data.py.

A wheel holds this file as nanomill/__init__.py. An editable install puts its folder, and no other, on the path.
"""

import ast
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

HERE = Path(__file__).resolve()
IN_WHEEL = HERE.name == "__init__.py"
ROOT = HERE.parent if IN_WHEEL else HERE.parents[2]
OUR_MODULES = {path.stem for path in ROOT.glob("*.py")}
OUR_PACKAGES = {path.parent.name for path in ROOT.glob("*/__init__.py")}

__path__ = [str(ROOT)]  # where Python looks for this package's submodules


def top_level(module: str) -> str:
    """Returns the first part of a dotted name."""
    return module.partition(".")[0]


def is_ours(module: str) -> bool:
    """Returns whether a dotted name is that of a module in the repository."""
    top = top_level(module)
    return top in OUR_MODULES or top in OUR_PACKAGES


def prefix_import(node: ast.Import) -> None:
    """Rewrites an `import` statement so that it loads our modules from `nanomill`, and binds the same names."""
    aliases = []
    for alias in node.names:
        if not is_ours(alias.name):
            aliases.append(alias)
        elif alias.asname:
            aliases.append(ast.alias(f"nanomill.{alias.name}", alias.asname))
        else:
            # `import a.b` loads a.b and binds a, so it becomes `import nanomill.a.b as a, nanomill.a as a`.
            top = top_level(alias.name)
            aliases.append(ast.alias(f"nanomill.{alias.name}", top))
            aliases.append(ast.alias(f"nanomill.{top}", top))
    node.names = aliases
    ast.fix_missing_locations(node)  # `compile` needs a line number for each new alias


def prefix_import_from(node: ast.ImportFrom) -> None:
    """Rewrites `from a import b` as `from nanomill.a import b`, if `a` is one of our modules."""
    is_absolute = node.level == 0
    if is_absolute and node.module and is_ours(node.module):
        node.module = f"nanomill.{node.module}"


class Importer(SourceFileLoader):
    """Finds the submodules of `nanomill`, and loads them with their imports rewritten."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("nanomill."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def get_code(self, fullname: str) -> CodeType:
        """Compiles the module from its source every time, because __pycache__ holds the code with its bare names."""
        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                prefix_import(node)
            elif isinstance(node, ast.ImportFrom):
                prefix_import_from(node)
        return compile(tree, self.path, "exec", dont_inherit=True)


sys.meta_path.insert(0, Importer)
