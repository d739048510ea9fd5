"""Shuffling examples, sharding them across ranks, and padding them into batches."""

import logging
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from codetok.chat.batches.encode import TrainingExample, encode_examples
from codetok.chat.data import DataInput
from codetok.common.constants import IGNORE_INDEX
from codetok.common.text import format_count
from codetok.errors import InputError
from codetok.hub import Hub
from codetok.tokenizer.load import TokenizerLike, TransformersTokenizer, load_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.roles import get_padding_id

logger = logging.getLogger(__name__)

TensorType = Literal["np", "pt"]


@dataclass(frozen=True)
class _BatchSchedule:
    """The example indices of one rank at each step. No batch spans two epochs."""

    epoch_size: int  # Examples per epoch.
    total_examples: int  # Over all epochs and ranks.
    batch_size: int
    seed: int | None  # None disables shuffling.
    rank: int
    world_size: int

    def _count_steps(self, example_count: int) -> int:
        return -(-example_count // (self.batch_size * self.world_size))

    @property
    def step_count(self) -> int:
        epochs, remainder = divmod(self.total_examples, self.epoch_size)
        return epochs * self._count_steps(self.epoch_size) + self._count_steps(remainder)

    @property
    def repeat_count(self) -> int:
        epochs, remainder = divmod(self.total_examples, self.epoch_size)
        return epochs * (-self.epoch_size % self.world_size) + -remainder % self.world_size

    def iter_indices(self, first_step: int) -> Iterator[list[int]]:
        epoch, step = divmod(first_step, self._count_steps(self.epoch_size))
        while (remaining := self.total_examples - epoch * self.epoch_size) > 0:
            order = np.arange(self.epoch_size)
            if self.seed is not None:
                np.random.default_rng((self.seed, epoch)).shuffle(order)
            # A rank with fewer batches would block the others, so pad the shards to equal length
            # with the epoch's first examples.
            count = min(remaining, self.epoch_size)
            shard = np.resize(order, count + -count % self.world_size)[self.rank :: self.world_size]
            for start in range(step * self.batch_size, len(shard), self.batch_size):
                yield shard[start : start + self.batch_size].tolist()
            epoch = epoch + 1
            step = 0


class BatchIterator(Iterator[dict[str, Any]]):
    """An iterator over batches. `len` is the total number of batches that it yields."""

    def __init__(
        self,
        schedule: _BatchSchedule,
        start: int,
        build_batch: Callable[[list[int]], dict[str, Any]],
    ) -> None:
        self._length = schedule.step_count - start
        self._batches = schedule.iter_indices(start)
        self._build_batch = build_batch

    def __len__(self) -> int:
        return self._length

    def __next__(self) -> dict[str, Any]:
        return self._build_batch(next(self._batches))

    def close(self) -> None:
        """Stop the iteration, like `Generator.close`."""
        self._batches = iter(())


def batch_iterator(
    data: DataInput,
    tokenizer: TokenizerLike,
    *,
    batch_size: int = 1,
    seed: int | None = 0,
    shuffle: bool = True,
    n_epochs: int | None = None,
    n_examples: int | None = None,
    rank: int = 0,
    world_size: int = 1,
    start_batch: int = 0,
    return_tensors: TensorType = "np",
    hub: Hub | None = None,
    **options: Any,
) -> BatchIterator:
    """Return an iterator over padded batches of chat or preference data.

    The data is read and validated before this function returns.

    Args:
        data: One dataset or several, as for `scan`. All chat data, or all preference data.
        tokenizer: A loaded tokenizer, or any input that `load_tokenizer` accepts.
        batch_size: Examples per batch on each rank. The last batch of an epoch can be smaller.
        seed: Random seed for shuffling. None uses a different order in each run.
        shuffle: Whether to shuffle the examples in each epoch.
        n_epochs: Number of epochs. The default is one.
        n_examples: Total number of examples over all ranks, as an alternative to `n_epochs`.
        rank: This process's rank. Each rank gets its own shard and the same number of batches.
        world_size: Number of ranks.
        start_batch: Number of this rank's batches to skip, to resume a run.
        return_tensors: `np` for NumPy arrays, or `pt` for PyTorch tensors.
        hub: The Hugging Face Hub client.
        **options: Passed to `encode_examples`, such as `template`, `max_length` and `silent`.

    Returns:
        An iterator over batches in the format of `collate`, which supports `len`.

    Raises:
        InputError: An option is invalid, or `encode_examples` rejects the data.
    """
    sizes = {"batch_size": batch_size, "n_epochs": n_epochs, "n_examples": n_examples}
    for name, size in (sizes | {"world_size": world_size}).items():
        if size is not None and size < 1:
            raise InputError(f"{name} must be at least 1, got {size}.")
    if n_epochs and n_examples:
        raise InputError("Pass either n_epochs or n_examples, not both.")
    for name, value in {"seed": seed or 0, "start_batch": start_batch}.items():
        if value < 0:
            raise InputError(f"{name} must be non-negative, got {value}.")
    if not 0 <= rank < world_size:
        raise InputError(f"rank must be from 0 to world_size - 1 = {world_size - 1}, got {rank}.")
    if seed is None and shuffle and (world_size > 1 or start_batch):
        raise InputError(
            "seed=None would shuffle differently on each rank and after a resume. Pass an "
            "integer seed with world_size or start_batch."
        )
    _get_tensor_converter(return_tensors)
    hub = hub or Hub()
    loaded = load_tokenizer(tokenizer, hub=hub)
    examples = encode_examples(data, loaded, hub=hub, **options)
    total_examples = n_examples or (n_epochs or 1) * len(examples)
    seed = secrets.randbits(64) if seed is None else seed
    schedule = _BatchSchedule(
        len(examples), total_examples, batch_size, seed if shuffle else None, rank, world_size
    )
    if start_batch > schedule.step_count:
        raise InputError(
            f"start_batch is {start_batch:,}, but the run ends after batch "
            f"{schedule.step_count:,}. Use the data and settings of the run that you are resuming."
        )
    if schedule.repeat_count and not options.get("silent"):
        repeats = format_count(schedule.repeat_count, "example")
        logger.warning("Repeating %s so that all %d ranks have equal shards.", repeats, world_size)

    def build_batch(indices: list[int]) -> dict[str, Any]:
        return collate(
            [examples[index] for index in indices], loaded, return_tensors=return_tensors
        )

    return BatchIterator(schedule, start_batch, build_batch)


def collate(
    examples: Sequence[Mapping[str, Any]],
    tokenizer: LoadedTokenizer | TransformersTokenizer,
    *,
    return_tensors: TensorType = "np",
) -> TrainingExample:
    """Pad examples into a batch, and add an `attention_mask` for each `input_ids` key.

    Args:
        examples: Examples with the same keys, such as those from `encode_examples`.
        tokenizer: A loaded codetok or transformers tokenizer, which provides the padding id.
        return_tensors: `np` for NumPy arrays, or `pt` for PyTorch tensors.

    Returns:
        The batch. Ids, labels and masks are int64, padded on the left for `prompt_` keys and on the
        right otherwise. Other values are collected in lists.

    Raises:
        InputError: `examples` is empty or has inconsistent keys, `tokenizer` is not loaded, or
            `return_tensors` is invalid or needs PyTorch, which is not installed.
    """
    if not examples or any(example.keys() != examples[0].keys() for example in examples):
        raise InputError("collate requires at least one example, all with the same keys.")
    convert = _get_tensor_converter(return_tensors)
    padding_id = _resolve_padding_id(tokenizer)
    batch = {}
    for key in examples[0]:
        values = [example[key] for example in examples]
        pad_left = key.startswith("prompt_")
        if key.endswith("input_ids"):
            batch[key] = convert(_pad_rows(values, padding_id, pad_left))
            ones = [np.ones(len(ids), np.int64) for ids in values]
            mask_key = key.removesuffix("input_ids") + "attention_mask"
            batch[mask_key] = convert(_pad_rows(ones, 0, pad_left))
        elif key.endswith("labels"):
            batch[key] = convert(_pad_rows(values, IGNORE_INDEX, pad_left))
        elif not key.endswith("attention_mask"):
            batch[key] = values
    return batch


def _resolve_padding_id(tokenizer: Any) -> int:
    """Return the padding id. Require a loaded tokenizer, since loading one per batch is slow."""
    if isinstance(tokenizer, LoadedTokenizer):
        return get_padding_id(tokenizer)
    if not hasattr(tokenizer, "pad_token_id"):
        raise InputError("collate requires a loaded tokenizer: pass codetok.load_tokenizer(NAME).")
    ids = (tokenizer.pad_token_id, tokenizer.eos_token_id)
    return next((id_ for id_ in ids if id_ is not None), 0)


def _pad_rows(rows: list[Any], padding_value: int, pad_left: bool) -> Any:
    width = max(map(len, rows))
    array = np.full((len(rows), width), padding_value, np.int64)
    for target, row in zip(array, rows, strict=True):
        target[slice(width - len(row), None) if pad_left else slice(len(row))] = row
    return array


def _get_tensor_converter(return_tensors: TensorType) -> Any:
    if return_tensors == "np":
        return np.asarray
    if return_tensors != "pt":
        raise InputError(f"return_tensors must be 'np' or 'pt', got '{return_tensors}'.")
    try:
        import torch
    except ImportError as error:
        raise InputError("return_tensors='pt' needs PyTorch: pip install torch.") from error
    return torch.from_numpy
