"""`DomainDiscriminatorTrainer`."""

from collections.abc import Sequence
from typing import Any

from transformers.trainer_utils import PredictionOutput

from hf_lowres.decoding.strategies.domains import compute_domain_accuracy, predict_domains, select_known_domain_sources
from hf_lowres.decoding.strategies.word_lists import preprocess_sources
from hf_lowres.errors import UserError
from hf_lowres.methods.domain_adaptation.mixed_trainer import MixedTrainer
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.inputs import SentencePairs, extract_pairs
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.evaluator import Evaluator
from hf_lowres.training.extensions.domain_discriminator import DISCRIMINATOR, DomainExtension
from hf_lowres.training.trainer_signature import public_trainer


@public_trainer
class DomainDiscriminatorTrainer(MixedTrainer):
    """Learns to translate, and to predict a source's domain from the encoder states (Britz et al., 2017).

    The domains come from the `domain` column, or else they are `train_dataset` and `general`. `args.discriminator` is
    the weight of the classification loss, by default 1. `evaluate` and `predict` also return `domain_accuracy`. The
    loss is in `training/extensions/domain_discriminator.py`, because every trainer takes that argument.
    """

    dev_metric_names = (*MixedTrainer.dev_metric_names, "domain_accuracy")

    def resolve_arguments(self, args: TranslationArguments, model: LoadedModel) -> TranslationArguments:
        args.discriminator = args.discriminator or 1.0
        return args

    def create_tasks(self, pairs: SentencePairs) -> list[Task]:
        tasks = super().create_tasks(pairs)
        extension = next(extension for extension in self.extensions if isinstance(extension, DomainExtension))
        if extension.domain_count < 2:
            raise UserError("A discriminator needs two domains or more. Add a `domain` column, or pass `general`.")
        return tasks

    def score_dev_set(self, dev_set: SentencePairs, evaluator: Evaluator) -> dict[str, float]:
        return super().score_dev_set(dev_set, evaluator) | self._compute_domain_metrics(dev_set)

    def predict_dataset(self, dataset: Any, evaluator: Evaluator) -> PredictionOutput:
        output = super().predict_dataset(dataset, evaluator)
        output.metrics.update(
            self._compute_domain_metrics(extract_pairs(dataset, self.translation_tokenizer.direction))
        )
        return output

    def _compute_domain_metrics(self, pairs: SentencePairs) -> dict[str, float]:
        head = self.model.objectives[DISCRIMINATOR].head
        labeled_sources = select_known_domain_sources(head, pairs.sources, pairs.domains)
        if not labeled_sources:
            return {}
        accuracy = compute_domain_accuracy(self.main_model, head, self.translation_tokenizer, labeled_sources)
        return {"domain_accuracy": accuracy}

    def domains_of(self, sentences: Sequence[str]) -> list[str]:
        """Return the predicted domain of each source sentence."""
        self.model.sync_embeddings()
        head = self.model.objectives[DISCRIMINATOR].head
        sources = preprocess_sources(sentences, self.translation_tokenizer)
        return predict_domains(self.main_model, head, self.translation_tokenizer, sources)
