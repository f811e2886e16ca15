"""Selecting tokens from the scores of a whole vocabulary."""

import torch
from torch import Tensor

from hf_lowres.decoding.backends.base import SamplingConfig

CHUNK_SIZE = 128


def select_top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` highest scores of the last dimension in descending order, and their indices.

    The result is that of `torch.topk`, which is several times slower on long rows. Only the `count` chunks with the
    highest maxima, and the remainder after the last full chunk, can contain one of the `count` highest scores.
    """
    size = scores.shape[-1]
    chunk_count = size // CHUNK_SIZE
    if chunk_count < 4 * count:
        values, indices = scores.topk(min(count, size))
        return values, indices
    chunked_size = chunk_count * CHUNK_SIZE
    maxima = scores[..., :chunked_size].unflatten(-1, (chunk_count, CHUNK_SIZE)).amax(dim=-1)
    chunk_indices = maxima.topk(count, sorted=False).indices
    offsets = torch.arange(CHUNK_SIZE, device=scores.device)
    candidates = offsets.add(chunk_indices.unsqueeze(-1), alpha=CHUNK_SIZE).flatten(-2)
    if chunked_size < size:
        remainder = torch.arange(chunked_size, size, device=scores.device)
        candidates = torch.cat([candidates, remainder.expand(*scores.shape[:-1], -1)], dim=-1)
    values, indices = scores.gather(-1, candidates).topk(count)
    return values, candidates.gather(-1, indices)


def sample_tokens(scores: Tensor, sampling: SamplingConfig, quantiles: Tensor) -> Tensor:
    """Sample by inverting the cumulative distribution, which makes the result a function of `quantiles`.

    Args:
        scores: Logits or log-probabilities, of shape `(..., vocabulary)`.
        sampling: With a `top_k`, tokens are accumulated from the most probable down; otherwise by id.
        quantiles: Uniform random numbers in [0, 1), of shape `(..., 1)`.

    Returns:
        Token ids of shape `(..., 1)`.
    """
    token_ids = None
    if sampling.top_k:
        scores, token_ids = select_top_k(scores, sampling.top_k)
        if sampling.top_k == 1:
            return token_ids
    probabilities = (scores.float() / sampling.temperature).softmax(dim=-1)
    cumulative = probabilities.cumsum(dim=-1)
    # A parallel prefix sum is not exactly monotonic, so a token of probability 0 could otherwise be selected.
    is_past = (cumulative >= quantiles * cumulative[..., -1:]) & (probabilities > 0)
    is_found, indices = is_past.max(dim=-1, keepdim=True)
    indices = torch.where(is_found, indices, probabilities.argmax(dim=-1, keepdim=True))
    return indices if token_ids is None else token_ids.gather(-1, indices)
