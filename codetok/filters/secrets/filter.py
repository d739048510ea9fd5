"""The `secrets` filter: it drops credential files, and redacts credentials in other documents."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

from codetok.common.languages import is_programming_language
from codetok.common.paths import get_uncompressed_name
from codetok.filters.base import DocumentBatch, DocumentFilter, Redactions
lazy from codetok.filters.secrets.detection import (
    DETECTORS_BY_KEYWORD,
    LONG_VALUE_DETECTORS_BY_KEYWORD,
    Secret,
)
lazy from codetok.filters.secrets.redaction import ValueSearcher, collect_values, redact
lazy from codetok.kernels import filters as kernels
lazy from codetok.kernels.texts import TextBatch

SECRETS_FILE = "secrets file"

_FILE_NAME = re.compile(
    r"""\.env(\..*)? | .*\.env | \.envrc | id_(rsa|dsa|ecdsa|ed25519)(_\w+)? | ssh_host_\w+_key
    | \.(npmrc|pypirc|pgpass|dockercfg|git-credentials|s3cfg|boto|vault-token|my\.cnf)
    | [._]netrc | \.?htpasswd | kubeconfig
    | .*\.(key|ppk|p8|p12|pfx|jks|keytab|tfstate(\.backup)?)
    | \.?(secrets?|credentials)\.(json|ya?ml|toml|ini|txt|properties|tfvars)
    | client_secret.*\.json""",
    re.VERBOSE,
)
_FILE_PATH = re.compile(
    r"(^|/)(\.ssh/[^/]+|\.gnupg/.+|\.aws/credentials|\.kube/config|\.docker/config\.json"
    r"|\.(cargo|gem)/credentials)$"
)
_KEY_FILE_START = re.compile(
    rb"\s*(?:-{4,5} ?BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY|PuTTY-User-Key-File-)"
)


class SecretFilter(DocumentFilter):
    name = "secrets"
    drop_reasons = (SECRETS_FILE,)
    is_default_for_data_files = True
    is_overridable = False

    def check_path(self, path: str, size: float) -> str:
        is_hidden = "/." in path or path.startswith(".")
        is_match = _FILE_NAME.fullmatch(get_uncompressed_name(path)) or (
            is_hidden and _FILE_PATH.search(path)
        )
        return SECRETS_FILE if is_match else ""

    def check_batch(self, batch: DocumentBatch) -> dict[int, str]:
        heads = batch.iter_heads(_build_key_file_keywords())
        return {index: SECRETS_FILE for index, head in heads if _KEY_FILE_START.match(head)}

    def redact_batch(self, batch: DocumentBatch) -> tuple[dict[int, bytes], Redactions]:
        secrets = _find_secrets(batch)
        values = {index: collect_values(batch.texts[index], secrets[index]) for index in secrets}
        # A conversation is packed from its record, which also has its tool calls.
        redactions = redact_records(batch.records, values) if batch.records else {}
        redacted_texts: dict[int, bytes] = {}
        for index in values:
            text = batch.texts[index]
            matches = [*secrets.get(index, ()), *ValueSearcher(values[index]).find_all(text)]
            if matches:
                redacted_texts[index], redactions[index] = redact(text, matches)
        return redacted_texts, redactions


@cache
def _build_key_file_keywords() -> kernels.KeywordTable:
    return kernels.build_keyword_table([b"-begin ", b"- begin", b"putty-u"], [])


@cache
def _build_secret_keywords() -> kernels.KeywordTable:
    return kernels.build_keyword_table(
        list(DETECTORS_BY_KEYWORD), list(LONG_VALUE_DETECTORS_BY_KEYWORD)
    )


def _find_secrets(batch: DocumentBatch) -> dict[int, list[Secret]]:
    """Run each keyword's detector where the kernel finds that keyword."""
    detectors = [*DETECTORS_BY_KEYWORD.values(), *LONG_VALUE_DETECTORS_BY_KEYWORD.values()]
    secrets = defaultdict(list)
    current_index = start = -1
    for index, offset, keyword_index in batch.find_keywords(_build_secret_keywords()).tolist():
        if index != current_index:
            current_index = index
            text = batch.texts[index]
            start = int(batch.spans[index, 0])
            is_code = partial(_is_code, batch, index)
        if secret := detectors[keyword_index](text, offset - start, is_code):
            secrets[index].append(secret)
    return secrets


def _is_code(batch: DocumentBatch, index: int) -> bool:
    language = batch.get_language(index)
    return is_programming_language(language) if language else not batch.are_files


def redact_records(records: Mapping[int, Any], values: dict[int, dict[bytes, str]]) -> Redactions:
    """Redact every string of each record in place, and return the redactions by the record's key.

    `values` contains the known secret values, by the same keys. New values are added to it.
    """
    slots = [(row, *slot) for row, record in records.items() for slot in _iter_strings(record)]
    # The key goes before its string, because a name such as `password` is what identifies a secret.
    labels = [f"{key}: ".encode(errors="replace") for _, _, key in slots]
    strings = [container[key].encode(errors="surrogatepass") for _, container, key in slots]
    labelled = TextBatch.from_sequence(
        [label + string for label, string in zip(labels, strings, strict=True)]
    )
    secrets = _find_secrets(DocumentBatch(labelled, lambda index: ""))
    for index, matches in secrets.items():
        values.setdefault(slots[index][0], {}).update(collect_values(labelled[index], matches))
    searchers = {row: ValueSearcher(kinds) for row, kinds in values.items()}
    redactions: Redactions = {}
    for index, (row, container, key) in enumerate(slots):
        if row not in searchers:
            continue
        label_length = len(labels[index])
        matches = list(searchers[row].find_all(strings[index]))
        for start, stop, kind in secrets.get(index, ()):
            matches += (
                [Secret(max(start - label_length, 0), stop - label_length, kind)]
                if stop > label_length
                else []
            )
        if matches:
            text, string_redactions = redact(strings[index], matches)
            container[key] = text.decode(errors="surrogatepass")
            redactions.setdefault(row, []).extend(string_redactions)
    return redactions


def _iter_strings(record: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the container and key of each string in nested dicts and lists."""
    pending = [record]
    while pending:
        container = pending.pop()
        for key, value in (
            container.items() if isinstance(container, dict) else enumerate(container)
        ):
            if isinstance(value, str):
                yield container, key
            elif isinstance(value, dict | list):
                pending.append(value)
