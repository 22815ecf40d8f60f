"""Makes nanomill.py the wheel's __init__.py.

This is a build hook because the same rule in pyproject.toml would copy the file in an editable install too.
"""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            # `sources` in pyproject.toml puts nanomill/ in front of the new name.
            build_data["force_include"]["tools/packaging/nanomill.py"] = "__init__.py"
