"""A translation of one sentence, as it passes from the search through the output checks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    """One translation of a sentence.

    Attributes:
        log_probability: The mean over its tokens.
        flags: Keys of `results.FLAG_DESCRIPTIONS`.
        is_finished: Whether the model generated the end token.
    """

    text: str
    log_probability: float = 0.0
    flags: frozenset[str] = frozenset()
    is_finished: bool = True

    def add_flag(self, flag: str) -> "Candidate":
        return self._replace(flags=self.flags | {flag})


def combine_candidates(text: str, parts: Sequence[Candidate]) -> Candidate:
    """Return a candidate for `text`, with the flags of all `parts` and their log-probability averaged by length."""
    if len(parts) == 1:
        return parts[0]._replace(text=text)
    weights = [len(part.text) + 1 for part in parts]
    total = sum(weight * part.log_probability for weight, part in zip(weights, parts, strict=True))
    flags = frozenset[str]().union(*(part.flags for part in parts))
    return Candidate(text, total / max(1, sum(weights)), flags, all(part.is_finished for part in parts))


def iterate_ranks(n_best_lists: Sequence[Sequence[Candidate]]) -> Iterator[list[Candidate]]:
    """Yield every list's best candidate, then every list's second best, and so on. A shorter list repeats its best."""
    for rank in range(max(map(len, n_best_lists), default=1)):
        yield [candidates[rank if rank < len(candidates) else 0] for candidates in n_best_lists]
