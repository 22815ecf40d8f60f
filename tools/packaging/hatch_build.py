"""Makes nanomill.py the wheel's __init__.py. Said in pyproject.toml, that would copy it in an editable install too."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            build_data["force_include"]["tools/packaging/nanomill.py"] = "__init__.py"  # `sources` adds nanomill/
