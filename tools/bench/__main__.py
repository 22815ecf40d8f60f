import harness  # noqa: F401 (it sets the threads' defaults, so it comes before torch)

# isort: split
from harness.errors import run_command
from tools.bench.command import main

run_command(main)
