"""Initializing the rotation between two embedding spaces without a seed dictionary."""

import warnings

import numpy as np

from hf_lowres.lexicon.embeddings.mapping import (
    SELF_LEARNING_WORD_COUNT,
    EmbeddingSpaces,
    compute_csls,
    find_best_matches,
    solve_procrustes,
)

_TRANSPORT_WORD_COUNT = 300
_PRINCIPAL_COMPONENT_COUNT = 16
_RESTART_COUNT = 16
_STEP_COUNT = 600
_BATCH_SIZE = 128
_DISCRIMINATOR_HIDDEN_SIZE = 32
_LEARNING_RATE = 0.02


def initialize_by_gromov_wasserstein(spaces: EmbeddingSpaces) -> np.ndarray:
    """Match frequent words so that their intra-language cosines agree (Alvarez-Melis and Jaakkola, 2018)."""
    from ot.gromov import entropic_gromov_wasserstein

    source_matrix = spaces.source.matrix[:_TRANSPORT_WORD_COUNT].astype(np.float64)
    target_matrix = spaces.target.matrix[:_TRANSPORT_WORD_COUNT].astype(np.float64)
    cosines = [matrix @ matrix.T for matrix in (source_matrix, target_matrix)]
    costs = [matrix / matrix.std() for matrix in cosines]
    with warnings.catch_warnings():
        # An approximate solution of the inner transport problem is sufficient.
        warnings.filterwarnings("ignore", "Sinkhorn did not converge")
        transport_plan = entropic_gromov_wasserstein(*costs, epsilon=0.05, max_iter=50, numItermax=100)
    return solve_procrustes(source_matrix, transport_plan @ target_matrix)


def initialize_adversarially(spaces: EmbeddingSpaces, seed: int) -> np.ndarray:
    """Train a rotation against a discriminator of source and target vectors (Conneau et al., 2018).

    The objective has many poor local optima, so several restarts are trained in parallel on the principal components.

    Args:
        spaces: The source and target vectors.
        seed: The random seed for initialization and batch sampling.

    Returns:
        The full-dimensional rotation with the highest `compute_fit`.
    """
    import torch
    from torch.nn.functional import leaky_relu, softplus

    dimension = min(_PRINCIPAL_COMPONENT_COUNT, spaces.source.matrix.shape[1])
    generator = torch.Generator().manual_seed(seed)
    source_matrix = torch.from_numpy(spaces.source.normalize(dimension).matrix[:SELF_LEARNING_WORD_COUNT])
    target_matrix = torch.from_numpy(spaces.target.normalize(dimension).matrix[:SELF_LEARNING_WORD_COUNT])

    def sample_parameters(*shape: int) -> torch.Tensor:
        return torch.randn(_RESTART_COUNT, *shape, generator=generator)

    def sample_batch(matrix: torch.Tensor) -> torch.Tensor:
        return matrix[torch.randint(len(matrix), (_BATCH_SIZE,), generator=generator)]

    rotations = torch.linalg.qr(sample_parameters(dimension, dimension))[0].contiguous()
    hidden_weight = sample_parameters(dimension, _DISCRIMINATOR_HIDDEN_SIZE)
    hidden_bias = sample_parameters(1, _DISCRIMINATOR_HIDDEN_SIZE)
    output_weight = 0.1 * sample_parameters(_DISCRIMINATOR_HIDDEN_SIZE, 1)
    parameter_groups: list[dict] = [
        {"params": [rotations.requires_grad_()], "maximize": True},
        {"params": [parameter.requires_grad_() for parameter in (hidden_weight, hidden_bias, output_weight)]},
    ]
    optimizer = torch.optim.Adam(parameter_groups, lr=_LEARNING_RATE, betas=(0.5, 0.99))

    def compute_logits(vectors: torch.Tensor) -> torch.Tensor:
        return leaky_relu(vectors @ hidden_weight + hidden_bias, 0.2) @ output_weight

    for step in range(_STEP_COUNT):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / _STEP_COUNT)
        source_batch = sample_batch(source_matrix)
        target_batch = sample_batch(target_matrix)
        optimizer.zero_grad()
        losses = softplus(compute_logits(source_batch @ rotations)) + softplus(-compute_logits(target_batch))
        losses.mean(dim=1).sum().backward()
        optimizer.step()
        # W ← W + 0.5 (W - W Wᵀ W) keeps the rotations approximately orthogonal.
        rotations.data += 0.5 * (rotations.data - rotations.data @ rotations.data.mT @ rotations.data)
    candidates = (
        spaces.solve_rotation(find_best_matches(compute_csls((source_matrix @ rotation @ target_matrix.T).numpy())))
        for rotation in rotations.detach()
    )
    return max(candidates, key=spaces.compute_fit)
