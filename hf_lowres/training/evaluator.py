"""Translating and scoring evaluation data with the models' current weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from transformers.trainer_utils import EvalPrediction, PredictionOutput, denumpify_detensorize

from hf_lowres import processes
from hf_lowres.corpus.table import find_document_segments
from hf_lowres.decoding.backend_loading import create_training_backend
from hf_lowres.decoding.backends.base import Backend
from hf_lowres.decoding.strategies.domains import translate_by_group
from hf_lowres.decoding.strategies.word_lists import preprocess_sources
from hf_lowres.decoding.translator import Translator
from hf_lowres.errors import UserError
from hf_lowres.files import catch_write_errors
from hf_lowres.metrics.scores import compute_score
from hf_lowres.models.manifest import Manifest
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.progress import create_progress_bar
from hf_lowres.text.languages import Direction
from hf_lowres.training.data.inputs import UNNAMED_EVAL_SET, SentencePairs
from hf_lowres.training.data.packing import pack_batch
from hf_lowres.training.data.tasks import MAIN_MODEL, Task
from hf_lowres.training.network import ForwardPass, Network

_LOSS_BATCH_TOKENS = 2048

Metrics = dict[str, float]


def add_metric_prefix(prefix: str, metrics: Mapping[str, float]) -> Metrics:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


def merge_metrics(metrics_by_group: Mapping[str, Metrics]) -> Metrics:
    """Return each group's metrics with its name as their prefix, and without a prefix, their means over all groups."""
    groups = list(metrics_by_group.values())
    shared_names = [name for name in groups[0] if all(name in group for group in groups)] if groups else []
    merged = {name: sum(group[name] for group in groups) / len(groups) for name in shared_names}
    for group_name, metrics in metrics_by_group.items():
        if group_name != UNNAMED_EVAL_SET:
            merged |= add_metric_prefix(group_name, metrics)
    return merged


def split_by_token_count(task: Task, batch_tokens: int) -> list[np.ndarray]:
    """Sort the pairs of `task` by length, and split their indices into batches of about `batch_tokens` tokens."""
    order = np.argsort(task.sizes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(np.cumsum(task.sizes[order]) // batch_tokens)) + 1)


@dataclass
class Evaluator:
    """Runs one evaluation, distributed over all processes. The weights must not change while it is in use.

    Args:
        networks (`Mapping[str, Network]`):
            The trainer's models, by name.
        manifest (`Manifest`):
            The main model's manifest for its current weights, with the domain tags and document window learned so far.
        scratch_directory (`Path`):
            Holds the temporary CTranslate2 conversion.
        num_beams (`int`):
            The beam size; 1 is greedy decoding.
        computes_loss (`bool`):
            Whether the metrics include `loss`.
        compute_metrics (`Callable[[EvalPrediction], dict[str, float]]` or `None`):
            The user's metric function.
        show_progress (`bool`):
            Whether to show a progress bar.
    """

    networks: Mapping[str, Network]
    manifest: Manifest
    scratch_directory: Path
    num_beams: int
    computes_loss: bool
    compute_metrics: Callable[[EvalPrediction], Metrics] | None
    show_progress: bool
    # Holds one backend at most, because each is a copy of a model.
    _backends: dict[tuple[str, Direction | None], Backend] = field(default_factory=dict, init=False)

    def predict_pairs(
        self, pairs: SentencePairs, tokenizer: TranslationTokenizer, metric_names: Iterable[str]
    ) -> PredictionOutput:
        """Translate `pairs`, and compute the sacreBLEU metrics in `metric_names` and the additional ones."""
        hypotheses = self.translate_pairs(pairs, tokenizer)
        references = list(pairs.targets)
        metrics = {name: compute_score(name, hypotheses, references, tokenizer.direction.tgt) for name in metric_names}
        metrics |= self.compute_additional_metrics(pairs, tokenizer, hypotheses)
        return PredictionOutput(hypotheses, references, metrics)

    def compute_additional_metrics(
        self, pairs: SentencePairs, tokenizer: TranslationTokenizer, hypotheses: list[str] | None = None
    ) -> Metrics:
        """Return the loss and the user's metrics, as far as enabled. Without `hypotheses`, it translates if needed."""
        metrics = {"loss": self._compute_loss(pairs, tokenizer)} if self.computes_loss else {}
        if self.compute_metrics:
            hypotheses = hypotheses or self.translate_pairs(pairs, tokenizer)
            prediction = EvalPrediction(list(hypotheses), list(pairs.targets), inputs=list(pairs.sources))
            user_metrics = self.compute_metrics(prediction)
            if not isinstance(user_metrics, Mapping):
                raise UserError(f"`compute_metrics` must return a dictionary, got {type(user_metrics).__name__}.")
            user_metrics = denumpify_detensorize(dict(user_metrics))
            metrics |= {name.removeprefix("eval_"): value for name, value in user_metrics.items()}
        return metrics

    @torch.no_grad()
    def _compute_loss(self, pairs: SentencePairs, tokenizer: TranslationTokenizer) -> float:
        """The mean cross-entropy of a target token under the full softmax, without label smoothing or context."""
        sources = preprocess_sources(pairs.sources, tokenizer)
        targets = list(pairs.targets)
        tags = [self.manifest.domains.get(domain or "") for domain in pairs.domains or [None] * len(targets)]
        examples_by_tag = defaultdict(list)
        for tag, source, target in zip(tags, sources, targets, strict=True):
            examples_by_tag[tag].append((source, target))
        batches = []
        for tag, examples in examples_by_tag.items():
            tag_sources, tag_targets = zip(*examples, strict=True)
            try:
                task = Task.from_text(tokenizer.with_domain_tag(tag) if tag else tokenizer, tag_sources, tag_targets)
            except UserError:
                # Every pair is overlong, and an overlong pair has no loss.
                continue
            batches += [(task, indices) for indices in split_by_token_count(task, _LOSS_BATCH_TOKENS)]
        network = self.networks[MAIN_MODEL]

        def score_batches(shard: Sequence[tuple[Task, np.ndarray]]) -> list[tuple[float, int]]:
            packed = (pack_batch(task, indices).to(network.model.device) for task, indices in shard)
            losses = (ForwardPass(self.networks, batch, None).token_losses() for batch in packed)
            return [(float(token_losses.sum()), len(token_losses)) for token_losses in losses]

        with network.disable_dropout():
            results = processes.map_distributed(score_batches, batches)
        return sum(loss for loss, _ in results) / sum(count for _, count in results) if results else math.nan

    def translate_pairs(self, pairs: SentencePairs, tokenizer: TranslationTokenizer) -> list[str]:
        """Translate the sources with the main model, using the domain tags and document context that it has learned."""

        def translate_domain(tag: str | None, documents: list[list[str]]) -> list[list[str]]:
            tagged_tokenizer = tokenizer.with_domain_tag(tag) if tag else tokenizer
            return self._translate_documents(documents, tagged_tokenizer, MAIN_MODEL, self.manifest.window)

        sources = list(pairs.sources)
        spans = find_document_segments(pairs.follows)
        tags = [self.manifest.domains.get(pairs.domains[span.start] or "") for span in spans]
        return list(
            chain(*translate_by_group(tags, (sources[span.start : span.stop] for span in spans), translate_domain))
        )

    def translate_sentences(
        self, sources: Sequence[str], tokenizer: TranslationTokenizer, model_name: str = MAIN_MODEL
    ) -> list[str]:
        """Translate each source on its own, in the direction of `tokenizer`."""
        return list(chain(*self._translate_documents([[source] for source in sources], tokenizer, model_name, 0)))

    def _translate_documents(
        self, documents: list[list[str]], tokenizer: TranslationTokenizer, model_name: str, window: int
    ) -> list[list[str]]:
        def translate_shard(shard: Sequence[list[str]]) -> list[list[str]]:
            backend = self._open_backend(model_name, tokenizer.direction)
            translator = Translator.from_backend(backend, tokenizer, self.num_beams, window=window)
            sentences = iter(preprocess_sources(list(chain(*shard)), tokenizer))
            preprocessed = [list(islice(sentences, len(document))) for document in shard]
            line_count = sum(map(len, shard))
            with create_progress_bar("Evaluating", line_count, " lines", show=self.show_progress) as progress:
                return translator.translate_documents(preprocessed, progress=progress)

        with catch_write_errors(self.scratch_directory):
            self.scratch_directory.mkdir(parents=True, exist_ok=True)
        return processes.map_distributed(translate_shard, documents)

    def _open_backend(self, model_name: str, direction: Direction) -> Backend:
        model = self.networks[model_name].loaded_model
        model.adapters.activate_adapters(direction)
        # A conversion merges the active language adapters, so it serves only their direction.
        key = (model_name, direction if model.adapters.names else None)
        if key not in self._backends:
            self._backends.clear()
            self._backends[key] = create_training_backend(model, self.scratch_directory)
        return self._backends[key]
