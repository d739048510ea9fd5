"""Check an existing GGUF file against the tokenizer that it should contain."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from codetok.chat.diagnostics import render_sample_chats
from codetok.common.text import format_count
from codetok.errors import InputError
from codetok.tokenizer.files.gguf import get_gguf_role_ids
from codetok.tokenizer.files.gguf_header import GgufHeader
from codetok.tokenizer.files.gguf_vocabulary import GgufVocabulary
from codetok.tokenizer.files.pieces import PieceType
from codetok.tokenizer.formatting import format_quoted_list, format_token
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.pretokenization import (
    PRETOKENIZER_BY_LLAMA_CPP_NAME,
    find_equivalent_pretokenizers,
    find_llama_cpp_name,
)
from codetok.tokenizer.roles import find_end_of_turn_token
from codetok.tokenizer.special_tokens import PROMOTED_LITERALS
from codetok.verification.adapters import Runtime, make_llama_cpp_encoder, require_llama_tokenize
from codetok.verification.fidelity import UnsupportedError
from codetok.verification.inspection import Inspection

_PER_TOKEN_TENSORS = (
    "token_embd.weight",
    "output.weight",
    "output.bias",
    "per_layer_token_embd.weight",
)
# A description, and a fix. None selects the default fix, which is to convert the model again.
_MetadataDifference = tuple[str, str | None]


@dataclass(frozen=True)
class GgufFile:
    header: GgufHeader
    path: Path  # the local file, or a local copy of a Hub file's metadata
    vocabulary: GgufVocabulary

    @property
    def name(self) -> str:
        return self.header.name

    def open_runtime(self, program: str | None) -> Runtime:
        """Open llama.cpp on this file, without converting it."""
        program = require_llama_tokenize(program)
        vocabulary = self.vocabulary
        control_ids = [
            id_
            for id_ in range(len(vocabulary.tokens))
            if vocabulary.get_token_type(id_) == PieceType.CONTROL
        ]
        if not control_ids:
            raise UnsupportedError("the file has no control token to use as a probe separator")
        # Use the longest control token, which can't be matched as part of a longer one.
        id_ = max(control_ids, key=lambda id_: len(vocabulary.tokens[id_]))
        encode = make_llama_cpp_encoder(program, self.path, vocabulary.tokens[id_], id_)
        return Runtime(f"pre-tokenizer {vocabulary.pre}", encode, pre=vocabulary.pre)


def check_metadata(
    tokenizer: LoadedTokenizer, gguf: GgufFile, stop_ids: Collection[int], inspection: Inspection
) -> None:
    """Compare `gguf` with `tokenizer`. `stop_ids` are the EOS ids in the model's configs."""
    vocabulary = gguf.vocabulary
    differences = [
        *_compare_tokens(tokenizer, vocabulary),
        *_compare_merges(tokenizer, vocabulary),
        *_compare_pretokenizer(tokenizer, vocabulary),
    ]
    differences += [
        *_compare_roles(tokenizer, vocabulary, stop_ids),
        *_compare_templates(tokenizer, vocabulary),
    ]
    for difference, fix in differences:
        inspection.add_diagnostic("gguf-differs", f"{gguf.name}: {difference}", fix)
    if not differences:
        _check_inference_metadata(tokenizer, gguf, inspection)
    inspection.compared.append(f"the metadata of {gguf.name}")


def check_standalone_gguf(
    tokenizer: LoadedTokenizer, gguf: GgufFile, inspection: Inspection
) -> None:
    """Check `gguf` for internal consistency. `tokenizer` was loaded from that file."""
    vocabulary = gguf.vocabulary
    for role, id_ in vocabulary.role_ids.items():
        if vocabulary.get_role_token(role) is None:
            inspection.add_diagnostic(
                "wrong-role-id", f"{gguf.name}: no token has its {role} id, {id_}."
            )
    _check_inference_metadata(tokenizer, gguf, inspection)


def check_tensors(gguf: GgufFile, inspection: Inspection) -> None:
    """Check that each per-token tensor has exactly one row per token, as llama.cpp requires."""
    header = gguf.header
    if header.is_truncated:
        inspection.add_diagnostic(
            "damaged-file", f"{gguf.name} is truncated before the end of its weights."
        )
    row_counts = {
        name: header.shapes[name][0] for name in _PER_TOKEN_TENSORS if header.shapes.get(name)
    }
    token_count = len(gguf.vocabulary.tokens)
    mismatches = [
        f"{name} has {count:,} rows" for name, count in row_counts.items() if count != token_count
    ]
    if mismatches:
        inspection.add_diagnostic(
            "sizes-disagree",
            f"{gguf.name} has {token_count:,} tokens, and {' and '.join(mismatches)}, so llama.cpp "
            "can't "
            "load it.",
            "Resize the model with `codetok adapt`, and export it again.",
        )
    if row_counts:
        inspection.compared.append(f"the tensors of {gguf.name}")
    elif header.shapes or "split.count" in header.values:
        reason = "it contains no embedding tensor"
        inspection.record_skipped_check(
            f"the tensors of {gguf.name}", reason, "If it is split, merge it."
        )


def _compare_tokens(
    tokenizer: LoadedTokenizer, vocabulary: GgufVocabulary
) -> Iterator[_MetadataDifference]:
    # Converters write the spaces in a SentencePiece model's added tokens as plain spaces.
    normalize = str if vocabulary.is_byte_level else lambda token: token.replace("▁", " ")
    expected = {id_: normalize(token) for token, id_ in tokenizer.vocab.items()}
    actual = {
        id_: normalize(t)
        for id_, t in enumerate(vocabulary.tokens)
        if vocabulary.get_token_type(id_) != PieceType.UNUSED
    }
    if vocabulary.model == "bert":  # Its converter rewrites every token, so compare only ids.
        return
    differing_ids = sorted({id_ for id_, _ in expected.items() ^ actual.items()})
    if differing_ids:
        first_id = differing_ids[0]
        yield (
            f"{format_count(len(differing_ids), 'token')} differ from the tokenizer's. The first "
            f"is id {first_id}: "
            f"{actual.get(first_id, 'absent')!r:.60}, where the tokenizer has "
            f"{expected.get(first_id, 'none')!r:.60}.",
            None,
        )
        return
    marked_normal = (
        t
        for t, id_ in tokenizer.control_tokens.items()
        if vocabulary.get_token_type(id_) == PieceType.NORMAL
    )
    unrecognized = [token for token in marked_normal if token not in PROMOTED_LITERALS]
    if unrecognized:
        yield (
            f"it marks {format_quoted_list(unrecognized)} as ordinary, so llama.cpp splits them.",
            None,
        )


def _compare_merges(
    tokenizer: LoadedTokenizer, vocabulary: GgufVocabulary
) -> Iterator[_MetadataDifference]:
    expected = [f"{left} {right}" for left, right in tokenizer.merges]
    if vocabulary.is_byte_level and expected != vocabulary.merges:
        pairs = enumerate(zip(expected, vocabulary.merges, strict=False))
        first_index = next(
            (index for index, (a, b) in pairs if a != b), min(len(expected), len(vocabulary.merges))
        )
        yield (
            f"its {len(vocabulary.merges):,} merges differ from the tokenizer's {len(expected):,}, "
            f"starting at merge {first_index + 1:,}.",
            None,
        )


def _compare_pretokenizer(
    tokenizer: LoadedTokenizer, vocabulary: GgufVocabulary
) -> Iterator[_MetadataDifference]:
    """Compare the pre-tokenizers if both are known. Unknown ones are left to the id comparison."""
    actual = (
        PRETOKENIZER_BY_LLAMA_CPP_NAME.get(vocabulary.pre) if vocabulary.is_byte_level else None
    )
    expected_name = find_llama_cpp_name(tokenizer)
    names = {
        s.llama_cpp_name for s in find_equivalent_pretokenizers(tokenizer.backend.pre_tokenizer)
    }
    if actual and expected_name and actual.llama_cpp_name not in names:
        yield (
            f"tokenizer.ggml.pre is {vocabulary.pre} but should be {expected_name}, so llama.cpp "
            "splits text differently than in training.",
            f"Convert it again with {expected_name}, or start llama.cpp with "
            f"--override-kv tokenizer.ggml.pre=str:{expected_name}.",
        )


def _compare_roles(
    tokenizer: LoadedTokenizer, vocabulary: GgufVocabulary, stop_ids: Collection[int]
) -> Iterator[_MetadataDifference]:
    role_ids = get_gguf_role_ids(tokenizer)
    prefix_ids, suffix_ids = tokenizer.bos_eos_ids
    adds_bos = bool(prefix_ids or tokenizer.settings.get("add_bos_token"))
    allowed = {role: {id_} for role, id_ in role_ids.items() if role.startswith("fim_")}
    if "eos" in role_ids:
        turn_end = tokenizer.vocab.get(find_end_of_turn_token(tokenizer) or "", role_ids["eos"])
        allowed["eos"] = allowed["eot"] = {role_ids["eos"], turn_end, *stop_ids}
    if "bos" in role_ids and (adds_bos or "bos_token" in (tokenizer.chat_template or "")):
        allowed["bos"] = {role_ids["bos"]}
    for role, ids in allowed.items():
        actual_id = vocabulary.role_ids.get(role)
        if actual_id is not None and actual_id not in ids:
            expected_id = role_ids.get(role, role_ids.get("eos", 0))
            actual_token = vocabulary.get_role_token(role) or "no token"
            yield (
                f"tokenizer.ggml.{role}_token_id is {actual_id} ({actual_token}), but should be "
                f"{expected_id} ({format_token(expected_id, tokenizer)}).",
                "Set that key.",
            )
    if "eos" in role_ids and "eos" not in vocabulary.role_ids:
        yield (
            "id 11 ends generation, because tokenizer.ggml.eos_token_id is unset.",
            f"Use {role_ids['eos']}.",
        )
    adds_eos = bool(suffix_ids or tokenizer.settings.get("add_eos_token"))
    for role, tokenizer_adds, gguf_adds in (
        ("bos", adds_bos, vocabulary.should_add_bos),
        ("eos", adds_eos, vocabulary.add_eos_token),
    ):
        if tokenizer_adds != gguf_adds and vocabulary.model != "bert":
            yield (
                f"llama.cpp {'adds' if gguf_adds else 'omits'} {role.upper()}, unlike the "
                "tokenizer.",
                f"Set tokenizer.ggml.add_{role}_token to {str(tokenizer_adds).lower()}.",
            )


def _compare_templates(
    tokenizer: LoadedTokenizer, vocabulary: GgufVocabulary
) -> Iterator[_MetadataDifference]:
    for name, expected in tokenizer.templates.items():
        actual = vocabulary.templates.get(name, expected)
        if actual == expected:
            continue
        try:
            chats = zip(
                render_sample_chats(tokenizer, expected),
                render_sample_chats(tokenizer, actual),
                strict=True,
            )
        except InputError:
            yield (
                f"its {name} chat template differs, and one of the two is broken.",
                "Fix the template.",
            )
            continue
        pair = next((pair for pair in chats if pair[0] != pair[1]), None)
        if pair:
            yield (
                f"its {name} chat template renders {pair[1]!r:.160}, but the tokenizer's renders "
                f"{pair[0]!r:.160}.",
                "Start llama.cpp with --chat-template-file, or convert it again.",
            )


def _check_inference_metadata(
    tokenizer: LoadedTokenizer, gguf: GgufFile, inspection: Inspection
) -> None:
    vocabulary = gguf.vocabulary
    role_ids = get_gguf_role_ids(tokenizer)
    missing_templates = [name for name in tokenizer.templates if name not in vocabulary.templates]
    if missing_templates:
        names = " and ".join(missing_templates)
        inspection.add_diagnostic(
            "gguf-lacks-template", f"{gguf.name} lacks the {names} chat template."
        )
    for role, id_ in role_ids.items():
        token = format_token(id_, tokenizer)
        actual_id = vocabulary.role_ids.get(role)
        is_missing = (
            role.startswith("fim_") and actual_id is None and token not in PROMOTED_LITERALS
        )
        if is_missing or (role == "padding" and actual_id not in (None, id_)):
            fix = f"Set tokenizer.ggml.{role}_token_id to {id_}."
            inspection.add_diagnostic(
                "gguf-role", f"{gguf.name} doesn't use {token} as {role}.", fix
            )
    stop_tokens = [vocabulary.get_role_token(role) for role in ("eos", "eot", "eom")]
    end_of_turn = find_end_of_turn_token(tokenizer)
    if end_of_turn and end_of_turn not in (*stop_tokens, *PROMOTED_LITERALS):
        inspection.add_diagnostic(
            "does-not-stop",
            f"Chat turns end in {end_of_turn}, and {gguf.name} doesn't stop there.",
            f"Set tokenizer.ggml.eot_token_id to {tokenizer.vocab[end_of_turn]}.",
        )
