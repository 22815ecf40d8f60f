"""Where the released names are now."""

# Each released module, and the modules to look in for its names, in order. Wrappers in this package come first.
MODULES = {
    # Models, runs and settings.
    "model": "harness.compat.model",
    "optim": "harness.compat.model",
    "sample": "harness.compat.sample",
    "train": "harness.compat.run harness.checkpoints.runs",
    "harness.checkpoints": "harness.compat.run harness.checkpoints.saving",
    "harness.cli": "harness.settings.cli harness.checkpoints.runs harness.errors harness.compat.run",
    "harness.defaults": "harness.settings.defaults",
    "harness.kernels": "harness.compat.model",
    "harness.metrics": "harness.report.metrics",
    "harness.models": "harness.checkpoints.models",
    "harness.parallel": "harness.distributed harness.devices harness.compat.model",
    "harness.plan": "harness.report.plan harness.memory harness.compat.model",
    "harness.plots": "harness.report.plots",
    "harness.processes": "harness.distributed harness.compat.run",
    "harness.report": "harness.report.logger",
    "harness.resuming": "harness.checkpoints.resume harness.compat.run",
    "harness.run": "harness.compat.run",
    "harness.runs": "harness.checkpoints.folders harness.checkpoints.resume harness.checkpoints.saving "
    "harness.compat.run",
    "harness.tensors": "harness.compat.model harness.checkpoints.tensors",
    #
    # Tokenizers and Hugging Face.
    "harness.chat": "harness.tokenizer.chat harness.compat.tokenizer",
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
    **{f"prepare.{old}": f"prepare.readers.{old}" for old in ("contents", "documents", "formats", "text")},
    "prepare.records": "prepare.readers.records prepare.readers.fields prepare.readers.messages",
    #
    # Tools.
    "tools.bench_contests": "tools.bench.cases tools.bench.races tools.bench",
    "tools.bench_report": "tools.bench.report",
    "tools.bench_steps": "tools.bench.workers",
    "tools.bench_turns": "tools.bench.workers",
    "tools.sweep_cell": "tools.sweep.cell",
    "tools.sweep_report": "tools.sweep.report",
}

# Released methods that are gone: by module, then by class and the module here that has functions of these names.
METHODS: dict[str, dict[tuple[str, str], str]] = {
    "model": {
        (owner, "harness.compat.model"): "starts" + " initial_weights" * (owner == "Transformer")
        for owner in ("Norm", "TokenShift", "HolographicAttention", "SolitonFilter", "CoarseGraining", "Transformer")
    },
    "optim": {("MuonAdamW", "harness.compat.model"): "tensors"},
}
