"""Users' reward functions, which are added to the round-trip reward."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hf_lowres.errors import UserError
from hf_lowres.text.languages import Direction

RewardFunction = Callable[..., Sequence[float | None]]


class RewardFunctions:
    """Calls reward functions with TRL's keyword arguments.

    Args:
        functions (`RewardFunction` or `Sequence[RewardFunction]`):
            Each receives `prompts`, `completions`, `src_lang` and `tgt_lang`, and returns one reward per completion.
            `None` counts as 0.
        weights (`Sequence[float]`, *optional*):
            One for each function; 1 by default.
    """

    def __init__(
        self, functions: RewardFunction | Sequence[RewardFunction], weights: Sequence[float] | None = None
    ) -> None:
        self._functions: list[Any] = list(functions) if isinstance(functions, list | tuple) else [functions]
        self._weights = [1.0] * len(self._functions) if weights is None else list(weights)
        for function in self._functions:
            if not callable(function):
                raise UserError(f"`reward_funcs` must be functions, got {function!r}. Wrap a reward model in one.")
        if len(self._weights) != len(self._functions):
            raise UserError(
                f"`reward_weights` has {len(self._weights)} entries for {len(self._functions)} `reward_funcs`."
            )

    def __len__(self) -> int:
        return len(self._functions)

    def compute_rewards(self, sources: list[str], translations: list[str], direction: Direction) -> np.ndarray:
        """Return the weighted sum of the functions' rewards for each translation."""
        total = np.zeros(len(translations))
        for function, weight in zip(self._functions, self._weights, strict=True):
            output = function(
                prompts=list(sources), completions=list(translations), src_lang=direction.src, tgt_lang=direction.tgt
            )
            rewards = np.array([0.0 if reward is None else float(reward) for reward in output])
            if len(rewards) != len(translations) or not np.isfinite(rewards).all():
                name = getattr(function, "__name__", type(function).__name__)
                raise UserError(
                    f"The reward function `{name}` must return {len(translations)} finite numbers, got {output}."
                )
            total += weight * rewards
        return total
