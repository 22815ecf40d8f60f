"""Fetches, imports and exports Hugging Face models. transformers is never imported: it is only the tests' oracle.

For both directions:
    architectures.py    each family's config.json, in the terms of ModelConfig
    layers.py, rope.py  what config.json says of each layer, and of rotary positions
    layout.py           which of their tensors make up each of ours

Import:
    importing.py        a folder or a hub id as one of our models; start here
    config_file.py      reads config.json, and refuses what model.py cannot run
    hub.py              downloads

Export:
    target.py           checks the destination, and picks the format; start here
    conversion.py       chooses the architecture, and cuts our tensors into theirs
    exportable.py       which formats a model can take
    reference.py        checks that model.py still computes what transformers does
    export.py           writes a Hugging Face folder
    peft_adapter.py     writes a LoRA adapter alone
    gguf_file.py        writes a GGUF file, with gguf_families.py and gguf_vocabulary.py

Export refuses a new field of ModelConfig, unless it is 0, False or None, until architectures.py describes it. A new
tensor needs a place in layout.py.
"""
