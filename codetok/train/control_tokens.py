"""The control tokens, pad token and chat template that `extend` adds to a tokenizer."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from codetok.config import Training
from codetok.errors import InputError
from codetok.messages.templates.render import ChatTemplate
from codetok.messages.templates.source import load_template_source
from codetok.tokenizer.build import check_special_tokens
from codetok.tokenizer.edits import insert_added_tokens
from codetok.tokenizer.formatting import format_quoted_list
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.roles import find_eos_token, find_marker_token
from codetok.tokenizer.spec import AddedToken
from codetok.tokenizer.special_tokens import Marker, get_marker_literals

logger = logging.getLogger(__name__)

_FIM_MARKERS = (Marker.PREFIX, Marker.MIDDLE, Marker.SUFFIX)


@dataclass(frozen=True)
class ControlTokenSettings:
    tokens: list[str]  # tokens to make special; the base may already contain some
    pad_token: str | None
    chat_template: str | None  # the template's source text

    @classmethod
    def from_arguments(
        cls,
        base: LoadedTokenizer,
        training: Training,
        fim: bool,
        special: Sequence[str],
        pad_token: str | None,
        chat_template: str | Path | None,
    ) -> ControlTokenSettings:
        """Resolve the settings. An omitted argument falls back to a non-default `training` key."""
        overrides = training.model_dump(exclude_defaults=True)
        special = (
            [special]
            if isinstance(special, str)
            else special or overrides.get("special_tokens", ())
        )
        pad_token = pad_token or overrides.get("pad_token")
        name = chat_template or overrides.get("chat_template")
        source = load_template_source(name) if name else None
        if pad_token and pad_token == find_eos_token(base):
            raise InputError(
                f"The pad token must differ from EOS ({pad_token}): masking padding would also "
                "mask EOS in the loss. Choose another pad token."
            )
        tokens = [
            *(_find_missing_fim_tokens(base) if fim else ()),
            *special,
            *filter(None, [pad_token]),
        ]
        if source:
            tokens += ChatTemplate(
                source, str(name), base.named_tokens, [*base.control_tokens, *tokens]
            ).markers
        new_tokens = [token for token in tokens if token not in base.added_tokens]
        short_tokens = [token for token in new_tokens if len(token) < 2]
        if short_tokens:
            raise InputError(
                f"--special: {short_tokens[0]!r} is too short. Use at least two characters."
            )
        check_special_tokens(new_tokens, "--special")
        return cls(list(dict.fromkeys(tokens)), pad_token, source)

    @property
    def is_fim_only(self) -> bool:
        return set(self.tokens) <= {get_marker_literals(marker)[0] for marker in _FIM_MARKERS}

    def apply_to(self, tokenizer: LoadedTokenizer) -> LoadedTokenizer:
        """Apply the settings to `tokenizer`, which must already contain all of `tokens`.

        A token that is not special becomes special and keeps its id.
        """
        non_special_tokens = [
            token for token in self.tokens if token not in tokenizer.special_tokens
        ]
        if non_special_tokens:
            logger.warning(
                "Marked existing tokens as special, keeping their ids: %s.",
                format_quoted_list(non_special_tokens),
            )
            ids = {AddedToken(token): tokenizer.vocab[token] for token in non_special_tokens}
            tokenizer = insert_added_tokens(tokenizer, ids)
        if self.pad_token:
            # Setting any named token would hide the implicit EOS of a tokenizer such as GPT-2's.
            eos = None if tokenizer.named_tokens else find_eos_token(tokenizer)
            implicit_tokens = dict.fromkeys(("bos_token", "eos_token"), eos) if eos else {}
            settings = tokenizer.settings | implicit_tokens | {"pad_token": self.pad_token}
            tokenizer = replace(tokenizer, settings=settings)
        if self.chat_template:
            if tokenizer.templates:
                logger.warning(
                    "Replaced the base chat templates: %s.", ", ".join(tokenizer.templates)
                )
            tokenizer = replace(tokenizer, chat_template=self.chat_template, named_templates={})
        return tokenizer


def _find_missing_fim_tokens(base: LoadedTokenizer) -> list[str]:
    missing_markers = [marker for marker in _FIM_MARKERS if not find_marker_token(base, marker)]
    if not missing_markers:
        logger.info("%s already has FIM tokens.", base.name)
    return [
        find_marker_token(base, marker, include_ordinary=True) or get_marker_literals(marker)[0]
        for marker in missing_markers
    ]
