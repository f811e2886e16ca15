"""`use: student`: distillation into a faster model with a shallow decoder and a trimmed vocabulary.

The decoder runs once per token and beam, and the encoder only once, so decoder depth dominates the decoding time (Kasai
et al., 2021). The student is initialized from the teacher's weights and trained with sequence-level knowledge
distillation (Kim and Rush, 2016).
"""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field

from hf_lowres import processes
from hf_lowres.corpus.table import Corpus, TextColumn
from hf_lowres.decoding.config import MAX_BEAM, DecodingConfig
from hf_lowres.decoding.factory import create_decoder
from hf_lowres.decoding.strategies.word_lists import preprocess_sources
from hf_lowres.decoding.translator import Translator
from hf_lowres.errors import UserError
from hf_lowres.methods.backtranslation.shards import ShardLimit
from hf_lowres.methods.backtranslation.synthetic_data import generate_synthetic_pairs
from hf_lowres.methods.distillation.stage import TEACHER_TIME_FRACTION
from hf_lowres.methods.model_saving import save_modified_copy
from hf_lowres.methods.training_stage import TrainingStage
from hf_lowres.metrics.scores import compute_score
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.stage import Context, Outcome, State
from hf_lowres.progress import log
from hf_lowres.text.alphabet import sample_by_stride

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

_BENCHMARK_SENTENCES = 300
# The remaining time is reserved for the speed comparison.
_TRAINING_TIME_FRACTION = 0.95


class StudentStage(TrainingStage):
    """Distills the current model into a pruned copy, and compares their speed and chrF on dev."""

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(is_inference_only=True, exports_model=True)

    decoder_layers: int | None = Field(
        None, ge=1, description="Number of decoder layers. Default: a third of the teacher's, and at most 3."
    )
    trim: bool = Field(True, description="Keep only the vocabulary of the data and of the teacher's translations.")
    beam: int = Field(2, ge=1, le=MAX_BEAM, description="Beam size of the teacher.")
    shards: ShardLimit = None

    def needs(self) -> list[str]:
        return ["train"]

    def get_optional_inputs(self) -> list[str]:
        return ["mono_src"]

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        model.require_single_encoder("A student")
        if not context.will_translate(context.direction, model):
            raise UserError(
                f"A student needs a teacher that translates {context.direction}. Set `model` to a fine-tuned model."
            )
        teacher_layers = len(model.architecture.get_layers(model.architecture.decoder))
        if (self.decoder_layers or 1) > teacher_layers:
            raise UserError(
                f"stages.{name}.decoder_layers is more than the teacher's {teacher_layers}, got {self.decoder_layers}. "
                "Lower it."
            )
        decoder_layers = self.decoder_layers or min(max(teacher_layers // 3, 1), 3)
        return super().checked(name, context, model).model_copy(update={"decoder_layers": decoder_layers})

    def _collect_sources(self, context: Context) -> Corpus:
        corpora = [context.splits.training["train"]]
        if monolingual_corpus := context.splits.monolingual.get(context.direction.src):
            corpora.append(monolingual_corpus)
        return Corpus.concatenate(corpora)

    def describe(self, context: Context, model: "LoadedModel") -> str:
        description = (
            f"translate {len(self._collect_sources(context)):,} sentences, and train on them a copy with "
            f"{self.decoder_layers} decoder layers"
        )
        return f"{description} and a trimmed vocabulary" if self.trim else description

    def _prune_model(self, model: "LoadedModel", corpora: list[Corpus], context: Context) -> None:
        from hf_lowres.models.editing.vocabulary_trimming import trim_vocabulary

        if self.trim:
            tokenizer = TranslationTokenizer(model.spec, context.direction)
            sources = preprocess_sources(self._collect_sources(context).sources, tokenizer)
            targets = TextColumn.concatenate([corpus.sides[1] for corpus in corpora])
            trim_vocabulary(model, tokenizer, sources, targets, ())
        model.architecture.prune_decoder(self.decoder_layers or 1)
        model.set_default_direction(TranslationTokenizer(model.spec, context.direction))

    def run(self, state: State, context: Context) -> Outcome:
        from hf_lowres.training.data.inputs import SyntheticData
        from hf_lowres.training.translation_trainer import TranslationTrainer

        real_pairs = context.splits.training["train"]
        teacher_splits = replace(context.splits, monolingual={context.direction.src: self._collect_sources(context)})
        teacher_context = replace(context, splits=teacher_splits)
        synthesis = generate_synthetic_pairs(self, state, teacher_context, TEACHER_TIME_FRACTION, kind="forward")
        assert synthesis.pairs
        teacher_pairs = Corpus.load(synthesis.pairs.file)

        initial_model = ModelDirectory(context.folder / "start")
        if not processes.on_main(initial_model.path.exists):
            corpora = [real_pairs, teacher_pairs]
            save_modified_copy(
                state.model, initial_model.path, lambda model: self._prune_model(model, corpora, context)
            )
        trainer = TranslationTrainer(
            initial_model,
            self.create_arguments(context),
            real_pairs,
            context.dev or None,
            synthetic=[SyntheticData(teacher_pairs)],
            seconds_left=context.limit_time(_TRAINING_TIME_FRACTION).get_remaining_seconds,
        )
        outcome = self.train_and_save(trainer, context, real_pairs.take(trainer.overlong_indices))

        student = outcome.model
        assert student
        dev = context.dev.take(sample_by_stride(range(len(context.dev)), _BENCHMARK_SENTENCES))
        comparison = processes.on_main(lambda: _compare_models(state.model, student, dev)) if dev else {}
        resolved_options = outcome.resolved_options | synthesis.resolved_options
        return replace(outcome, record=outcome.record | comparison, resolved_options=resolved_options)


def _benchmark_model(model: ModelDirectory, dev: Corpus) -> dict[str, float]:
    translator = Translator.from_decoder(create_decoder(DecodingConfig(), model, dev.direction))
    start_time = time.perf_counter()
    hypotheses = list(translator.stream(dev.sources))
    throughput = len(dev) / (time.perf_counter() - start_time)
    chrf = compute_score("chrf", hypotheses, dev.targets, dev.direction.tgt)
    return {"sentences_per_second": throughput, "chrf": chrf}


def _compare_models(teacher: ModelDirectory, student: ModelDirectory, dev: Corpus) -> dict[str, Any]:
    teacher_metrics = _benchmark_model(teacher, dev)
    student_metrics = _benchmark_model(student, dev)
    speedup = student_metrics["sentences_per_second"] / teacher_metrics["sentences_per_second"]
    summary = (
        f"On dev, the student translates {speedup:.1f} times as fast as its teacher, "
        f"at chrF {student_metrics['chrf']:.1f} against {teacher_metrics['chrf']:.1f}."
    )
    log.info(summary)
    return {"teacher": teacher_metrics, "student": student_metrics, "summary": summary}
