"""`MixedTrainer`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from hf_lowres.corpus.table import GENERAL, IN_DOMAIN, Corpus
from hf_lowres.errors import UserError
from hf_lowres.text.languages import Direction
from hf_lowres.training.data.inputs import SentencePairs, SyntheticData, extract_pairs
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.objectives import Objective
from hf_lowres.training.schedule import DEFAULT_EPOCHS
from hf_lowres.training.trainer_signature import public_trainer
from hf_lowres.training.translation_trainer import TranslationTrainer

SelectionSchedule = Literal["fixed", "shrinking", "growing"]


def compute_data_fractions(schedule: SelectionSchedule, min_fraction: float, epoch_count: int) -> list[float]:
    """Return the fraction of top-ranked pairs for each epoch, as a geometric sequence (van der Wees et al., 2017)."""
    fractions = np.geomspace(1, min_fraction, max(2, epoch_count)).tolist()
    return {"fixed": [1.0], "shrinking": fractions, "growing": fractions[::-1]}[schedule]


@public_trainer
class MixedTrainer(TranslationTrainer):
    """Mixed fine-tuning (Chu et al., 2017): every optimizer step mixes in-domain and general-domain pairs.

    Args:
        general (`Dataset` or `list[dict]`, *optional*):
            General-domain parallel data. `train_dataset` is the in-domain data.
        share (`float`, *optional*, defaults to `0.5`):
            The sampling ratio of `train_dataset`.
        schedule (`str`, *optional*, defaults to `"fixed"`):
            `"shrinking"` or `"growing"` changes the fraction of `general` (without it, of `train_dataset`) in each
            epoch. That data must be sorted by its similarity to the domain, the most similar pair first.
        narrowest (`float`, *optional*, defaults to `0.25`):
            The minimum data fraction of such a schedule.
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
        general: Any = None,
        share: float = 0.5,
        schedule: SelectionSchedule = "fixed",
        narrowest: float = 0.25,
        synthetic: Sequence[SyntheticData] = (),
        objectives: Mapping[str, Objective] | None = None,
        seconds_left: Callable[[], float] | None = None,
        callbacks: list[Any] | None = None,
        compute_metrics: Callable[[Any], dict[str, float]] | None = None,
        model_init: Callable[..., Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: Any = None,
    ) -> None:
        if not 0 < share < 1:
            raise UserError(f"`share` must be in (0, 1), got {share}.")
        if not 0 < narrowest <= 1:
            raise UserError(f"`narrowest` must be in (0, 1], got {narrowest}.")
        if schedule not in get_args(SelectionSchedule):
            raise UserError(f"`schedule` must be fixed, shrinking or growing, got {schedule!r}.")
        self._general_dataset = general
        self._user_synthetic_data = synthetic
        self._selection_schedule = schedule
        self._min_fraction = narrowest
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            src=src,
            tgt=tgt,
            synthetic=synthetic,
            real_share=share,
            objectives=objectives,
            seconds_left=seconds_left,
            callbacks=callbacks,
            compute_metrics=compute_metrics,
            model_init=model_init,
            optimizers=optimizers,
            peft_config=peft_config,
        )

    def prepare_models(self, direction: Direction, pairs: SentencePairs) -> None:
        if (general := self._general_dataset) is not None:
            if not isinstance(general, Corpus):
                general = Corpus.from_pairs(direction, *extract_pairs(general, direction))
            # General data is sampled like synthetic data, with the ratio that `share` leaves.
            self.synthetic_data = [*self._user_synthetic_data, SyntheticData(general.fill_missing_domains(GENERAL))]
        super().prepare_models(direction, pairs)

    def create_tasks(self, pairs: SentencePairs) -> list[Task]:
        if self._general_dataset is not None:
            pairs = pairs._replace(domains=[name or IN_DOMAIN for name in pairs.domains])
        tasks = super().create_tasks(pairs)
        epoch_count = round(self.user_args.num_train_epochs or DEFAULT_EPOCHS)
        fractions = compute_data_fractions(self._selection_schedule, self._min_fraction, epoch_count)
        self._get_ranked_task(tasks).epoch_fractions = fractions
        return tasks

    def _get_ranked_task(self, tasks: Sequence[Task]) -> Task:
        return tasks[0] if self._general_dataset is None else tasks[-1]

    def create_primary_task(self, tasks: Sequence[Task]) -> Task:
        """Train as many steps as plain fine-tuning, regardless of the general data; or enough for the schedule."""
        if self._selection_schedule == "fixed":
            return replace(tasks[0], sampling_ratio=1.0)
        task = self._get_ranked_task(tasks)
        return replace(task, sampling_ratio=max(1.0, task.sampling_ratio / float(np.mean(task.epoch_fractions))))

    def get_overlong_general_pairs(self) -> Corpus | None:
        """Return the pairs of `general` that do not fit the model."""
        if self._general_dataset is None:
            return None
        return self.synthetic_data[-1].pairs.take(self.tasks[-1].overlong_indices)
