"""Building the decoder for a model from a `DecodingConfig` and the model's manifest."""

from collections.abc import Callable
from functools import cache, partial

from hf_lowres.decoding.backend_loading import (
    BackendName,
    get_torch_dtype,
    load_backend,
    load_inference_model,
    load_inference_spec,
)
from hf_lowres.decoding.backends.base import Backend, ContrastConfig
from hf_lowres.decoding.checks.base import CheckedSearch
from hf_lowres.decoding.checks.factory import add_checks
from hf_lowres.decoding.config import DecodingConfig
from hf_lowres.decoding.search import Decoder, Search
from hf_lowres.decoding.strategies.domains import DomainSearch, require_domain_name
from hf_lowres.decoding.strategies.pivot import PivotSearch
from hf_lowres.decoding.strategies.word_lists import WordListSearch, load_word_list
from hf_lowres.errors import UserError
from hf_lowres.models.manifest import (
    ANCHORS_FILE,
    DICTIONARY_FILE,
    DOMAIN_HEAD_FILE,
    GLOSSARY_FILE,
    LANGUAGE_MODEL_FILE,
    RARE_WORDS_FILE,
    WORD_LIST_FILES,
)
from hf_lowres.models.model_directory import PHRASE_TABLE_FILE, ModelDirectory
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction

_BackendLoader = Callable[[ModelDirectory, BackendName], Backend]


def create_decoder(config: DecodingConfig, model: ModelDirectory, direction: Direction) -> Decoder:
    """Load a model, and wrap it in the output checks and in the strategies that its manifest calls for.

    From the innermost, the layers are the search, the output checks, domain tags, word lists and the glossary.

    Args:
        config (`DecodingConfig`):
            The decoding options.
        model (`ModelDirectory`):
            The model, or the first member of an ensemble.
        direction (`Direction`):
            The source and target language.
    """
    manifest = model.read_manifest()
    if config.lm_weight and LANGUAGE_MODEL_FILE not in manifest.parts:
        raise UserError(f"`lm_weight` is {config.lm_weight}, but {model} has no language model. `lm-fusion` adds one.")
    # A CTranslate2 export does not expose the encoder states that the discriminator needs.
    has_discriminator = manifest.domains and DOMAIN_HEAD_FILE in manifest.parts
    can_predict_domains = has_discriminator and not (model.is_converted or config.ensemble)
    if not config.word_lists:
        manifest = manifest.without_components(WORD_LIST_FILES)
    domain = config.domain and require_domain_name(config.domain, manifest, str(model))
    glossary = load_word_list(manifest, GLOSSARY_FILE, direction) if config.glossary is None else config.glossary

    decoder = _create_base_decoder(config, model, direction)
    if isinstance(decoder, Search):
        if domain:
            decoder.tokenizer = decoder.tokenizer.with_domain_tag(manifest.domains[domain])
        decoder = add_checks(decoder)
        if can_predict_domains and not domain:
            decoder = DomainSearch(decoder, load_inference_model(model.select_direction(direction)))
    if {RARE_WORDS_FILE, DICTIONARY_FILE, ANCHORS_FILE} & manifest.parts.keys():
        decoder = WordListSearch(decoder, manifest, glossary)
    if not glossary:
        return decoder
    from hf_lowres.decoding.checks.terms import TermCheck

    supports_inline_terms = all(member.read_manifest().inline_terms for member in (model, *config.ensemble))
    return CheckedSearch(decoder, TermCheck(glossary, direction, supports_inline_terms))


def _create_base_decoder(config: DecodingConfig, model: ModelDirectory, direction: Direction) -> Decoder:
    if config.ensemble:
        return _create_ensemble_search(config, model, direction)
    manifest = model.read_manifest()
    if manifest.phrase_based:
        return _create_phrase_search(config, model)

    @cache
    def get_backend(directory: ModelDirectory, backend_name: BackendName) -> Backend:
        return load_backend(directory, backend_name, config.precision if backend_name == config.backend else None)

    if not manifest.pivot:
        return _create_search(config, model.select_direction(direction), direction, get_backend)
    src, tgt = next(iter(manifest.directions))
    pivot_directions = Direction(src, manifest.pivot), Direction(manifest.pivot, tgt)
    to_pivot, from_pivot = (
        add_checks(_create_search(config, pivot_model.select_direction(pivot_direction), pivot_direction, get_backend))
        for pivot_model, pivot_direction in zip(model.get_pivot_models(), pivot_directions, strict=True)
    )
    return PivotSearch(to_pivot, from_pivot, manifest.pivots)


def _create_ensemble_search(config: DecodingConfig, model: ModelDirectory, direction: Direction) -> Search:
    from hf_lowres.decoding.backends.ensemble import EnsembleBackend, create_weight_function

    members = [member.select_direction(direction) for member in (model, *config.ensemble)]
    compute_weights = create_weight_function(config.weights, len(members), direction)
    for member in members:
        load_inference_spec(member).require_direction(direction, str(member))
        if LANGUAGE_MODEL_FILE in member.read_manifest().parts and config.lm_weight != 0:
            raise UserError(f"An ensemble cannot use the language model of {member}. Add --lm-weight 0.")
    loaded_members = list(map(load_inference_model, members))
    backend = EnsembleBackend(loaded_members, direction, compute_weights, get_torch_dtype(config.precision))
    return Search(backend, TranslationTokenizer(loaded_members[0].spec, direction), config.beam, config.guards)


def _create_phrase_search(config: DecodingConfig, model: ModelDirectory) -> Decoder:
    from hf_lowres.decoding.strategies.phrase_based import PhraseSearch
    from hf_lowres.lexicon.smt.phrase_model import PhraseModel

    if config.backend != "auto" or config.precision or config.is_contrastive:
        raise UserError(f"{model} is a phrase-based model, which has no backend, precision or contrast to set.")
    return PhraseSearch(PhraseModel.load(model.path / PHRASE_TABLE_FILE), config.beam, config.guards)


def _load_fusion_backend(config: DecodingConfig, model: ModelDirectory) -> Backend:
    from hf_lowres.decoding.backends.lm_fusion import FusionBackend

    if config.requires_ctranslate2 or config.is_contrastive:
        raise UserError(
            f"{model} decodes with a language model, which excludes CTranslate2 and contrastive decoding. "
            "Add --lm-weight 0."
        )
    return FusionBackend(load_inference_model(model), config.lm_weight, get_torch_dtype(config.precision))


def _create_search(
    config: DecodingConfig, model: ModelDirectory, direction: Direction, get_backend: _BackendLoader
) -> Search:
    spec = load_inference_spec(model)
    tokenizer = TranslationTokenizer(spec, direction)
    if LANGUAGE_MODEL_FILE in spec.manifest.parts and config.lm_weight != 0:
        return Search(_load_fusion_backend(config, model), tokenizer, config.beam, config.guards)

    contrast_languages: tuple[str, ...] = ()
    if config.language_contrast:
        # Off-target output is usually in English or in the source language.
        candidates = dict.fromkeys(("en", direction.src))
        contrast_languages = tuple(code for code in candidates if spec.can_distinguish_target(direction, code))
        # In a model with adapters, the tag alone does not select the target language.
        if model.direction or not contrast_languages:
            raise UserError(
                "`language_contrast` requires a model whose tags alone select the target language, with a tag for "
                f"English or the source language. {model} is not such a model."
            )
    contrast = None
    backend_name = config.backend
    if config.is_contrastive:
        contrast = ContrastConfig(contrast_languages, config.language_contrast, config.source_contrast)
        backend_name = "transformers"
    backend = get_backend(model, backend_name)
    open_contrast_backend = None
    if not (model.is_converted or model.direction or config.backend == "ctranslate2"):
        open_contrast_backend = partial(get_backend, model, backend_name if backend.can_contrast else "transformers")
    return Search(
        backend, tokenizer, config.beam, config.guards, contrast=contrast, open_contrast_backend=open_contrast_backend
    )
