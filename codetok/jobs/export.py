"""Export a tokenizer for other runtimes, after checking that they produce the same ids."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from codetok.artefact.lineage import read_lineage
from codetok.artefact.manifest import EXPORT_FILE_NAMES, EXPORTS_DIRECTORY, is_trained_by_codetok
from codetok.artefact.ownership import OutputKind, check_output_file
from codetok.chat.diagnostics import diagnose_template
from codetok.common.files import replace_atomically, write_atomically
from codetok.common.optional_imports import require_library
from codetok.common.progress import ProgressCallback, ProgressOption, to_progress_callback
from codetok.config import Config
from codetok.diagnostics import Policy, select_failures
from codetok.errors import CodetokError, InputError, format_suggestion, translate_panics
from codetok.hub import Hub
from codetok.jobs.inputs import list_tokenizer_inputs
from codetok.models.architecture import Architecture
from codetok.models.files import ModelFiles
from codetok.models.gguf_model import GgufModel
from codetok.models.saved import SavedModel
from codetok.tokenizer.directory import TEMPLATES_DIRECTORY
from codetok.tokenizer.edits import clear_saved_limits
from codetok.tokenizer.files.gguf import write_gguf
from codetok.tokenizer.files.hf import serialize_hf_files
from codetok.tokenizer.files.sentencepiece import MODEL_FILE
from codetok.tokenizer.files.tiktoken import format_ranks, format_sidecar, get_sidecar_path
from codetok.tokenizer.load import TokenizerLike, load_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.pretokenization import (
    find_equivalent_pretokenizers,
    find_llama_cpp_approximation,
    find_split_counterexample,
)
from codetok.verification import fidelity
from codetok.verification.adapters import (
    Runtime,
    find_llama_tokenize,
    open_llama_cpp,
    open_tiktoken,
)
from codetok.verification.fidelity import find_tiktoken_pattern_incompatibility
from codetok.verification.inspection import Inspection
from codetok.verification.model import check_model
from codetok.verification.parity import ReferenceEncoding, check_runtime, to_diagnostic
from codetok.verification.probes import build_parity_probes

logger = logging.getLogger(__name__)

FORMATS = ("tiktoken", "gguf", "hf")
# If these remained beside the exported files, they would be loaded as part of the tokenizer.
_AUXILIARY_FILES = (
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    MODEL_FILE,
)
# The exported file stops generation at the end-of-turn token and marks extra rows as unused.
_CODES_FIXED_BY_GGUF_EXPORT = ("does-not-stop", "turn-end-is-no-stop", "spare-rows")


@translate_panics()
def export(
    tokenizer: TokenizerLike,
    format: str,
    out: str | Path,
    *,
    with_weights: bool = False,
    strict: bool = False,
    allow: Sequence[str] = (),
    llama_tokenize: str | Path | None = None,
    hub: Hub | None = None,
    progress: ProgressOption = None,
) -> list[Path]:
    """Export a tokenizer for tiktoken, llama.cpp or transformers.

    Args:
        tokenizer: The tokenizer to export.
        format: "tiktoken", "gguf" or "hf".
        out: The output file or directory. The "hf" format requires a directory.
        with_weights: Include the weights stored beside the tokenizer in the GGUF file.
        strict: Treat warnings as failures.
        allow: Diagnostic codes that never fail the export.
        llama_tokenize: The path of llama.cpp's `llama-tokenize`. By default, PATH is searched.
        hub: The Hub client.
        progress: How to report progress.

    Returns:
        The paths of the written files.

    Raises:
        InputError: An argument is invalid, or the export would overwrite unrelated files.
        CodetokError: The format can't represent the tokenizer, or a check failed.
    """
    progress = to_progress_callback(progress)
    policy = Policy.from_options(strict, allow)
    format = format.strip().lower()
    if format not in FORMATS:
        raise InputError(
            f"Unknown format '{format}'.{format_suggestion(format, FORMATS)} Choose tiktoken, gguf "
            "or hf."
        )
    if with_weights and format != "gguf":
        raise InputError(f"--with-weights requires --format gguf, not {format}. Remove the flag.")
    path = _resolve_output_path(format, out, with_weights)
    program = find_llama_tokenize(llama_tokenize)
    hub = hub or Hub()
    loaded = load_tokenizer(tokenizer, hub=hub)
    if format != "hf":
        kind: OutputKind = "GGUF file" if format == "gguf" else "tiktoken file"
        for file in (path, get_sidecar_path(path)) if format == "tiktoken" else (path,):
            check_output_file(
                file,
                kind,
                input_paths=list_tokenizer_inputs(loaded),
                fix="choose a new output file",
            )
    exporter = _Exporter(loaded, path, policy, program, hub)
    if format != "hf" and fidelity.uses_nfc(loaded):
        exporter.inspection.add_diagnostic(
            "lossy-normaliser",
            f"{loaded.name} normalises text to NFC, and "
            f"{'llama.cpp' if format == 'gguf' else format} does not.",
            "Normalise text to NFC before encoding it.",
        )
    try:
        if format == "gguf":
            return exporter.export_gguf(with_weights, progress)
        return exporter.export_tiktoken() if format == "tiktoken" else exporter.export_hf()
    except fidelity.UnsupportedError as error:
        raise CodetokError(
            f"{loaded.name} can't be exported as {format} with identical ids: {error}. Nothing was "
            "written."
        ) from error


def check_exports(config: Config) -> None:
    """Raise InputError before training if a format in `output.exports` can't be exported."""
    training = config.training
    for format in config.output.exports:
        require_library(format)
        pretokenizer = training.pretokenizer
        if training.normalizer not in (None, "nfc"):
            incompatibility = "that runtime applies no normaliser"
        elif format == "tiktoken" and pretokenizer.preceding_patterns:
            incompatibility = f"tiktoken supports one regex, and {pretokenizer.name} uses several"
        elif not training.regex:
            incompatibility = None
        elif format == "tiktoken":
            incompatibility = find_tiktoken_pattern_incompatibility(
                pretokenizer.pattern, pretokenizer.to_hf_pretokenizer()
            )
        else:
            incompatibility = (
                None
                if find_equivalent_pretokenizers(pretokenizer.to_hf_pretokenizer())
                else fidelity.NO_LLAMA_CPP_NAME_MESSAGE
            )
        if incompatibility:
            key = "regex" if training.regex else "splitter"
            key = key if training.normalizer in (None, "nfc") else "normalizer"
            raise InputError(
                f"output.exports includes {format}, but {incompatibility}. Change training.{key}, "
                "or remove that export."
            )


def write_exports(directory: Path, formats: Sequence[str], hub: Hub | None = None) -> list[Path]:
    """Export the tokenizer in `directory` into the `exports` subdirectory."""
    if not formats:
        return []
    tokenizer = load_tokenizer(directory, hub=hub)
    output_paths = {
        format: directory / EXPORTS_DIRECTORY / EXPORT_FILE_NAMES[format] for format in formats
    }
    return [path for format, out in output_paths.items() for path in export(tokenizer, format, out)]


def _resolve_output_path(format: str, out: str | Path, with_weights: bool) -> Path:
    path = Path(out).expanduser()
    if format == "hf":
        if path.is_file():
            raise InputError(
                f"{path} is a file, but the hf format is a directory. Pass a directory."
            )
        return path
    if path.is_dir() or str(out).endswith(("/", "\\")):
        path /= "model.gguf" if with_weights else EXPORT_FILE_NAMES[format]
    if path.suffix.lower() != f".{format}":
        if path.exists() or get_sidecar_path(path).exists():
            raise InputError(
                f"Writing {path} would overwrite other files. Use the suffix .{format}."
            )
    elif format == "gguf" and path.is_file() and _has_tensors(path):
        raise InputError(
            f"{path} contains model weights, which would be overwritten. Choose a new output file."
        )
    return path


def _has_tensors(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(16)  # magic, version and tensor count
    return header.startswith(b"GGUF") and any(header[8:])


@dataclass
class _Exporter:
    """Collects each format's diagnostics, and writes files only if the policy accepts them."""

    tokenizer: LoadedTokenizer
    path: Path
    policy: Policy
    llama_tokenize: str | None
    hub: Hub
    inspection: Inspection = field(default_factory=Inspection)

    def export_tiktoken(self) -> list[Path]:
        require_library("tiktoken")
        self._check_parity("tiktoken", partial(open_tiktoken, self.tokenizer))
        ranks = fidelity.build_tiktoken_ranks(self.tokenizer)
        self._enforce_policy()
        if any(self.tokenizer.bos_eos_ids):
            logger.warning(
                "This tokenizer adds BOS or EOS, but tiktoken does not. Add them after encoding."
            )
        with replace_atomically(self.path) as temporary:
            temporary.write_bytes(format_ranks(ranks.ranks).encode())
            write_atomically(get_sidecar_path(self.path), format_sidecar(ranks))
        return [self.path, get_sidecar_path(self.path)]

    def export_gguf(self, with_weights: bool, progress: ProgressCallback) -> list[Path]:
        require_library("gguf")
        tokenizer = self.tokenizer
        model = self._load_gguf_model() if with_weights else None
        pre_name = fidelity.require_gguf_pre(tokenizer)
        self._check_in_llama_cpp(pre_name)
        self._enforce_policy()
        with replace_atomically(self.path) as temporary:
            if model:
                model.write(pre_name, temporary, progress)
            else:
                write_gguf(tokenizer, pre_name, temporary)
        weight_files = [] if model else ModelFiles.from_tokenizer(tokenizer, self.hub).weight_files
        if any(not name.endswith(".gguf") for name in weight_files):
            logger.warning(
                "%s contains only the vocabulary, so it can't generate text. To include the "
                "weights of %s, add --with-weights.",
                *(self.path, tokenizer.name),
            )
        return [self.path]

    def export_hf(self) -> list[Path]:
        directory = self.path
        contents = serialize_hf_files(clear_saved_limits(self.tokenizer))
        contents |= read_lineage(self.tokenizer.directory).to_files()
        files = {directory / name: content for name, content in contents.items()}
        templates = (directory / TEMPLATES_DIRECTORY).glob("*.jinja")
        for path in (*(directory / name for name in _AUXILIARY_FILES), *templates, *files):
            if path.is_file() and path.read_bytes() != files.get(path):
                raise InputError(
                    f"{directory} already contains a different {path.name}. Choose a new directory."
                )
        if self.tokenizer.tiktoken_pattern:
            self._check_parity("tiktoken", partial(open_tiktoken, self.tokenizer))
        self._enforce_policy()
        for path, content in files.items():
            write_atomically(path, content)
        return list(files)

    def _load_gguf_model(self) -> GgufModel:
        saved = SavedModel.from_tokenizer(self.tokenizer, self.hub)
        architecture = Architecture.from_config(saved.config, saved.name)
        inspection = Inspection()
        check_model(self.tokenizer, saved.files, inspection)
        inspection.diagnostics += diagnose_template(self.tokenizer)
        diagnostics = [
            diagnostic
            for diagnostic in inspection.diagnostics
            if diagnostic.code not in _CODES_FIXED_BY_GGUF_EXPORT
        ]
        for failure in select_failures(self.policy.apply(diagnostics)):
            raise InputError(f"{saved.name} can't be exported. [{failure.code}] {failure.message}")
        self.inspection.diagnostics += diagnostics
        return GgufModel(saved, architecture)

    def _check_in_llama_cpp(self, pre_name: str) -> None:
        tokenizer = self.tokenizer
        incompatibility = fidelity.find_gguf_role_incompatibility(tokenizer)
        if incompatibility:
            raise fidelity.UnsupportedError(incompatibility)
        with tempfile.TemporaryDirectory() as temp_directory:
            opener = partial(open_llama_cpp, tokenizer, Path(temp_directory), self.llama_tokenize)
            self._check_parity("llama.cpp", opener, is_trained_by_codetok(tokenizer.directory))
        edge_case = fidelity.find_llama_cpp_edge_case(tokenizer, pre_name)
        if edge_case and not any(
            edge_case in diagnostic.message for diagnostic in self.inspection.diagnostics
        ):
            self.inspection.add_diagnostic("rare-other-ids", f"{edge_case}.")
        approximation = find_llama_cpp_approximation(tokenizer, pre_name)
        if approximation:
            text = find_split_counterexample(
                tokenizer.backend.pre_tokenizer, approximation.to_hf_pretokenizer()
            )
            logger.warning(
                "llama.cpp's %s only approximates this pre-tokenizer, so some texts get different "
                "ids. For example, it splits %a differently.",
                *(pre_name, text),
            )

    def _check_parity(
        self, name: str, opener: Callable[[], Runtime], is_zero_tolerance: bool = True
    ) -> None:
        probes = build_parity_probes(self.tokenizer)
        reference = ReferenceEncoding(self.tokenizer, probes, is_zero_tolerance=is_zero_tolerance)
        check = check_runtime(name, opener, reference)
        if check.status == "unsupported":
            raise fidelity.UnsupportedError(check.reason)
        if check.status == "not checked":
            self.inspection.record_skipped_check(
                f"ids in {name}", "it isn't installed", check.reason or ""
            )
        self.inspection.diagnostics += filter(None, [to_diagnostic(check)])

    def _enforce_policy(self) -> None:
        diagnostics = self.policy.apply(self.inspection.diagnostics)
        for failure in select_failures(diagnostics):
            raise fidelity.UnsupportedError(f"[{failure.code}] {failure.message.rstrip('.')}")
        for diagnostic in diagnostics:
            if diagnostic.level == "warning":
                logger.warning("[%s] %s", diagnostic.code, diagnostic.message)
