"""The `Stage` interface that training methods implement, and the objects that a stage receives and returns."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from hf_lowres.corpus.spec import Options
from hf_lowres.corpus.splits import Splits
from hf_lowres.corpus.table import Corpus
from hf_lowres.files import compute_file_digest
from hf_lowres.lexicon.terminology.glossary import Glossary
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.clock import Clock, EvaluationTimeBudget
from hf_lowres.pipeline.held_out_samples import sample_pairs
from hf_lowres.text.languages import Direction

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

DirectionName = Literal["forward", "reverse"]


def orient_direction(direction: Direction, direction_name: DirectionName) -> Direction:
    """Return `direction`, reversed if `direction_name` is `"reverse"`."""
    return direction.reversed if direction_name == "reverse" else direction


@dataclass(frozen=True)
class Made:
    """A corpus artifact: sentence pairs that a stage wrote with `Corpus.save`.

    Args:
        file (`Path`):
            The Arrow file, inside the stage's directory.
        synthetic (`bool`, *optional*, defaults to `False`):
            Whether one side is model output. Synthetic pairs train only the direction that they are stored in.
        tagged (`bool`, *optional*, defaults to `False`):
            Whether training prefixes each source with the synthetic data tag.
        noised (`bool`, *optional*, defaults to `False`):
            Whether training applies word noise to the sources.
    """

    file: Path
    synthetic: bool = False
    tagged: bool = False
    noised: bool = False


@dataclass(frozen=True)
class State:
    """The models and corpora that one stage passes to the next.

    Args:
        model (`ModelDirectory`):
            The forward model.
        reverse (`ModelDirectory`, *optional*):
            The reverse model. If `None`, `model` translates in both directions.
        data (`Mapping[str, Made]`, *optional*):
            The corpora that earlier stages wrote, by stage name.
    """

    model: ModelDirectory
    reverse: ModelDirectory | None = None
    data: Mapping[str, Made] = field(default_factory=dict)

    def get_model(self, direction_name: DirectionName) -> ModelDirectory:
        """Return the model that translates in the direction `direction_name`."""
        return (direction_name == "reverse" and self.reverse) or self.model


@dataclass(frozen=True)
class Context:
    """The run's configuration and data, as seen by one stage.

    Args:
        direction (`Direction`):
            The run's source and target language.
        splits (`Splits`):
            The training, dev and test data.
        seed (`int`):
            The recipe's random seed.
        training (`dict[str, Any]`):
            The training options that apply to all stages.
        folder (`Path`):
            The stage's output directory. It retains the stage's files across restarts.
        earlier_stages (`Mapping[str, Stage]`, *optional*):
            The preceding stages, by name.
        reverse (`LoadedModel`, *optional*):
            The reverse model. It is loaded only during `Stage.checked` and `Stage.describe`.
        get_remaining_seconds (`Callable[[], float]`, *optional*):
            Returns the stage's remaining time budget; `None` means no limit.
        is_last (`bool`, *optional*, defaults to `True`):
            Whether this is the recipe's last stage.
        glossary (`Glossary`, *optional*):
            The recipe's glossary.
        claimed_data_keys (`frozenset[str]`, *optional*):
            The data keys that are a required or optional input of any stage.
        encoding (`str`, *optional*):
            The text encoding of files that the stage reads itself.
        clock (`Clock`, *optional*):
            The run's elapsed time across restarts.
        evaluation_budget (`EvaluationTimeBudget`, *optional*):
            The time reserved for the final evaluation.
        publish_model (`Callable[[ModelDirectory], None]`, *optional*):
            Saves a model as the run's provisional output, for a stage that continues to search for a better one.
        max_dev_pairs (`int`, *optional*):
            The size of the dev sample; `None` means all pairs.
    """

    direction: Direction
    splits: Splits
    seed: int
    training: dict[str, Any]
    folder: Path
    earlier_stages: Mapping[str, "Stage"] = field(default_factory=dict)
    reverse: "LoadedModel | None" = None
    get_remaining_seconds: Callable[[], float] | None = None
    is_last: bool = True
    glossary: Glossary | None = None
    claimed_data_keys: frozenset[str] = frozenset()
    encoding: str | None = None
    clock: Clock | None = None
    evaluation_budget: EvaluationTimeBudget = field(default_factory=EvaluationTimeBudget)
    publish_model: Callable[[ModelDirectory], None] = lambda model: None
    max_dev_pairs: int | None = None

    @property
    def dev(self) -> Corpus:
        """The dev pairs to score, the same for every stage. All of `splits.dev` stays out of training."""
        return self.sample_dev(self.splits.dev)

    def sample_dev(self, corpus: Corpus) -> Corpus:
        """Return at most `max_dev_pairs` pairs of `corpus`, for a stage that has another dev set than `dev`."""
        return sample_pairs(corpus, self.max_dev_pairs)

    def get_direction(self, direction_name: DirectionName) -> Direction:
        """Return the run's direction, or its reverse, according to `direction_name`."""
        return orient_direction(self.direction, direction_name)

    def will_translate(self, direction: Direction, model: "LoadedModel") -> bool:
        """Return whether `model` translates `direction` already, or will after the earlier stages have trained it."""
        trained_directions = (
            trained_direction
            for stage in self.earlier_stages.values()
            if stage.trained_directions
            for trained_direction in stage.get_directions(self, model)
        )
        return model.spec.can_translate(direction) or direction in trained_directions

    def limit_time(self, time_fraction: float) -> "Context":
        """Return a context whose time budget is `time_fraction` of the remaining time, or unlimited if that is 0."""
        get_parent_seconds = self.get_remaining_seconds
        if not (time_fraction and get_parent_seconds):
            return replace(self, get_remaining_seconds=None)
        start_time = time.monotonic()

        def get_remaining_seconds() -> float:
            # Later changes of the evaluation budget are distributed in proportion to `time_fraction`.
            parent_seconds = get_parent_seconds()
            return parent_seconds - (1 - time_fraction) * max(parent_seconds + time.monotonic() - start_time, 0)

        return replace(self, get_remaining_seconds=get_remaining_seconds)


@dataclass(frozen=True)
class Outcome:
    """The result of a stage. All of its files must be inside the stage's directory.

    Args:
        record (`dict[str, Any]`):
            The stage's entry in metrics.json.
        resolved_options (`dict[str, Any]`, *optional*):
            The option values that the stage determined at run time, which are written to recipe.yaml.
        model (`ModelDirectory`, *optional*):
            The new forward model.
        reverse (`ModelDirectory`, *optional*):
            The new reverse model.
        pairs (`Made`, *optional*):
            A corpus that later stages can refer to by this stage's name.
    """

    record: dict[str, Any]
    resolved_options: dict[str, Any] = field(default_factory=dict)
    model: ModelDirectory | None = None
    reverse: ModelDirectory | None = None
    pairs: Made | None = None

    def apply_to(self, state: State, name: str) -> State:
        """Return `state` updated with the outputs of the stage `name`."""
        data = {**state.data, name: self.pairs} if self.pairs else state.data
        return State(self.model or state.model, self.reverse or state.reverse, data)


class Stage(Options):
    """Base class of recipe stages. A subclass's fields are its options, set as `stages.NAME.OPTION`.

    Attributes:
        makes_pairs (`bool`):
            Whether the stage's `Outcome` has `pairs`.
        capabilities (`StageCapabilities`):
            What the pipeline must know about the stage to validate a recipe and to evaluate its result.
        model_options (`tuple[str, ...]`):
            The options whose value is a model name or path. The run identity includes that model's content hash.
        file_options (`tuple[str, ...]`):
            The options whose value is a file path. The run identity includes that file's content hash.
    """

    use: str
    makes_pairs: ClassVar[bool] = False
    capabilities: ClassVar[StageCapabilities] = StageCapabilities()
    model_options: ClassVar[tuple[str, ...]] = ()
    file_options: ClassVar[tuple[str, ...]] = ()

    @property
    def downstream_training_options(self) -> dict[str, Any]:
        """Default training options for all later stages."""
        return {}

    @property
    def time_weight(self) -> float:
        """The stage's relative weight in the division of `minutes`. With 0, its time is not limited."""
        return 0

    @property
    def trained_directions(self) -> tuple[DirectionName, ...]:
        """The directions that the stage trains."""
        return ()

    @property
    def training_count(self) -> int:
        """The number of models or directions that it trains and evaluates, which determines the dev sample size."""
        return len(self.trained_directions)

    @property
    def synthetic_direction(self) -> DirectionName | None:
        """The direction that the stage's output pairs can train, if they are synthetic."""
        return None

    @property
    def uses_reverse_model(self) -> bool:
        """Whether the stage requires a reverse model."""
        return "reverse" in self.trained_directions

    @property
    def has_adapters(self) -> bool:
        """Whether the stage's output model has language adapters."""
        return False

    @property
    def requires_transformers_backend(self) -> bool:
        """Whether the stage's output model cannot be decoded with CTranslate2."""
        return False

    def get_initial_direction(self, context: Context) -> Direction | None:
        """Return the direction of the default `model` if this stage is first; `None` selects a multilingual model."""
        return context.direction

    def get_directions(self, context: Context, model: "LoadedModel") -> list[Direction]:
        """Return the directions that the stage's output model translates, given the initial `model`."""
        return [context.get_direction(name) for name in self.trained_directions or ("forward",)]

    def needs(self) -> list[str]:
        """Return the stage's required inputs, as data keys of the recipe."""
        return []

    def get_optional_inputs(self) -> list[str]:
        """Return the data keys that the stage reads if the recipe has them."""
        return []

    def get_fallback_inputs(self) -> list[str]:
        """Return the data keys that the stage reads only if they are no stage's required or optional input."""
        return []

    def get_optional_recipe_keys(self) -> list[str]:
        """Return the optional inputs, and `reverse_model` if the stage can use one."""
        keys = list(self.get_optional_inputs())
        if self.uses_reverse_model or self.capabilities.may_use_reverse_model:
            keys.append("reverse_model")
        return keys

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        """Validate the stage's configuration. This is called for every stage before the first one runs.

        Args:
            name (`str`):
                The stage's name in the recipe, for error messages.
            context (`Context`):
                The run's configuration and data.
            model (`LoadedModel`):
                The run's initial model.

        Returns:
            `Stage`: The stage with its options parsed.

        Raises:
            `UserError`: If the stage would fail.
        """
        return self

    def get_identity_options(self) -> dict[str, Any]:
        """Return the options that are part of the run identity, with models and files replaced by content hashes."""
        options = self.model_dump(mode="json")
        for key in self.model_options:
            if model_name := getattr(self, key):
                options[key] = fetch_model(model_name).compute_fingerprint()
        for key in self.file_options:
            if path := getattr(self, key):
                options[key] = compute_file_digest(Path(path))
        return options

    def resolve_stages(self, name: str, resolved_options: dict[str, Any]) -> dict[str, "Stage"]:
        """Return the stages that reproduce the stage `name` in recipe.yaml, given its `resolved_options`."""
        return {name: type(self)(**dict(self) | resolved_options)}

    def describe(self, context: Context, model: "LoadedModel") -> str:
        """Return the stage's plan for a dry run. It may modify `model` to match what later stages would receive."""
        raise NotImplementedError

    def run(self, state: State, context: Context) -> Outcome:
        """Execute the stage. Every process calls this, and calls it again after an interruption at any point.

        Args:
            state (`State`):
                The models and corpora from the earlier stages.
            context (`Context`):
                The run's configuration and data, and the stage's output directory.
        """
        raise NotImplementedError

    def delete_training_state(self, context: Context) -> None:
        """Delete the files that only resuming needs. This is called after stage.json has been written."""
