"""Steps shared by extend and prune: counting under the base tokenizer's rules, and saving."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, chain, zip_longest
from pathlib import Path
from typing import Any

from codetok.artefact.directory import OutputDirectory
from codetok.artefact.lineage import read_lineage
from codetok.artefact.manifest import Manifest, read_manifest
from codetok.artefact.provenance import Provenance
from codetok.common.pretokenizers import EDITOR, QWEN2, SUPERBPE
from codetok.common.progress import ProgressCallback, StageTimer
from codetok.config import Config
from codetok.counts.counting import count_corpus
from codetok.counts.rules import WordRules
from codetok.counts.words import WordCounts
from codetok.encoding.encoder import Encoder
from codetok.errors import InputError
from codetok.eval.datasets.gather import load_general_samples
from codetok.hub import Hub
from codetok.jobs.export import write_exports
from codetok.jobs.inputs import iter_protected_corpus_files, list_tokenizer_inputs
from codetok.jobs.train import check_before_training, open_work_directory
from codetok.tokenizer.alphabets import CHARACTERS
from codetok.tokenizer.audit import find_plain_bpe_violation
from codetok.tokenizer.files.hf import serialize_hf_files
from codetok.tokenizer.files.sentencepiece import require_sentencepiece
from codetok.tokenizer.load import TokenizerLike, load_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.prefix_space import detect_space_handling
from codetok.tokenizer.roles import infer_named_tokens
from codetok.train.characters import select_word_pretokenizer
from codetok.train.editor import is_editor_tokenizer
from codetok.train.superwords import count_segments, has_superwords

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of new_tokens.json and id_map.json
_SUBDIRECTORIES = {"extend": "extended", "prune": "pruned"}
_MAX_COMPARISON_BYTES = 2_000_000
# The other `training` keys configure a new tokenizer; here the base tokenizer determines them.
APPLICABLE_TRAINING_KEYS = (
    *("min_frequency", "max_token_length", "superword_sample_bytes"),
    *("workers", "scheduler", "checkpoint_seconds", "memory_limit", "max_words"),
)


@dataclass(frozen=True)
class SampleTokenCounts:
    name: str
    bytes: int
    tokens_before: int
    tokens_after: int


@dataclass(frozen=True, kw_only=True)
class Derived:
    """The result of `extend_tokenizer` or `prune_tokenizer`, saved in `folder`."""

    folder: Path
    manifest: Manifest
    base_vocab_size: int
    # Measured on up to 2 MB of held-out text. All three are 0 if there is no hold-out.
    held_out_bytes: int
    tokens_before: int
    tokens_after: int
    # Measured on the bundled samples, which may differ from the corpus. Only prune sets it.
    other_text: tuple[SampleTokenCounts, ...] = ()


def load_base_tokenizer(tokenizer: TokenizerLike, hub: Hub, command: str) -> LoadedTokenizer:
    base = load_tokenizer(tokenizer, hub=hub)
    violation = find_plain_bpe_violation(base)
    if not violation and base.alphabet is CHARACTERS:
        space_handling = detect_space_handling(base.structure)
        violation = f"it has {space_handling}" if isinstance(space_handling, str) else None
    if violation:
        raise InputError(
            f"Can't {command} {base.name}: {violation}. Use a byte-level BPE tokenizer, such as "
            "GPT-2's, or BPE with byte fallback, such as Llama 2's."
        )
    if base.sentencepiece:
        require_sentencepiece()
    return base


def check_before_deriving(config: Config, command: str) -> None:
    if config.training.engine != "fast":
        raise InputError(f"`codetok {command}` requires word counts. Set training.engine to fast.")
    check_before_training(config)
    if config.output.push_to_hf_hub:
        logger.warning(
            "`codetok %s` ignores output.push_to_hf_hub. Run `codetok push` on the result.", command
        )


@dataclass
class Derivation:
    """A base tokenizer and the corpus's word counts under its pre-tokenizer."""

    command: str
    base: LoadedTokenizer
    base_manifest: Manifest
    config: Config
    word_counts: WordCounts
    pretokenizer_name: str
    provenance: Provenance
    output: OutputDirectory
    timer: StageTimer

    def save(
        self, new_tokenizer: LoadedTokenizer, json_files: Mapping[str, Any], **manifest_fields: Any
    ) -> Derived:
        """Save `new_tokenizer` and compare its token counts with the base tokenizer's.

        `json_files` maps the names of extra files to their contents.
        """
        # GPT-2's files declare no EOS because its tokenizer class supplies one. The class that
        # codetok saves does not.
        eos = infer_named_tokens(new_tokenizer.special_tokens).get("eos_token")
        if eos and not new_tokenizer.named_tokens:
            new_tokenizer = replace(
                new_tokenizer,
                settings=new_tokenizer.settings | {"bos_token": eos, "eos_token": eos},
            )
        manifest = self._build_manifest(vocab_size=new_tokenizer.vocab_size, **manifest_fields)
        files = serialize_hf_files(new_tokenizer) | {
            name: f"{json.dumps({'format_version': FORMAT_VERSION} | content)}\n".encode()
            for name, content in json_files.items()
        }
        output_directory = self.output.save({**files, **self.provenance.to_files()}, manifest)
        write_exports(output_directory, self.config.output.exports)
        encoders = Encoder(self.base), Encoder(new_tokenizer)

        def count_tokens(name: str, texts: list[str]) -> SampleTokenCounts:
            before, after = (len(encoder.encode_batch(texts)[0]) for encoder in encoders)
            return SampleTokenCounts(name, sum(len(text.encode()) for text in texts), before, after)

        held_out = count_tokens("held-out text", _sample_held_out(self.provenance.held_out))
        general_samples = load_general_samples() if self.command == "prune" else {}
        return Derived(
            folder=output_directory,
            manifest=manifest,
            base_vocab_size=self.base.vocab_size,
            held_out_bytes=held_out.bytes,
            tokens_before=held_out.tokens_before,
            tokens_after=held_out.tokens_after,
            other_text=tuple(count_tokens(name, texts) for name, texts in general_samples.items()),
        )

    def _build_manifest(self, **manifest_fields: Any) -> Manifest:
        manifest = self.provenance.build_manifest(
            self.config,
            made_by=self.command,
            base=self.base.name,
            splitter=self.pretokenizer_name,
            lossy=self.base.has_lossy_normalizer,
            timings=self.timer.seconds,
            **manifest_fields,
        )
        training_keys = list(APPLICABLE_TRAINING_KEYS)
        if self.pretokenizer_name == SUPERBPE.name:
            training_keys.append("superword_mode")
        manifest.config["training"] = {
            key: manifest.config["training"][key] for key in training_keys
        }
        if self.provenance.reused_directory:
            manifest.learned_by = self.base_manifest.origin
            manifest.config["dataset"] = self.base_manifest.config.get("dataset", {})
        manifest.demonstration |= self.base_manifest.demonstration
        manifest.note = manifest.note or self.base_manifest.note
        return manifest


@contextmanager
def open_derivation(
    command: str,
    base: LoadedTokenizer,
    config: Config,
    hub: Hub,
    progress: ProgressCallback,
    new_specials: Sequence[str] = (),
    reads_corpus: bool = True,
    out: str | Path | None = None,
) -> Iterator[Derivation]:
    """Lock the output directory, and count the corpus under the rules of `base`."""
    check_before_deriving(config, command)
    base_manifest = read_manifest(base.directory) or Manifest()
    lineage = read_lineage(base.directory)
    timer = StageTimer()
    rules = _build_word_rules(base, new_specials)
    # Superword tokens span words, so count a text sample instead of using word counts. The
    # superword mode stays that of the base tokenizer.
    uses_sample = has_superwords(base)
    if uses_sample or is_editor_tokenizer(base):
        normal_form = "".join(base.structure.normalizers).lower()
        rules = WordRules(
            QWEN2 if uses_sample else EDITOR, rules.special_tokens, normal_form or None
        )
    superword_mode = base_manifest.config.get("training", {}).get("superword_mode")
    if superword_mode:
        training = config.training.model_copy(update={"superword_mode": superword_mode})
        config = config.model_copy(update={"training": training})
    with ExitStack() as stack:
        counts_directory, output_directory = _resolve_directories(command, base, config, out)
        sources = config.sources if reads_corpus else ()
        input_paths = [
            *list_tokenizer_inputs(base),
            *iter_protected_corpus_files(output_directory, sources),
        ]
        counts_output = output = stack.enter_context(OutputDirectory(output_directory, input_paths))
        if reads_corpus and counts_directory != output_directory:
            counts_output = stack.enter_context(open_work_directory(config))
        words = WordCounts.from_mapping({})
        # Without a new corpus, the base tokenizer's sources and hold-out remain valid.
        reused_directory = base.directory if base_manifest.sources else None
        provenance = Provenance(base_manifest.sources, {}, reused_directory=reused_directory)
        if reads_corpus:
            with timer("count"):
                counted = count_corpus(
                    config,
                    rules,
                    counts_output,
                    hub,
                    progress,
                    keep_sample=uses_sample,
                    lineage=lineage,
                )
                provenance = counted.provenance
                words = (
                    count_segments(counted.sample, rules)
                    if uses_sample
                    else counted.selection.words
                )
        provenance.lineage = lineage.concatenate(provenance.lineage)
        pretokenizer_name = SUPERBPE.name if uses_sample else rules.pretokenizer.name
        yield Derivation(
            command,
            base,
            base_manifest,
            config,
            words,
            pretokenizer_name,
            provenance,
            output,
            timer,
        )


def _build_word_rules(base: LoadedTokenizer, new_specials: Sequence[str]) -> WordRules:
    if base.alphabet is not CHARACTERS:
        return WordRules.from_tokenizer(base, new_specials)
    added = base.summary.added.values()
    added_literals = [
        base.get_added_token_match_bytes(t.content).decode() if t.normalized else t.content
        for t in added
    ]
    return WordRules(select_word_pretokenizer(base), (*added_literals, *new_specials))


def _resolve_directories(
    command: str, base: LoadedTokenizer, config: Config, out: str | Path | None
) -> tuple[Path, Path]:
    """Return the directories for the counts and for the result.

    If `base` is inside the configured output directory, the result defaults to a subdirectory.
    """
    configured = config.output.directory
    contains_base = any(
        path.parent.resolve().is_relative_to(configured.resolve())
        for path in list_tokenizer_inputs(base)
    )
    if out is not None:
        output_directory = Path(out).expanduser()
        reuses_counts = contains_base and output_directory.resolve() != configured.resolve()
        return configured if reuses_counts else output_directory, output_directory
    if not contains_base:
        return configured, configured
    output_directory = (base.directory or configured) / _SUBDIRECTORIES[command]
    logger.info("%s is not modified. The result is written to %s.", base.name, output_directory)
    return configured, output_directory


def _sample_held_out(held_out: Mapping[str, Iterable[bytes]]) -> list[str]:
    texts = [text for text in chain.from_iterable(zip_longest(*held_out.values())) if text]
    offsets = accumulate(map(len, texts), initial=0)
    return [
        t.decode()
        for t, offset in zip(texts, offsets, strict=False)
        if offset < _MAX_COMPARISON_BYTES
    ]
