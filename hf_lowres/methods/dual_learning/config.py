"""Options shared by `DualLearningTrainer` and the `dual` stage."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from hf_lowres.corpus.spec import Options
from hf_lowres.errors import UserError


class RewardConfig(Options):
    """Options of the round-trip reward on monolingual data."""

    samples: int = Field(2, ge=1, le=64, description="K: number of translations sampled per sentence.")
    top_k: int = Field(10, ge=0, description="Sample among this many most probable tokens; 0 for all.")
    temperature: float = Field(0.5, gt=0, description="Softmax temperature for sampling.")
    alpha: float = Field(0.1, ge=0, lt=1, description="Weight of the language model score in the reward.")
    policy_weight: float = Field(0.1, ge=0, description="Weight of the policy gradient; 0 trains reconstruction only.")
    real_weight: float = Field(1.0, ge=0, description="Weight of the loss on real pairs; 0 excludes them from batches.")


class DualLearningConfig(RewardConfig):
    """Options of the round-trip reward, the duality term and their language models."""

    duality_weight: float = Field(0.0, ge=0, description="λ: weight of the squared duality gap of the real pairs.")
    src_language_model: str | None = Field(
        None, description="Causal language model of the source language. Default: an n-gram model of the data."
    )
    tgt_language_model: str | None = Field(
        None, description="Causal language model of the target language. Default: an n-gram model of the data."
    )

    def validate_options(self, uses_round_trips: bool, training_options: Mapping[str, Any]) -> None:
        """Raise `UserError` for options that conflict or would have no effect.

        Args:
            uses_round_trips: Whether training includes round trips of monolingual data.
            training_options: Training arguments by name.
        """
        for name in ("documents", "switchout"):
            if self.duality_weight and training_options.get(name):
                raise UserError(
                    f"duality_weight={self.duality_weight:g} requires unmodified sentences, and does not combine with "
                    f"training.{name}."
                )
        if not uses_round_trips and not self.duality_weight:
            raise UserError("Dual learning needs mono_src or mono_tgt, or a duality_weight for the real pairs.")
        if not self.real_weight and self.duality_weight:
            raise UserError("The duality term is for real pairs, so real_weight must be above 0, got 0.")
        if uses_round_trips and self.policy_weight and self.samples < 2:
            raise UserError(
                f"The policy gradient compares samples, got samples={self.samples}. "
                "Set samples to 2 or more, or policy_weight to 0."
            )
        for name, field in RewardConfig.model_fields.items():
            if not uses_round_trips and getattr(self, name) != field.default:
                raise UserError(f"{name} would have no effect without round trips of monolingual data. Remove it.")
