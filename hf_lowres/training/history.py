"""The progress of a training run: step counts, durations and dev scores."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

# Field name to key in a checkpoint's progress.json.
_STORED_KEYS = {
    "step": "step",
    "tokens": "tokens",
    "seconds": "seconds",
    "evaluation_seconds": "scoring_seconds",
    "saving_seconds": "saving_seconds",
    "dev_scores": "dev",
    "finished": "finished",
    "reverse_baseline_score": "reverse_start",
    "reverse_final_score": "reverse_end",
    "dev_metrics": "figures",
    "first_candidate_step": "first_candidate_step",
    "greater_is_better": "greater_is_better",
}


@dataclass(frozen=True)
class CheckpointSelection:
    """The weights that training ended on, and their dev score if there is a dev set. `start` is the baseline model."""

    kind: Literal["start", "checkpoint", "average", "last"]
    step: int
    score: float | None = None


@dataclass
class TrainingHistory:
    """The part of a run's state that `TrainerState` does not hold. Every checkpoint stores it."""

    step: int = 0
    tokens: int = 0
    # Spent on optimizer steps, excluding evaluation and saving.
    seconds: float = 0.0
    # The durations of the latest evaluation and the latest checkpoint.
    evaluation_seconds: float = 0.0
    saving_seconds: float = 0.0
    # (step, score); step 0 is the baseline model.
    dev_scores: list[tuple[int, float]] = field(default_factory=list)
    finished: bool = False
    # The reverse direction's dev score with the baseline and with the selected weights, if that direction is trained.
    reverse_baseline_score: float | None = None
    reverse_final_score: float | None = None
    # Trainer-specific details of each evaluation.
    dev_metrics: list[dict[str, Any]] = field(default_factory=list)
    # Earlier checkpoints cannot be selected, because the run resumed from a directory that lacked the best one.
    first_candidate_step: int = 0
    greater_is_better: bool = True

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "TrainingHistory":
        history = cls(**{name: stored[key] for name, key in _STORED_KEYS.items() if key in stored})
        history.dev_scores = [(step, score) for step, score in history.dev_scores]
        return history

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _STORED_KEYS.items()}

    def rank_score(self, score: float) -> float:
        """Return a value that is higher for a better score, and lowest for NaN."""
        if math.isnan(score):
            return -math.inf
        return score if self.greater_is_better else -score

    @property
    def best(self) -> tuple[int, float] | None:
        """The best (step, score). A tie goes to the earliest step, so training without effect keeps the baseline."""
        candidates = [(step, score) for step, score in self.dev_scores if step >= self.first_candidate_step]
        return max(candidates, key=lambda entry: self.rank_score(entry[1]), default=None)

    @property
    def trained_scores(self) -> list[float]:
        return [score for step, score in self.dev_scores if step > 0]

    @property
    def evaluations_since_best(self) -> int:
        """Excludes the baseline: a fine-tuned model often falls below it at the peak learning rate, then exceeds it."""
        scores = self.trained_scores
        return len(scores) - 1 - scores.index(max(scores, key=self.rank_score)) if scores else 0

    @property
    def is_step_evaluated(self) -> bool:
        return bool(self.dev_scores) and self.dev_scores[-1][0] == self.step
