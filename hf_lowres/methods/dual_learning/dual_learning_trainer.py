"""`DualLearningTrainer`."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_lowres.corpus.spec import validate_options
from hf_lowres.corpus.table import TextColumn
from hf_lowres.errors import UserError
from hf_lowres.methods.dual_learning.config import DualLearningConfig
from hf_lowres.methods.dual_learning.duality import DualityObjective, compute_duality_gaps
from hf_lowres.methods.dual_learning.language_models import (
    CausalLanguageModel,
    LanguageModel,
    NgramLanguageModel,
    compute_cross_validated_log_probabilities,
)
from hf_lowres.methods.dual_learning.reward import ROUND_TRIP, DualRewardObjective, RoundTrip
from hf_lowres.methods.dual_learning.reward_functions import RewardFunction, RewardFunctions
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.text.copy_detection import CopyDetector
from hf_lowres.text.languages import Direction
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.bidirectional_trainer import BidirectionalTrainer
from hf_lowres.training.data.inputs import SentencePairs, SyntheticData, extract_pairs, extract_sentences
from hf_lowres.training.data.packing import pack_batch
from hf_lowres.training.data.tasks import MAIN_MODEL, TRANSLATION_TASK, Task
from hf_lowres.training.network import ForwardPass
from hf_lowres.training.objectives import Objective, TranslationObjective
from hf_lowres.training.trainer_signature import public_trainer
from hf_lowres.training.vocabulary_extension import Sides

_DEFAULTS = DualLearningConfig.model_construct()
_SCORING_BATCH_SIZE = 32


@public_trainer
class DualLearningTrainer(BidirectionalTrainer):
    """Trains both directions on real pairs and on round trips of monolingual data (He et al., 2016).

    With a `duality_weight`, the real pairs also have the duality term of dual supervised learning (Xia et al., 2017).

    Args:
        round_trips (`bool`, *optional*, defaults to `True`):
            With `False`, the monolingual data only trains the language models of the duality term.
        samples (`int`, *optional*):
            The number of translations that are sampled for each monolingual sentence.
        top_k (`int`, *optional*):
            Sample among this many most probable tokens; 0 samples among all.
        temperature (`float`, *optional*):
            The sampling temperature.
        alpha (`float`, *optional*):
            The weight of the language model in the reward. Reconstruction has the weight 1 - `alpha`.
        policy_weight (`float`, *optional*):
            The weight of the policy gradient; 0 leaves only the reconstruction loss.
        real_weight (`float`, *optional*):
            The weight of the loss on real pairs; 0 removes them from the batches.
        duality_weight (`float`, *optional*):
            The weight of the squared duality gap of the real pairs.
        src_language_model (`str` or `Path`, *optional*):
            A causal language model for the source language, instead of an n-gram model of the training data.
        tgt_language_model (`str` or `Path`, *optional*):
            The same for the target language.
        reward_funcs (`Callable` or `list[Callable]`, *optional*):
            Further rewards for the sampled translations, as in TRL. Each function receives the keyword arguments
            `prompts`, `completions`, `src_lang` and `tgt_lang`, and returns one number for each completion.
        reward_weights (`list[float]`, *optional*):
            The weight of each of `reward_funcs`; 1 by default. The built-in reward is a log-probability per token.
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
        mono_src: Any = None,
        mono_tgt: Any = None,
        round_trips: bool = True,
        samples: int = _DEFAULTS.samples,
        top_k: int = _DEFAULTS.top_k,
        temperature: float = _DEFAULTS.temperature,
        alpha: float = _DEFAULTS.alpha,
        policy_weight: float = _DEFAULTS.policy_weight,
        real_weight: float = _DEFAULTS.real_weight,
        duality_weight: float = _DEFAULTS.duality_weight,
        src_language_model: str | Path | None = None,
        tgt_language_model: str | Path | None = None,
        reward_funcs: RewardFunction | Sequence[RewardFunction] = (),
        reward_weights: Sequence[float] | None = None,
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
        options = {
            "samples": samples,
            "top_k": top_k,
            "temperature": temperature,
            "alpha": alpha,
            "policy_weight": policy_weight,
            "real_weight": real_weight,
            "duality_weight": duality_weight,
            "src_language_model": src_language_model,
            "tgt_language_model": tgt_language_model,
        }
        options = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in options.items()
        }
        self.options = validate_options(DualLearningConfig, options, "")
        self._monolingual = [extract_sentences(mono_src, "mono_src"), extract_sentences(mono_tgt, "mono_tgt")]
        self._has_round_trips = round_trips and any(self._monolingual)
        self._reward_functions = RewardFunctions(reward_funcs or (), reward_weights)
        if self._reward_functions and not (self._has_round_trips and policy_weight):
            raise UserError("`reward_funcs` needs round trips of mono_src or mono_tgt, and a `policy_weight` above 0.")
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            src=src,
            tgt=tgt,
            reverse_model=reverse_model,
            reverse_processing_class=reverse_processing_class,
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

    def validate_arguments(self, args: TranslationArguments, models: Mapping[str, LoadedModel]) -> None:
        self.options.validate_options(self._has_round_trips, vars(args))
        super().validate_arguments(args, models)

    def prepare_models(self, direction: Direction, pairs: SentencePairs) -> None:
        self._direction = direction
        self._pairs = pairs
        super().prepare_models(direction, pairs)
        # Source language first. A language model uses the tokenizer that has its language as the target.
        self._target_tokenizers = (self.reverse_tokenizer, self.translation_tokenizer)

    def _create_language_model(self, side: int) -> LanguageModel:
        if name := (self.options.src_language_model, self.options.tgt_language_model)[side]:
            return CausalLanguageModel(name, self.user_args.device)
        sentences = TextColumn.concatenate([self._pairs[:2][side], self._monolingual[side]])
        return NgramLanguageModel(self._target_tokenizers[side], sentences)

    def get_additional_texts(self, direction: Direction) -> list[Sides]:
        texts = super().get_additional_texts(direction)
        if self._has_round_trips:
            texts.append(self._monolingual if direction == self._direction else self._monolingual[::-1])
        return texts

    def create_tasks(self, pairs: SentencePairs) -> list[Task]:
        self.language_models = [self._create_language_model(side) for side in (0, 1)]
        if self.options.duality_weight:
            self._parallel_tasks, _ = self._create_mirrored_tasks(pairs)
        else:
            self._parallel_tasks = super().create_tasks(pairs)
        self._round_trips = self._create_round_trips() if self._has_round_trips else {}
        tasks = list(self._parallel_tasks) if self.options.real_weight else []
        tasks += [round_trip.forward_task for round_trip in self._round_trips.values()]
        if self._round_trips:
            # Each direction takes half of its batch from parallel data, and half from monolingual data.
            for task in tasks:
                task.sampling_ratio /= 2
        return tasks

    def _create_round_trips(self) -> dict[Direction, RoundTrip]:
        reverse_task = next(task for task in self._parallel_tasks if task.tokenizer.direction != self._direction)
        real_tasks = (self._parallel_tasks[0], reverse_task)
        round_trips = {}
        for side, sentences in enumerate(self._monolingual):
            if not sentences:
                continue
            forward_task = real_tasks[side]
            backward_task = real_tasks[1 - side]
            task = Task.from_text(
                forward_task.tokenizer,
                sentences,
                sentences,
                name=ROUND_TRIP,
                model=forward_task.model,
                target_tokenizer=backward_task.tokenizer,
            )
            round_trips[task.tokenizer.direction] = RoundTrip(task, backward_task, self.language_models[1 - side])
        return round_trips

    def _create_mirrored_tasks(self, pairs: SentencePairs) -> tuple[list[Task], SentencePairs]:
        """Return a task for each direction with only the pairs that fit both models, and those pairs."""
        tasks = super().create_tasks(pairs)
        if len(tasks) > 2:
            raise UserError("`duality_weight` applies to real pairs, and does not combine with `synthetic`.")
        if overlong_indices := {index for task in tasks for index in task.overlong_indices}:
            columns: Any = (
                [value for index, value in enumerate(column) if index not in overlong_indices] for column in pairs
            )
            pairs = SentencePairs(*columns)
            tasks = [replace(task, overlong_indices=sorted(overlong_indices)) for task in super().create_tasks(pairs)]
        tasks[1].mirrored_task = tasks[0]
        return tasks, pairs

    def get_used_ids(self, model_name: str) -> list[np.ndarray]:
        used_ids = [task.get_used_ids() for task in self._parallel_tasks if task.model == model_name]
        for round_trip in self._round_trips.values():
            if round_trip.forward_task.model == model_name:
                used_ids.append(round_trip.forward_task.sources.get_unique_ids())
            if round_trip.backward_task.model == model_name:
                used_ids.append(round_trip.forward_task.targets.get_unique_ids())
        return used_ids

    def create_objectives(self) -> dict[str, Objective]:
        options = self.options
        objectives: dict[str, Objective] = {
            TRANSLATION_TASK: TranslationObjective(self.label_smoothing, options.real_weight)
        }
        if self._round_trips:
            copy_detector = CopyDetector(*self._pairs[:2])
            objectives["dual"] = DualRewardObjective(
                self._round_trips, options, copy_detector, self.label_smoothing, self._reward_functions
            )
        if options.duality_weight:
            log_ratios = self._compute_marginal_log_ratios(self._pairs, is_training_data=True)
            log_ratios = np.delete(log_ratios, self._parallel_tasks[0].overlong_indices)
            objectives["duality"] = DualityObjective(self._direction, log_ratios, options.duality_weight)
        return objectives

    def _compute_marginal_log_ratios(self, pairs: SentencePairs, is_training_data: bool) -> np.ndarray:
        """Return log P(x) - log P(y) for each pair."""
        log_probabilities = []
        for side, sentences in enumerate(pairs[:2]):
            language_model = self.language_models[side]
            if is_training_data and isinstance(language_model, NgramLanguageModel):
                # An n-gram model overestimates the sentences that it was trained on.
                tokenizer = self._target_tokenizers[side]
                scores = compute_cross_validated_log_probabilities(tokenizer, sentences, self._monolingual[side])
            else:
                scores = language_model(sentences).log_probabilities
            log_probabilities.append(scores)
        return log_probabilities[0] - log_probabilities[1]

    @torch.no_grad()
    def duality_gap(self, dataset: Any = None) -> float:
        """Return the mean of |log P(x) + log P(y | x) - log P(y) - log P(x | y)| in nats, by default on the dev set."""
        if dataset is None and len(self.dev_sets) != 1:
            raise UserError("`duality_gap` needs a `dataset`, unless the trainer has exactly one `eval_dataset`.")
        pairs = next(iter(self.dev_sets.values())) if dataset is None else extract_pairs(dataset, self._direction)
        tasks, pairs = self._create_mirrored_tasks(pairs)
        log_ratios = self._compute_marginal_log_ratios(pairs, is_training_data=False)
        batch_count = math.ceil(len(log_ratios) / _SCORING_BATCH_SIZE)
        networks = self.model.networks
        gaps = []
        with networks[MAIN_MODEL].disable_dropout(), networks[self.reverse_model_name].disable_dropout():
            for indices in np.array_split(np.arange(len(log_ratios)), batch_count):
                batches = (pack_batch(replace(task, noise=None), indices).to(self.args.device) for task in tasks)
                forward_pass, backward_pass = (ForwardPass(networks, batch, None) for batch in batches)
                gaps.append(compute_duality_gaps(forward_pass, backward_pass, log_ratios))
        return float(torch.cat(gaps).abs().mean())
