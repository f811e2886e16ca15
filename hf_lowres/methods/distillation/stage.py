"""`use: distil`: train with `DistillationTrainer`."""

from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from hf_lowres.corpus.cleaning import WRONG_LANGUAGE
from hf_lowres.corpus.table import Corpus
from hf_lowres.decoding.backend_loading import load_inference_spec
from hf_lowres.decoding.config import MAX_BEAM, DecodingConfig
from hf_lowres.decoding.factory import create_decoder
from hf_lowres.decoding.translator import Translator
from hf_lowres.errors import UserError
from hf_lowres.files import delete_directory
from hf_lowres.methods.backtranslation.shards import SHARDS_DIRECTORY, ShardLimit, translate_in_shards
from hf_lowres.methods.second_model import resolve_second_model
from hf_lowres.methods.training_stage import TrainingStage
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.tokenization.translation_tokenizer import DEFAULT_NUM_BEAMS
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.scoring import CorpusTranslator, load_or_translate
from hf_lowres.pipeline.stage import Context, Outcome, State
from hf_lowres.text.identification import identify_output_languages
from hf_lowres.text.languages import Direction, get_english_name

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

# Maximum fraction of the stage's time for generating the teacher's translations.
TEACHER_TIME_FRACTION = 0.3


class DistillationStage(TrainingStage):
    """Trains a source-to-target student from source-pivot pairs and a pivot-to-target teacher."""

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(accepts_any_language_pair=True)
    model_options: ClassVar[tuple[str, ...]] = ("teacher",)

    teacher: str | None = Field(None, description="Pivot-to-target model. Default: `model`, or opus-mt.")
    level: Literal["sequence", "token"] = Field(
        "sequence", description="Whether to learn the teacher's translations or its token distributions."
    )
    data: Literal["train", "general"] = Field("train", description="Recipe key of the source-pivot pairs.")
    beam: int = Field(DEFAULT_NUM_BEAMS, ge=1, le=MAX_BEAM, description="Beam size of the teacher.")
    shards: ShardLimit = None

    def needs(self) -> list[str]:
        return [self.data]

    def _collect_pivot_pairs(self, context: Context) -> Corpus:
        """Return the training pairs, oriented from the source to the pivot language."""
        src, tgt = context.direction
        corpora = [corpus for split in context.splits.all_directions if (corpus := split.training.get(self.data))]
        pivot_languages = {language for corpus in corpora for language in corpus.direction} - {src}
        if len(pivot_languages) != 1 or tgt in pivot_languages:
            raise UserError(
                f"`{self.data}` must have pairs of {get_english_name(src)} and one pivot language, got "
                f"{', '.join(str(corpus.direction) for corpus in corpora)}. Set src and tgt to the student's "
                f"languages, and the pivot language as in {self.data}.tgt=en."
            )
        direction = Direction(src, pivot_languages.pop())
        return Corpus.concatenate([corpus.orient_pairs(direction) for corpus in corpora])

    def _get_teacher_direction(self, context: Context) -> Direction:
        return Direction(self._collect_pivot_pairs(context).direction.tgt, context.direction.tgt)

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        from hf_lowres.methods.distillation.distillation_trainer import map_teacher_ids

        if not all(split.is_bidirectional for split in context.splits.all_directions if split.training.get(self.data)):
            raise UserError(
                f"`reverse` would have no effect in `{self.data}`: the student has one direction. Remove it."
            )
        direction = self._get_teacher_direction(context)
        teacher = resolve_second_model(self.teacher, direction, f"stages.{name}.teacher", context, model)
        if teacher and self.level == "token":
            # Raises `UserError` if the vocabularies are incompatible.
            map_teacher_ids(load_inference_spec(fetch_model(teacher).select_direction(direction)), model.spec)
        return super().checked(name, context, model).model_copy(update={"teacher": teacher})

    def describe(self, context: Context, model: "LoadedModel") -> str:
        teacher = f"{self.teacher or 'the initial model'}, {self._get_teacher_direction(context)}"
        return f"distill {teacher}, at the {self.level} level, on {len(self._collect_pivot_pairs(context)):,} pairs"

    def _translate_pivots(self, teacher: ModelDirectory, context: Context) -> tuple[dict[str, str], int]:
        """Return the teacher's usable translations by pivot sentence, and the number of translated shards."""
        direction = self._get_teacher_direction(context)
        identifier = teacher.read_manifest().identifier

        @cache
        def load_translator() -> Translator:
            return Translator.from_decoder(create_decoder(DecodingConfig(self.beam), teacher, direction))

        def translate_shard(shard: Corpus, shard_index: int, progress: Any) -> Corpus:
            translations = load_translator().translate(shard.targets, progress=progress)
            return shard.replace_text(direction, shard.table["target"], translations)

        # Once a checkpoint exists, a resumed run must use the same shards regardless of the remaining time.
        has_checkpoint = any(context.folder.glob("checkpoint-*"))
        shard_files = translate_in_shards(
            self._collect_pivot_pairs(context),
            translate_shard,
            context.folder / SHARDS_DIRECTORY,
            self.shards,
            (lambda: -1.0) if has_checkpoint else context.limit_time(TEACHER_TIME_FRACTION).get_remaining_seconds,
        )
        teacher_pairs = Corpus.concatenate([Corpus.load(file) for file in shard_files])
        languages = np.array(identify_output_languages(teacher_pairs.targets, direction, identifier))
        drop_reasons = np.where(languages != direction.tgt, np.array(WRONG_LANGUAGE, object), np.array(None))
        kept_pairs, _ = context.splits.without_leaks(teacher_pairs, drop_reasons)
        if 2 * len(kept_pairs) < len(teacher_pairs):
            raise UserError(
                f"Most of the teacher's output is not {get_english_name(direction.tgt)}. Choose another `teacher`."
            )
        return dict(zip(*kept_pairs.sides, strict=True)), len(shard_files)

    def _create_dev_set(self, teacher: ModelDirectory, pivot_direction: Direction, context: Context) -> Corpus | None:
        """Return the run's dev set, or else the source-pivot dev set with the teacher's translations as references."""
        if context.dev:
            return context.dev
        corpora = [
            split.dev.orient_pairs(pivot_direction)
            for split in context.splits.all_directions
            if split.dev and set(split.dev.direction) == set(pivot_direction)
        ]
        if not corpora:
            return None
        dev = context.sample_dev(Corpus.concatenate(corpora))
        pivots = dev.replace_text(self._get_teacher_direction(context), dev.table["target"], dev.table["target"])
        translator = CorpusTranslator(teacher, "Translating dev")
        (references,) = load_or_translate(context.folder / "dev.json", translator, [pivots])
        return dev.replace_text(context.direction, dev.table["source"], references)

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.methods.distillation.distillation_trainer import DistillationTrainer

        teacher = fetch_model(self.teacher) if self.teacher else state.model
        pairs = self._collect_pivot_pairs(context)
        translations, shard_count = self._translate_pivots(teacher, context)
        dev = self._create_dev_set(teacher, pairs.direction, context)
        trainer = DistillationTrainer(
            state.model,
            self.create_arguments(context),
            pairs,
            dev,
            teacher=teacher,
            **context.direction._asdict(),
            level=self.level,
            translations=translations,
            seconds_left=context.get_remaining_seconds,
        )
        outcome = self.train_and_save(trainer, context, trainer.pairs.take(trainer.overlong_indices))
        summary = (
            f"The student was trained on the teacher's translations of {len(trainer.pairs):,} of {len(pairs):,} pairs."
        )
        if dev and not context.splits.dev:
            summary += " Dev is scored against the teacher too."
        return replace(
            outcome,
            record=outcome.record | {"summary": summary},
            resolved_options=outcome.resolved_options | {"shards": shard_count},
        )

    def delete_training_state(self, context: Context) -> None:
        super().delete_training_state(context)
        delete_directory(context.folder / SHARDS_DIRECTORY)
