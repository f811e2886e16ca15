"""The `Backend` interface, which maps source token ids to target token ids."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer


class SamplingConfig(NamedTuple):
    """Top-k sampling.

    Attributes:
        top_k: The number of most probable tokens to sample from; 0 means the whole vocabulary.
        temperature: Divides the logits.
    """

    top_k: int
    temperature: float = 1.0


class ContrastConfig(NamedTuple):
    """Contrastive decoding.

    Attributes:
        languages: The wrong target languages to decode against.
        language_weight: λ for each of `languages`.
        source_weight: λ for another source sentence.
    """

    languages: tuple[str, ...] = ()
    language_weight: float = 0.0
    source_weight: float = 0.0

    @property
    def variant_count(self) -> int:
        """The number of inputs that are decoded for each sentence, including the real one."""
        return 1 + len(self.languages) + bool(self.source_weight)


class GenerationRequest(NamedTuple):
    """One batch to translate.

    Attributes:
        sources: The token ids of each source.
        beam_size: The beam size.
        max_length: The maximum number of tokens after the decoder start token.
        no_repeat_ngram_size: No n-gram of this size is generated twice; 0 disables the constraint.
        sampling: If set, tokens are sampled instead of searched.
        n_best: The number of consecutive hypotheses that are returned for each source.
        contrast: If set, decoding is contrastive. It requires `Backend.can_contrast`.
        suppress_unknown: Never generate the unknown token.
    """

    sources: list[list[int]]
    beam_size: int
    max_length: int
    no_repeat_ngram_size: int
    sampling: SamplingConfig | None = None
    n_best: int = 1
    contrast: ContrastConfig | None = None
    suppress_unknown: bool = False


class Hypothesis(NamedTuple):
    """A generated token sequence.

    Attributes:
        ids: The token ids between the forced tags and the end token.
        finished: Whether the model generated the end token.
        log_probability: The mean over the generated tokens, including the end token.
    """

    ids: list[int]
    finished: bool
    log_probability: float = 0.0

    @classmethod
    def from_generated_ids(
        cls, generated_ids: list[int], tokenizer: TranslationTokenizer, log_probability: float = 0.0
    ) -> "Hypothesis":
        """Strip the forced tags of `tokenizer`, and everything from the end token on, from `generated_ids`."""
        special_ids = tokenizer.special_ids
        ids = generated_ids[len(special_ids.forced_ids) :]
        finished = special_ids.eos_id in ids
        return cls(ids[: ids.index(special_ids.eos_id)] if finished else ids, finished, log_probability)


class Backend(Protocol):
    """An inference engine with a loaded model.

    Attributes:
        batch_tokens: The maximum of padded source tokens times beam size in one batch.
        worker_count: The number of batches that it processes concurrently.
        can_contrast: Whether it supports `GenerationRequest.contrast`.
    """

    batch_tokens: int
    worker_count: int
    can_contrast: bool

    def generate(
        self, requests: Sequence[GenerationRequest], tokenizer: TranslationTokenizer
    ) -> Iterator[list[Hypothesis]]:
        """Yield the hypotheses of each of `requests`, in order."""

    def compute_log_probabilities(
        self, sources: list[list[int]], targets: list[list[int]], tokenizer: TranslationTokenizer
    ) -> list[list[float]]:
        """Return the log-probability of each token of `targets`, which come from `tokenizer.encode_targets`."""


def batch_by_length(sources: Sequence[Sequence[int]], max_tokens: int, worker_count: int) -> list[list[int]]:
    """Group sequences of similar length into batches, longest first.

    Args:
        sources: The token ids of each sequence.
        max_tokens: The maximum number of padded tokens in a batch.
        worker_count: Batches are made small enough that each of this many workers gets one.

    Returns:
        The indices into `sources` for each batch.
    """
    max_tokens = min(max_tokens, sum(map(len, sources)) // worker_count + max(map(len, sources), default=0))
    batches: list[list[int]] = []
    for index in sorted(range(len(sources)), key=lambda i: -len(sources[i])):
        if batches and (len(batches[-1]) + 1) * len(sources[batches[-1][0]]) <= max_tokens:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches
