"""`BidirectionalTrainer`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers.trainer_utils import PredictionOutput

from hf_lowres import processes
from hf_lowres.errors import UserError
from hf_lowres.metrics.scores import METRICS, compute_score
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.reverse_validation import validate_reverse_model
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction
from hf_lowres.training.data.inputs import SentencePairs, SyntheticData, extract_pairs, load_model
from hf_lowres.training.data.tasks import MAIN_MODEL, REVERSE_MODEL, Task
from hf_lowres.training.evaluator import Evaluator, add_metric_prefix
from hf_lowres.training.history import CheckpointSelection
from hf_lowres.training.model_saving import save_model_into
from hf_lowres.training.objectives import Objective
from hf_lowres.training.trainer_signature import public_trainer
from hf_lowres.training.translation_trainer import TranslationTrainer


@public_trainer
class BidirectionalTrainer(TranslationTrainer):
    """Trains a direction and its reverse together, in two models or in one.

    The forward direction's dev score selects the checkpoint. `evaluate` and `predict` also return the reverse
    direction's scores, such as `test_reverse_chrf`.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        src: str | None = None,
        tgt: str | None = None,
        reverse_model: Any = None,
        reverse_processing_class: Any = None,
        synthetic: Sequence[SyntheticData] = (),
        real_share: float | None = None,
        objectives: Mapping[str, Objective] | None = None,
        seconds_left: Callable[[], float] | None = None,
        callbacks: list[Any] | None = None,
        compute_metrics: Callable[[Any], dict[str, float]] | None = None,
        model_init: Callable[..., Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: Any = None,
    ) -> None:
        other_models = {}
        if reverse_model is not None and reverse_model is not model:
            other_models[REVERSE_MODEL] = load_model(reverse_model, reverse_processing_class)
        self.reverse_model_name = REVERSE_MODEL if other_models else MAIN_MODEL
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            src=src,
            tgt=tgt,
            other_models=other_models,
            synthetic=synthetic,
            real_share=real_share,
            objectives=objectives,
            seconds_left=seconds_left,
            callbacks=callbacks,
            compute_metrics=compute_metrics,
            model_init=model_init,
            optimizers=optimizers,
            peft_config=peft_config,
        )

    @property
    def reverse_model(self) -> LoadedModel:
        return self.models[self.reverse_model_name]

    def prepare_models(self, direction: Direction, pairs: SentencePairs) -> None:
        is_shared = self.reverse_model is self.main_model
        if not is_shared:
            validate_reverse_model(self.reverse_model.spec, self.main_model.spec, direction, "reverse_model")
        elif not self.main_model.spec.is_bidirectional:
            raise UserError(f"A {self.main_model.spec.name} model translates one way. Give a reverse_model as well.")
        super().prepare_models(direction, pairs)
        self.reverse_vocabulary_extension = self._extend_vocabulary(
            self.reverse_model, direction.reversed, pairs.reversed
        )
        # A shared model's vocabulary may have changed again.
        self.translation_tokenizer = TranslationTokenizer(self.main_model.spec, direction)
        self.reverse_tokenizer = TranslationTokenizer(self.reverse_model.spec, direction.reversed)
        if is_shared:
            self.main_model.set_default_direction(self.translation_tokenizer, self.reverse_tokenizer)
        else:
            self.reverse_model.set_default_direction(self.reverse_tokenizer)

    def create_tasks(self, pairs: SentencePairs) -> list[Task]:
        forward_tasks = super().create_tasks(pairs)
        reverse_tasks = self._create_translation_tasks(self.reverse_tokenizer, pairs.reversed, self.reverse_model_name)
        return [*forward_tasks, *reverse_tasks]

    def predict_dataset(self, dataset: Any, evaluator: Evaluator) -> PredictionOutput:
        output = super().predict_dataset(dataset, evaluator)
        pairs = extract_pairs(dataset, self.translation_tokenizer.direction)
        output.metrics.update(add_metric_prefix("reverse", self._compute_reverse_scores(pairs, evaluator, METRICS)))
        return output

    def _compute_reverse_scores(
        self, pairs: SentencePairs, evaluator: Evaluator, metric_names: Iterable[str]
    ) -> dict[str, float]:
        hypotheses = evaluator.translate_sentences(pairs.targets, self.reverse_tokenizer, self.reverse_model_name)
        language = self.reverse_tokenizer.direction.tgt
        return {name: compute_score(name, hypotheses, list(pairs.sources), language) for name in metric_names}

    def _evaluate_reverse_dev(self, title: str) -> float:
        metric_name = self.user_args.sacrebleu_metric
        evaluator = self._create_evaluator()
        scores = [self._compute_reverse_scores(pairs, evaluator, [metric_name]) for pairs in self.dev_sets.values()]
        score = sum(metrics[metric_name] for metrics in scores) / len(scores)
        log.info("%s, %s: dev %s %.1f", title, self.reverse_tokenizer.direction, METRICS[metric_name], score)
        return score

    def _evaluate_baseline(self) -> None:
        super()._evaluate_baseline()
        if not self.reverse_model.spec.manifest.untrained:
            self.history.reverse_baseline_score = self._evaluate_reverse_dev("Baseline model")

    def _select_checkpoint(self) -> CheckpointSelection:
        selection = super()._select_checkpoint()
        if selection.kind == "start":
            self.history.reverse_final_score = self.history.reverse_baseline_score
        elif self.dev_size:
            self.history.reverse_final_score = self._evaluate_reverse_dev("Result")
        return selection

    def save_reverse_model(self, output_dir: str | Path) -> None:
        """Save `reverse_model` as `save_model` saves the main model."""
        if self.reverse_model is self.main_model:
            raise UserError("There is no `reverse_model`: one model serves both directions. Call `save_model`.")
        self.model.sync_embeddings()
        processes.on_main(lambda: save_model_into(self.reverse_model, Path(output_dir)))
