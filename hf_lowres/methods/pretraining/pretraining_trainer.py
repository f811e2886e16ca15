"""`PretrainingTrainer`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hf_lowres.errors import UserError
from hf_lowres.methods.pretraining.denoising import OBJECTIVES
from hf_lowres.methods.pretraining.monolingual_trainer import MonolingualTrainer
from hf_lowres.training.data.inputs import SentencePairs, SyntheticData
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.history import CheckpointSelection
from hf_lowres.training.objectives import Objective
from hf_lowres.training.trainer_signature import public_trainer


@public_trainer
class PretrainingTrainer(MonolingualTrainer):
    """Trains a model to reconstruct corrupted monolingual data.

    Args:
        train_dataset (`Dataset` or `list[dict]`, *optional*):
            Parallel data to fine-tune on at the same time.
        objective (`str`, *optional*, defaults to `"denoise"`):
            `"denoise"`, `"mass"` or `"mlm"`.
        share (`float`, *optional*, defaults to `0.3`):
            The sampling ratio of the monolingual data, if there is a `train_dataset`.
    """

    default_epochs = 1
    default_epochs_for_new_language = 5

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
        mono_src: Any = None,
        mono_tgt: Any = None,
        objective: str = "denoise",
        share: float = 0.3,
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
        if objective not in OBJECTIVES:
            raise UserError(f"`objective` must be one of {', '.join(OBJECTIVES)}, got {objective!r}.")
        if not 0 < share < 1:
            raise UserError(f"`share` must be in (0, 1), got {share}.")
        self._objective_name = objective
        self._monolingual_ratio = 1.0 if train_dataset is None else share
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            src=src,
            tgt=tgt,
            mono_src=mono_src,
            mono_tgt=mono_tgt,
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
    def learning_rate_multiplier(self) -> float:
        """At the default rate, MASS makes a new model ignore its encoder, and fine-tuning does not undo that."""
        return 1 / 3 if self._objective_name == "mass" and self.main_model.spec.manifest.untrained else 1.0

    def create_tasks(self, pairs: SentencePairs) -> list[Task]:
        parallel_tasks = super().create_tasks(pairs) if self.has_pairs else []
        for task in parallel_tasks:
            task.sampling_ratio *= 1 - self._monolingual_ratio
        self._reconstruction_tasks = self._create_reconstruction_tasks(self._objective_name, self._monolingual_ratio)
        return [*parallel_tasks, *self._reconstruction_tasks.values()]

    def create_primary_task(self, tasks: Sequence[Task]) -> Task:
        return tasks[0] if self.has_pairs else super().create_primary_task(tasks)

    def create_objectives(self) -> dict[str, Objective]:
        objectives = super().create_objectives() if self.has_pairs else {}
        weight = self._monolingual_ratio / (1 - self._monolingual_ratio) if self.has_pairs else 1.0
        objective_class = OBJECTIVES[self._objective_name]
        objectives[self._objective_name] = objective_class(self._reconstruction_tasks, self.label_smoothing, weight)
        return objectives

    def finalize_models(self, selection: CheckpointSelection) -> None:
        if self._objective_name == "mlm" and not self.has_pairs and self.main_model.spec.manifest.untrained:
            # Initialize the decoder from the encoder, except for its cross-attention (Conneau and Lample, 2019).
            architecture = self.main_model.architecture
            encoder_layers = architecture.get_layers(architecture.encoder)
            decoder_layers = architecture.get_layers(architecture.decoder)
            for encoder_layer, decoder_layer in zip(encoder_layers, decoder_layers, strict=False):
                decoder_layer.load_state_dict(encoder_layer.state_dict(), strict=False)
        super().finalize_models(selection)
