"""Round-trip decoding, which evaluates a translation direction without references."""

from collections.abc import Callable, Sequence

from hf_lowres.text.languages import Direction

TranslateFunction = Callable[[Sequence[str], Direction], Sequence[str]]


def translate_round_trip(
    sources: Sequence[str], direction: Direction, translate: TranslateFunction
) -> tuple[Sequence[str], Sequence[str]]:
    """Return the translations of `sources` in `direction`, and their translations back into the source language."""
    hypotheses = translate(sources, direction)
    return hypotheses, translate(hypotheses, direction.reversed)
