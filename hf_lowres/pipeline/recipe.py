"""The recipe schema."""

from typing import Annotated, Any

from pydantic import Field, SerializeAsAny, StringConstraints

from hf_lowres.corpus.spec import Data, DataItem, Encoding, Language, Options
from hf_lowres.pipeline.stage import Stage

SCRATCH = "scratch"
TRAINING_DATA = ("train", "general")
MONOLINGUAL = ("mono_src", "mono_tgt")
DATA_KEYS = (*TRAINING_DATA, *MONOLINGUAL, "dictionary", "glossary", "dev", "test")
StageName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,40}$")]


class Recipe(Options):
    """A validated recipe. Each field is a top-level key of the YAML file."""

    description: str = Field("", description="A one-line summary of the recipe.")
    model: str | None = Field(None, description="The initial model: a directory, a Hub name or `scratch`.")
    reverse_model: str | None = Field(None, description="The initial model for the target-to-source direction.")
    src: Language | None = Field(None, description="The source language.")
    tgt: Language | None = Field(None, description="The target language.")
    train: Data | None = Field(None, description="Parallel data to train on.")
    general: Data | None = Field(None, description="Out-of-domain or related-language parallel data.")
    mono_src: Data | None = Field(None, description="Monolingual data in the source language.")
    mono_tgt: Data | None = Field(None, description="Monolingual data in the target language.")
    dictionary: Data | None = Field(None, description="A bilingual dictionary.")
    glossary: Data | None = Field(None, description="Required term translations, which are saved with the model.")
    dev: Data | None = Field(None, description="Parallel data for checkpoint selection.")
    test: Data | None = Field(None, description="Parallel data for the final evaluation, scored per item.")
    encoding: Encoding | None = Field(None, description="The text encoding of the data files, if not UTF-8.")
    clean: bool = Field(True, description="Drop noisy training pairs, and near-duplicates of dev and test pairs.")
    out: str | None = Field(None, description="The run directory.")
    seed: int = Field(42, ge=0, lt=2**32, description="Seeds batching, dropout and new weights, but not the splits.")
    minutes: float | None = Field(None, gt=0, description="The time budget of the whole run, summed over restarts.")
    max_dev_pairs: int | None = Field(
        None, ge=1, description="Score only this many pairs of each dev set. Default: all, or as `minutes` allows."
    )
    max_test_pairs: int | None = Field(
        None, ge=1, description="Score only this many pairs of each test set. Default: as for dev."
    )
    push: str | None = Field(None, description="The Hub repository to upload to. Not allowed in a YAML file.")
    training: dict[str, Any] = Field(default_factory=dict, description="Training arguments for all stages.")
    stages: dict[StageName, SerializeAsAny[Stage]] = Field(min_length=1, description="The stages, in execution order.")

    def get_data_items(self) -> dict[str, list[DataItem]]:
        """Return the items of each data key that is set."""
        return {key: getattr(self, key) for key in DATA_KEYS if getattr(self, key)}

    @property
    def last_stage(self) -> Stage:
        return next(reversed(self.stages.values()))

    def replace_stages(self, stages: dict[str, Stage]) -> "Recipe":
        """Return a copy with `stages`, and without the inputs that only the replaced stages read."""
        unused_keys = _collect_input_keys(self.stages) - _collect_input_keys(stages)
        return self.model_copy(update={"stages": stages} | dict.fromkeys(unused_keys))

    def get_multilingual_keys(self) -> set[str]:
        """Return the data keys whose items may have other languages than `src` and `tgt`."""
        keys = set()
        for key in TRAINING_DATA:
            readers = [stage for stage in self.stages.values() if key in (*stage.needs(), *stage.get_optional_inputs())]
            if readers and all(stage.capabilities.accepts_any_language_pair for stage in readers):
                keys |= {key, "dev"}
        if self.last_stage.capabilities.is_multilingual:
            keys.add("test")
        return keys

    def to_dict(self) -> dict[str, Any]:
        """Serialize for recipe.yaml. `out` and `push` are omitted, so running that file never overwrites or uploads."""
        content = self.model_dump(mode="json", exclude={"out", "push", "stages", *DATA_KEYS}, exclude_none=True)
        for key, items in self.get_data_items().items():
            content[key] = [item.model_dump(mode="json", exclude_defaults=True) for item in items]
        content["training"] = content.pop("training")
        content["stages"] = {name: stage.model_dump(mode="json") for name, stage in self.stages.items()}
        return {key: value for key, value in content.items() if value or key in ("seed", "clean")}


def _collect_input_keys(stages: dict[str, Stage]) -> set[str]:
    return {key for stage in stages.values() for key in (*stage.needs(), *stage.get_optional_recipe_keys())}
