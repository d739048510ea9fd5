"""`FimEncoder`: fill-in-the-middle (FIM) examples for a custom training loop."""

import sys
from collections.abc import Mapping
from random import Random

from codetok.encoding.encoder import Encoder, encode_flat
from codetok.errors import InputError
from codetok.fim.formats import LAYOUTS, REPOSITORY_STYLES, SPM_LAYOUTS, RepositoryFile, Segment
from codetok.fim.spans import FimParts
from codetok.fim.transform import FIM_MARKERS, FimTransform
from codetok.tokenizer.load import TokenizerLike
from codetok.tokenizer.special_tokens import Marker

CallSeed = int | tuple[int, ...] | None


class FimEncoder:
    """Encode documents and repositories as fill-in-the-middle (FIM) examples.

    The same seed and sequence of calls produce the same ids. A call with its own `seed`, such as
    `(epoch, index)`, produces the same ids in any order and in any process.

    Args:
        tokenizer: A loaded tokenizer, or any input that `load_tokenizer` accepts.
        fim_rate: Fraction of documents to split into prefix, middle and suffix.
        spm_rate: Fraction of the split documents that use `spm_layout`. The others use `psm`.
        spm_layout: The suffix-first layout: `spm` or `spm-joined`.
        seed: Random seed for spans and layouts. None uses a different seed in each run.

    Raises:
        InputError: An option is invalid, or the tokenizer lacks an EOS token or, if `fim_rate` is
            above 0, a FIM token.
    """

    def __init__(
        self,
        tokenizer: TokenizerLike,
        *,
        fim_rate: float = 0.5,
        spm_rate: float = 0.5,
        spm_layout: str = "spm-joined",
        seed: int | None = 0,
    ) -> None:
        for name, rate in (("fim_rate", fim_rate), ("spm_rate", spm_rate)):
            if not 0 <= rate <= 1:
                raise InputError(f"{name} must be from 0 to 1, got {rate}.")
        _check_choice("spm_layout", spm_layout, SPM_LAYOUTS)
        self._encoder = Encoder(tokenizer)
        self._random = Random(seed)
        self._transform = FimTransform(self._encoder, spm_rate, spm_layout)
        self._format = self._transform.format
        self._seed = self._random.getrandbits(64) if seed is None else seed
        self._worker_seed: int | None = None
        self._fim_rate = fim_rate
        # Report a missing FIM token here instead of at the first document that is split.
        self._encode([*FIM_MARKERS] if fim_rate else [])

    def encode(self, code: str, *, seed: CallSeed = None) -> list[int]:
        """Encode one document, as a FIM example with probability `fim_rate`.

        Args:
            code: The document's text.
            seed: Seed for this call, which makes the result independent of call order.

        Returns:
            The token ids, including the start and end tokens.

        Raises:
            InputError: `code` contains a lone surrogate.
        """
        sampled, layout = self._sample_parts(code, self._get_random(seed))
        return self._encode(
            self._format.arrange(sampled, layout)
            if isinstance(sampled, FimParts)
            else [code, Marker.END]
        )

    def encode_parts(self, prefix: str, middle: str, suffix: str, layout: str = "psm") -> list[int]:
        """Encode a FIM example whose parts the caller has chosen.

        Args:
            prefix: The text before the middle.
            middle: The text to predict.
            suffix: The text after the middle.
            layout: `psm`, `spm` or `spm-joined`.

        Returns:
            The token ids, including the start and end tokens.

        Raises:
            InputError: `layout` is unknown, a FIM token is missing, or the text contains a lone
                surrogate.
        """
        _check_choice("layout", layout, LAYOUTS)
        return self._encode(self._format.arrange(FimParts(prefix, middle, suffix), layout))

    def encode_repository(
        self, name: str, files: Mapping[str, str], style: str = "qwen", *, seed: CallSeed = None
    ) -> list[int]:
        """Encode a repository, applying FIM to each file independently.

        Args:
            name: The repository name.
            files: Each file's code by path, in output order.
            style: `qwen` puts a file's FIM markers after its path, and `starcoder2` before it.
            seed: Seed for this call, which makes the result independent of call order.

        Returns:
            The token ids, including the start and end tokens.

        Raises:
            InputError: `style` is unknown, a marker token is missing, or the text contains a lone
                surrogate.
        """
        _check_choice("style", style, REPOSITORY_STYLES)
        random = self._get_random(seed)
        sampled = [
            RepositoryFile(path, *self._sample_parts(code, random)) for path, code in files.items()
        ]
        return self._encode(self._format.arrange_repository(name, sampled, style))

    def _get_random(self, seed: CallSeed) -> Random:
        if seed is not None:
            seed_values = seed if isinstance(seed, tuple) else (seed,)
            return Random(repr([self._seed, *map(int, seed_values)]))
        # Each DataLoader worker has a copy of this object, so without reseeding all would sample
        # the same spans. PyTorch assigns every worker a new seed in each epoch.
        torch_data = sys.modules.get("torch.utils.data")
        worker = torch_data and torch_data.get_worker_info()
        if worker and worker.seed != self._worker_seed:
            self._worker_seed = worker.seed
            self._random = Random(f"{self._seed} in worker {worker.seed}")
        return self._random

    def _sample_parts(self, code: str, random: Random) -> tuple[str | FimParts, str]:
        if random.random() >= self._fim_rate:
            return code, ""
        layout = self._transform.sample_layout(random)
        return self._transform.sampler.sample(code, random), layout

    def _encode(self, segments: list[Segment]) -> list[int]:
        texts = [segment for segment in segments if isinstance(segment, str)]
        try:
            "".join(texts).encode()
        except UnicodeEncodeError as error:
            raise InputError(
                "The code contains a lone surrogate. Decode the source file as strict UTF-8."
            ) from error
        is_plain = bool(segments) and isinstance(segments[0], str)
        encoder = self._encoder if is_plain else self._transform.segment_encoder
        encoded = iter(encode_flat(encoder, texts).tolist())
        is_fim = Marker.MIDDLE in segments
        fix = "Use a tokenizer that has this token, such as one from `codetok train`."
        ids = list(self._transform.boundary_ids.start)
        for segment in segments:
            if isinstance(segment, str):
                ids += next(encoded)
            else:
                ids.append(self._transform.get_marker_id(segment, fix, is_fim_example=is_fim))
        return ids


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, got '{value}'.")
