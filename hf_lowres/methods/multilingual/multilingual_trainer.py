"""`MultilingualTrainer`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from transformers.trainer_utils import PredictionOutput

from hf_lowres.corpus.spec import validate_options
from hf_lowres.corpus.table import Corpus
from hf_lowres.errors import UserError
from hf_lowres.methods.backtranslation.online import BacktranslationData, OnlineBacktranslationObjective
from hf_lowres.methods.multilingual.config import MultilingualConfig
from hf_lowres.methods.multilingual.directions import DirectionPlan, PivotRoute, compute_sampling_ratios
from hf_lowres.methods.multilingual.evaluation import MultilingualDevSet, compute_direction_score
from hf_lowres.metrics.off_target import compute_off_target_rates, sample_texts_by_language
from hf_lowres.metrics.scores import METRICS, compute_score
from hf_lowres.models.editing.vocabulary_extension import VocabularyExtension
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer
from hf_lowres.progress import log
from hf_lowres.text.identification import train_identifier
from hf_lowres.text.languages import Direction
from hf_lowres.training.arguments import TranslationArguments
from hf_lowres.training.data.inputs import UNNAMED_EVAL_SET, SentencePairs, extract_corpora, extract_pairs
from hf_lowres.training.data.tasks import MAIN_MODEL, Task
from hf_lowres.training.evaluator import Evaluator, merge_metrics
from hf_lowres.training.objectives import Objective
from hf_lowres.training.trainer_signature import public_trainer
from hf_lowres.training.training_module import TrainingModule
from hf_lowres.training.translation_trainer import TranslationTrainer
from hf_lowres.training.vocabulary_extension import extend_vocabulary

_DEFAULTS = MultilingualConfig.model_construct()
_ONLINE_OBJECTIVE = "online"


class _DevSet(NamedTuple):
    # The sentences for the dev score, and all pairs of the evaluated directions, for the loss and `compute_metrics`.
    sample: MultilingualDevSet
    corpora: dict[Direction, Corpus]


def validate_adapter_options(options: MultilingualConfig, args: TranslationArguments, model: LoadedModel) -> None:
    """Raise `UserError` if the adapter options do not fit `args` or `model`."""
    if not options.adapters:
        model.require_no_language_adapters()
        return
    model.require_single_encoder("Adding language adapters")
    if model.has_adapter and not model.adapters.names:
        raise UserError("Language adapters cannot be added to a PEFT model. Merge its adapter first.")
    if model.spec.manifest.untrained and not options.train_base:
        raise UserError("Adapters cannot compensate for a base model with random weights. Set train_base to true.")
    conflicts = {
        "lora": (args.lora, "they are LoRA adapters themselves, and `adapters` sets their rank"),
        "gradient_checkpointing": (args.gradient_checkpointing, "a layer would be recomputed with other adapters"),
        "ddp_find_unused_parameters=false": (args.ddp_find_unused_parameters is False, "a step uses only some of them"),
    }
    for name, (is_set, reason) in conflicts.items():
        if is_set:
            raise UserError(f"training.{name} does not combine with language adapters: {reason}. Remove it.")


@public_trainer
class MultilingualTrainer(TranslationTrainer):
    """Trains one model in many directions, with temperature sampling.

    The checkpoint is selected by the mean dev score of the directions. `predict` returns `predictions` and `label_ids`
    by direction, and metric names such as `test_de-fr_bleu`, with their means as `test_bleu`.

    Args:
        train_dataset (`Dataset`, `list[dict]`, or a list of these):
            Parallel data. The `translation` of each row may have any two or more languages.
        src (`str`, *optional*):
            The source language of the model's default direction.
        tgt (`str`, *optional*):
            The target language of the model's default direction.
        reverse (`bool`, *optional*, defaults to `True`):
            Whether each pair also trains its reverse direction.
        scores_zero_shot (`bool`, *optional*, defaults to `True`):
            Whether directions without pairs count toward the dev score.
        temperature (`float`, *optional*):
            T: a direction's sampling ratio is proportional to its size to the power of 1 / T.
        zero_shot (`list[tuple[str, str]]`, *optional*):
            The directions without pairs that the model should serve. By default, each source with each target.
        online (`str`, *optional*):
            Online back-translation for those directions: `"none"`, `"paired"` or `"target"`.
        anchor (`float`, *optional*):
            The weight of a loss that keeps the direction that generates `"paired"` data near its initial behavior.
        adapters (`int`, *optional*):
            The rank of each language's adapters; 0 trains the whole model instead.
        only (`list[str]`, *optional*):
            The existing adapters to train besides new ones. By default all, if none is new.
        train_base (`bool`, *optional*):
            Whether to train the shared weights along with the adapters.
    """

    default_adapter_rank: ClassVar[int] = _DEFAULTS.adapters
    default_online: ClassVar[str] = _DEFAULTS.online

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
        reverse: bool = True,
        scores_zero_shot: bool = True,
        temperature: float = _DEFAULTS.temperature,
        zero_shot: Sequence[tuple[str, str]] | None = None,
        online: Literal["none", "paired", "target"] | None = None,
        anchor: float = _DEFAULTS.anchor,
        adapters: int | None = None,
        only: Sequence[str] | None = None,
        train_base: bool = _DEFAULTS.train_base,
        objectives: Mapping[str, Objective] | None = None,
        seconds_left: Callable[[], float] | None = None,
        callbacks: list[Any] | None = None,
        compute_metrics: Callable[[Any], dict[str, float]] | None = None,
        model_init: Callable[..., Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: Any = None,
    ) -> None:
        options = {
            "temperature": temperature,
            "zero_shot": zero_shot,
            "online": self.default_online if online is None else online,
            "anchor": anchor,
            "adapters": self.default_adapter_rank if adapters is None else adapters,
            "only": only,
            "train_base": train_base,
        }
        self.options = validate_options(MultilingualConfig, options, "")
        self.options.validate_options()
        if train_dataset is None:
            raise UserError(f"{type(self).__name__} needs a `train_dataset`.")
        if bool(src) != bool(tgt):
            raise UserError("`src` and `tgt` name the model's default direction. Pass both, or neither.")
        self._default_direction = Direction.from_names(src, tgt) if src and tgt else None
        self._scores_zero_shot = scores_zero_shot
        self.corpora = extract_corpora(train_dataset, reverse)
        super().__init__(
            model,
            args,
            next(iter(self.corpora.values())),
            eval_dataset,
            processing_class,
            objectives=objectives,
            seconds_left=seconds_left,
            callbacks=callbacks,
            compute_metrics=compute_metrics,
            model_init=model_init,
            optimizers=optimizers,
            peft_config=peft_config,
        )
        self.train_dataset = train_dataset

    @property
    def dev_size(self) -> int:
        return sum(len(dev_set.sample) for dev_set in self.dev_sets.values())

    def validate_arguments(self, args: TranslationArguments, models: Mapping[str, LoadedModel]) -> None:
        validate_adapter_options(self.options, args, models[MAIN_MODEL])

    def prepare_models(self, direction: Direction, pairs: SentencePairs) -> None:
        model = self.main_model
        options = self.options
        plan = self.direction_plan = self._create_direction_plan()
        manifest = model.spec.manifest
        if options.adapters and not (manifest.unfamiliar or manifest.adapters):
            # Embedding rows that an earlier run added and trained are part of the base model.
            model.spec.manifest = replace(manifest, added_from=None)
        generation_directions = [route.generation_direction for route in plan.pivot_routes]
        directions = list(dict.fromkeys([*plan.directions, *generation_directions]))
        self.vocabulary_extension = self._extend_vocabulary_for_all(directions)
        if plan.new_adapters:
            model.adapters.add_adapters(plan.new_adapters, options.adapters)
        if options.adapters:
            model.adapters.set_trainable(plan.trained_adapters, options.train_base)

        spec = model.spec
        target_languages = {direction.tgt for direction in directions}
        identifier = train_identifier(sample_texts_by_language(self.corpora.values()), [spec.manifest.identifier])
        tags = {direction: spec.get_multilingual_tags(direction, target_languages) for direction in directions}
        spec.manifest = replace(spec.manifest, identifier=identifier, directions=tags)
        self.translation_tokenizers = {direction: TranslationTokenizer(spec, direction) for direction in directions}
        model.set_default_direction(*(self.translation_tokenizers[direction] for direction in plan.directions))
        self.translation_tokenizer = self.translation_tokenizers[plan.directions[0]]

    def _create_direction_plan(self) -> DirectionPlan:
        pair_counts = {direction: len(corpus) for direction, corpus in self.corpora.items()}
        default = self._default_direction
        plan = DirectionPlan.from_pair_counts(pair_counts, self.main_model.spec, self.options, default)
        if default not in (None, *plan.directions):
            raise UserError(f"{default} cannot be the default: the data gives {', '.join(map(str, plan.directions))}.")
        if untrained := [str(direction) for direction in pair_counts if direction not in plan.trained_directions]:
            message = "Only the adapters %s are trained, so %s will not change."
            log.warning(message, ", ".join(plan.trained_adapters), ", ".join(untrained))
        return plan

    def _extend_vocabulary_for_all(self, directions: Sequence[Direction]) -> VocabularyExtension:
        """Cover each direction that has pairs, then each other language once as a source and once as a target."""
        samples = sample_texts_by_language(self.corpora.values())
        covered: set[tuple[int, str]] = set()
        texts = []
        for direction in sorted(directions, key=lambda direction: direction not in self.corpora):
            corpus = self.corpora.get(direction)
            if corpus or not covered.issuperset(enumerate(direction)):
                covered.update(enumerate(direction))
                sides = corpus.sides if corpus else [samples.get(language, []) for language in direction]
                texts.append((direction, self.task_builder.add_marker_characters(sides)))
        target_languages = {direction.tgt for direction in directions}
        return extend_vocabulary(self.main_model, texts, self.user_args.add_characters, target_languages)

    def create_tasks(self, pairs: SentencePairs) -> list[Task]:
        real_tasks = []
        for direction, corpus in self.corpora.items():
            if direction in self.direction_plan.trained_directions:
                tokenizer = self.translation_tokenizers[direction]
                real_tasks += self._create_translation_tasks(tokenizer, extract_pairs(corpus, direction), MAIN_MODEL)
        online_data = map(self._create_backtranslation_data, self.direction_plan.pivot_routes)
        self._online_data = {data.task.name: data for data in online_data}
        online_tasks = [data.task for data in self._online_data.values()]
        # Generating for a batch takes about the same time regardless of its size.
        self.max_tasks_per_step = 2 if online_tasks else 4
        # The real pairs keep half of the training, regardless of how many directions lack pairs.
        groups = [group for group in (real_tasks, online_tasks) if group]
        for group in groups:
            ratios = compute_sampling_ratios(list(map(len, group)), self.options.temperature)
            for task, ratio in zip(group, ratios, strict=True):
                task.sampling_ratio = ratio / len(groups)
        return [*real_tasks, *online_tasks]

    def _create_backtranslation_data(self, route: PivotRoute) -> BacktranslationData:
        real_direction = route.real_direction
        generation_direction = route.generation_direction
        corpus = self.corpora.get(real_direction) or self.corpora[real_direction.reversed]
        corpus = corpus.orient_pairs(real_direction)
        pairs = extract_pairs(corpus, real_direction)
        task = Task.from_text(
            self.translation_tokenizers[generation_direction],
            pairs.sources if generation_direction.src == real_direction.src else pairs.targets,
            pairs.targets,
            pairs.weights,
            name=f"online {route.direction}",
            target_tokenizer=self.translation_tokenizers.get(route.direction),
        )
        fitting_pairs = corpus.take(np.delete(np.arange(len(corpus)), task.overlong_indices))
        is_anchored = (
            self.options.anchor > 0
            and generation_direction in self.corpora
            and generation_direction in self.direction_plan.trained_directions
        )
        return BacktranslationData(route, task, fitting_pairs.sides[1], is_anchored)

    def prepare_eval_set(self, dataset: Any) -> _DevSet:
        directions = [
            direction
            for direction in self.direction_plan.trained_directions
            if self._scores_zero_shot or direction in self.corpora
        ]
        corpora = self._extract_served_corpora(dataset)
        evaluated_corpora = {direction: corpora[direction] for direction in directions if direction in corpora}
        return _DevSet(MultilingualDevSet(corpora, directions), evaluated_corpora)

    def _extract_served_corpora(self, dataset: Any) -> dict[Direction, Corpus]:
        corpora = extract_corpora(dataset, reverse=True)
        directions = self.direction_plan.directions
        served = {direction: corpus for direction, corpus in corpora.items() if direction in directions}
        if not served:
            raise UserError(
                f"The dataset is for {next(iter(corpora))}, but training is for {', '.join(map(str, directions))}."
            )
        return served

    def create_objectives(self) -> dict[str, Objective]:
        objectives = super().create_objectives()
        if self._online_data:
            objectives[_ONLINE_OBJECTIVE] = OnlineBacktranslationObjective(
                self._online_data, self.translation_tokenizers, self.label_smoothing, self.options.anchor
            )
        return objectives

    def finalize_module(self, module: TrainingModule) -> None:
        if self._online_data:
            parameters = module.networks[MAIN_MODEL].get_trained_parameters()
            module.objectives[_ONLINE_OBJECTIVE].store_initial_parameters(parameters)
        if self.options.adapters:
            # The added embedding rows now belong to these languages, and a later language must not train them.
            self.main_model.spec.manifest = replace(self.main_model.spec.manifest, added_from=None)

    def score_dev_set(self, dev_set: _DevSet, evaluator: Evaluator) -> dict[str, float]:
        scores = list(map(compute_direction_score, self._evaluate_directions(dev_set.sample, evaluator).values()))
        additional_metrics = {
            str(direction): evaluator.compute_additional_metrics(
                extract_pairs(corpus, direction), self.translation_tokenizers[direction]
            )
            for direction, corpus in dev_set.corpora.items()
        }
        return {self.user_args.sacrebleu_metric: float(np.mean(scores))} | merge_metrics(additional_metrics)

    def compute_direction_metrics(self, eval_set_name: str = UNNAMED_EVAL_SET) -> dict[str, dict[str, Any]]:
        """Return each direction's metrics on a dev set; see `MultilingualDevSet.compute_metrics`."""
        if eval_set_name not in self.dev_sets:
            return {}
        return self._evaluate_directions(self.dev_sets[eval_set_name].sample, self._create_evaluator())

    def _evaluate_directions(self, dev_set: MultilingualDevSet, evaluator: Evaluator) -> dict[str, dict[str, Any]]:
        def translate(sources: Sequence[str], direction: Direction) -> list[str]:
            return evaluator.translate_sentences(sources, self.translation_tokenizers[direction])

        return dev_set.compute_metrics(translate, self.user_args.sacrebleu_metric, evaluator.manifest.identifier)

    def predict_dataset(self, dataset: Any, evaluator: Evaluator) -> PredictionOutput:
        hypotheses_by_direction = {}
        references_by_direction = {}
        metrics_by_direction = {}
        for direction, corpus in self._extract_served_corpora(dataset).items():
            tokenizer = self.translation_tokenizers[direction]
            hypotheses = evaluator.translate_sentences(corpus.sources, tokenizer)
            metrics = {name: compute_score(name, hypotheses, corpus.targets, direction.tgt) for name in METRICS}
            rates = compute_off_target_rates(hypotheses, direction, evaluator.manifest.identifier)
            metrics["off_target"] = rates["off_target"]
            metrics |= evaluator.compute_additional_metrics(extract_pairs(corpus, direction), tokenizer, hypotheses)
            metrics_by_direction[str(direction)] = metrics
            hypotheses_by_direction[str(direction)] = hypotheses
            references_by_direction[str(direction)] = corpus.targets
        return PredictionOutput(hypotheses_by_direction, references_by_direction, merge_metrics(metrics_by_direction))

    def get_overlong_pairs(self) -> list[Corpus]:
        """Return each direction's real pairs that do not fit the model."""
        real_tasks = (task for task in self.tasks if task.name not in self._online_data)
        return [self.corpora[task.tokenizer.direction].take(task.overlong_indices) for task in real_tasks]
