from harness.errors import run_command
from tools.sweep import main

run_command(main)
