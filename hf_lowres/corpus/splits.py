"""Selection of dev and test pairs, and removal of their duplicates and near-duplicates from the training data."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from hf_lowres.corpus.cleaning import MAX_DROP_RATIO
from hf_lowres.corpus.documents import find_stock_phrases, join_document_sources
from hf_lowres.corpus.near_duplicates import MIN_SIMILARITY, NearDuplicateIndex
from hf_lowres.corpus.sentence_overlap import SentenceOverlap
from hf_lowres.corpus.table import BLANK, Corpus
from hf_lowres.corpus.versions import DATA_VERSION, split_monolingual
from hf_lowres.errors import UserError
from hf_lowres.progress import create_progress_bar, log
from hf_lowres.text.languages import Direction, get_base_language, uses_spaces
from hf_lowres.text.normalise import identity

MAX_HELD_OUT_PAIRS = 1000
# Name of the test set that is held out of the training data.
HELD_OUT = "held-out"
# A drop reason, whose value is stored in `metrics.json` and `dropped.jsonl`.
_NEAR_DUPLICATE = "near twin of dev or test"
# Each split is drawn from one decile of the hash range.
_TEST_DECILE = 0
_DEV_DECILE = 1


@dataclass
class SplitInputs:
    """The data of one direction before splitting.

    Args:
        training (`Mapping[str, Corpus]`):
            Training corpora by recipe key. Must contain `"train"`.
        dev (`Corpus` or `None`):
            The user's dev set.
        tests (`Mapping[str, Corpus]`):
            The user's test sets by name.
        drop_reasons (`Mapping[str, np.ndarray]`, *optional*):
            Drop reasons from cleaning, for each training corpus. If set, near-duplicates of dev and test are dropped.
        is_bidirectional (`bool`, *optional*, defaults to `True`):
            The `reverse` option of the data items.
        held_out_key (`str`, *optional*, defaults to `"train"`):
            Key of the training corpus from which missing dev and test sets are held out.
        holds_out_test (`bool`, *optional*, defaults to `True`):
            Whether a missing test set is held out.
    """

    training: Mapping[str, Corpus]
    dev: Corpus | None
    tests: Mapping[str, Corpus]
    drop_reasons: Mapping[str, np.ndarray] | None = None
    is_bidirectional: bool = True
    held_out_key: str = "train"
    holds_out_test: bool = True


@dataclass
class Splits:
    """The training, dev and test data of a run.

    Args:
        training (`dict[str, Corpus]`):
            Training corpora by recipe key.
        dev (`Corpus`):
            The dev set.
        tests (`dict[str, Corpus]`):
            Test sets by name.
        dropped (`dict[str, Corpus]`):
            Dropped pairs by drop reason.
        drops_near_duplicates (`bool`):
            Whether near-duplicates of dev and test sentences count as leakage.
        monolingual (`dict[str, Corpus]`):
            Monolingual data by language, with the sentences as sources.
        dictionary (`Corpus`, *optional*):
            Entries of the bilingual dictionary.
        is_bidirectional (`bool`):
            The `reverse` option of the data items.
        other_directions (`list[Splits]`):
            The splits of the other directions of a multilingual run.
        stock_phrase_count (`int`):
            Number of document sentences that were kept as stock phrases, although dev or test contains them.
        data_version (`int`):
            Version of the leakage rules; see `corpus.versions`.
    """

    training: dict[str, Corpus]
    dev: Corpus
    tests: dict[str, Corpus]
    dropped: dict[str, Corpus] = field(default_factory=dict)
    drops_near_duplicates: bool = False
    monolingual: dict[str, Corpus] = field(default_factory=dict)
    dictionary: Corpus | None = None
    is_bidirectional: bool = True
    other_directions: list["Splits"] = field(default_factory=list)
    stock_phrase_count: int = 0
    data_version: int = DATA_VERSION

    @property
    def all_directions(self) -> list["Splits"]:
        return [self, *self.other_directions]

    def get_monolingual_text(self, code: str) -> Sequence[str]:
        """Return the monolingual sentences in the language `code`, or an empty sequence."""
        return self.monolingual[code].sides[0] if code in self.monolingual else []

    def list_domains(self) -> list[str]:
        """Return the domain names of the training pairs of all directions."""
        corpora = (corpus for splits in self.all_directions for corpus in splits.training.values())
        return list(dict.fromkeys(name for corpus in corpora for name in corpus.list_domains()))

    def without_leaks(self, corpus: Corpus, reasons: np.ndarray | None = None) -> tuple[Corpus, dict[str, Corpus]]:
        """Remove the rows that overlap a dev or test set.

        Args:
            corpus (`Corpus`):
                Monolingual sentences, or pairs in any direction.
            reasons (`np.ndarray` of shape `(row_count,)`, *optional*):
                Existing drop reason of each row, or `None` for a row that has none.

        Returns:
            `tuple[Corpus, dict[str, Corpus]]`: The kept rows, and the dropped rows by drop reason.
        """
        leakage_filter = LeakageFilter((splits.dev.direction for splits in self.all_directions), self.data_version)
        held_out_sets = [("test", test) for splits in self.all_directions for test in splits.tests.values()]
        held_out_sets += [("dev", splits.dev) for splits in self.all_directions]
        for name, held_out in held_out_sets:
            leakage_filter.add_held_out(held_out, name)
            # Monolingual data is split into sentences, whereas a held-out line may contain several.
            for lines, code in zip(held_out.sides, held_out.direction, strict=True):
                sentences = (
                    sentence for line in lines for sentence in split_monolingual(line, code, self.data_version)
                )
                leakage_filter.get_blocklist(code).update(dict.fromkeys(map(identity, sentences), f"overlaps {name}"))
        if reasons is None:
            reasons = np.full(len(corpus), None, object)
        return leakage_filter.filter_corpus(corpus, reasons, self.drops_near_duplicates), leakage_filter.dropped

    def add_held_out_test(self, key: str) -> None:
        """Hold a test set named `key` out of the training corpus `key`."""
        inputs = SplitInputs({"train": self.training[key]}, self.dev or None, {})
        tests = create_splits(inputs, data_version=self.data_version).tests
        if HELD_OUT not in tests or key in self.tests:
            return
        self.tests[key] = tests[HELD_OUT]
        test_sources = set(map(identity, tests[HELD_OUT].sources))
        for name, corpus in self.training.items():
            is_test = np.array([name == key and identity(source) in test_sources for source in corpus.sides[0]], bool)
            self.training[name], dropped = self.without_leaks(corpus, np.where(is_test, BLANK, np.array(None)))
            self.dropped |= {f"{reason}, in {name}": rows for reason, rows in dropped.items()}

    def fill_missing_splits(self, pairs: Corpus) -> "Splits":
        """Return a copy in which a missing dev or test set is held out of `pairs`, for a run without `train`."""
        inputs = SplitInputs({"train": pairs}, self.dev or None, self.tests)
        splits = create_splits(inputs, data_version=self.data_version)
        return replace(self, dev=splits.dev, tests=splits.tests)


def hash_text(text: str) -> int:
    """Return a stable 64-bit hash of `text` that ignores case, punctuation and whitespace."""
    return int.from_bytes(hashlib.blake2b(identity(text).encode(), digest_size=8).digest(), "big")


def _hash_sources(corpus: Corpus) -> np.ndarray:
    """Hash the source of each pair, or the source text of its document if it has one."""
    hashes = np.fromiter(map(hash_text, corpus.sides[0]), np.uint64)
    if corpus.has_documents:
        document_indices = corpus.get_document_indices()
        document_hashes = np.fromiter(map(hash_text, join_document_sources(corpus)), np.uint64)
        has_document = document_indices >= 0
        hashes[has_document] = document_hashes[document_indices[has_document]]
    return hashes


class LeakageFilter:
    """Drops the pairs that share a sentence with held-out data, and collects them in `dropped` by drop reason.

    Args:
        directions (`Iterable[Direction]`):
            The directions of the run.
        data_version (`int`, *optional*):
            Version of the leakage rules.
    """

    def __init__(self, directions: Iterable[Direction], data_version: int = DATA_VERSION) -> None:
        self._data_version = data_version
        self._languages_with_varieties = {
            get_base_language(src) for src, tgt in directions if get_base_language(src) == get_base_language(tgt)
        }
        self._blocklists: dict[str, dict[str, str]] = defaultdict(dict)
        # By language, the unnormalized held-out segments, each with its drop reason.
        self._segments: dict[str, dict[str, str]] = defaultdict(dict)
        self.dropped: dict[str, Corpus] = {}
        self.stock_phrase_count = 0

    def get_blocklist(self, code: str) -> dict[str, str]:
        """Return the mutable mapping from normalized held-out sentences in the language `code` to drop reasons."""
        return self._blocklists[self._get_language_key(code)]

    def _get_language_key(self, code: str) -> str:
        """A language's varieties share a key, unless one is translated into another."""
        return code if get_base_language(code) in self._languages_with_varieties else get_base_language(code)

    def add_held_out(self, corpus: Corpus, name: str) -> None:
        """Block both sides of `corpus`, with the drop reason `overlaps {name}`."""
        for code, texts in zip(corpus.direction, corpus.sides, strict=True):
            self.get_blocklist(code).update(dict.fromkeys(map(identity, texts), f"overlaps {name}"))
            if self._data_version > 1:
                self._segments[self._get_language_key(code)].update(dict.fromkeys(texts, f"overlaps {name}"))

    def _create_overlaps(self, direction: Direction) -> dict[int, tuple[SentenceOverlap, list[str]]]:
        """Return, for each side with held-out text, its detector and the drop reason of each held-out segment."""
        overlaps = {}
        for side, code in enumerate(direction):
            if segments := self._segments[self._get_language_key(code)]:
                overlaps[side] = SentenceOverlap(list(segments), code), list(segments.values())
        return overlaps

    def filter_corpus(self, corpus: Corpus, reasons: np.ndarray, drop_near_duplicates: bool = False) -> Corpus:
        """Return the rows that have no drop reason and do not overlap the held-out data.

        Args:
            corpus (`Corpus`):
                The rows to filter.
            reasons (`np.ndarray` of shape `(row_count,)`):
                Existing drop reason of each row, or `None`. Rows with the reason `BLANK` are not added to `dropped`.
            drop_near_duplicates (`bool`, *optional*, defaults to `False`):
                Whether to also drop near-duplicates of held-out sentences.
        """
        input_keep_mask = ~reasons.astype(bool)
        reasons = reasons.copy()
        similarities = np.zeros(len(corpus))
        blocked_sources, blocked_targets = (self.get_blocklist(code) for code in corpus.direction)
        indexes = []
        if drop_near_duplicates:
            indexes = [
                NearDuplicateIndex(list(self.get_blocklist(code)), uses_spaces(code)) for code in corpus.direction
            ]
        overlaps = self._create_overlaps(corpus.direction) if corpus else {}
        chunks = corpus.iterate_chunks() if blocked_sources or blocked_targets else ()
        with (
            create_progress_bar("Checking for leakage", len(corpus), " pairs") as progress,
            ThreadPoolExecutor(2) as pool,
        ):
            for chunk_slice, chunk in chunks:
                texts = chunk.sources, chunk.targets
                keys = [list(map(identity, side)) for side in texts]
                reasons[chunk_slice] = [
                    reason or blocked_sources.get(source) or blocked_targets.get(target)
                    for reason, source, target in zip(reasons[chunk_slice], *keys, strict=True)
                ]
                for side, (overlap, _) in overlaps.items():
                    overlap.add_segments(chunk_slice.start, texts[side], keys[side], ~reasons[chunk_slice].astype(bool))
                if indexes:
                    side_similarities = pool.map(NearDuplicateIndex.compute_similarities, indexes, keys)
                    similarities[chunk_slice] = np.maximum(*side_similarities)
                progress.update(len(chunk))
        keep_mask = ~reasons.astype(bool)
        reasons[keep_mask & _select_near_duplicates(similarities, keep_mask)] = _NEAR_DUPLICATE
        for overlap, held_out_reasons in overlaps.values():
            for row, held_out_index in overlap.find_leaks().items():
                reasons[row] = reasons[row] or held_out_reasons[held_out_index]
        if corpus.has_documents:
            is_stock_phrase = find_stock_phrases(corpus, input_keep_mask & reasons.astype(bool))
            reasons[is_stock_phrase] = None
            self.stock_phrase_count += int(is_stock_phrase.sum())
        for reason in dict.fromkeys(reasons.tolist()):
            if reason and reason != BLANK:
                previous = [self.dropped[reason]] if reason in self.dropped else []
                self.dropped[reason] = Corpus.concatenate([*previous, corpus.take(np.flatnonzero(reasons == reason))])
        return corpus.take(np.flatnonzero(~reasons.astype(bool)))


def _select_near_duplicates(similarities: np.ndarray, keep_mask: np.ndarray) -> np.ndarray:
    """In templated text most rows are near-duplicates, so only the most similar 10% are selected."""
    is_near_duplicate = similarities >= MIN_SIMILARITY
    if is_near_duplicate[keep_mask].sum() > max(10, MAX_DROP_RATIO * keep_mask.sum()):
        log.warning(
            "%.0f%% of the training pairs are near-duplicates of dev or test sentences, and only the most similar are "
            "dropped. The scores will overestimate the quality on less repetitive text.",
            100 * is_near_duplicate[keep_mask].mean(),
        )
        return similarities > np.quantile(similarities[keep_mask], 0.9)
    return is_near_duplicate


def select_held_out_rows(corpus: Corpus, hashes: np.ndarray, is_eligible: np.ndarray, decile: int) -> list[int]:
    """Select one row per distinct source, or a complete document, for each hash in one decile of the hash range.

    Adding data can remove a pair from the selection, but never moves an existing training pair into it.

    Args:
        corpus (`Corpus`):
            The pairs to select from.
        hashes (`np.ndarray` of shape `(row_count,)`):
            64-bit hash of each row's source or document.
        is_eligible (`np.ndarray` of shape `(row_count,)`):
            Mask of the rows that may be selected.
        decile (`int`):
            Index of the decile, from 0.

    Returns:
        `list[int]`: At most `MAX_HELD_OUT_PAIRS` row indices, unless the first document alone has more.
    """
    lower_bound, upper_bound = (np.uint64(-(-(bound << 64) // 10)) for bound in (decile, decile + 1))
    in_decile = is_eligible & (hashes >= lower_bound) & (hashes < upper_bound)
    rows = np.flatnonzero(in_decile & np.isin(hashes, np.unique(hashes[in_decile])[:MAX_HELD_OUT_PAIRS]))
    candidates = corpus.take(rows)
    document_indices = corpus.get_document_indices()
    rows_by_hash: dict[int, list[int]] = {}
    entries = zip(hashes[rows].tolist(), candidates.sources, candidates.targets, rows.tolist(), strict=True)
    for hash_value, _, _, row in sorted(entries):
        group = rows_by_hash.setdefault(hash_value, [])
        if not group or document_indices[row] == document_indices[group[0]] >= 0:
            group.append(row)
    selected_rows: list[int] = []
    for group in rows_by_hash.values():
        if selected_rows and len(selected_rows) + len(group) > MAX_HELD_OUT_PAIRS:
            break
        selected_rows += sorted(group)
    return selected_rows


def _find_overlapping_rows(
    corpus: Corpus, is_eligible: np.ndarray, hashes: np.ndarray, held_out_sets: list[Corpus]
) -> list[int]:
    """Return the rows that overlap `held_out_sets`: one per source, and the documents in which most rows overlap."""
    leakage_filter = LeakageFilter([corpus.direction])
    for held_out in held_out_sets:
        leakage_filter.add_held_out(held_out, "")
    blocked_sources, blocked_targets = (leakage_filter.get_blocklist(code) for code in corpus.direction)
    is_overlap = np.zeros(len(corpus), bool)
    if blocked_sources or blocked_targets:
        for row, (source, target) in enumerate(zip(*corpus.sides, strict=True)):
            if is_eligible[row] and (identity(source) in blocked_sources or identity(target) in blocked_targets):
                is_overlap[row] = True
    # Index 0 collects the rows without a document.
    document_indices = corpus.get_document_indices() + 1
    mostly_overlaps = 2 * np.bincount(document_indices, is_overlap) > np.bincount(document_indices)
    document_rows = np.flatnonzero(is_eligible & (document_indices > 0) & mostly_overlaps[document_indices]).tolist()
    rows_by_hash = {int(hashes[row]): row for row in np.flatnonzero(is_overlap & (document_indices == 0)).tolist()}
    sentence_rows = [row for _, row in sorted(rows_by_hash.items())]
    return document_rows + sentence_rows[:MAX_HELD_OUT_PAIRS]


def create_splits(*inputs: SplitInputs, data_version: int = DATA_VERSION) -> Splits:
    """Hold missing dev and test sets out of the training data, and remove leakage across all directions.

    Drop reasons from cleaning are applied after the held-out rows are selected. They change as a corpus grows, and
    would otherwise move training pairs into the test set.

    Args:
        *inputs (`SplitInputs`):
            The data of each direction.
        data_version (`int`, *optional*):
            Version of the leakage rules.

    Returns:
        `Splits`: The splits of the first direction, with the remaining ones in `other_directions`.
    """
    leakage_filter = LeakageFilter((data.training["train"].direction for data in inputs), data_version)
    drop_reasons = [
        dict(data.drop_reasons or {key: corpus.get_drop_reasons() for key, corpus in data.training.items()})
        for data in inputs
    ]
    outputs = [
        Splits({}, Corpus.create_empty(data.training["train"].direction), {}, is_bidirectional=data.is_bidirectional)
        for data in inputs
    ]

    def is_split_missing(index: int, get_split: Callable[[Splits], object]) -> bool:
        """Return whether the language pair of `outputs[index]` lacks the split in both directions."""
        languages = set(outputs[index].dev.direction)
        return not any(get_split(splits) for splits in outputs if set(splits.dev.direction) == languages)

    @cache
    def compute_hashes(index: int) -> np.ndarray:
        return _hash_sources(inputs[index].training[inputs[index].held_out_key])

    def extract_held_out(index: int, decile: int, previous_sets: list[Corpus]) -> Corpus:
        key = inputs[index].held_out_key
        train = inputs[index].training[key]
        reasons = drop_reasons[index][key]
        is_eligible = ~train.get_drop_reasons().astype(bool)
        rows = select_held_out_rows(train, compute_hashes(index), is_eligible, decile)
        # A multi-parallel corpus would otherwise lose different lines for each language pair.
        overlapping_rows = _find_overlapping_rows(train, is_eligible, compute_hashes(index), previous_sets)
        if 2 * len(overlapping_rows) > len(rows):
            rows = overlapping_rows
        held_out = leakage_filter.filter_corpus(train.take(rows), reasons[rows])
        drop_reasons[index][key] = np.where(np.isin(np.arange(len(train)), rows), BLANK, reasons)
        return held_out

    for data, splits in zip(inputs, outputs, strict=True):
        splits.tests = {
            name: leakage_filter.filter_corpus(corpus, corpus.get_drop_reasons()) for name, corpus in data.tests.items()
        }
    for index, (data, splits) in enumerate(zip(inputs, outputs, strict=True)):
        previous_tests = [other.tests[HELD_OUT] for other in outputs if HELD_OUT in other.tests]
        if data.holds_out_test and is_split_missing(index, lambda other: other.tests):
            test = extract_held_out(index, _TEST_DECILE, previous_tests)
            splits.tests = {HELD_OUT: test} if test else {}
    for splits in outputs:
        for test in splits.tests.values():
            leakage_filter.add_held_out(test, "test")

    for data, splits in zip(inputs, outputs, strict=True):
        if data.dev is None:
            continue
        splits.dev = leakage_filter.filter_corpus(data.dev, data.dev.get_drop_reasons())
        if not splits.dev:
            log.warning(
                "Every dev pair is also in test, and test data is never used for model selection. "
                "A dev set is held out of `train` instead."
            )
    for index, splits in enumerate(outputs):
        if is_split_missing(index, lambda other: other.dev):
            previous_dev_sets = [other.dev for data, other in zip(inputs, outputs, strict=True) if not data.dev]
            splits.dev = extract_held_out(index, _DEV_DECILE, previous_dev_sets)
    for splits in outputs:
        leakage_filter.add_held_out(splits.dev, "dev")

    for data, splits, reasons in zip(inputs, outputs, drop_reasons, strict=True):
        splits.drops_near_duplicates = data.drop_reasons is not None
        splits.data_version = data_version
        splits.training = {
            key: leakage_filter.filter_corpus(corpus, reasons[key], splits.drops_near_duplicates)
            for key, corpus in data.training.items()
        }
        for key, corpus in splits.training.items():
            if data.training[key] and not corpus:
                counts = ", ".join(f"{len(rows):,} {reason}" for reason, rows in leakage_filter.dropped.items())
                details = f" and dropping {counts}" if counts else ""
                raise UserError(
                    f"No pairs are left in `{key}` after holding out dev and test{details}. "
                    "Provide more pairs, and dev and test data that differ from the training data."
                )
    return replace(
        outputs[0],
        dropped=leakage_filter.dropped,
        other_directions=outputs[1:],
        stock_phrase_count=leakage_filter.stock_phrase_count,
    )
