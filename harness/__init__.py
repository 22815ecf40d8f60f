"""What the loop stands on: settings, tokenizers, checkpoints, devices and processes, formats and reporting."""
