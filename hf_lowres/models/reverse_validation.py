"""Validation that a model can serve as the reverse model of another."""

from hf_lowres.errors import UserError
from hf_lowres.models.architectures.tokenization_spec import TokenizationSpec
from hf_lowres.text.languages import Direction, is_compatible_language


def validate_reverse_model(
    reverse_spec: TokenizationSpec, forward_spec: TokenizationSpec, direction: Direction, model_name: str
) -> None:
    """Raise `UserError` if a model cannot translate the reverse of `direction`.

    If the forward model has to learn a new language, the reverse model may do so too, unless its languages match only
    the forward direction.

    Args:
        reverse_spec: The reverse model's spec.
        forward_spec: The forward model's spec.
        direction: The forward direction.
        model_name: The reverse model's name in the error message.
    """
    if reverse_spec.is_bidirectional or reverse_spec.may_support_direction(direction.reversed):
        return
    directions = reverse_spec.get_directions()
    matches_only_forward = _has_common_side(direction, directions) and not _has_common_side(
        direction.reversed, directions
    )
    is_forward_trained = forward_spec.get_directions() and forward_spec.can_translate(direction)
    if is_forward_trained or matches_only_forward:
        raise UserError(
            f"{model_name} translates {', '.join(map(str, directions[:5]))}, but a reverse model must translate "
            f"{direction.reversed}. Give one that does, or reverse_model=scratch."
        )


def _has_common_side(direction: Direction, candidates: list[Direction]) -> bool:
    return any(
        is_compatible_language(direction.src, src) or is_compatible_language(direction.tgt, tgt)
        for src, tgt in candidates
    )
