"""Train, evaluate, visualise, verify and publish byte-level BPE tokenizers for code.

This module is the public API. Each name is imported on first use, so that the CLI starts quickly.
"""

from codetok.common.version import VERSION
lazy from codetok.chat.batches.encode import encode_examples
lazy from codetok.chat.batches.iterate import batch_iterator, collate
lazy from codetok.chat.preparation.prepare import Prepared, prepare, read_examples
lazy from codetok.chat.scanner.result import Scan
lazy from codetok.chat.scanner.scan import scan
lazy from codetok.common.files import write_defaults
lazy from codetok.config import Config, Source, load_config
lazy from codetok.encoding.encoder import Encoder
lazy from codetok.errors import CodetokError, InputError, UnavailableError
lazy from codetok.eval.suite import load_suite
lazy from codetok.eval.sweep.result import Sweep
lazy from codetok.fim.encoder import FimEncoder
lazy from codetok.hub import Hub
lazy from codetok.jobs.adapt import Adapted, adapt_model
lazy from codetok.jobs.derivation import Derived
lazy from codetok.jobs.documents import documents
lazy from codetok.jobs.evaluate import evaluate
lazy from codetok.jobs.export import export
lazy from codetok.jobs.extend import extend_tokenizer
lazy from codetok.jobs.pack import pack
lazy from codetok.jobs.prune import prune_tokenizer
lazy from codetok.jobs.push import PushResult, push
lazy from codetok.jobs.sweep import sweep_tokenizers
lazy from codetok.jobs.train import Run, train_tokenizer
lazy from codetok.packing.dataset import PackedDataset
lazy from codetok.packing.index import Packed
lazy from codetok.reports.evaluation import save_evaluation
lazy from codetok.reports.notebook import Evaluation
lazy from codetok.tokenizer.load import load_tokenizer
lazy from codetok.tokenizer.loaded import LoadedTokenizer
lazy from codetok.verification.verify import Verification, verify
lazy from codetok.viz.view import View, visualise

__version__ = VERSION

__all__ = [
    "Adapted",
    "CodetokError",
    "Config",
    "Derived",
    "Encoder",
    "Evaluation",
    "FimEncoder",
    "Hub",
    "InputError",
    "LoadedTokenizer",
    "Packed",
    "PackedDataset",
    "Prepared",
    "PushResult",
    "Run",
    "Scan",
    "Source",
    "Sweep",
    "UnavailableError",
    "Verification",
    "View",
    "adapt_model",
    "batch_iterator",
    "collate",
    "documents",
    "encode_examples",
    "evaluate",
    "export",
    "extend_tokenizer",
    "load_config",
    "load_suite",
    "load_tokenizer",
    "pack",
    "prepare",
    "prune_tokenizer",
    "push",
    "read_examples",
    "save_evaluation",
    "scan",
    "sweep_tokenizers",
    "train_tokenizer",
    "verify",
    "visualise",
    "write_defaults",
]
