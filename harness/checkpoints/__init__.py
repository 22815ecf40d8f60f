"""Saves and loads models and checkpoints. They hold only JSON and safetensors, so loading one cannot run code.

A model folder has config.json, the tokenizer, model-RANK-NUMBER.safetensors, and sha256.json with a hash of each file.
The hashes catch accidents, not tampering. A checkpoint adds optimizer-RANK-NUMBER.safetensors and state.json.

saving.py      what a run saves as it trains, and when a thread does it
writing.py     writes one folder atomically, from any number of processes
tensors.py     reads and writes tensors, sharded or not
folders.py     SavedModel, and the checkpoints in a run's folder
models.py      finds the model that a name stands for, and an adapter's base
loading.py     fills a model and an optimizer with saved tensors
migrate.py     converts earlier formats as they are read
probe.py       whether today's code still computes what a saved model's did
adapters.py    LoRA's model folders, and merging an adapter into its base
blending.py    weighted sums of saved models
new_tokens.py  the embedding's rows for the tokens that extend_vocab adds
untrained.py   the tokens of a chat template that a base model never learned
"""
