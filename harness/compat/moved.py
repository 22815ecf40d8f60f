"""Where the released names are now."""

# Each released module, and the modules to look in for its names, in order. Wrappers in this package come first.
MODULES = {
    # Models, runs and settings.
    "harness.checkpoints": "harness.checkpoints.saving",
    "harness.cli": "harness.settings.cli",
    "harness.defaults": "harness.settings.defaults",
    "harness.metrics": "harness.report.metrics",
    "harness.models": "harness.checkpoints.models",
    "harness.plots": "harness.report.plots",
    "harness.report": "harness.report.logger",
    "harness.tensors": "harness.checkpoints.tensors",
    #
    # Tokenizers and Hugging Face.
    "harness.chat": "harness.tokenizer.chat",
    "harness.hf_export": "harness.hf.export",
    "harness.hf_format": "harness.hf.architectures",
    "harness.hf_import": "harness.hf.importing",
    "harness.hub": "harness.hf.hub",
    "harness.tokenizer": "harness.compat.tokenizer",
    "harness.vocabularies": "harness.compat.tokenizer harness.tokenizer.vocabularies",
    #
    # Preparing data.
    "prepare.decoding": "harness.encoding",
    "prepare.download": "harness.compat.preparing prepare.sources.download",
    "prepare.packing": "prepare.bins.pack",
    "prepare.plan": "prepare.bins.preview",
    "prepare.sources": "prepare.sources.find",
    "prepare.writing": "prepare.bins.write",
    **{f"prepare.{old}": f"prepare.bins.{old}" for old in ("foreign", "pieces", "split", "stream")},
    **{f"prepare.{old}": f"prepare.readers.{old}" for old in ("contents", "documents", "formats", "records", "text")},
    # (end of preparing)
    #
    # Tools.
    "tools.bench_contests": "tools.bench.cases",
    "tools.bench_report": "tools.bench.report",
    "tools.bench_steps": "tools.bench.workers",
    "tools.bench_turns": "tools.bench.workers",
    "tools.sweep_cell": "tools.sweep.cell",
    "tools.sweep_report": "tools.sweep.report",
    #
    # (end of tools)
}

# Released methods that are gone: by module, then by class and the module here that has functions of these names.
METHODS: dict[str, dict[tuple[str, str], str]] = {
    # Models, runs and settings.
    #
    # Tokenizers and Hugging Face.
    #
    # Preparing data.
    #
    # Tools.
}
