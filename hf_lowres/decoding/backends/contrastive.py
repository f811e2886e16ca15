"""Contrastive decoding (Sennrich et al., 2024): penalize tokens that are also probable for a wrong input."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_lowres.decoding.backends.base import ContrastConfig
from hf_lowres.decoding.backends.batch_state import StepInputs
from hf_lowres.decoding.backends.static_decoder import CombinedScorer, ModelScorer
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction

_MIN_PROBABILITY_RATIO = 1e-6


class Variant(NamedTuple):
    """A version of the batch's model input, and the weight of its probabilities in the contrastive score."""

    sources: list[list[int]]
    tokenizer: TranslationTokenizer
    weight: float


def create_variants(
    sources: list[list[int]], tokenizer: TranslationTokenizer, contrast: ContrastConfig
) -> list[Variant]:
    """Return the real input, a copy tagged for each wrong language, and a copy with the sentences permuted.

    Args:
        sources: The token ids of each source.
        tokenizer: The tokenizer that encoded `sources`.
        contrast: Selects the variants and their weights.
    """
    variants = [Variant(sources, tokenizer, 1.0)]
    for language in contrast.languages:
        contrast_tokenizer = TranslationTokenizer(tokenizer.spec, Direction(tokenizer.direction.src, language))
        prefix = contrast_tokenizer.encode_sources([""])[0][: contrast_tokenizer.source_prefix_length]
        retagged_sources = [prefix + ids[tokenizer.source_prefix_length :] for ids in sources]
        variants.append(Variant(retagged_sources, contrast_tokenizer, -contrast.language_weight))
    if contrast.source_weight:
        offset = len(sources) // 2
        permuted_sources = sources[offset:] + sources[:offset] if offset else tokenizer.encode_sources([""])
        variants.append(Variant(permuted_sources, tokenizer, -contrast.source_weight))
    return variants


def compute_contrastive_scores(log_probabilities: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Return log max(p(y | x) - Σ λ p(y | wrong input), ε p(y | x)).

    Args:
        log_probabilities: For each variant, of shape `(..., vocabulary)`. The first is for the real input.
        weights: For each variant: 1 for the first, and -λ for the others.
    """
    probabilities = log_probabilities[0].exp()
    combined = probabilities * weights[0]
    for contrasted, weight in zip(log_probabilities[1:], weights[1:], strict=True):
        combined.add_(contrasted.exp(), alpha=weight)
    # Banned tokens stay banned, and clamped ones keep their order.
    return torch.maximum(combined, _MIN_PROBABILITY_RATIO * probabilities).log()


class ContrastiveScorer(CombinedScorer):
    """Scores by `compute_contrastive_scores`, given a scorer and a weight for each variant."""

    def __init__(self, scorers: Sequence[ModelScorer], weights: Sequence[float]) -> None:
        super().__init__(scorers)
        self._weights = weights

    def compute_scores(self, inputs: StepInputs) -> Tensor:
        return compute_contrastive_scores(self.compute_member_scores(inputs), self._weights)
