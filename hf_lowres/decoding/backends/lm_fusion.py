"""Decoding with a language model: log P(y_t | x) + β log P_lm(y_t), and a bonus for a domain's rare words."""

import torch
from torch import Tensor

from hf_lowres.decoding.backends.base import GenerationRequest
from hf_lowres.decoding.backends.batch_state import BatchState, Scorer, StepInputs
from hf_lowres.decoding.backends.static_decoder import ModelScorer
from hf_lowres.decoding.backends.transformers_backend import TransformersBackend
from hf_lowres.models.components.language_model import LanguageModel
from hf_lowres.models.manifest import LANGUAGE_MODEL_FILE
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer


class FusionScorer:
    """Adds a recurrent language model's scores to a translation model's.

    Args:
        scorer: The translation model.
        state: Receives the language model's hidden states.
        language_model: In evaluation mode, on the device of `state`.
        weight: β.
        bonus: Added to the score of each token that `language_model.is_rare` marks.
        is_deep: Whether the language model's gated state is added to the decoder's before the output layer.
    """

    def __init__(
        self,
        scorer: ModelScorer,
        state: BatchState,
        language_model: LanguageModel,
        weight: float,
        bonus: float,
        is_deep: bool,
    ) -> None:
        self._scorer = scorer
        self._language_model = language_model
        self._weight = weight
        self._bonuses = bonus * language_model.is_rare
        self._is_deep = is_deep
        shape = (state.sentence_count, state.beam_size, language_model.cells.hidden_size)
        self._hidden_states = state.register(torch.zeros(shape, device=state.device))

    def _advance_language_model(self, inputs: StepInputs) -> Tensor:
        states = self._hidden_states.tensor
        previous = states.gather(1, inputs.parents.unsqueeze(2).expand_as(states)).flatten(0, 1)
        return states.copy_(self._language_model.compute_states(inputs.tokens.view(-1, 1), previous).view_as(states))

    def consume_prefix(self, inputs: StepInputs) -> None:
        self._scorer.consume_prefix(inputs)
        self._advance_language_model(inputs)

    def compute_scores(self, inputs: StepInputs) -> Tensor:
        decoder = self._scorer.decoder
        language_model = self._language_model
        decoder_states = self._scorer.compute_states(inputs)
        hidden_states = self._advance_language_model(inputs)
        if self._is_deep:
            decoder_states = decoder_states + language_model.compute_fusion_states(hidden_states)
        scores = decoder.compute_log_probabilities(decoder_states) + self._bonuses
        if self._weight:
            scores.add_(language_model.compute_log_probabilities(hidden_states), alpha=self._weight)
        return scores


class FusionBackend(TransformersBackend):
    """Searches with the language model that the model's manifest holds.

    Args:
        model: The translation model.
        weight: β, in place of the model's own.
        dtype: See `TransformersBackend`. The language model runs in float32.
    """

    can_contrast = False
    _has_normalized_scores = False

    def __init__(self, model: LoadedModel, weight: float | None = None, dtype: torch.dtype | None = None) -> None:
        super().__init__(model, dtype=dtype)
        self._manifest = manifest = model.spec.manifest
        self._language_model = LanguageModel.from_bytes(manifest.parts[LANGUAGE_MODEL_FILE]).to(self._device)
        self._weight = manifest.lm_weight if weight is None else weight

    def _create_scorer(self, request: GenerationRequest, tokenizer: TranslationTokenizer, state: BatchState) -> Scorer:
        scorer = self._inference_models[0].create_scorer(state, request.sources, tokenizer.special_ids)
        manifest = self._manifest
        return FusionScorer(
            scorer, state, self._language_model, self._weight, manifest.rare_bonus, manifest.deep_fusion
        )
