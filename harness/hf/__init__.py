"""Fetches, imports and exports Hugging Face models.

architectures.py and layers.py describe their config.json, and layout.py their tensors, for both directions.
importing.py reads a model. export.py, peft_adapter.py and gguf_file.py each write one format, and exportable.py says
which of them a model can take.
"""
