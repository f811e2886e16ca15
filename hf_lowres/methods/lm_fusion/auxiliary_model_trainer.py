"""Training a language model, and the gate that fuses it, while the translation model is frozen."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from hf_lowres.corpus.table import Corpus
from hf_lowres.models.components.language_model import LanguageModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction
from hf_lowres.training.data.inputs import SentencePairs
from hf_lowres.training.data.packing import Batch, pack_batch
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.evaluator import Evaluator
from hf_lowres.training.network import ForwardPass
from hf_lowres.training.objectives import Objective
from hf_lowres.training.translation_trainer import TranslationTrainer

_OBJECTIVE_NAME = "language_model"
_SCORING_BATCH_SIZE = 64
# A domain token occurs at least this often in the domain's text, and this many times as frequently as in the pairs.
_MIN_DOMAIN_COUNT = 3
_MIN_FREQUENCY_RATIO = 3


def find_domain_tokens(domain_ids: np.ndarray, target_ids: np.ndarray, vocabulary_size: int) -> np.ndarray:
    """Return a mask of the tokens that are much more frequent in a domain's text than in the pairs' targets."""
    domain_counts = np.bincount(domain_ids, minlength=vocabulary_size)
    target_counts = np.bincount(target_ids, minlength=vocabulary_size)
    is_specific = domain_counts / len(domain_ids) >= _MIN_FREQUENCY_RATIO * (target_counts + 1) / len(target_ids)
    return (domain_counts >= _MIN_DOMAIN_COUNT) & is_specific


def create_target_corpus(sentences: Sequence[str], direction: Direction) -> Corpus:
    """Return pairs with empty sources, and `sentences` as their targets."""
    return Corpus.from_pairs(direction, [""] * len(sentences), sentences)


def _compute_label_states(model: LanguageModel, batch: Batch) -> Tensor:
    """Return the state that predicts each label, with the shape `(label_count, hidden_size)`."""
    ids = batch.target.ids.flatten()
    pair_indices = batch.target.pair_indices.flatten()
    input_ids = pad_sequence([ids[pair_indices == index] for index in range(batch.sentence_count)], batch_first=True)
    label_positions = batch.target.positions.flatten()[batch.label_indices]
    return model.compute_states(input_ids)[batch.label_pair_indices, label_positions]


class _AuxiliaryModelObjective(Objective):
    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model


class NextTokenObjective(_AuxiliaryModelObjective):
    """-log P(y) under the language model."""

    def forward(self, step: ForwardPass) -> Tensor:
        logits = self.model.compute_logits(_compute_label_states(self.model, step.batch))
        return cross_entropy(logits, self.model.slots[step.batch.labels], reduction="sum")


class DeepFusionObjective(_AuxiliaryModelObjective):
    """-log P(y | x), from the decoder's state plus the language model's gated state."""

    def forward(self, step: ForwardPass) -> Tensor:
        with torch.no_grad(), step.network.disable_dropout():
            decoder_states = step.decoder_states
            language_model_states = _compute_label_states(self.model.eval(), step.batch)
        states = decoder_states + self.model.compute_fusion_states(language_model_states)
        return step.network.vocabulary.compute_losses(states, step.batch.labels, step.seed).sum()


class AuxiliaryModelTrainer(TranslationTrainer):
    """Trains only `language_model`. The dev score is the mean log-probability of a token."""

    language_model: LanguageModel
    objective_class: type[_AuxiliaryModelObjective]

    @property
    def dev_metric_label(self) -> str:
        return "dev log-probability"

    def prepare_models(self, direction: Direction, pairs: SentencePairs) -> None:
        self.main_model.model.requires_grad_(False)
        self.translation_tokenizer = TranslationTokenizer(self.main_model.spec, direction)

    def create_tasks(self, pairs: SentencePairs) -> list[Task]:
        return [self.task_builder.create_task(self.translation_tokenizer, pairs)]

    def create_objectives(self) -> dict[str, Objective]:
        trains_fusion = self.objective_class is DeepFusionObjective
        for name, parameter in self.language_model.named_parameters():
            parameter.requires_grad_(name.startswith(("gate", "link")) == trains_fusion)
        return {_OBJECTIVE_NAME: self.objective_class(self.language_model)}

    @torch.no_grad()
    def score_dev_set(self, dev_set: SentencePairs, evaluator: Evaluator) -> dict[str, float]:
        task = self.task_builder.create_task(self.translation_tokenizer, dev_set)
        objective = self.model.objectives[_OBJECTIVE_NAME].eval()
        loss = 0.0
        label_count = 0
        for indices in np.array_split(np.arange(len(task)), len(task) // _SCORING_BATCH_SIZE + 1):
            step = ForwardPass(self.model.networks, pack_batch(task, indices).to(self.args.device), None)
            loss += float(objective(step))
            label_count += len(step.batch.labels)
        return {self.user_args.selection_metric: -loss / label_count}


class LanguageModelTrainer(AuxiliaryModelTrainer):
    """Trains a new language model on the targets of `train_dataset`."""

    objective_class = NextTokenObjective

    def create_objectives(self) -> dict[str, Objective]:
        vocabulary_size, hidden_size = self.main_model.model.lm_head.weight.shape
        counts = np.bincount(self.tasks[0].targets.ids, minlength=vocabulary_size)
        counts[self.translation_tokenizer.special_ids.decoder_start_id] += 2
        # Tokens that occur once train the embedding for unknown tokens.
        self.language_model = LanguageModel(np.flatnonzero(counts > 1), vocabulary_size, hidden_size)
        return super().create_objectives()


class DeepFusionTrainer(AuxiliaryModelTrainer):
    """Trains the gate and the projection that fuse a trained `language_model` into the decoder."""

    objective_class = DeepFusionObjective

    def __init__(
        self,
        model: Any,
        args: Any,
        train_dataset: Any,
        eval_dataset: Any,
        *,
        language_model: LanguageModel,
        seconds_left: Callable[[], float] | None = None,
    ) -> None:
        self.language_model = language_model
        super().__init__(model, args, train_dataset, eval_dataset, seconds_left=seconds_left)
