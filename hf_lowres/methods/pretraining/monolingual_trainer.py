"""The base class of the trainers for monolingual data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from hf_lowres.corpus.monolingual import split_held_out
from hf_lowres.corpus.table import Corpus, TextColumn
from hf_lowres.decoding.strategies.word_lists import load_anchors, preprocess_sources
from hf_lowres.errors import UserError
from hf_lowres.models.manifest import Manifest
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.inputs import SentencePairs, SyntheticData, extract_sentences
from hf_lowres.training.data.noise import DEFAULT_NOISE
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.history import CheckpointSelection
from hf_lowres.training.objectives import Objective
from hf_lowres.training.translation_trainer import TranslationTrainer
from hf_lowres.training.vocabulary_extension import extend_vocabulary, extend_vocabulary_bidirectionally

_PARALLEL_DATA_OPTIONS = (
    "inline_terms",
    "domain_tags",
    "discriminator",
    "documents",
    "curriculum",
    "r_drop",
    "switchout",
    "piece_sampling",
    "soft_words",
)


def validate_monolingual_arguments(args: TranslationArguments) -> None:
    """Raise `UserError` if `args` set an option that needs parallel data."""
    for name in _PARALLEL_DATA_OPTIONS:
        if getattr(args, name):
            raise UserError(
                f"training.{name} is for real pairs, and monolingual data has none. Set it in another stage."
            )


class MonolingualTrainer(TranslationTrainer):
    """Trains on `mono_src` and `mono_tgt`, with a small part of each held out. `train_dataset` is optional."""

    # The default length of training without pairs, for a model that knows the languages and for one that does not.
    default_epochs: ClassVar[float]
    default_epochs_for_new_language: ClassVar[float]

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        src: str | None = None,
        tgt: str | None = None,
        mono_src: Any = None,
        mono_tgt: Any = None,
        synthetic: Sequence[SyntheticData] = (),
        real_share: float | None = None,
        objectives: Mapping[str, Objective] | None = None,
        seconds_left: Callable[[], float] | None = None,
        callbacks: list[Any] | None = None,
        compute_metrics: Callable[[Any], dict[str, float]] | None = None,
        model_init: Callable[..., Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: Any = None,
    ) -> None:
        source_sentences, held_out_sources = split_held_out(extract_sentences(mono_src, "mono_src"))
        target_sentences, held_out_targets = split_held_out(extract_sentences(mono_tgt, "mono_tgt"))
        self._raw_sentences = [source_sentences, target_sentences]
        self.held_out_sentences = [held_out_sources, held_out_targets]
        if not any(self._raw_sentences):
            raise UserError(f"{type(self).__name__} needs mono_src or mono_tgt.")
        self.has_pairs = train_dataset is not None
        if not self.has_pairs:
            if not (src and tgt):
                raise UserError("Name the languages of mono_src and mono_tgt with src= and tgt=.")
            train_dataset = Corpus.create_empty(Direction.from_names(src, tgt))
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            src=src,
            tgt=tgt,
            synthetic=synthetic,
            real_share=real_share,
            objectives=objectives,
            seconds_left=seconds_left,
            callbacks=callbacks,
            compute_metrics=compute_metrics,
            model_init=model_init,
            optimizers=optimizers,
            peft_config=peft_config,
        )

    @property
    def is_bidirectional(self) -> bool:
        """Whether a tag selects the output language. A model that never had tags keeps working without them."""
        spec = self.main_model.spec
        return spec.is_bidirectional or spec.manifest.untrained or bool(spec.get_language_tags())

    @property
    def anchors(self) -> Any:
        return load_anchors(self.main_model.spec.manifest, self.translation_tokenizer.direction)

    def resolve_arguments(self, args: TranslationArguments, model: LoadedModel) -> TranslationArguments:
        if not self.has_pairs and args.max_steps < 0 and not args.num_train_epochs:
            is_new = _has_new_language(model.spec.manifest)
            args.num_train_epochs = self.default_epochs_for_new_language if is_new else self.default_epochs
        return args

    def validate_arguments(self, args: TranslationArguments, models: Mapping[str, LoadedModel]) -> None:
        if not self.has_pairs:
            validate_monolingual_arguments(args)
        super().validate_arguments(args, models)

    def prepare_models(self, direction: Direction, pairs: SentencePairs) -> None:
        model = self.main_model
        # Without parallel data, a new language stays new for the defaults of the next training.
        self._stays_unfamiliar = _has_new_language(model.spec.manifest) and not self.has_pairs
        add_characters = self.user_args.add_characters
        sides = self.task_builder.add_marker_characters(
            [TextColumn.concatenate(side) for side in zip(pairs[:2], self._raw_sentences, strict=True)]
        )
        if self.is_bidirectional:
            self.vocabulary_extension = extend_vocabulary_bidirectionally(model, direction, sides, add_characters)
        else:
            # The model reconstructs both languages, so both sides need the characters of both.
            sentences = TextColumn.concatenate(sides)
            self.vocabulary_extension = extend_vocabulary(model, [(direction, [sentences, sentences])], add_characters)
        self.translation_tokenizer = TranslationTokenizer(model.spec, direction)
        model.set_default_direction(self.translation_tokenizer)
        self.monolingual_sentences = list(self._raw_sentences)
        if anchors := self.anchors:
            raw_sources = self._raw_sentences[0]
            anchored_sources = list(preprocess_sources(raw_sources, self.translation_tokenizer))
            self.monolingual_sentences[0] = [*anchored_sources, *raw_sources] if anchors.raw else anchored_sources

    def _create_reconstruction_tasks(self, objective_name: str, sampling_ratio: float) -> dict[str, Task]:
        """Return a task for each language that has text, by name. Together they have `sampling_ratio`."""
        noise = self.task_builder.noise if any(self.task_builder.noise) else DEFAULT_NOISE
        tasks = {}
        for language, sentences in zip(self.translation_tokenizer.direction, self.monolingual_sentences, strict=True):
            if not sentences:
                continue
            if self.is_bidirectional:
                tokenizer = TranslationTokenizer(self.main_model.spec, Direction(language, language))
            else:
                tokenizer = self.translation_tokenizer.with_synthetic_tag()
            task = Task.from_text(tokenizer, sentences, sentences, name=f"{objective_name} {language}")
            if objective_name == "denoise":
                task.noise = noise.create_source_transform(tokenizer)
            task.sampling_ratio = sampling_ratio / sum(map(bool, self.monolingual_sentences))
            tasks[task.name] = task
        return tasks

    def get_used_ids(self, model_name: str) -> list[np.ndarray]:
        return [*super().get_used_ids(model_name), np.array([self.main_model.spec.vocabulary.unk_id])]

    def update_manifest(self, manifest: Manifest, model_name: str) -> Manifest:
        return replace(super().update_manifest(manifest, model_name), unfamiliar=self._stays_unfamiliar)

    def finalize_models(self, selection: CheckpointSelection) -> None:
        super().finalize_models(selection)
        if selection.kind == "start":
            self.main_model.spec.manifest = replace(self.main_model.spec.manifest, unfamiliar=self._stays_unfamiliar)


def _has_new_language(manifest: Manifest) -> bool:
    return manifest.untrained or manifest.unfamiliar
