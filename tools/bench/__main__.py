from harness.errors import run_command
from tools.bench import main

run_command(main)
