"""The schema of eval.json. Fields may be added, but existing fields must keep their meaning.

Each row names its tokenizer and dataset. The evaluated tokenizer is first in every list.
"""

from typing import Literal

from msgspec import Struct, field

from codetok.artefact.manifest import CleaningStats
from codetok.chat.scanner.lengths import ContextTruncation
from codetok.chat.scanner.pairs import PreferenceStats
from codetok.chat.scanner.result import BoundaryMergeStats
from codetok.common.text import format_count, format_sample_size
from codetok.diagnostics import Diagnostic

FORMAT_VERSION = 1
EVAL_JSON = "eval.json"
# Label of a tokenizer built by codetok, whose directory name (e.g. "artefacts") is uninformative.
OWN_LABEL = "Yours"

DatasetKind = Literal["code", "text", "chat", "preference", "parallel"]
DatasetOrigin = Literal["held-out", "hub", "files", "bundled"]
TokenizerRole = Literal["ours", "baseline", "without superwords"]
ComparisonOutcome = Literal["fewer", "more", "unclear"]


class TokenizerInfo(Struct):
    name: str
    label: str  # short name for tables and charts
    role: TokenizerRole
    vocab_size: int
    sha256: str  # of tokenizer.json


class DatasetInfo(Struct):
    name: str
    kind: DatasetKind
    origin: DatasetOrigin
    documents: int
    bytes: int
    fields: list[str] = []  # source fields of the text
    skipped: dict[str, int] = {}  # row counts by skip reason
    stands_in_for: list[str] = []  # unavailable datasets that this bundled sample replaces
    is_sample: bool = False
    total_documents: int | None = None  # population size of a sample, if known
    total_is_exact: bool = True
    was_trained_on: bool = False

    @property
    def unit(self) -> str:
        nouns = {"chat": "chat row", "preference": "preference row", "parallel": "language"}
        return nouns.get(self.kind, "document")

    @property
    def count_description(self) -> str:
        if not self.is_sample:
            return format_count(self.documents, self.unit)
        total = self.total_documents
        return format_sample_size(self.documents, self.unit, total, is_exact=self.total_is_exact)


class Compression(Struct):
    tokenizer: str
    dataset: str
    documents: int
    bytes: int
    characters: int
    words: int
    tokens: int
    bytes_per_token: float
    characters_per_token: float
    fertility: float


class LanguageCompression(Struct):
    """Compression for one language. A dataset's rows sum to its `Compression` counts."""

    tokenizer: str
    dataset: str
    language: str
    documents: int
    bytes: int
    tokens: int
    bytes_per_token: float


class Nsl(Struct):
    """Normalised sequence length: the evaluated tokenizer's token count over a baseline's.

    `low` and `high` bound the 95% confidence interval, and are None for a single document.
    """

    baseline: str
    dataset: str
    nsl: float
    low: float | None = None
    high: float | None = None


class BigramMetrics(Struct):
    tokenizer: str
    dataset: str
    bits_per_byte: float
    fitted_bytes: int
    scored_bytes: int


class SequenceLengths(Struct):
    """Token counts of rendered conversations: a `Scan` without its locations and preview."""

    tokenizer: str
    dataset: str
    template: str
    rows: int
    max: int
    mean: float
    p50: float
    p95: float
    p99: float
    recommended_max_seq_length: int | None  # None for a sample, which may miss the longest row
    warnings: list[str]  # about the template
    refused: dict[str, int] = {}  # counts of rows that the template rejects, by reason
    dropped: dict[str, int] = {}  # row counts by the content that the template drops
    notes: dict[str, int] = {}  # counts of measured rows, by note
    unused_columns: list[str] = []
    tokens_by_role: dict[str, int] = {}
    template_tokens: int = 0
    contexts: list[ContextTruncation] = []
    boundary_merges: BoundaryMergeStats | None = None
    rows_spelling_special_tokens: int = 0
    preference: PreferenceStats | None = None
    is_sample: bool = False  # If true, `max` covers only the sample.


class RoundTrip(Struct):
    tokenizer: str
    dataset: str
    documents: int = 0
    changed: int = 0
    example: tuple[str, str] | None = None  # short (original, decoded) excerpts


class TokenCost(Struct):
    count: int  # of lines, names, literals or comments
    bytes: int
    tokens: int
    tokens_each: float


class CodeMetrics(Struct):
    tokenizer: str
    datasets: list[str]
    documents: int
    bytes: int
    lexical_tokens: int
    lexer_alignment: float
    indentation: dict[str, TokenCost]  # a style that the code doesn't use is absent
    constructs: dict[str, TokenCost]


class ProbeMetrics(Struct):
    """Metrics on fixed probe texts, independent of the datasets."""

    tokenizer: str
    tokens: dict[str, list[str]]  # each probe, split at token boundaries
    keywords: int
    split_keywords: list[str]
    split_keywords_after_space: list[str]
    whitespace_merges: bool


class FimToken(Struct):
    role: str
    token: str | None  # None when absent
    atomic: bool


class FimMetrics(Struct):
    tokenizer: str
    tokens: list[FimToken]
    datasets: list[str] = []
    excerpts: int = 0  # distinct count; a short text is resampled with different cursors
    bytes: int = 0
    extra_tokens: dict[str, float] = {}  # mean overhead per example, by layout
    cursor_anywhere: float | None = None  # fraction of cursors that change earlier tokens
    cursor_at_line_end: float | None = None
    cursor_at_line_start: float | None = None
    cursor_after_indent: float | None = None


class TokenExamples(Struct):
    """The number of tokens in a category, and the first few as examples."""

    count: int
    examples: list[str]


class RareTokenMetrics(Struct):
    below: int  # A token with fewer occurrences is rare.
    training_tokens: int
    judged: int  # number of learned tokens, excluding superwords
    share: float
    tokens: TokenExamples


class VocabularyMetrics(Struct):
    tokenizer: str
    bytes: int  # size of the text on which the next four fields were measured
    used: int
    coverage: list[tuple[int, float]]  # (N, fraction of occurrences covered by the top N tokens)
    utilisation: float
    renyi_efficiency: float
    unreachable: TokenExamples | None  # None when the tokenizer can't be audited
    partial_utf8: TokenExamples | None
    missing_bytes: int | None
    longest: list[str]
    longest_bytes: int
    secret_like: TokenExamples
    rare: RareTokenMetrics | None = None
    chat_only_special: list[str] = []
    chat_only_rare: TokenExamples | None = None


class Parity(Struct):
    tokenizer: str
    dataset: str
    reference: str
    tokens: dict[str, int]  # by language
    ratios: dict[str, float]
    gini: float


class MixtureFraction(Struct):
    source: str
    asked: float | None
    reached: float
    dataset: str | None  # name of the source's hold-out dataset


class CleanedSource(Struct):
    source: str
    cleaning: CleaningStats


class SuperwordMetrics(Struct):
    """Each pair is (with superwords, without)."""

    count: int
    dataset: str
    saving: float
    bits_per_byte: tuple[float, float] | None
    lexer_alignment: tuple[float, float] | None
    cursor_anywhere: tuple[float, float] | None
    cursor_at_line_end: tuple[float, float] | None
    cursor_at_line_start: tuple[float, float] | None = None
    cursor_after_indent: tuple[float, float] | None = None
    vocab_sizes: tuple[int, int] | None = None
    savings: dict[str, float] = {}  # by dataset in `deciding_sets`; `saving` is the first value


class ThresholdCheck(Struct):
    """The result of checking one threshold. An unmeasured threshold counts as missed."""

    key: str
    dataset: str | None
    limit: float
    value: float | None
    met: bool
    why_not_measured: str = ""


class SkippedMetric(Struct):
    what: str
    reason: str


class BaselineComparison(Struct):
    """A comparison on one dataset with the baseline that needs the fewest tokens."""

    best: Nsl
    outcome: ComparisonOutcome
    beaten: int  # number of baselines that need significantly more tokens


class Conclusion(Struct):
    headline: str = ""
    detail: str = ""
    dataset: str = ""  # the first dataset that the headline covers
    findings: list[Diagnostic] = []
    standings: list[BaselineComparison] = []
    doubts: list[str] = []  # caveats on the headline
    next_step: str = ""
    # Diagnostic codes: missed thresholds and, with `strict`, all defects and warnings.
    failures: list[str] = []


class Evaluation(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    codetok_version: str
    created: str
    suite: str
    seed: int
    trained_on: str = ""  # the corpus that codetok trained, extended or pruned it on
    verdict: Conclusion = field(default_factory=Conclusion)
    thresholds: list[ThresholdCheck] = []
    not_measured: list[SkippedMetric] = []
    tokenizers: list[TokenizerInfo] = []
    datasets: list[DatasetInfo] = []
    compression: list[Compression] = []
    languages: list[LanguageCompression] = []  # only for multi-language datasets
    nsl: list[Nsl] = []
    prediction: list[BigramMetrics] = []
    lengths: list[SequenceLengths] = []
    code: list[CodeMetrics] = []
    probes: list[ProbeMetrics] = []
    fim: list[FimMetrics] = []
    vocabulary: list[VocabularyMetrics] = []
    round_trip: list[RoundTrip] = []
    parity: list[Parity] = []
    mixture: list[MixtureFraction] = []
    cleaned: list[CleanedSource] = []
    groups_held_out: list[str] = []  # with `holdout_by`
    superwords: SuperwordMetrics | None = None

    @property
    def missed_thresholds(self) -> list[ThresholdCheck]:
        """The threshold checks that failed or could not be measured."""
        return [check for check in self.thresholds if not check.met]

    @property
    def passed(self) -> bool:
        """Whether no threshold was missed and, with `strict`, no defect or warning was found."""
        return not self.verdict.failures

    @property
    def is_a_demonstration(self) -> bool:
        """Whether the tokenizer comes from a fallback run."""
        return any(diagnostic.code == "demonstration" for diagnostic in self.verdict.findings)

    @property
    def deciding_sets(self) -> list[DatasetInfo]:
        """The datasets used for the conclusion, or the first dataset if none qualifies.

        Bundled samples are too small, and parallel text is evaluated by parity instead.
        """
        datasets = [d for d in self.datasets if d.origin != "bundled" and d.kind != "parallel"]
        return datasets or self.datasets[:1]

    def info(self, tokenizer: str) -> TokenizerInfo:
        """Return the `TokenizerInfo` whose name is `tokenizer`."""
        return next(info for info in self.tokenizers if info.name == tokenizer)

    def changes_text(self, tokenizer: str, dataset: str) -> bool:
        """Return whether the named tokenizer fails a round trip on the named dataset."""
        key = (tokenizer, dataset)
        return any(row.changed for row in self.round_trip if (row.tokenizer, row.dataset) == key)
