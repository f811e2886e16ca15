"""Multi-resolution training on document segments (Sun et al., 2022)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from hf_lowres.corpus.table import find_document_segments
from hf_lowres.decoding.strategies.documents import SEPARATOR, join_sentences
from hf_lowres.errors import UserError
from hf_lowres.models.manifest import Manifest
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.progress import log
from hf_lowres.text.resolutions import SENTENCE_BREAK, iterate_resolutions, split_into_windows
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.inputs import SentencePairs
from hf_lowres.training.data.ragged_array import RaggedArray
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.extensions.base import TrainingExtension

DEFAULT_WINDOW_TOKENS = 96
_SENTENCE_LEVEL_OPTIONS = ("word_drop", "word_mask", "word_shuffle", "switchout", "piece_sampling", "soft_words")


class _SegmentArray(RaggedArray):
    """Document segments, concatenated on access from sentences that were tokenized once."""

    def __init__(self, sentences: RaggedArray, prefix_length: int, suffix_length: int, separator: list[int]) -> None:
        """A sentence's text tokens lie between its special tokens: `prefix_length` before and `suffix_length` after."""
        self._sentences = sentences
        self._prefix_length = prefix_length
        self._suffix_length = suffix_length
        self._separator = separator
        self._offsets = np.append(0, np.cumsum(sentences.lengths - prefix_length - suffix_length + len(separator)))

    def set_spans(self, spans: np.ndarray) -> None:
        """Define the segments by an array of shape `(segment_count, 2)` with start and stop sentence indices."""
        self._spans = spans
        self.lengths = self.count_tokens(spans[:, 0], spans[:, 1])

    def count_tokens(self, start: np.ndarray | int, stop: np.ndarray | int) -> np.ndarray:
        special_count = self._prefix_length + self._suffix_length
        return self._offsets[stop] - self._offsets[start] + special_count - len(self._separator)

    def __getitem__(self, index: int) -> np.ndarray:
        first, *following = (self._sentences[sentence_index] for sentence_index in range(*self._spans[index]))
        suffix_start = len(first) - self._suffix_length
        chunks: list = [first[:suffix_start]]
        for ids in following:
            chunks += [self._separator, ids[self._prefix_length : len(ids) - self._suffix_length]]
        return np.concatenate([*chunks, first[suffix_start:]])

    def get_unique_ids(self) -> np.ndarray:
        return np.union1d(self._sentences.get_unique_ids(), self._separator)

    def contains_token(self, token_id: int) -> np.ndarray:
        counts = np.append(0, np.cumsum(self._sentences.contains_token(token_id)))
        return counts[self._spans[:, 1]] > counts[self._spans[:, 0]]


class MultiResolutionCollator:
    """Splits each document evenly into 1, 2, 4, ... segments, down to single sentences.

    Args:
        resolution (`str`, *optional*, defaults to `"multi"`):
            `"multi"` for all resolutions, or `"single"` for whole documents only.
        window_tokens (`int`, *optional*, defaults to `96`):
            In training, a document is first halved until the source of each window has at most this many tokens.
    """

    def __init__(self, resolution: str = "multi", window_tokens: int = DEFAULT_WINDOW_TOKENS) -> None:
        if resolution not in ("multi", "single"):
            raise UserError(f"`resolution` must be multi or single, got {resolution!r}.")
        self.resolution = resolution
        self.window_tokens = window_tokens

    def create_spans(self, document: range, fits: Callable[[range], bool] = lambda _: True) -> list[range]:
        """Return the sentence ranges of a document's segments. `fits` tells whether a range is short enough."""
        document_windows = split_into_windows(document, fits)
        if self.resolution == "single":
            return document_windows
        return list(chain(*chain(*map(iterate_resolutions, document_windows))))

    def __call__(self, documents: Sequence[Sequence[tuple[str, str]]]) -> list[tuple[str, str]]:
        """Return the (source, target) texts of all segments of `documents`, each a list of sentence pairs."""
        segments = []
        for pairs in filter(None, documents):
            for span in self.create_spans(range(len(pairs))):
                sources, targets = zip(*pairs[span.start : span.stop], strict=True)
                segments.append((join_sentences(sources), join_sentences(targets)))
        return segments

    def create_task(self, sentence_task: Task, follows: np.ndarray, source_lengths: np.ndarray) -> tuple[Task, int]:
        """Convert a task of sentences into a task of document segments.

        Args:
            sentence_task (`Task`):
                The tokenized sentences, in document order.
            follows (`np.ndarray` of shape `(sentence_count,)`):
                Whether each sentence continues the previous one's document.
            source_lengths (`np.ndarray` of shape `(sentence_count,)`):
                The character count of each source.

        Returns:
            `tuple[Task, int]`: The task, and the maximum window for translation, in source characters.
        """
        tokenizer = sentence_task.tokenizer
        forced_count = len(tokenizer.special_ids.forced_ids)
        source_separator = tokenizer.spec.vocabulary.encode([SENTENCE_BREAK])[0]
        target_separator = tokenizer.encode_targets([SENTENCE_BREAK])[0][forced_count:-1]
        if tokenizer.decode([target_separator]) != [SENTENCE_BREAK]:
            raise UserError(
                f"training.documents needs {SENTENCE_BREAK} in the vocabulary. Set training.add_characters=true."
            )
        suffix_length = len(tokenizer.special_ids.source_suffix)
        sources = _SegmentArray(sentence_task.sources, tokenizer.source_prefix_length, suffix_length, source_separator)
        targets = _SegmentArray(sentence_task.targets, forced_count, 1, target_separator)

        def fits_window(span: range) -> bool:
            fits_source = sources.count_tokens(span.start, span.stop) <= self.window_tokens
            return bool(fits_source and targets.count_tokens(span.start, span.stop) <= tokenizer.spec.max_tokens)

        spans = np.array(
            [
                (span.start, span.stop)
                for document in find_document_segments(follows)
                for span in self.create_spans(document, fits_window)
            ]
        )
        sources.set_spans(spans)
        targets.set_spans(spans)
        task = replace(sentence_task, sources=sources, targets=targets, weights=sentence_task.weights[spans[:, 0]])
        if sentence_task.domains is not None:
            task.domains = sentence_task.domains[spans[:, 0]]
        task.pass_count = float(task.sizes.sum() / sentence_task.sizes.sum())

        long_spans = spans[spans[:, 1] - spans[:, 0] > 1]
        if not len(long_spans):
            return task, 0
        offsets = np.append(0, np.cumsum(source_lengths + len(SEPARATOR)))
        return task, int(np.quantile(offsets[long_spans[:, 1]] - offsets[long_spans[:, 0]], 0.98))


class DocumentExtension(TrainingExtension):
    """Implements `documents`, `window_tokens` and `positions`."""

    def __init__(self, args: TranslationArguments) -> None:
        super().__init__(args)
        # For each model, the maximum window for translation, in source characters.
        self._windows: dict[str, int] = {}

    def prepare_model(self, model: LoadedModel) -> None:
        if self.args.positions:
            model.extend_positions(self.args.positions)

    def get_marker_characters(self) -> tuple[str, str]:
        return (SENTENCE_BREAK, SENTENCE_BREAK) if self.args.documents else ("", "")

    def validate_arguments(self, model: LoadedModel) -> None:
        args = self.args
        self._require_option("documents", ["window_tokens"])
        for name in _SENTENCE_LEVEL_OPTIONS:
            if args.documents and getattr(args, name):
                raise UserError(
                    f"training.{name} does not combine with training.documents, because it would move or replace the "
                    "sentence separators. Remove one of the two."
                )
        if args.positions and args.positions < model.spec.max_tokens:
            raise UserError(
                f"training.positions is {args.positions}, but the model already has {model.spec.max_tokens}. Remove it."
            )
        position_count = args.positions or model.spec.max_tokens
        if args.window_tokens and 2 * args.window_tokens > position_count:
            raise UserError(
                f"training.window_tokens={args.window_tokens} is over half of the model's {position_count} positions. "
                "Raise training.positions."
            )

    def transform_task(self, task: Task, pairs: SentencePairs) -> Task:
        if not (self.args.documents and np.any(pairs.follows)):
            return task
        # A pair that is overlong or contains the separator splits its document.
        is_boundary = np.array(
            [SENTENCE_BREAK in source or SENTENCE_BREAK in target for source, target in zip(*pairs[:2], strict=True)]
        )
        is_boundary[list(task.overlong_indices)] = True
        follows = np.asarray(pairs.follows) & ~is_boundary & ~np.roll(is_boundary, 1)
        max_window_tokens = task.tokenizer.spec.max_tokens // 2
        default_tokens = max_window_tokens if self.args.positions else min(DEFAULT_WINDOW_TOKENS, max_window_tokens)
        collator = MultiResolutionCollator(self.args.documents, self.args.window_tokens or default_tokens)
        source_lengths = np.delete(list(map(len, pairs.sources)), task.overlong_indices)
        task, window = collator.create_task(task, np.delete(follows, task.overlong_indices), source_lengths)
        self._windows[task.model] = max(window, self._windows.get(task.model, 0))
        return task

    def finalize_tasks(self, tasks: Sequence[Task]) -> None:
        if self.args.documents and not any(self._windows.values()):
            log.warning("These pairs have no documents of several sentences, so the model is trained on sentences.")

    def update_manifest(self, manifest: Manifest, model_name: str) -> Manifest:
        return replace(manifest, window=self._windows.get(model_name, 0))
