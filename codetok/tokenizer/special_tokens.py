"""The literals that tokenizers use for control tokens. No other module defines them."""

from enum import Enum


class Marker(Enum):
    """The role of a control token in a FIM or repository layout."""

    PREFIX = "prefix"
    SUFFIX = "suffix"
    MIDDLE = "middle"
    REPOSITORY = "repository"
    FILE = "file"
    END = "end"
    PAD = "pad"


END_OF_TEXT = "<|endoftext|>"
EOS_LITERALS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>")
PAD_LITERALS = ("<|pad|>", "<pad>", "[PAD]")
MASK_LITERALS = ("<mask>", "[MASK]")
END_OF_MIDDLE_LITERALS = ("▁<EOT>", "<EOT>")  # Code Llama's dedicated end-of-infill token
END_OF_TURN_LITERALS = ("<|im_end|>", "<|eot_id|>")

# The literals that llama.cpp recognises, with codetok's first.
_LLAMA_CPP_MARKERS = {
    Marker.PREFIX: "<|fim_prefix|> <fim_prefix> <fim-prefix> ▁<PRE> <PRE> <｜fim▁begin｜> "
    "<|code_prefix|> <|prefix|>",
    Marker.SUFFIX: "<|fim_suffix|> <fim_suffix> <fim-suffix> ▁<SUF> <SUF> <｜fim▁hole｜> "
    "<|code_suffix|> <|suffix|>",
    Marker.MIDDLE: "<|fim_middle|> <fim_middle> <fim-middle> ▁<MID> <MID> <｜fim▁end｜> "
    "<|code_middle|> <|middle|>",
    Marker.REPOSITORY: "<|repo_name|> <|fim_repo|> <reponame> <fim-repo> <REPO>",
    Marker.FILE: "<|file_sep|>",
    Marker.PAD: "<|fim_pad|> <fim_pad> <fim-pad> <PAD> [PAD]",
}
_OTHER_MARKERS = {
    Marker.PREFIX: "[PREFIX]",
    Marker.SUFFIX: "[SUFFIX]",
    Marker.MIDDLE: "[MIDDLE]",
    Marker.REPOSITORY: "<repo_name>",
    Marker.FILE: "<file_sep> <|file_separator|>",
    Marker.END: " ".join((END_OF_TEXT, *END_OF_MIDDLE_LITERALS, *EOS_LITERALS)),
}
_LLAMA_CPP_CONTROL_LITERALS = (
    "</s> <eos> [EOS] <EOT> _<EOT> [EOT] [e~[ <turn|> <|endoftext|> <|end_of_text|> "
    "<｜end▁of▁sentence｜> <|im_end|> <|end|> <|eot_id|> <|eom_id|> <end_of_turn> "
    "<end_of_utterance> <|return|> <|call|> <|calls|> <|flush|> <|tool_response> "
    "<|start|> <|channel|> <|message|> <|constrain|>"
)
# llama.cpp treats a token with one of these literals as a control token, regardless of its type in
# the file. It matches them before pre-tokenization, and most of them also end generation.
PROMOTED_LITERALS = frozenset(
    " ".join((_LLAMA_CPP_CONTROL_LITERALS, *_LLAMA_CPP_MARKERS.values())).split()
)
# The literals at which every known build of llama.cpp ends generation.
LLAMA_CPP_STOP_LITERALS = (
    END_OF_TEXT,
    "<|end_of_text|>",
    "<|eom_id|>",
    "<end_of_turn>",
    *END_OF_TURN_LITERALS,
)


def get_marker_literals(marker: Marker) -> list[str]:
    """Return the known literals for `marker`. The first is the one that codetok writes."""
    literals = f"{_LLAMA_CPP_MARKERS.get(marker, '')} {_OTHER_MARKERS.get(marker, '')}".split()
    # <reponame> is last because SmolLM2 also has <repo_name>, which goes with its <file_sep>.
    return sorted(literals, key=lambda literal: literal == "<reponame>")


ROLE_LITERALS = frozenset((*PAD_LITERALS, *END_OF_TURN_LITERALS)).union(
    *map(get_marker_literals, Marker)
)
