"""Extend a tokenizer by continuing BPE training on a new corpus."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from codetok.common.constants import MAX_VOCAB_SIZE
from codetok.common.pretokenizers import SUPERBPE
from codetok.common.progress import ProgressCallback, ProgressOption, to_progress_callback
from codetok.common.text import format_count
from codetok.config import Config, load_config
from codetok.encoding.bpe import Bpe, expand_to_base_tokens
from codetok.errors import InputError, translate_panics
from codetok.hub import Hub
from codetok.jobs.derivation import Derivation, Derived, load_base_tokenizer, open_derivation
from codetok.tokenizer.alphabets import CHARACTERS
from codetok.tokenizer.audit import find_missing_bytes
from codetok.tokenizer.build import Merge
from codetok.tokenizer.edits import append_tokens, clear_saved_limits, disable_prefix_space
from codetok.tokenizer.load import TokenizerLike
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.train.characters import build_convention_filter, extend_character_bpe
from codetok.train.control_tokens import ControlTokenSettings
from codetok.train.learn import TokenFilter, get_superword_filter
from codetok.train.merges import continue_merges

logger = logging.getLogger(__name__)

NEW_TOKENS_FILE = "new_tokens.json"


@translate_panics()
def extend_tokenizer(
    tokenizer: TokenizerLike,
    add: int | None = None,
    config: Config | str | Path | None = None,
    *,
    fim: bool = False,
    special: Sequence[str] = (),
    pad_token: str | None = None,
    chat_template: str | Path | None = None,
    out: str | Path | None = None,
    hub: Hub | None = None,
    progress: ProgressOption = None,
) -> Derived:
    """Add tokens trained on the config's corpus, without changing any existing id.

    Args:
        tokenizer: The base tokenizer.
        add: The total number of tokens to add, including missing byte tokens and new control
            tokens. None adds only the control tokens and reads no corpus.
        config: A config or the path of one. None loads the default config.
        fim: Add the fill-in-the-middle (FIM) tokens.
        special: Special tokens to add.
        pad_token: The padding token, added if it is missing.
        chat_template: The name or path of a chat template to set, with its control tokens.
        out: The output directory. The default is the config's, or a subdirectory of it if it
            contains the base tokenizer.
        hub: The Hub client.
        progress: How to report progress.

    Returns:
        The output directory, the manifest and the token counts on held-out text.

    Raises:
        InputError: The tokenizer is unsupported, `add` is out of range, or there is nothing to add.
    """
    progress = to_progress_callback(progress)
    config = config if isinstance(config, Config) else load_config(config)
    hub = hub or Hub()
    base = clear_saved_limits(load_base_tokenizer(tokenizer, hub, "extend"))
    control_settings = ControlTokenSettings.from_arguments(
        base, config.training, fim, special, pad_token, chat_template
    )
    control_tokens = [token for token in control_settings.tokens if token not in base.vocab]
    missing_bytes = [] if add is None else find_missing_bytes(base)
    merge_count = _compute_merge_count(base, add, control_settings, control_tokens, missing_bytes)
    with open_derivation(
        "extend", base, config, hub, progress, control_tokens, add is not None, out
    ) as job:
        with job.timer("merge"):
            byte_complete_base = (
                append_tokens(base, single_bytes=missing_bytes) if missing_bytes else base
            )
            characters, merges, blocked = _train_new_tokens(
                job, byte_complete_base, merge_count, control_tokens, progress
            )
        extended = append_tokens(
            base,
            single_bytes=missing_bytes,
            characters=characters,
            merges=merges,
            special=control_tokens,
        )
        extended = control_settings.apply_to(extended)
        token_report = {
            "base_vocab_size": base.vocab_size,
            "tokens": _describe_new_tokens(base, extended),
        }
        superword_count = job.base_manifest.superwords and job.base_manifest.superwords + len(
            merges
        )
        return job.save(
            extended,
            {NEW_TOKENS_FILE: token_report},
            superwords=superword_count,
            blocked_tokens=blocked,
        )


def _compute_merge_count(
    base: LoadedTokenizer,
    add: int | None,
    control_settings: ControlTokenSettings,
    control_tokens: list[str],
    missing_bytes: list[int],
) -> int:
    if add is None:
        if not (control_settings.tokens or control_settings.chat_template):
            raise InputError(
                "Nothing to add. Pass --add, --fim, --special, --pad-token or --chat-template with "
                "a value that the tokenizer doesn't already have."
            )
        return 0
    minimum = max(1, len(control_tokens) + len(missing_bytes))
    maximum = MAX_VOCAB_SIZE - base.vocab_size
    if not minimum <= add <= maximum:
        kind = "FIM token" if control_settings.is_fim_only else "control token"
        required_tokens = [format_count(len(control_tokens), kind)] if control_tokens else []
        if missing_bytes:
            required_tokens.append(format_count(len(missing_bytes), "missing byte"))
        reason = f" It includes {' and '.join(required_tokens)}." if required_tokens else ""
        raise InputError(f"--add is {add:,}, but must be from {minimum:,} to {maximum:,}.{reason}")
    if missing_bytes:
        logger.info(
            "%s has no token for %s. Adding one token for each.",
            base.name,
            format_count(len(missing_bytes), "byte value"),
        )
    return add - len(control_tokens) - len(missing_bytes)


def _train_new_tokens(
    job: Derivation,
    base: LoadedTokenizer,
    merge_count: int,
    control_tokens: list[str],
    progress: ProgressCallback,
) -> tuple[list[str], list[Merge], list[str]]:
    """Return the new character tokens, the new merges and the blocked token strings."""
    if not merge_count:
        return [], [], []
    training = job.config.training
    token_filter = TokenFilter(training.max_token_length, (*base.added_tokens, *control_tokens))
    characters: list[str] = []
    if base.alphabet is CHARACTERS:
        token_filter.should_reject = build_convention_filter(base)
        characters, merges = extend_character_bpe(
            base, job.word_counts, merge_count, training, token_filter, progress
        )
    else:
        if job.pretokenizer_name == SUPERBPE.name:
            token_filter.should_reject = get_superword_filter(training.superword_mode)
        merges = continue_merges(
            Bpe.from_tokenizer(base), job.word_counts, merge_count, training, token_filter, progress
        )
    if len(characters) + len(merges) < merge_count:
        logger.warning(
            "The corpus ran out of pairs after %s, of the %s requested. Add more text, or lower "
            "training.min_frequency.",
            format_count(len(merges), "merge"),
            f"{merge_count - len(characters):,}",
        )
    return characters, merges, list(token_filter.blocked)


def _describe_new_tokens(base: LoadedTokenizer, extended: LoadedTokenizer) -> list[dict[str, Any]]:
    """Return each new token's id, string and parts: the base ids that encode the same bytes."""
    vocab = extended.vocab
    base_size = base.vocab_size
    tokens = sorted(vocab.keys() - base.vocab.keys(), key=vocab.__getitem__)
    pair_by_token = {a + b: (vocab[a], vocab[b]) for a, b in extended.merges[len(base.merges) :]}
    # A character's parts are its byte-fallback tokens. A newly added byte token has no parts.
    tokenize = base.backend.model.tokenize
    has_byte_fallback = base.alphabet is CHARACTERS

    def get_part_ids(token: str) -> Sequence[int]:
        is_character = has_byte_fallback and len(token) == 1
        return (
            [part.id for part in tokenize(token)] if is_character else pair_by_token.get(token, ())
        )

    parts = expand_to_base_tokens(base_size, list(map(get_part_ids, tokens)))
    encode_as_text = disable_prefix_space(base).encode
    return [
        {
            "id": vocab[t],
            "token": t,
            "parts": encode_as_text(t) if t in extended.added_tokens else base_ids,
        }
        for t, base_ids in zip(tokens, parts, strict=True)
    ]
