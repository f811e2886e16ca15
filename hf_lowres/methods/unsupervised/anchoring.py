"""`use: anchor` and `use: fuse`: one model (view) per direction, whose source words a dictionary replaces."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from pydantic import Field

from hf_lowres import processes
from hf_lowres.errors import UserError
from hf_lowres.lexicon.dictionaries.anchors import Anchors
from hf_lowres.methods.model_saving import save_model
from hf_lowres.methods.pretraining.monolingual_stage import (
    MonolingualStage,
    get_dictionary_entries,
    has_views,
    split_training_words,
)
from hf_lowres.models.manifest import ANCHORS_FILE
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.pipeline.stage import Context, DirectionName, Outcome, State
from hf_lowres.progress import log
from hf_lowres.text.alphabet import sample_by_stride

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

_MIN_COVERAGE = 0.01
_SAMPLE_SIZE = 20_000
_DEFAULT_SECOND_ENCODER_WEIGHT = 0.8
_MODEL_DIRECTORIES: dict[DirectionName, str] = {"forward": "model", "reverse": "reverse-model"}


class AnchoringStage(MonolingualStage):
    """Creates the forward and reverse views of the initial model, with a shared vocabulary (Duan et al., 2020)."""

    raw: bool = Field(True, description="Also train on the unanchored source text. Duan et al. (2020) do not.")

    @property
    def trained_directions(self) -> tuple[DirectionName, ...]:
        return tuple(_MODEL_DIRECTORIES)

    def needs(self) -> list[str]:
        return [*super().needs(), "dictionary"]

    def get_optional_inputs(self) -> list[str]:
        return []

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        model.require_no_language_adapters()
        model.require_single_encoder("Anchoring")
        return self

    def _create_anchors(self, context: Context) -> tuple[list[Anchors], dict[str, Any]]:
        """Return the forward and reverse anchors, and the stage record."""
        direction = context.direction
        source_words, target_words = (
            split_training_words(context.splits.get_monolingual_text(language), language) for language in direction
        )
        entries = get_dictionary_entries(context)
        reversed_entries = [(target, source) for source, target in entries]
        forward_anchors = Anchors.from_dictionary(entries, direction, target_words, self.raw)
        reverse_anchors = Anchors.from_dictionary(reversed_entries, direction.reversed, source_words, self.raw)

        coverage = {
            direction.src: forward_anchors.compute_coverage(source_words),
            direction.tgt: reverse_anchors.compute_coverage(target_words),
        }
        coverage_text = " and ".join(f"{rate:.1%} of the {language} words" for language, rate in coverage.items())
        if min(coverage.values()) < _MIN_COVERAGE:
            raise UserError(f"The dictionary covers just {coverage_text}. Is it for {direction}, in that order?")
        record = {
            "entries": {direction.src: len(forward_anchors.words), direction.tgt: len(reverse_anchors.words)},
            "coverage": coverage,
            "summary": f"The dictionary covers {coverage_text}.",
        }
        return [forward_anchors, reverse_anchors], record

    def describe(self, context: Context, model: "LoadedModel") -> str:
        _, record = self._create_anchors(context)
        return f"create a model for each direction. {record['summary']}"

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.models.pretrained_model import LoadedModel
        from hf_lowres.training.vocabulary_extension import extend_vocabulary_bidirectionally

        view_anchors, record = processes.on_main(lambda: self._create_anchors(context))
        log.info(record["summary"])
        model = LoadedModel.load(state.model)
        texts = [context.splits.get_monolingual_text(language) for language in context.direction]
        extend_vocabulary_bidirectionally(model, context.direction, texts, add_characters=True)
        manifest = model.spec.manifest
        directories = []
        for (direction_name, directory_name), anchors in zip(_MODEL_DIRECTORIES.items(), view_anchors, strict=True):
            model.spec.manifest = manifest.with_component(ANCHORS_FILE, anchors.to_bytes())
            model.set_default_direction(TranslationTokenizer(model.spec, context.get_direction(direction_name)))
            directories.append(save_model(model, context.folder / directory_name))
        return Outcome(record, {}, directories[0], directories[1])


def find_replaced_token_ids(
    model: "LoadedModel", tokenizer: TranslationTokenizer, sources: Sequence[str], targets: Sequence[str]
) -> np.ndarray:
    """Find the subwords that lose over half of their source occurrences through anchoring.

    Subwords whose relative frequency is at least as high in the target language are excluded.

    Args:
        model: Anchored model.
        tokenizer: Tokenizer of the model's direction.
        sources: Unanchored monolingual sentences in the source language.
        targets: Monolingual sentences in the target language.
    """
    from hf_lowres.decoding.strategies.word_lists import preprocess_sources

    def count_tokens(sentences: Sequence[str]) -> np.ndarray:
        token_ids = np.concatenate(model.spec.vocabulary.encode(sentences)).astype(int)
        return np.bincount(token_ids, minlength=len(model.architecture.model.lm_head.weight))

    source_counts = count_tokens(sources)
    anchored_counts = count_tokens(preprocess_sources(sources, tokenizer))
    target_counts = count_tokens(targets)
    is_source_token = target_counts / target_counts.sum() < source_counts / source_counts.sum()
    return np.flatnonzero((2 * anchored_counts < source_counts) & is_source_token)


class ViewFusionStage(MonolingualStage):
    """Transfers pretrained embeddings or the encoder from each view to the other (Wang, Jia, Ji and Duan)."""

    kind: Literal["embeddings", "encoders"] = Field(
        description="Transfer the embeddings of the replaced words, or the entire encoder as a second encoder."
    )
    weight: float | None = Field(None, gt=0, le=2, description="λ: weight of the second encoder. Default: 0.8.")

    @property
    def requires_transformers_backend(self) -> bool:
        return self.kind == "encoders"

    def get_optional_inputs(self) -> list[str]:
        return []

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        if not has_views(context) or any(stage.use == self.use for stage in context.earlier_stages.values()):
            raise UserError(f"stages.{name} needs an `anchor` stage before it, and no other `fuse` stage.")
        if self.weight and self.kind != "encoders":
            raise UserError(f"stages.{name}.weight would have no effect with kind={self.kind}. Remove it.")
        return self

    def describe(self, context: Context, model: "LoadedModel") -> str:
        if self.kind == "embeddings":
            return "copy the embeddings of each model's replaced words from the other model"
        return "add each model's encoder to the other model as a second encoder"

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.models.pretrained_model import LoadedModel

        directories = []
        row_counts = []
        for direction_name, directory_name in _MODEL_DIRECTORIES.items():
            model = LoadedModel.load(state.get_model(direction_name))
            other_model = LoadedModel.load(state.get_model("reverse" if direction_name == "forward" else "forward"))
            if model.spec.vocabulary.ids != other_model.spec.vocabulary.ids:
                raise UserError("The forward and reverse models have different vocabularies, and cannot be fused.")
            if self.kind == "encoders":
                model.set_second_encoder(other_model, self.weight or _DEFAULT_SECOND_ENCODER_WEIGHT)
            else:
                direction = context.get_direction(direction_name)
                sources, targets = (
                    sample_by_stride(context.splits.get_monolingual_text(language), _SAMPLE_SIZE)
                    for language in direction
                )
                token_ids = find_replaced_token_ids(
                    model, TranslationTokenizer(model.spec, direction), sources, targets
                )
                for stack, other_stack in zip(model.architecture.stacks, other_model.architecture.stacks, strict=True):
                    stack.embed_tokens.weight.data[token_ids] = other_stack.embed_tokens.weight.data[token_ids]
                row_counts.append(f"{len(token_ids):,}")
            directories.append(save_model(model, context.folder / directory_name))
        components = f"{' and '.join(row_counts)} embeddings" if row_counts else "a second encoder"
        record = {"summary": f"The models received {components} from each other."}
        return Outcome(record, {}, directories[0], directories[1])
