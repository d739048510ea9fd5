"""Prune the tokens that contribute least to compressing a corpus."""

import logging
from itertools import islice
from pathlib import Path

from codetok.common.progress import ProgressOption, to_progress_callback
from codetok.common.text import format_count
from codetok.config import Config, load_config
from codetok.encoding.bpe import Bpe
from codetok.errors import InputError, translate_panics
from codetok.hub import Hub
from codetok.jobs.derivation import Derived, load_base_tokenizer, open_derivation
from codetok.tokenizer.alphabets import BYTES, CHARACTERS
from codetok.tokenizer.audit import find_missing_bytes, get_mergeable_tokens
from codetok.tokenizer.edits import clear_saved_limits, collect_referenced_ids, renumber_tokens
from codetok.tokenizer.load import TokenizerLike
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.train.pruning import drop_redundant_merges, iter_pruning_order

logger = logging.getLogger(__name__)

ID_MAP_FILE = "id_map.json"


@translate_panics()
def prune_tokenizer(
    tokenizer: TokenizerLike,
    to: int,
    config: Config | str | Path | None = None,
    *,
    out: str | Path | None = None,
    hub: Hub | None = None,
    progress: ProgressOption = None,
) -> Derived:
    """Keep the tokens most useful on the config's corpus, renumbered in their original order.

    Args:
        tokenizer: The base tokenizer.
        to: The target vocabulary size.
        config: A config or the path of one. None loads the default config.
        out: The output directory. The default is the config's, or a subdirectory of it if it
            contains the base tokenizer.
        hub: The Hub client.
        progress: How to report progress.

    Returns:
        The output directory, the manifest and the token counts on held-out and bundled text.

    Raises:
        InputError: The tokenizer is unsupported, or `to` is out of range.
    """
    progress = to_progress_callback(progress)
    config = config if isinstance(config, Config) else load_config(config)
    hub = hub or Hub()
    base = clear_saved_limits(load_base_tokenizer(tokenizer, hub, "prune"))
    ids = sorted(base.vocab.values())
    bpe = Bpe.from_tokenizer(base)
    if base.alphabet is CHARACTERS:
        bpe = drop_redundant_merges(base, bpe)
    is_essential = (base.alphabet or BYTES).is_essential
    protected_ids = collect_referenced_ids(base) | {
        id_ for token, id_ in base.vocab.items() if is_essential(token)
    }
    _check_size(base, bpe, to, ids, protected_ids)
    with open_derivation("prune", base, config, hub, progress, out=out) as job:
        with job.timer("prune"):
            occurrences = bpe.encode(job.word_counts, config.training.workers).count_occurrences(
                job.word_counts.counts, base.vocab_size
            )
            if base.alphabet is CHARACTERS:
                # Remove unreachable tokens first: once the tokens that block them are pruned,
                # SentencePiece could produce them although `tokenizers` can't.
                occurrences[bpe.find_unreachable(get_mergeable_tokens(base).values())] = -1
            removed_ids = set(
                islice(
                    iter_pruning_order(bpe, occurrences.tolist(), ids, protected_ids), len(ids) - to
                )
            )
        old_to_new = {
            old: new for new, old in enumerate(id_ for id_ in ids if id_ not in removed_ids)
        }
        id_map = {"old_to_new": [old_to_new.get(old) for old in range(base.vocab_size)]}
        last_merges = bpe.merges[::-1][: job.base_manifest.superwords]
        superword_count = sum(merged_id in old_to_new for _, _, merged_id in last_merges)
        return job.save(
            renumber_tokens(base, old_to_new), {ID_MAP_FILE: id_map}, superwords=superword_count
        )


def _check_size(
    base: LoadedTokenizer, bpe: Bpe, to: int, ids: list[int], protected_ids: set[int]
) -> None:
    min_size = len(ids) - sum(
        1 for _ in iter_pruning_order(bpe, [0] * base.vocab_size, ids, protected_ids)
    )
    if not min_size <= to < len(ids):
        raise InputError(
            f"--to is {to:,}, but must be below the {format_count(len(ids), 'token')} of "
            f"{base.name}, and at least {min_size:,} to keep its bytes and special tokens."
        )
    missing_bytes = find_missing_bytes(base)
    if missing_bytes:
        logger.warning(
            "%s has no token for %s, and the result won't either. `codetok extend` adds them.",
            base.name,
            format_count(len(missing_bytes), "byte value"),
        )
