"""Publish a tokenizer: stage an explicit list of files, verify them and commit them."""

import logging
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from codetok.artefact.manifest import (
    EXPORT_FILE_NAMES,
    EXPORTS_DIRECTORY,
    MANIFEST_FILE,
    read_manifest,
)
from codetok.common.files import write_atomically
from codetok.diagnostics import Policy, select_failures
from codetok.errors import CodetokError, InputError
from codetok.filters.secrets.tokens import format_masked_token, is_high_confidence_key
from codetok.hub import Hub
from codetok.jobs.export import export
from codetok.models.files import ModelFiles, is_weights_file
from codetok.publish.card import build_model_card, is_unedited_card
from codetok.publish.upload import PushTarget, check_push, normalize_repo_id, upload_files
from codetok.tokenizer.directory import TEMPLATES_DIRECTORY
from codetok.tokenizer.download import VOCABULARY_FILES
from codetok.tokenizer.edits import clear_saved_limits
from codetok.tokenizer.files.hf import serialize_hf_files
from codetok.tokenizer.load import TokenizerLike, load_from_hub, load_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.verification.compare import compare_tokenizers
from codetok.verification.inspection import Inspection
from codetok.verification.model import check_model
from codetok.verification.verify import Verification, verify

logger = logging.getLogger(__name__)

_MAX_SECRETS_SHOWN = 3
# If an earlier push left these in the repository, they describe a different tokenizer.
_TOKENIZER_FILES = (
    *("chat_template.jinja", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", "tekken.json", *EXPORT_FILE_NAMES.values()),
)


@dataclass(frozen=True, kw_only=True)
class PushResult:
    """The result of `push`."""

    repo_id: str
    private: bool
    files: dict[str, int]  # sizes in bytes, by name
    card: str
    verification: Verification
    commit_url: str | None  # None after a dry run


def push(
    tokenizer: TokenizerLike,
    repo_id: str | None,
    *,
    private: bool = True,
    force: bool = False,
    strict: bool = False,
    allow: Sequence[str] = (),
    dry_run: bool = False,
    llama_tokenize: str | Path | None = None,
    hub: Hub | None = None,
) -> PushResult:
    """Verify a tokenizer, then upload it to the Hub in one commit with a model card.

    An existing model card is replaced only if codetok wrote it and it is unedited.

    Args:
        tokenizer: The tokenizer to publish.
        repo_id: The repository, such as "your-name/code-tokenizer".
        private: Create the repository as private, and refuse to push to a public one.
        force: Push even if the tokenizer was trained on the fallback corpus, fails verification,
            doesn't match the repository's weights, or has a secret-like token in a public push.
        strict: Treat verification warnings as failures.
        allow: Diagnostic codes that never fail verification.
        dry_run: Verify and build the model card without uploading. This needs no Hub token or
            network.
        llama_tokenize: The path of llama.cpp's `llama-tokenize`. By default, PATH is searched.
        hub: The Hub client.

    Returns:
        The file sizes, the model card, the verification result and the commit URL.

    Raises:
        InputError: `repo_id` is invalid, or the Hub token is missing or lacks write access.
        CodetokError: A check blocked the push, or the upload failed.
    """
    policy = Policy.from_options(strict, allow)
    hub = hub or Hub()
    repo_id = normalize_repo_id(repo_id)
    loaded = clear_saved_limits(load_tokenizer(tokenizer, hub=hub))
    manifest = read_manifest(loaded.directory)
    retry_command = _format_retry_command(loaded.name, repo_id, private, policy)
    if manifest and manifest.demonstration and not force:
        raise CodetokError(
            f"Not pushed: {loaded.name} was trained on the fallback corpus. Train on your own data "
            f"with --data, or push it anyway: {retry_command} --force"
        )
    secret_tokens = [] if private or force else _find_secret_tokens(loaded)
    if secret_tokens:
        raise CodetokError(
            f"Not pushed: {loaded.name} has tokens that look like keys or passwords: "
            f"{', '.join(secret_tokens[:_MAX_SECRETS_SHOWN])}. Retrain with `--set "
            f"dataset.clean=true`, or if they are not secrets: {retry_command} --force"
        )
    target = None if dry_run else check_push(repo_id, hub, private=private, is_untrained=False)
    repo_id = target.repo_id if target else repo_id
    mismatch = _find_model_mismatch(loaded, target, hub) if target and not force else None
    if mismatch:
        raise CodetokError(
            f"Not pushed: {repo_id} contains model weights, and {mismatch.rstrip('.')}. Choose "
            f"another repository, or if you will replace the weights too: {retry_command} --force"
        )
    files, verification = _stage_and_verify_files(loaded, policy, llama_tokenize)
    if verification.verdict == "FAILED" and not force:
        failures = select_failures(verification.faults)
        failure_messages = " ".join(f"[{failure.code}] {failure.message}" for failure in failures)
        codes = ",".join(dict.fromkeys(failure.code for failure in failures))
        raise CodetokError(
            f"Not pushed: verification failed. {failure_messages} Run `codetok verify` for "
            f"details. To push anyway: {retry_command} --allow {codes}"
        )
    _log_verification_warnings(verification)
    card = build_model_card(repo_id, loaded, manifest, verification)
    files["README.md"] = card.encode()
    url = None
    if target:
        if "README.md" in target.files and not is_unedited_card(_fetch_remote_card(target, hub)):
            del files["README.md"]
            logger.warning(
                "The model card of %s was not replaced, because it was written or edited outside "
                "codetok.",
                repo_id,
            )
        _warn_about_stale_files(target, files)
        try:
            url = upload_files(repo_id, files, hub, private=private)
        except CodetokError as error:
            raise CodetokError(
                f"{error} Your local files are unchanged. Retry with the same Hub token: "
                f"{retry_command}{' --force' if force else ''}"
            ) from None
    sizes = {name: len(content) for name, content in files.items()}
    return PushResult(
        repo_id=repo_id,
        private=private,
        files=sizes,
        card=card,
        verification=verification,
        commit_url=url,
    )


def _find_secret_tokens(tokenizer: LoadedTokenizer) -> list[str]:
    tokens = ((tokenizer.token_bytes[id_], id_) for id_ in tokenizer.ordinary_tokens.values())
    return [
        format_masked_token(token, id_) for token, id_ in tokens if is_high_confidence_key(token)
    ]


def _find_model_mismatch(tokenizer: LoadedTokenizer, target: PushTarget, hub: Hub) -> str | None:
    """Return why the weights in `target` don't match `tokenizer`, or None if they do."""
    if not any(map(is_weights_file, target.files)):
        return None
    if not set(VOCABULARY_FILES) & set(target.files):
        inspection = Inspection()
        check_model(
            tokenizer, ModelFiles(list(target.files), None, target.repo_id, hub), inspection
        )
        return next(
            (
                f"they don't match the tokenizer. {f.message}"
                for f in select_failures(inspection.diagnostics)
            ),
            None,
        )
    try:
        remote_tokenizer = load_from_hub(target.repo_id, hub)
    except InputError as error:
        return f"their tokenizer can't be loaded for comparison. {error}"
    parts = [
        part.part
        for part in compare_tokenizers(tokenizer, remote_tokenizer).differences
        if part.changes_ids
    ]
    if tokenizer.vocab != remote_tokenizer.vocab:
        parts.append("vocabulary")
    return f"their tokenizer differs in: {', '.join(dict.fromkeys(parts))}" if parts else None


def _fetch_remote_card(target: PushTarget, hub: Hub) -> str:
    return hub.download_model_file(target.repo_id, "README.md").read_text("utf-8", "replace")


def _format_retry_command(name: str, repo_id: str, private: bool, policy: Policy) -> str:
    tokenizer = f"./{name}" if name.startswith("-") else name
    flags = [] if private else ["--public"]
    flags += ["--strict"] if policy.strict else []
    flags += ["--allow", ",".join(sorted(policy.allowed))] if policy.allowed else []
    return shlex.join(["codetok", "push", tokenizer, "--repo", repo_id, *flags])


def _stage_and_verify_files(
    tokenizer: LoadedTokenizer, policy: Policy, llama_tokenize: str | Path | None
) -> tuple[dict[str, bytes], Verification]:
    """Stage the files to upload in a temporary directory, and verify that directory."""
    with tempfile.TemporaryDirectory() as temp_directory:
        staging_directory = Path(temp_directory)
        for name, content in serialize_hf_files(tokenizer, keep_settings=True).items():
            write_atomically(staging_directory / name, content)
        staged = replace(tokenizer, directory=staging_directory, repo_id=None)
        # `verify` reads the manifest to see whether codetok trained the tokenizer. The manifest is
        # not uploaded.
        if tokenizer.directory and (tokenizer.directory / MANIFEST_FILE).is_file():
            shutil.copy(tokenizer.directory / MANIFEST_FILE, staging_directory)
        verification = verify(
            staged,
            strict=policy.strict,
            allow=policy.allowed,
            llama_tokenize=llama_tokenize,
            long_runs=False,
        )
        for format, name in EXPORT_FILE_NAMES.items():
            source_directory = tokenizer.directory
            if source_directory and (source_directory / EXPORTS_DIRECTORY / name).is_file():
                # Export again, because the existing file may be from an earlier tokenizer.
                try:
                    export(staged, format, staging_directory, llama_tokenize=llama_tokenize)
                except CodetokError as error:
                    logger.warning("Skipped %s: %s", name, error)
        (staging_directory / MANIFEST_FILE).unlink(missing_ok=True)
        paths = filter(Path.is_file, sorted(staging_directory.rglob("*")))
        return {
            p.relative_to(staging_directory).as_posix(): p.read_bytes() for p in paths
        }, verification


def _log_verification_warnings(verification: Verification) -> None:
    for check in verification.runtimes:
        if check.status == "unsupported":
            logger.warning("%s: %s. %s", check.runtime, check.status, check.reason)
    for diagnostic in verification.faults:
        logger.warning("[%s] %s", diagnostic.code, diagnostic.message)


def _warn_about_stale_files(target: PushTarget, files: dict[str, bytes]) -> None:
    repo_id = target.repo_id
    tokenizer_files = (
        n for n in target.files if n in _TOKENIZER_FILES or n.startswith(f"{TEMPLATES_DIRECTORY}/")
    )
    stale = [name for name in tokenizer_files if name not in files]
    if stale:
        logger.warning(
            "%s still contains older files that may not match: %s.", repo_id, ", ".join(stale)
        )
    if "config.json" in target.files:
        logger.warning(
            "The repository's config.json can make AutoTokenizer replace the pre-tokenizer. After "
            "the push, run: codetok verify %s",
            repo_id,
        )
