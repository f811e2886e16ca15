"""`MultitaskTrainer`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hf_lowres.corpus.table import TextColumn
from hf_lowres.decoding.strategies.word_lists import preprocess_sources
from hf_lowres.errors import UserError
from hf_lowres.lexicon.alignment import align
from hf_lowres.methods.multitask.objectives import (
    LANGUAGE_MODELING,
    REORDERING,
    DecoderLanguageModelObjective,
    ReorderingObjective,
    reorder_source,
)
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.text.alphabet import sample_by_stride
from hf_lowres.text.languages import Direction
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.inputs import SentencePairs, SyntheticData, extract_sentences
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.objectives import Objective
from hf_lowres.training.trainer_signature import public_trainer
from hf_lowres.training.translation_trainer import TranslationTrainer
from hf_lowres.training.vocabulary_extension import Sides

_MAX_ALIGNED_PAIRS = 50_000


def validate_auxiliary_tasks(
    args: TranslationArguments, reordering: float, language_model: float, has_text: bool
) -> None:
    """Raise `UserError` unless the two loss weights fit each other, `args`, and whether there is a `mono_tgt`."""
    if min(reordering, language_model) < 0 or not (reordering or language_model):
        raise UserError(
            "`reordering` and `language_model` must not be negative, and one must be above 0; "
            f"got {reordering} and {language_model}."
        )
    if bool(language_model) != has_text:
        raise UserError("`language_model` trains on `mono_tgt`. Pass that data, or set the weight to 0 and pass none.")
    if language_model and args.gradient_checkpointing:
        raise UserError(
            "`language_model` does not combine with training.gradient_checkpointing. Remove one of the two."
        )


@public_trainer
class MultitaskTrainer(TranslationTrainer):
    """Trains translation with two auxiliary tasks: source reordering, and target language modeling.

    Args:
        reordering (`float`, *optional*, defaults to `0.3`):
            The loss weight and the sampling ratio of predicting the source in target word order from the encoder. The
            sources of `synthetic` pairs are reordered too.
        language_model (`float`, *optional*, defaults to `0.5`):
            The loss weight and the sampling ratio of modeling `mono_tgt` with the decoder's lower layers.
    """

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
        mono_tgt: Any = None,
        reordering: float = 0.3,
        language_model: float = 0.5,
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
        self._monolingual = extract_sentences(mono_tgt, "mono_tgt")
        self._reordering_weight = reordering
        self._language_model_weight = language_model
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

    def validate_arguments(self, args: TranslationArguments, models: Mapping[str, LoadedModel]) -> None:
        validate_auxiliary_tasks(args, self._reordering_weight, self._language_model_weight, bool(self._monolingual))
        super().validate_arguments(args, models)

    def get_additional_texts(self, direction: Direction) -> list[Sides]:
        return [*super().get_additional_texts(direction), [[], self._monolingual]]

    def create_tasks(self, pairs: SentencePairs) -> list[Task]:
        tasks = super().create_tasks(pairs)
        if self._reordering_weight:
            tasks.append(self._create_reordering_task(pairs))
        if self._language_model_weight:
            empty_sources = [""] * len(self._monolingual)
            task = Task.from_text(self.translation_tokenizer, empty_sources, self._monolingual, name=LANGUAGE_MODELING)
            task.sampling_ratio = self._language_model_weight
            tasks.append(task)
        return tasks

    def _create_reordering_task(self, pairs: SentencePairs) -> Task:
        tokenizer = self.translation_tokenizer
        sides = zip(pairs[:2], *(data.pairs.sides for data in self.synthetic_data), strict=True)
        sources, targets = (sample_by_stride(TextColumn.concatenate(side), _MAX_ALIGNED_PAIRS) for side in sides)
        sources = preprocess_sources(sources, tokenizer)
        alignment = align(sources, targets, tokenizer.direction)
        reordered = [reorder_source(alignment, index) for index in range(len(alignment))]
        target_tokenizer = tokenizer.with_source_language_targets()
        task = Task.from_text(tokenizer, sources, reordered, name=REORDERING, target_tokenizer=target_tokenizer)
        task.sampling_ratio = self._reordering_weight
        return task

    def create_primary_task(self, tasks: Sequence[Task]) -> Task:
        return tasks[0]

    def create_objectives(self) -> dict[str, Objective]:
        objectives = super().create_objectives()
        architecture = self.main_model.architecture
        embeddings = architecture.model.lm_head.weight.detach()
        hidden_size = embeddings.shape[1]
        # With this gain, the initial logits have a standard deviation of about 1.
        gain = min(1.0, 1 / (architecture.output_scale * embeddings.norm(dim=1).mean().item()))
        if self._reordering_weight:
            max_tokens = self.main_model.spec.max_tokens
            objectives[REORDERING] = ReorderingObjective(hidden_size, max_tokens, gain, self._reordering_weight)
        if self._language_model_weight:
            objectives[LANGUAGE_MODELING] = DecoderLanguageModelObjective(
                hidden_size, gain, self._language_model_weight
            )
        return objectives
