"""Domain tags at inference: the domain that the user names, or the one that the discriminator predicts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from hf_lowres.decoding.candidates import Candidate
from hf_lowres.decoding.search import (
    DEFAULT_OPTIONS,
    Decoder,
    ProgressCallback,
    SearchOptions,
    Wrapper,
    ignore_progress,
)
from hf_lowres.decoding.strategies.word_lists import preprocess_sources
from hf_lowres.errors import UserError
from hf_lowres.models.manifest import DOMAIN_HEAD_FILE, Manifest
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer

if TYPE_CHECKING:
    from hf_lowres.models.components.domain_head import DomainHead
    from hf_lowres.models.pretrained_model import LoadedModel

Key = TypeVar("Key")
Text = TypeVar("Text")
Result = TypeVar("Result")


def translate_by_group(
    keys: Sequence[Key], texts: Iterable[Text], translate: Callable[[Key, list[Text]], list[Result]]
) -> list[Result]:
    """Call `translate` once for each distinct one of `keys`, and return the results in the order of `texts`."""
    groups = defaultdict(list)
    for key, text in zip(keys, texts, strict=True):
        groups[key].append(text)
    results = {key: iter(translate(key, group)) for key, group in groups.items()}
    return [next(results[key]) for key in keys]


def find_domain_name(name: str | None, manifest: Manifest) -> str | None:
    """Return the spelling of the domain `name` in `manifest`, matched case-insensitively, or `None`."""
    if name is None or name in manifest.domains:
        return name
    return next((domain for domain in manifest.domains if domain.casefold() == name.strip().casefold()), None)


def require_domain_name(name: str, manifest: Manifest, model_name: str) -> str:
    """Return the result of `find_domain_name`, or raise a `UserError` that names `model_name`."""
    if domain := find_domain_name(name, manifest):
        return domain
    if not manifest.domains:
        raise UserError(f"{model_name} has no domain tags. Remove `domain`, or train with training.domain_tags=true.")
    raise UserError(f"{model_name} has no tag for the domain '{name}'. Its domains are {', '.join(manifest.domains)}.")


def load_domain_head(manifest: Manifest) -> "DomainHead":
    """Load the discriminator that `manifest` contains."""
    from hf_lowres.models.components.domain_head import DomainHead

    return DomainHead.from_bytes(manifest.parts[DOMAIN_HEAD_FILE])


def predict_domains(
    model: "LoadedModel", head: "DomainHead", tokenizer: TranslationTokenizer, sentences: Sequence[str]
) -> list[str]:
    """Return the most probable domain of each of `sentences`, according to `head` on the encoder of `model`."""
    from hf_lowres.decoding.backends.transformers_backend import TransformersBackend

    if not sentences:
        return []
    sources = [ids[: tokenizer.spec.max_tokens] for ids in tokenizer.encode_sources(sentences)]
    embeddings = TransformersBackend(model).compute_sentence_embeddings(sources)
    return [head.domains[index] for index in head(embeddings.to(head.weight.device)).argmax(dim=1).tolist()]


def select_known_domain_sources(
    head: "DomainHead", sources: Iterable[str], domains: Iterable[str | None]
) -> list[tuple[str, str]]:
    """Return `(source, domain)` for each of `sources` whose entry in `domains` is a class of `head`."""
    names = {name.casefold() for name in head.domains}
    return [(source, name) for source, name in zip(sources, domains, strict=True) if name and name.casefold() in names]


def compute_domain_accuracy(
    model: "LoadedModel", head: "DomainHead", tokenizer: TranslationTokenizer, labeled_sources: list[tuple[str, str]]
) -> float:
    """Return the accuracy of `predict_domains` on `labeled_sources`, a result of `select_known_domain_sources`."""
    sources = preprocess_sources([source for source, _ in labeled_sources], tokenizer)
    predictions = predict_domains(model, head, tokenizer, sources)
    is_correct = [
        prediction.casefold() == label.casefold()
        for prediction, (_, label) in zip(predictions, labeled_sources, strict=True)
    ]
    return sum(is_correct) / len(is_correct)


class DomainSearch(Wrapper):
    """Tags each sentence with the domain that the discriminator of `model` predicts for it."""

    def __init__(self, search: Decoder, model: "LoadedModel") -> None:
        super().__init__(search)
        self._model = model
        self._head = load_domain_head(model.spec.manifest)
        self._tokenizer = TranslationTokenizer(model.spec, self.direction)

    def translate(
        self,
        sentences: Sequence[str],
        options: SearchOptions = DEFAULT_OPTIONS,
        advance: ProgressCallback = ignore_progress,
    ) -> list[list[Candidate]]:
        domains = predict_domains(self._model, self._head, self._tokenizer, sentences)
        self._events.update(f"domain {name}" for name in domains)

        def translate_domain(name: str, domain_sentences: list[str]) -> list[list[Candidate]]:
            domain_tag = self._model.spec.manifest.domains.get(name)
            return self.inner.translate(domain_sentences, replace(options, domain_tag=domain_tag), advance)

        return translate_by_group(domains, sentences, translate_domain)
