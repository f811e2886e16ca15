"""Resizing and reordering of a model's embeddings for an edited vocabulary."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hf_lowres.models.architectures.architecture_spec import ArchitectureSpec
from hf_lowres.models.vocabulary import Vocabulary

# Interpolation weight of the mean embedding in a new row. It keeps the new token's logit below those of its subwords,
# so the token is not generated before it is trained.
_MEAN_WEIGHT = 0.15
# Noise, in standard deviations of the embeddings, that distinguishes new rows with the same initialization.
_NOISE_SCALE = 0.3


def resize_embeddings(
    architecture: ArchitectureSpec,
    old_vocabulary: Vocabulary,
    new_vocabulary: Vocabulary,
    initialized_from: Mapping[str, Sequence[str]],
    copied_from: Mapping[str, Sequence[str]],
    keep_spare_rows: bool,
) -> list[str]:
    """Rebuild all tensors that are indexed by token id, in place. Each existing token keeps its embedding.

    Args:
        architecture: The model to modify.
        old_vocabulary: The current vocabulary.
        new_vocabulary: The edited vocabulary.
        initialized_from: For new tokens, the old tokens near whose mean embedding they start.
        copied_from: For new tokens, the old tokens whose mean embedding they receive exactly.
        keep_spare_rows: Whether to preserve the rows that no token has, instead of assigning them to new tokens.

    Returns:
        The new tokens, in the order of their ids.
    """
    old_row_count = len(architecture.model.lm_head.weight)
    old_ids = {token: token_id for token, token_id in old_vocabulary.ids.items() if token_id < old_row_count}
    new_ids = new_vocabulary.ids
    row_count = max(new_ids.values()) + 1
    if keep_spare_rows:
        source_rows = torch.cat([torch.arange(row_count), torch.arange(max(old_ids.values()) + 1, old_row_count)])
    else:
        source_rows = torch.arange(
            max(row_count, old_row_count) if len(new_ids) >= len(old_vocabulary.ids) else row_count
        )
    source_rows = source_rows.clamp(max=old_row_count - 1)
    shared_tokens = [token for token in new_ids if token in old_ids]
    source_rows[[new_ids[token] for token in shared_tokens]] = torch.tensor([old_ids[token] for token in shared_tokens])
    new_tokens = sorted(new_ids.keys() - old_ids.keys(), key=new_ids.__getitem__)

    def resize_tensor(matrix: Tensor) -> Tensor:
        resized = matrix[source_rows.to(matrix.device)]
        mean = matrix.mean(dim=0)
        std = matrix.std(dim=0)
        generator = torch.Generator().manual_seed(0)
        for token in new_tokens:
            origins = copied_from.get(token) or initialized_from.get(token, ())
            origin_ids = [old_ids[origin] for origin in origins if origin in old_ids]
            row = matrix[origin_ids].mean(dim=0) if origin_ids else mean
            if token not in copied_from:
                row = row.lerp(mean, _MEAN_WEIGHT)
                # The output bias gets no noise.
                if matrix.dim() > 1:
                    noise = torch.randn(mean.shape, generator=generator).to(matrix.device)
                    row = row + _NOISE_SCALE * std * noise
            resized[new_ids[token]] = row
        return resized

    old_tokens = old_vocabulary.list_tokens(old_row_count)
    architecture.replace_embeddings(resize_tensor, lambda token_id: new_ids.get(old_tokens[token_id], token_id))
    return new_tokens
