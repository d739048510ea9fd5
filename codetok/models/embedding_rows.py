"""The plan that initialises each row of a new embedding table from the old table."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from codetok.errors import InputError
from codetok.models.saved import Array
from codetok.tokenizer.alphabets import BYTES, CHARACTERS
from codetok.tokenizer.audit import try_decode_utf8
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.roles import find_end_of_turn_token, find_eos_token, find_marker_token
from codetok.tokenizer.special_tokens import Marker


@dataclass(frozen=True)
class EmbeddingPlan:
    """The source of each new row. A row in neither id mapping is padding."""

    new_to_old_id: dict[int, int]  # the old id of the same token
    subtoken_ids: dict[int, list[int]]  # the old ids that encode a new token; may be empty
    matched_by_role: dict[str, str]  # new literal to old, for kept tokens matched by role
    old_ids: list[int]
    row_count: int

    @classmethod
    def from_tokenizers(
        cls, old: LoadedTokenizer, new: LoadedTokenizer, row_count: int
    ) -> EmbeddingPlan:
        for tokenizer in (old, new):
            _reject_subword_affixes(tokenizer)
        # If two tokens have the same bytes, SentencePiece uses the later one, as this dict does.
        control_ids = set(old.control_tokens.values())
        id_by_bytes = {
            token: id_
            for id_, token in enumerate(old.token_bytes)
            if token and id_ not in control_ids
        }
        new_to_old_id = dict(_iter_identical_tokens(old, new))
        matched_by_role = {}
        used_old_ids = set(new_to_old_id.values())
        for old_token, new_token in zip(
            _list_role_tokens(old), _list_role_tokens(new), strict=True
        ):
            # Two tokens with the same row would split its probability, so assign each row once.
            if (
                old_token
                and new_token
                and new.vocab[new_token] not in new_to_old_id
                and old.vocab[old_token] not in used_old_ids
            ):
                new_to_old_id[new.vocab[new_token]] = old.vocab[old_token]
                matched_by_role[new_token] = old_token
                used_old_ids.add(old.vocab[old_token])
        subtoken_ids = {}
        for id_ in sorted(set(new.vocab.values()) - new_to_old_id.keys()):
            content = new.token_bytes[id_]
            if content in id_by_bytes and id_by_bytes[content] not in used_old_ids:
                new_to_old_id[id_] = id_by_bytes[content]
            else:
                subtoken_ids[id_] = _compute_subtoken_ids(content, old, id_by_bytes)
        return cls(
            new_to_old_id, subtoken_ids, matched_by_role, sorted(old.vocab.values()), row_count
        )

    def apply(self, table: Array, name: str) -> Array:
        """Return the resized `table`: an embedding table, an output layer or an output bias.

        `table` may lack the row of an image placeholder token, which is then set to the mean row.
        """
        new_to_old_id = {
            id_: old_id for id_, old_id in self.new_to_old_id.items() if old_id < len(table)
        }
        is_token = np.isin(np.arange(len(table)), self.old_ids)
        mask = is_token.reshape(-1, *[1] * (table.ndim - 1))
        # The mean row gets the mean logit, so it is rarely sampled. A zero row's logit may be high.
        with np.errstate(invalid="ignore"):
            mean = table.mean(axis=0, dtype=np.float64, where=mask)
        if not np.isfinite(mean).all():
            raise InputError(
                f"{name} contains NaN or infinity. Use an earlier checkpoint of the model."
            )
        new_table: Array = table[[new_to_old_id.get(id_, 0) for id_ in range(self.row_count)]]
        for id_ in set(range(self.row_count)) - new_to_old_id.keys():
            subtoken_ids = self.subtoken_ids.get(id_)
            new_table[id_] = (
                table[subtoken_ids].mean(axis=0, dtype=np.float64) if subtoken_ids else mean
            )
        return new_table


def _reject_subword_affixes(tokenizer: LoadedTokenizer) -> None:
    options = tokenizer.structure.options
    affix = options.continuing_subword_prefix or options.end_of_word_suffix
    if affix:
        raise InputError(
            f"{tokenizer.name} marks subwords with {affix!r:.20}, so its tokens can't be matched "
            "by their bytes. Use a byte-level BPE or SentencePiece tokenizer."
        )


def _iter_identical_tokens(old: LoadedTokenizer, new: LoadedTokenizer) -> Iterator[tuple[int, int]]:
    for token, id_ in new.vocab.items():
        old_id = old.vocab.get(token)
        became_text = token in old.control_tokens and token not in new.added_tokens
        if (
            old_id is not None
            and old.token_bytes[old_id] == new.token_bytes[id_]
            and not became_text
        ):
            yield id_, old_id


def _list_role_tokens(tokenizer: LoadedTokenizer) -> list[str | None]:
    """Return the token of each role, or None, in descending order of priority."""
    tokens = [find_eos_token(tokenizer), find_end_of_turn_token(tokenizer)]
    tokens += [tokenizer.named_tokens.get(f"{role}_token") for role in ("bos", "pad", "unk")]
    tokens += [find_marker_token(tokenizer, marker) for marker in Marker]
    return [token if token in tokenizer.vocab else None for token in tokens]


def _compute_subtoken_ids(
    content: bytes, old: LoadedTokenizer, id_by_bytes: dict[bytes, int]
) -> list[int]:
    """Return the ids that encode `content` in `old`.

    This calls the model directly, because `encode` needs valid UTF-8 and may add a prefix space.
    """
    text = (old.alphabet or CHARACTERS).to_token_string(content)
    if not content or (old.alphabet is not BYTES and try_decode_utf8(content) is None):
        return [
            id_by_bytes[byte_token]
            for byte in content
            if (byte_token := bytes([byte])) in id_by_bytes
        ]
    options = old.structure.options
    unknown_id = old.vocab.get(options.unk_token or "", options.unk_id)
    return [token.id for token in old.backend.model.tokenize(text) if token.id != unknown_id]
