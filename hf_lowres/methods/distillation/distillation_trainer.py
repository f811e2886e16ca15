"""`DistillationTrainer`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from hf_lowres import processes
from hf_lowres.corpus.table import Corpus
from hf_lowres.decoding.backend_loading import create_training_backend
from hf_lowres.decoding.translator import Translator
from hf_lowres.errors import UserError
from hf_lowres.methods.distillation.objectives import DISTILLATION, DistillationObjective
from hf_lowres.models.architectures.tokenization_spec import TokenizationSpec
from hf_lowres.models.editing.vocabulary_extension import VocabularyExtension, add_languages
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.text.languages import Direction, normalize_language
from hf_lowres.text.normalise import has_letters
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.inputs import SentencePairs, extract_corpora, load_model
from hf_lowres.training.data.ragged_array import RaggedArray
from hf_lowres.training.data.tasks import Task
from hf_lowres.training.network import Network
from hf_lowres.training.objectives import Objective
from hf_lowres.training.trainer_signature import public_trainer
from hf_lowres.training.translation_trainer import TranslationTrainer


def map_teacher_ids(teacher: TokenizationSpec, student: TokenizationSpec) -> np.ndarray:
    """Return the student's token id for each of the teacher's. An id without a token maps to the unknown token."""
    teacher_vocabulary = teacher.vocabulary
    student_ids = student.vocabulary.ids
    if missing := teacher_vocabulary.ids.keys() - student_ids.keys() - teacher_vocabulary.special_tokens.keys():
        raise UserError(
            f"level=token needs a student with the teacher's vocabulary, and {len(missing):,} subwords are missing. "
            "Initialize the student from the teacher, or use level=sequence."
        )
    tokens = teacher_vocabulary.list_tokens(teacher.config["vocab_size"])
    return np.array([student_ids.get(token, student.vocabulary.unk_id) for token in tokens])


@public_trainer
class DistillationTrainer(TranslationTrainer):
    """Trains `src` to `tgt` without parallel data for that direction, by distilling a teacher through a pivot language.

    Args:
        train_dataset (`Dataset` or `list[dict]`):
            Pairs of `src` and the pivot language.
        eval_dataset (`Dataset` or `list[dict]`, *optional*):
            Pairs of `src` and `tgt`; or of `src` and the pivot language, for which the teacher generates references.
        teacher (`str`, `Path` or `PreTrainedModel`):
            A model from the pivot language to `tgt`.
        src (`str`):
            The student's source language.
        tgt (`str`):
            The student's target language.
        level (`str`, *optional*, defaults to `"sequence"`):
            `"sequence"` trains on the teacher's translations, and `"token"` on its distribution at each token.
        translations (`Mapping[str, str]`, *optional*):
            The teacher's translations by pivot sentence, if they exist already. Pairs without one are skipped.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        teacher: Any,
        src: str,
        tgt: str,
        level: Literal["sequence", "token"] = "sequence",
        translations: Mapping[str, str] | None = None,
        objectives: Mapping[str, Objective] | None = None,
        seconds_left: Callable[[], float] | None = None,
        callbacks: list[Any] | None = None,
        compute_metrics: Callable[[Any], dict[str, float]] | None = None,
        model_init: Callable[..., Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: Any = None,
    ) -> None:
        if level not in ("sequence", "token"):
            raise UserError(f"`level` must be sequence or token, got {level!r}.")
        if train_dataset is None:
            raise UserError("DistillationTrainer needs a `train_dataset`.")
        self._direction = Direction(normalize_language(src), normalize_language(tgt))
        self._level = level
        self._translations = translations
        pivot_corpus = self._extract_pivot_corpus(train_dataset, "train_dataset")
        self._pivot = pivot_corpus.direction.tgt
        if level == "token" or translations is None:
            self._load_teacher(teacher, model)
        if level == "token" and model is not None:
            # Fail before the teacher translates.
            model = load_model(model, processing_class)
            map_teacher_ids(self.teacher.spec, model.spec)
        self.pairs, self._pivot_sentences = self._translate_pivot_side(pivot_corpus)
        super().__init__(
            model,
            args,
            self.pairs,
            None if eval_dataset is None else self._create_dev_data(eval_dataset),
            processing_class,
            objectives=objectives,
            seconds_left=seconds_left,
            callbacks=callbacks,
            compute_metrics=compute_metrics,
            model_init=model_init,
            optimizers=optimizers,
            peft_config=peft_config,
        )

    def _load_teacher(self, teacher: Any, student: Any) -> None:
        direction = Direction(self._pivot, self._direction.tgt)
        if isinstance(teacher, str | os.PathLike | ModelDirectory):
            directory = teacher if isinstance(teacher, ModelDirectory) else fetch_model(teacher)
            teacher = directory.select_direction(direction)
        elif teacher is student:
            raise UserError(
                "`teacher` is the same object as `model`, and would change with it. Pass a copy, or its name."
            )
        self.teacher = load_model(teacher)
        self.teacher.spec.require_direction(direction, "The teacher")
        self.teacher.model.requires_grad_(False).eval()
        self._teacher_tokenizer = TranslationTokenizer(self.teacher.spec, direction)

    def _extract_pivot_corpus(self, dataset: Any, argument_name: str, pivot: str | None = None) -> Corpus:
        src, tgt = self._direction
        corpora = extract_corpora(dataset, reverse=True)
        candidates = [
            direction
            for direction in corpora
            if direction.src == src and direction.tgt != tgt and pivot in (None, direction.tgt)
        ]
        if len(candidates) != 1:
            raise UserError(
                f"{argument_name} must have pairs of {src} and {pivot or 'one pivot language'}, "
                f"but has {', '.join(map(str, corpora))}."
            )
        return corpora[candidates[0]]

    def _translate_pivot_side(self, corpus: Corpus) -> tuple[Corpus, Sequence[str]]:
        """Return each source with the teacher's translation of its pivot sentence, and those pivot sentences."""
        translations = self._translations
        if translations is None:
            sentences = list(dict.fromkeys(corpus.targets))
            translator = Translator.from_backend(create_training_backend(self.teacher, None), self._teacher_tokenizer)
            translations = dict(zip(sentences, processes.map_distributed(translator.translate, sentences), strict=True))
        translated = corpus.take(
            index for index, sentence in enumerate(corpus.sides[1]) if has_letters(translations.get(sentence, ""))
        )
        if not translated:
            raise UserError(f"The teacher has translated none of the {corpus.direction.tgt} sentences.")
        pivot_sentences = translated.sides[1]
        targets = [translations[sentence] for sentence in pivot_sentences]
        return translated.replace_text(self._direction, translated.table["source"], targets), pivot_sentences

    def _create_dev_data(self, dataset: Any) -> Any:
        if isinstance(dataset, Mapping):
            return {name: self._create_dev_data(member) for name, member in dataset.items()}
        if corpus := extract_corpora(dataset, reverse=True).get(self._direction):
            return corpus
        return self._translate_pivot_side(self._extract_pivot_corpus(dataset, "eval_dataset", self._pivot))[0]

    @property
    def overlong_indices(self) -> Sequence[int]:
        """The indices in `pairs` of those that do not fit the student or the teacher."""
        return self.tasks[0].overlong_indices

    def validate_arguments(self, args: TranslationArguments, models: Mapping[str, LoadedModel]) -> None:
        for name in ("documents", "switchout"):
            if self._level == "token" and getattr(args, name):
                raise UserError(f"level=token needs unmodified sentences, and does not combine with training.{name}.")
        super().validate_arguments(args, models)

    def prepare_models(self, direction: Direction, pairs: SentencePairs) -> None:
        student = self.main_model
        subword_extension = VocabularyExtension()
        if self._level == "sequence" and self.user_args.add_characters and not student.spec.can_translate(direction):
            # The teacher's translations are the first target text from which subwords can be learned.
            subword_extension = add_languages(student, direction, pairs[:2], max_subwords=None)
            student.spec.manifest = replace(student.spec.manifest, unfamiliar=True)
        super().prepare_models(direction, pairs)
        self.vocabulary_extension += subword_extension

    def create_tasks(self, pairs: SentencePairs) -> list[Task]:
        (task,) = super().create_tasks(pairs)
        return [task if self._level == "sequence" else self._create_token_level_task(task, pairs)]

    def _create_token_level_task(self, student_task: Task, pairs: SentencePairs) -> Task:
        """Both models must predict the same tokens, so the teacher's tokenizer segments the student's targets."""
        teacher_task = Task.from_text(self._teacher_tokenizer, self._pivot_sentences, pairs.targets)
        self._student_ids = map_teacher_ids(self.teacher.spec, self.main_model.spec)
        teacher_prefix_length = len(self._teacher_tokenizer.special_ids.forced_ids)
        student_prefix = self.translation_tokenizer.special_ids.forced_ids
        all_indices = np.arange(len(pairs.sources))
        pair_indices, student_indices, teacher_indices = np.intersect1d(
            np.delete(all_indices, student_task.overlong_indices),
            np.delete(all_indices, teacher_task.overlong_indices),
            return_indices=True,
        )
        target_lengths = teacher_task.targets.lengths[teacher_indices] - teacher_prefix_length + len(student_prefix)
        fits_student = target_lengths <= self.main_model.spec.max_tokens
        student_indices = student_indices[fits_student]
        teacher_indices = teacher_indices[fits_student]
        teacher_targets = [teacher_task.targets[index] for index in teacher_indices]
        weights = student_task.weights[student_indices]
        self._teacher_task = replace(
            teacher_task,
            sources=RaggedArray.from_sequences([teacher_task.sources[index] for index in teacher_indices]),
            targets=RaggedArray.from_sequences(teacher_targets),
            weights=weights,
        )
        student_targets = [
            [*student_prefix, *self._student_ids[ids[teacher_prefix_length:]]] for ids in teacher_targets
        ]
        return replace(
            student_task,
            sources=RaggedArray.from_sequences([student_task.sources[index] for index in student_indices]),
            targets=RaggedArray.from_sequences(student_targets),
            weights=weights,
            domains=None if student_task.domains is None else student_task.domains[student_indices],
            name=DISTILLATION,
            overlong_indices=np.setdiff1d(all_indices, pair_indices[fits_student]).tolist(),
        )

    def create_objectives(self) -> dict[str, Objective]:
        if self._level == "sequence":
            return super().create_objectives()
        return {DISTILLATION: DistillationObjective(Network(self.teacher, None), self._teacher_task, self._student_ids)}
