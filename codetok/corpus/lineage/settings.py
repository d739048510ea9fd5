"""The settings that a source inherits from the jobs that read its files before."""

import json
import logging
from typing import Any

from codetok.artefact.lineage import SourceLineage
from codetok.common.paths import iter_local_roots
from codetok.config import Source
from codetok.corpus.lineage.matching import LineageMatcher
from codetok.corpus.storage.datafile import detect_format

logger = logging.getLogger(__name__)

_PATTERN_KEYS = ("include", "exclude")


def inherit_settings(source: Source, matcher: LineageMatcher) -> Source:
    """Return `source` with the recorded value of each key that the user did not set."""
    explicit = matcher.current.settings
    inherited: dict[str, Any] = {}
    for job in matcher.lineage.jobs:
        candidates = [_get_inheritable_settings(record, source, matcher) for record in job]
        covering = [settings for settings in candidates if settings is not None]
        if len(covering) > 1:
            # A mixture can split one root between sources. Their patterns then apply per file.
            covering = [_drop_patterns(explicit if explicit in covering else covering[0])]
        inherited = _override_settings(inherited, covering[0] if covering else {})
    effective = _override_settings(inherited, explicit)
    for key, value in inherited.items():
        setting = f"dataset.{key}={json.dumps(value)}"
        if effective[key] != value and not (key == "exclude" and effective[key]):
            logger.warning(
                "%s was trained on with %s, which this job overrides.", source.label, setting
            )
        elif value != getattr(source, key):
            logger.info("%s is read with %s, as in training.", source.label, setting)
    return source.model_copy(update=effective)


def _get_inheritable_settings(
    record: SourceLineage, source: Source, matcher: LineageMatcher
) -> dict[str, Any] | None:
    """Return the settings that apply to all of `source`, or None if `record` does not cover it."""
    if record.identity == matcher.current.identity:
        return record.settings
    roots = list(iter_local_roots(source.paths))
    if not roots or len(roots) < len(source.paths):
        return None
    if record.is_tree and all(detect_format(location) != "tree" for location, _ in roots):
        return None
    if matcher.current.roots.keys() <= record.roots.keys():
        return record.settings
    for _, root in roots:
        if not any(
            match.record is record for match in matcher.match_directory(str(root.resolve()))
        ):
            return None
    # Patterns and top-level directories are relative to the record's root, so they apply per file.
    settings = _drop_patterns(record.settings)
    return {k: v for k, v in settings.items() if (k, v) != ("holdout_by", "folder")}


def _drop_patterns(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _PATTERN_KEYS}


def _override_settings(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    merged = earlier | later
    if later.get("exclude"):
        merged["exclude"] = tuple(dict.fromkeys((*earlier.get("exclude", ()), *later["exclude"])))
    return merged
