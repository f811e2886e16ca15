"""Ensemble decoding: P(y_t) = Σ w_k P_k(y_t), with fixed weights or with weights for each sentence."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_lowres.decoding.backends.base import GenerationRequest
from hf_lowres.decoding.backends.batch_state import BatchState, Scorer, StepInputs
from hf_lowres.decoding.backends.static_decoder import CombinedScorer, ModelScorer
from hf_lowres.decoding.backends.transformers_backend import TransformersBackend
from hf_lowres.errors import UserError
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction

# Maps sentences to weights of shape `(sentences, models)`. Each row sums to 1.
WeightFunction = Callable[[Sequence[str]], np.ndarray]
# Of the softmax over the domain language models' negative cross-entropies, in nats per token.
_INVERSE_TEMPERATURE = 4.0
_MIN_VOCABULARY_OVERLAP = 0.9


def create_weight_function(weights: Sequence[Any], model_count: int, direction: Direction) -> WeightFunction:
    """Return the function that weights the ensemble's members for each sentence.

    Args:
        weights: For each member a number, or for each member source-language data of its domain. If empty, all
            members have the same weight.
        model_count: The number of members.
        direction: The direction, which selects the source side of parallel data.
    """
    numbers = [_parse_number(weight) for weight in weights or [1] * model_count]
    if len(numbers) != model_count or len({number is None for number in numbers}) > 1:
        raise UserError(
            f"The {model_count} models of the ensemble need a weight each: all numbers, or all files of text. "
            f"Got `weights`={list(weights)}."
        )
    if None not in numbers:
        fixed_weights = np.array(numbers, float)
        if not (np.isfinite(fixed_weights).all() and fixed_weights.min() >= 0 and fixed_weights.sum() > 0):
            raise UserError(f"`weights` must not be negative, and at least one must be positive, got {numbers}.")
        return lambda sentences: np.tile(fixed_weights / fixed_weights.sum(), (len(sentences), 1))

    from hf_lowres.corpus.load import parse_data, read_parallel_or_monolingual
    from hf_lowres.lexicon.domain_language_model import DomainLanguageModel
    from hf_lowres.text.alphabet import sample_evenly

    texts = [read_parallel_or_monolingual(parse_data(data), direction)[0] for data in weights]
    # The samples have equal size, because a language model of more text gives every sentence a higher probability.
    language_models = [DomainLanguageModel(sample_evenly(text, min(map(len, texts)))) for text in texts]

    def compute_domain_weights(sentences: Sequence[str]) -> np.ndarray:
        entropies = np.stack(
            [language_model.compute_cross_entropies(sentences) for language_model in language_models], axis=1
        )
        return torch.from_numpy(-_INVERSE_TEMPERATURE * entropies).softmax(dim=1).numpy()

    return compute_domain_weights


def _parse_number(weight: Any) -> float | None:
    try:
        return float(weight)
    except (TypeError, ValueError):
        return None


def _list_special_ids(tokenizer: TranslationTokenizer) -> list[int]:
    return [
        *tokenizer.encode_sources([""])[0],
        tokenizer.special_ids.decoder_start_id,
        *tokenizer.special_ids.forced_ids,
    ]


class _TokenMap:
    """Maps the first model's token ids to a member's by token string, as fine-tuning may have added characters."""

    def __init__(self, model: LoadedModel, first_model: LoadedModel, direction: Direction) -> None:
        vocabulary = model.spec.vocabulary
        tokens = first_model.spec.vocabulary.list_tokens(len(first_model.model.lm_head.weight))
        self.ids = [vocabulary.ids.get(token, vocabulary.unk_id) for token in tokens]
        is_missing = [token not in vocabulary.ids for token in tokens]
        first_ids = _list_special_ids(TranslationTokenizer(first_model.spec, direction))
        tokenizer = TranslationTokenizer(model.spec, direction)
        self.special_ids = tokenizer.special_ids
        member_overlap = len(vocabulary.ids.keys() & first_model.spec.vocabulary.ids.keys()) / len(vocabulary.ids)
        overlap = min(member_overlap, 1 - sum(is_missing) / len(tokens))
        if overlap < _MIN_VOCABULARY_OVERLAP or self.convert_ids(first_ids) != _list_special_ids(tokenizer):
            raise UserError("The models of an ensemble must share a vocabulary. Fine-tune them from the same model.")
        self.device_ids = torch.tensor(self.ids, device=model.model.device)
        self._is_missing = torch.tensor(is_missing, device=model.model.device)

    def convert_ids(self, token_ids: Sequence[int]) -> list[int]:
        return [self.ids[token_id] for token_id in token_ids]

    def convert_scores(self, scores: Tensor) -> Tensor:
        """Arrange the member's scores by the first model's ids."""
        return scores.gather(2, self.device_ids.expand(*scores.shape[:2], -1)).masked_fill_(self._is_missing, -math.inf)


def mix_probabilities(log_probabilities: Sequence[Tensor], weights: Tensor) -> Tensor:
    """Return log Σ w_k P_k.

    Args:
        log_probabilities: For each model, of shape `(sentences, beams, vocabulary)`.
        weights: Of shape `(sentences, models)`.
    """
    mixture = torch.zeros_like(log_probabilities[0])
    for scores, weight in zip(log_probabilities, weights.unbind(1), strict=True):
        mixture.addcmul_(scores.exp(), weight[:, None, None])
    return mixture.log_()


class _EnsembleScorer(CombinedScorer):
    def __init__(
        self, scorers: Sequence[ModelScorer], token_maps: Sequence[_TokenMap], state: BatchState, weights: np.ndarray
    ) -> None:
        super().__init__(scorers)
        self._token_maps = token_maps
        self._weights = state.register(torch.tensor(weights, dtype=torch.float32, device=state.device), is_cache=True)

    def compute_scores(self, inputs: StepInputs) -> Tensor:
        first, *others = self.compute_member_scores(inputs)
        converted = map(_TokenMap.convert_scores, self._token_maps, others)
        return mix_probabilities([first, *converted], self._weights.tensor)


class EnsembleBackend(TransformersBackend):
    """Searches with the weighted mean of several models' probabilities.

    Args:
        models: The members. Token ids are those of the first.
        direction: The direction that all of them translate.
        compute_weights: Gives the members' weights for each sentence.
        dtype: See `TransformersBackend`.
    """

    can_contrast = False

    def __init__(
        self,
        models: Sequence[LoadedModel],
        direction: Direction,
        compute_weights: WeightFunction,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._models = list(models)
        super().__init__(models[0], dtype=dtype)
        self._token_maps = [_TokenMap(model, models[0], direction) for model in models[1:]]
        self._compute_weights = compute_weights

    def _get_models(self) -> list[LoadedModel]:
        return self._models

    def _create_scorer(self, request: GenerationRequest, tokenizer: TranslationTokenizer, state: BatchState) -> Scorer:
        first, *members = self._inference_models
        scorers = [first.create_scorer(state, request.sources, tokenizer.special_ids)]
        for member, token_map in zip(members, self._token_maps, strict=True):
            sources = list(map(token_map.convert_ids, request.sources))
            scorers.append(member.create_scorer(state, sources, token_map.special_ids, token_map.device_ids))
        weights = self._compute_weights(
            tokenizer.decode([ids[tokenizer.source_prefix_length :] for ids in request.sources])
        )
        return _EnsembleScorer(scorers, self._token_maps, state, weights)
