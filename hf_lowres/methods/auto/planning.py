"""Planning for `use: auto`: the methods that apply to a run's data and model, and the order in which they are tried."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from hf_lowres.corpus.cleaning import LENGTH_MISMATCH, MISALIGNED, SWAPPED, WRONG_LANGUAGE
from hf_lowres.methods.kinds import KINDS
from hf_lowres.methods.mining.stages import is_mining_extra_installed
from hf_lowres.models.architectures.tokenization_spec import TokenizationSpec
from hf_lowres.models.tokenization.tokenizer_coverage import measure_coverage
from hf_lowres.pipeline.stage import Context, Stage
from hf_lowres.text.alphabet import sample_by_stride
from hf_lowres.text.languages import get_english_name

# Above this tokenizer fertility, the vocabulary is extended for the language.
_MAX_SUBWORDS_PER_WORD = 3.0
# If cleaning drops this fraction of the pairs as noise, undetected noise is likely to remain.
_MIN_NOISE_RATE = 0.05
_NOISE_REASONS = (LENGTH_MISMATCH, MISALIGNED, SWAPPED, WRONG_LANGUAGE)
_MIN_MONOLINGUAL_SENTENCES = 100
_LONGER_STEP = "longer"
_FILTER_STAGE = "filter"


@dataclass(frozen=True)
class Step:
    """A search candidate: a sequence of stages that is kept or dropped as a unit.

    Attributes:
        name: Name in the plan and the report.
        reason: Explanation of why the step applies to the run.
        stages: Stages by name. The last one trains, and its dev score determines whether the step is kept.
        gain: chrF gain measured in docs/performance.md.
        cost: Duration measured there, relative to a run of standard fine-tuning.
        after: Name of a step that must have been kept before this one is tried.
    """

    name: str
    reason: str
    stages: dict[str, Stage]
    gain: float = 0.0
    cost: float = 1.0
    after: str | None = None

    @property
    def has_reserved_time(self) -> bool:
        """Whether earlier steps reserve a fraction of the time budget for this step."""
        return not self.after and self.name != _LONGER_STEP

    def use_filtered_data(self, kept_stages: Collection[str]) -> "Step":
        """Return this step with the filtered pairs in place of `train`, if the filter stage is in `kept_stages`."""
        if _FILTER_STAGE not in kept_stages:
            return self

        def replace_train_data(stage: Stage) -> Stage:
            data = [_FILTER_STAGE if key == "train" else key for key in getattr(stage, "data", ())]
            return stage.model_copy(update={"data": data}) if data else stage

        return replace(self, stages={name: replace_train_data(stage) for name, stage in self.stages.items()})


@dataclass
class SearchPlan:
    """The steps of a search, in execution order.

    Attributes:
        first_step: Step that is always kept.
        optional_steps: Steps that are kept only if they improve the dev score.
        exclusion_notes: Explanations of why other methods are not tried.
    """

    first_step: Step
    optional_steps: list[Step] = field(default_factory=list)
    exclusion_notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = ["try these steps in order, and keep those that improve the dev score:"]
        for step_number, step in enumerate([self.first_step, *self.optional_steps], 1):
            lines.append(f"  {step_number}. {step.name}: {step.reason}")
        lines += [f"  {note}" for note in self.exclusion_notes]
        return "\n".join(lines)


def _create_stage(use: str, **options: Any) -> Stage:
    return KINDS[use].model_validate({"use": use, **options})


def _create_training_stage(*extra_data: str, **options: Any) -> Stage:
    return _create_stage("train", data=["train", *extra_data], **options)


def _create_synthesis_stage(**options: Any) -> Stage:
    return _create_stage("backtranslate", beam=2, **options)


def _find_extension_reason(spec: TokenizationSpec, context: Context) -> str | None:
    """Return the reason to extend the vocabulary, or `None` if it covers both languages."""
    if spec.manifest.untrained:
        return None
    if not spec.can_translate(context.direction):
        return f"the model was not trained for {context.direction}"
    sides = context.splits.training["train"].sides
    for language, sentences, is_target in zip(context.direction, sides, (False, True), strict=True):
        fertility = measure_coverage(spec, language, sample_by_stride(sentences, 2000), is_target)["pieces_per_word"]
        if fertility > _MAX_SUBWORDS_PER_WORD:
            return f"the tokenizer produces {fertility:.1f} subwords per {get_english_name(language)} word"
    return None


def _create_first_step(spec: TokenizationSpec, context: Context) -> Step:
    splits = context.splits
    reason = f"there are {len(splits.training['train']):,} training pairs"
    if spec.manifest.untrained and splits.monolingual:
        stages = {"pretrain": _create_stage("pretrain"), "finetune": _create_training_stage(time=2)}
        return Step("pretrain", f"a model from scratch is pretrained on the monolingual data; {reason}", stages)
    if extension_reason := _find_extension_reason(spec, context):
        stages = {"vocabulary": _create_stage("add-language"), "finetune": _create_training_stage()}
        return Step("new-language", f"{extension_reason}, so the vocabulary is extended; {reason}", stages)
    return Step("finetune", reason, {"finetune": _create_training_stage()})


def _create_monolingual_steps(context: Context) -> list[Step]:
    source_count, target_count = (len(context.splits.get_monolingual_text(language)) for language in context.direction)
    has_source = source_count >= _MIN_MONOLINGUAL_SENTENCES
    has_target = target_count >= _MIN_MONOLINGUAL_SENTENCES
    steps = []
    if has_target:
        stages = {
            "reverse": _create_training_stage(direction="reverse"),
            "synthesis": _create_synthesis_stage(),
            "mixed": _create_training_stage("synthesis", time=4),
        }
        steps.append(Step("backtranslation", f"there are {target_count:,} target sentences", stages, gain=2.1, cost=3))
    if has_source and has_target:
        stages = {
            "reverse-synthesis": _create_synthesis_stage(direction="reverse"),
            "reverse-2": _create_training_stage("reverse-synthesis", direction="reverse", time=3),
            "synthesis-2": _create_synthesis_stage(),
            "mixed-2": _create_training_stage("synthesis-2", time=3),
        }
        reason = f"{source_count:,} source sentences can improve the reverse model"
        steps.append(Step("second round", reason, stages, gain=0.6, cost=4, after="backtranslation"))
    elif has_source:
        stages = {
            "forward": _create_synthesis_stage(kind="forward"),
            "self-trained": _create_training_stage("forward", time=3),
        }
        reason = f"there are {source_count:,} source sentences"
        steps.append(Step("forward translation", reason, stages, gain=0.4, cost=2))
    return steps


def _compute_noise_rate(context: Context) -> float:
    """Return the fraction of the pairs of `train` that cleaning dropped as noise."""
    train = context.splits.training["train"]
    # `splits.dropped` also contains the pairs that were dropped from `general`.
    train_origins = set(train.table["origin"].to_pylist())
    noisy_corpora = (corpus for reason, corpus in context.splits.dropped.items() if reason in _NOISE_REASONS)
    noisy_origins = (origin for corpus in noisy_corpora for origin in corpus.table["origin"].to_pylist())
    noisy_count = sum(origin in train_origins for origin in noisy_origins)
    return noisy_count / (noisy_count + len(train))


def _create_parallel_data_steps(context: Context, noise_rate: float) -> list[Step]:
    splits = context.splits
    steps = []
    if general_pairs := splits.training.get("general"):
        stages = {"select": _create_stage("select"), "selected": _create_stage("mix", general="select", share=0.8)}
        reason = f"some of the {len(general_pairs):,} general pairs may match the domain"
        steps.append(Step("data-selection", reason, stages, gain=1.6, cost=1.5))
    if splits.dictionary:
        stages = {"entries": _create_training_stage("dictionary", training={"early_stopping_patience": 0})}
        reason = f"its {len(splits.dictionary):,} entries may contain words that the pairs lack"
        steps.append(Step("dictionary", reason, stages, cost=0.5))
    if noise_rate >= _MIN_NOISE_RATE and is_mining_extra_installed():
        stages = {
            _FILTER_STAGE: _create_stage("filter", scorer="dictionary"),
            "filtered": _create_stage("train", data=[_FILTER_STAGE]),
        }
        reason = f"cleaning dropped {noise_rate:.0%} of the pairs as noise"
        steps.append(Step("filtering", reason, stages, gain=1.5, cost=1.2))
    return steps


def _collect_exclusion_notes(context: Context, noise_rate: float) -> list[str]:
    splits = context.splits
    notes = []
    if noise_rate >= _MIN_NOISE_RATE and not is_mining_extra_installed():
        notes.append(
            "No filtering, although the pairs are noisy: it requires `pip install faiss-cpu sentence-transformers`."
        )
    if len(splits.get_monolingual_text(context.direction.tgt)) < _MIN_MONOLINGUAL_SENTENCES:
        notes.append(f"No back-translation: it requires at least {_MIN_MONOLINGUAL_SENTENCES} sentences in mono_tgt.")
    if splits.training["train"].has_documents:
        notes.append("No doc2doc: the data has documents, but the method has not improved scores in short runs.")
    if len(splits.training["train"].list_domains()) > 1:
        notes.append("No domain tags: the data has several domains, but training without tags has scored as well.")
    if context.glossary is not None:
        notes.append("The glossary needs no training: it is saved with the model and applied during decoding.")
    return notes


def create_search_plan(spec: TokenizationSpec, context: Context) -> SearchPlan:
    """Create the plan for a run, with the optional steps sorted by descending gain per cost.

    Args:
        spec: Tokenization spec of the initial model.
        context: Stage context, with the run's data.
    """
    first_step = _create_first_step(spec, context)
    if not context.splits.dev:
        return SearchPlan(first_step, [], ["Nothing else is tried: there are too few pairs for a dev set."])
    noise_rate = _compute_noise_rate(context)
    steps = [*_create_monolingual_steps(context), *_create_parallel_data_steps(context, noise_rate)]
    steps.sort(key=lambda step: -step.gain / step.cost)
    reason = "further training in the remaining time may improve the model"
    steps.append(Step(_LONGER_STEP, reason, {_LONGER_STEP: _create_training_stage()}))
    return SearchPlan(first_step, steps, _collect_exclusion_notes(context, noise_rate))
