"""Each file's exclusion and split, according to the lineage records that apply to it."""

import os
from dataclasses import replace
from functools import partial
from itertools import groupby

from codetok.artefact.lineage import Lineage
from codetok.config import Source
from codetok.corpus.holdout import is_key_held_out
from codetok.corpus.lineage.matching import LineageMatcher, RecordMatch
from codetok.corpus.stats import FileListing
from codetok.corpus.storage.datafile import DataFile
from codetok.errors import InputError

EXCLUDED_IN_TRAINING = "excluded in training"
_DEFAULT_HOLDOUT: float = Source.model_fields["holdout"].default


def select_training_files(listing: FileListing, source: Source, matcher: LineageMatcher) -> None:
    """Drop the files that an earlier job excluded, and set each file's hold-out fraction.

    Raises:
        InputError: No file remains, or the files need different `holdout_by` fields.
    """
    matcher.current.is_tree = listing.files[0].format == "tree"
    if matcher.lineage.jobs:
        listing.drop_files(partial(_get_exclusion_reason, matcher, uses_include=True))
    if not listing.files:
        raise InputError(
            f"Every file of {source.label} was excluded when the tokenizer was trained. To read "
            "them, pass --set 'dataset.exclude=[]' --set 'dataset.include=[]'."
        )
    assigner = _SplitAssigner(matcher, source)
    for index, file in enumerate(listing.files):
        fraction = assigner.get_holdout_fraction(file)
        if fraction != source.holdout:
            listing.files[index] = replace(file, holdout_fraction=fraction)


def select_evaluation_files(listing: FileListing, source: Source, lineage: Lineage) -> None:
    """Drop the files that `exclude` kept out of training, unless the source has no others."""
    get_reason = partial(
        _get_exclusion_reason, _create_evaluation_matcher(lineage, source), uses_include=False
    )
    if not all(map(get_reason, listing.files)):
        listing.drop_files(get_reason)


def contains_training_files(listing: FileListing, source: Source, lineage: Lineage) -> bool:
    """Whether a job of `lineage` trained on any of the listed files."""
    matcher = _create_evaluation_matcher(lineage, source)
    assigner = _SplitAssigner(matcher, None)
    return any(
        any(
            match.was_listed
            for match in matcher.match_file(file)
            if match.record is not matcher.current
        )
        and not _get_exclusion_reason(matcher, file, uses_include=True)
        and assigner.get_holdout_fraction(file) < 1
        for file in listing.files
    )


def _create_evaluation_matcher(lineage: Lineage, source: Source) -> LineageMatcher:
    """Create a matcher in which the evaluation's settings do not override the lineage."""
    matcher = LineageMatcher(lineage, source)
    matcher.current.settings = {}
    return matcher


def _get_exclusion_reason(matcher: LineageMatcher, file: DataFile, *, uses_include: bool) -> str:
    """Return the reason if an earlier job excluded the file or its symlink target, or else ""."""
    is_excluded = _is_excluded(matcher, matcher.match_file(file), file, uses_include)
    if file.link_target and not is_excluded:
        target_matches = matcher.match_file(file, follows_link=True)
        is_excluded = _is_excluded(matcher, target_matches, file, uses_include=False)
    return EXCLUDED_IN_TRAINING if is_excluded else ""


def _is_excluded(
    matcher: LineageMatcher, matches: list[RecordMatch], file: DataFile, uses_include: bool
) -> bool:
    uses_exclude = True
    for _, group in groupby(reversed(matches), lambda match: match.job_index):
        job_matches = list(group)
        # Listing has already applied the current job's patterns.
        if job_matches[0].record is not matcher.current and all(
            match.is_excluded(file, uses_include=uses_include, uses_exclude=uses_exclude)
            for match in job_matches
        ):
            return True
        uses_include &= not any("include" in match.record.settings for match in job_matches)
        uses_exclude &= not any(match.record.settings.get("exclude") == () for match in job_matches)
    return False


class _SplitAssigner:
    def __init__(self, matcher: LineageMatcher, source: Source | None) -> None:
        """If `source` is given, a data file that was split by another `holdout_by` is an error."""
        self._matcher = matcher
        self._source = source
        self._repository_paths: dict[str, str | None] = {}

    def get_holdout_fraction(self, file: DataFile) -> float:
        """Return 0 or 1 if the path determines the split, or else a fraction of content hashes."""
        matches = _select_match_per_job(self._matcher.match_file(file, follows_link=True), file)
        fraction = _DEFAULT_HOLDOUT
        key_match = matches[0]  # Its root and `holdout_by` determine the key.
        group_field = key_match.record.settings.get("holdout_by")
        for match in matches:
            fraction = match.record.settings.get("holdout", fraction)
            if match.record.settings.get("holdout_by", group_field) != group_field:
                key_match, group_field = match, match.record.settings["holdout_by"]
        if file.format != "tree":
            source = self._source
            if source and not key_match.record.is_tree and group_field != source.holdout_by:
                raise InputError(
                    f"{file.name} was split with dataset.holdout_by={group_field}, unlike the "
                    f"other files of {source.label}. List it as a separate source, or set "
                    "dataset.holdout_by."
                )
            return fraction
        if group_field == "folder":
            return float(is_key_held_out(key_match.relative_path.partition("/")[0], fraction))
        if key_match.record.holds_out_by_text:
            return fraction
        return float(is_key_held_out(self._get_path_key(file, key_match), fraction))

    def _get_path_key(self, file: DataFile, match: RecordMatch) -> str:
        """Return `repository/path` in a git working tree, or else the path from the root."""
        path = (
            (file.link_target or self._matcher.resolve_path(file)) if file.timestamps else file.name
        )
        directory, _, name = path.rpartition("/")
        repository_path = self._find_repository_path(directory) if file.timestamps else None
        return f"{repository_path}/{name}" if repository_path else match.relative_path or name

    def _find_repository_path(self, directory: str) -> str | None:
        if directory not in self._repository_paths:
            parent, _, name = directory.rpartition("/")
            if os.path.lexists(f"{directory}/.git"):
                self._repository_paths[directory] = name
            else:
                parent_path = self._find_repository_path(parent) if parent else None
                self._repository_paths[directory] = parent_path and f"{parent_path}/{name}"
        return self._repository_paths[directory]


def _select_match_per_job(matches: list[RecordMatch], file: DataFile) -> list[RecordMatch]:
    """Return one match for each job: that of the source which read the file, if any did."""
    if len(matches) == 1:
        return matches
    return [
        max(
            job_matches,
            key=lambda match: match.was_listed and not match.is_excluded(file, uses_include=True),
        )
        for _, job_matches in groupby(matches, lambda match: match.job_index)
    ]
