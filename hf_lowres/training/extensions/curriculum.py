"""Curriculum learning, by length or rarity (Platanios et al., 2019) or by loss decline (Xu et al., 2020)."""

import time
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from hf_lowres import processes
from hf_lowres.errors import UserError
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training.arguments import CURRICULUM_OPTIONS, TranslationArguments
from hf_lowres.training.data.batch_sampler import BatchSampler
from hf_lowres.training.data.packing import Batch, pack_batch
from hf_lowres.training.data.tasks import TRANSLATION_TASK, Task
from hf_lowres.training.evaluator import split_by_token_count
from hf_lowres.training.extensions.base import ObjectiveContext, TrainingExtension
from hf_lowres.training.history import TrainingHistory
from hf_lowres.training.network import ForwardPass, Network
from hf_lowres.training.objectives import Objective
from hf_lowres.training.schedule import TrainingSchedule

CURRICULUM = "curriculum"
# With `competence=score`, competence reaches 1 at this fraction of the reference's gain in dev score.
BETA = 0.9
# Otherwise it reaches 1 at this fraction of the steps.
_RAMP_RATIO = 0.5
_STATIC_PHASE_COUNT = 20
_SCORING_BATCH_TOKENS = 4096


def compute_competence(schedule_name: str, initial_competence: float, progress: float) -> float:
    """Return the fraction of the pairs to train on.

    Args:
        schedule_name (`str`):
            `linear`, `sqrt` or `score`.
        initial_competence (`float`):
            The fraction at `progress=0`.
        progress (`float`):
            t / T, or (score - baseline) / (β (reference - baseline)).
    """
    power = 2 if schedule_name == "sqrt" else 1
    return min(1.0, (initial_competence**power + (1 - initial_competence**power) * max(progress, 0)) ** (1 / power))


def compute_rarities(task: Task) -> np.ndarray:
    """Return -Σ log p(token) for each source, where p is the token's relative frequency in all sources."""
    tokens = np.concatenate([task.sources[index] for index in range(len(task))])
    surprisals = -np.log(np.bincount(tokens)[tokens] / len(tokens))
    return np.bincount(np.repeat(np.arange(len(task)), task.sources.lengths), surprisals)


def compute_loss_declines(previous_losses: Tensor, losses: Tensor) -> Tensor:
    """Return each pair's relative change in loss. The steepest decline has the lowest value, and counts as easiest."""
    return (losses - previous_losses) / previous_losses.clamp(min=1e-6)


def compute_pair_losses(networks: Mapping[str, Network], task: Task, device: torch.device) -> Tensor:
    """Return each pair's loss per token. Every call samples the same unused vocabulary rows for the softmax."""

    def score_batches(batches: Sequence[np.ndarray]) -> list[list[float]]:
        passes = (ForwardPass(networks, pack_batch(task, indices).to(device), 0) for indices in batches)
        return [(step.sentence_losses() / step.batch.label_pair_indices.bincount()).tolist() for step in passes]

    batches = split_by_token_count(task, _SCORING_BATCH_TOKENS)
    with torch.no_grad(), networks[task.model].disable_dropout():
        losses = processes.map_distributed(score_batches, batches)
    return torch.from_numpy(np.concatenate(losses)[np.argsort(np.concatenate(batches))]).float()


def validate_score_competence(args: TranslationArguments, has_dev: bool, has_reference: bool) -> None:
    """Raise `UserError` if `competence=score` lacks a dev set or a reference score."""
    if args.curriculum and args.competence_schedule == "score" and not (has_dev and has_reference):
        raise UserError(
            "competence=score needs dev pairs, and training.reference_score unless the recipe is `curriculum`. "
            "Provide them, or set training.competence=sqrt."
        )


class Curriculum(Objective):
    """Restricts the batch sampler to the easiest pairs. It has no loss; as an objective, its buffers are checkpointed.

    Args:
        args (`TranslationArguments`):
            Its `curriculum` must be set.
        tasks (`Sequence[Task]`):
            The tasks whose pairs are ranked.
    """

    allows_capture: ClassVar[bool] = True
    # Each pair's latest loss and its difficulty, and the step at which they were computed.
    latest: Tensor
    difficulty: Tensor
    scored: Tensor

    def __init__(self, args: TranslationArguments, tasks: Sequence[Task]) -> None:
        super().__init__(0.0)
        if any(len(task.epoch_fractions) > 1 for task in tasks):
            raise UserError("training.curriculum and a data selection `schedule` both select the pairs. Remove one.")
        self._args = args
        self._tasks = tasks
        self._is_dynamic = args.curriculum in ("loss", "decline")
        difficulties = np.concatenate([self._compute_static_difficulties(task) for task in tasks])
        self.register_buffer("difficulty", torch.from_numpy(difficulties).float())
        self.register_buffer("latest", torch.zeros_like(self.difficulty))
        self.register_buffer("scored", torch.tensor([-1]))
        self._phase: tuple[BatchSampler, int] | None = None
        self.competence = 1.0
        self.rescoring_seconds = 0.0

    def _compute_static_difficulties(self, task: Task) -> np.ndarray:
        if self._args.curriculum == "length":
            return task.sizes
        if self._args.curriculum == "rarity":
            return compute_rarities(task)
        return np.zeros_like(task.sizes)

    def applies_to(self, batch: Batch) -> bool:
        return False

    def collect_metrics(self) -> dict[str, tuple[float, int]]:
        return {"competence": (self.competence, 1)}

    def update_phase(
        self,
        networks: Mapping[str, Network],
        batch_sampler: BatchSampler,
        schedule: TrainingSchedule,
        history: TrainingHistory,
    ) -> None:
        """Select the pairs if a phase begins. A phase lasts until the next evaluation, or a fraction of the ramp."""
        args = self._args
        ramp_steps = _RAMP_RATIO * schedule.max_steps
        follows_score = args.competence_schedule == "score"
        if self._is_dynamic or follows_score:
            phase_length = schedule.eval_steps
        else:
            phase_length = max(1, round(ramp_steps / _STATIC_PHASE_COUNT))
        phase_start = history.step // phase_length * phase_length
        if self._phase == (batch_sampler, phase_start):
            return
        self._phase = (batch_sampler, phase_start)
        progress = self._compute_score_progress(history, phase_start) if follows_score else phase_start / ramp_steps
        self.competence = compute_competence(args.competence_schedule, args.initial_competence, progress)
        if not phase_start:
            self.scored[0] = -1
        if self._is_dynamic and (self.competence < 1 or args.like_batches):
            self._rescore_pairs(networks, phase_start, batch_sampler.steps_per_epoch)
        # A decline exists only after the pairs have been scored twice.
        if args.curriculum == "decline" and self.scored[0] <= 0:
            self.competence = 1.0
        task_difficulties = self.difficulty.cpu().split(list(map(len, self._tasks)))
        for task, difficulties in zip(self._tasks, task_difficulties, strict=True):
            shuffled = np.random.default_rng([args.seed, phase_start]).permutation(len(task))
            easiest_first = shuffled[np.argsort(difficulties.numpy()[shuffled], kind="stable")]
            pair_count = max(1, round(self.competence * len(task)))
            batch_sampler.restrict_task(task, easiest_first[:pair_count], phase_start, args.like_batches)

    def _compute_score_progress(self, history: TrainingHistory, step: int) -> float:
        """A pretrained model starts near the reference score, so the gain is measured from the baseline's score."""
        scores = {0: 0.0} | {score_step: score for score_step, score in history.dev_scores if score_step <= step}
        target_gain = BETA * ((self._args.reference_score or 0) - scores[0])
        return (max(scores.values()) - scores[0]) / target_gain if target_gain > 0 else 1.0

    def _rescore_pairs(self, networks: Mapping[str, Network], step: int, steps_per_epoch: float) -> None:
        """After the second time, rescore at most once per epoch, which costs under a quarter of a long run."""
        last_step = int(self.scored[0])
        is_due = last_step < 0 or (step > last_step and (last_step == 0 or step - last_step >= steps_per_epoch))
        if not is_due:
            return
        start_time = time.perf_counter()
        losses = torch.cat([compute_pair_losses(networks, task, self.latest.device) for task in self._tasks])
        losses = losses.to(self.latest)
        if self._args.curriculum != "decline":
            self.difficulty.copy_(losses)
        elif last_step < 0:
            self.difficulty.zero_()
        else:
            self.difficulty.copy_(compute_loss_declines(self.latest, losses))
        self.latest.copy_(losses)
        self.scored[0] = step
        self.rescoring_seconds += time.perf_counter() - start_time


class CurriculumExtension(TrainingExtension):
    """Implements `curriculum`, `competence`, `initial_competence`, `reference_score` and `like_batches`."""

    _curriculum: Curriculum | None = None

    def validate_arguments(self, model: LoadedModel) -> None:
        self._require_option("curriculum", CURRICULUM_OPTIONS)
        schedule_name = self.args.competence_schedule
        if self.args.curriculum and schedule_name == "score" and not self.args.prefers_higher_scores:
            raise UserError("competence=score needs a metric with greater_is_better. Set training.competence=sqrt.")
        if self.args.reference_score is not None and schedule_name != "score":
            raise UserError(
                f"training.reference_score would have no effect with competence={schedule_name}. Remove it."
            )

    def create_objectives(self, objectives: Mapping[str, Objective], context: ObjectiveContext) -> dict[str, Objective]:
        if not self.args.curriculum:
            return {}
        validate_score_competence(self.args, context.has_dev, self.args.reference_score is not None)
        ranked_names = (TRANSLATION_TASK, context.tasks[0].name)
        tasks = [task for task in context.tasks if task.name in ranked_names and not task.mirrored_task]
        self._networks = context.networks
        self._curriculum = Curriculum(self.args, tasks)
        return {CURRICULUM: self._curriculum}

    def on_step_begin(self, batch_sampler: BatchSampler, schedule: TrainingSchedule, history: TrainingHistory) -> None:
        if self._curriculum is not None:
            self._curriculum.update_phase(self._networks, batch_sampler, schedule, history)

    @property
    def allows_early_stopping(self) -> bool:
        return self._curriculum is None or self._curriculum.competence >= 1

    @property
    def allows_rescheduling(self) -> bool:
        # The phases depend on the scheduled length.
        return self._curriculum is None
