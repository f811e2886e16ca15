"""Loading and validating a run's inputs before its directory is modified, with the cheapest checks first."""

import json
import re
import time
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from hf_lowres import processes
from hf_lowres.corpus.splits import Splits
from hf_lowres.corpus.table import Corpus
from hf_lowres.corpus.versions import DATA_VERSION
from hf_lowres.errors import UserError
from hf_lowres.lexicon.terminology.glossary import Glossary
from hf_lowres.models.architectures.tokenization_spec import TokenizationSpec, is_bidirectional_architecture
from hf_lowres.models.fetch import FALLBACK_MODEL, fetch_default_model, fetch_model
from hf_lowres.models.model_directory import ModelDirectory
from hf_lowres.models.reverse_validation import validate_reverse_model
from hf_lowres.pipeline.data_loading import hash_json, load_splits
from hf_lowres.pipeline.optional_models import find_optional_reverse_model
from hf_lowres.pipeline.recipe import SCRATCH, TRAINING_DATA, Recipe
from hf_lowres.pipeline.run_directory import DATA_VERSION_KEY, Identity, RunDirectory
from hf_lowres.pipeline.stage import Context
from hf_lowres.progress import log
from hf_lowres.text.alphabet import sample_by_stride
from hf_lowres.text.languages import Direction

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel

# Per language, for learning the vocabulary and choosing the size of a model that is trained from scratch.
_MAX_MONOLINGUAL_SENTENCES = 200_000
# The names of options and stages that train on domain labels. Stored run identities depend on this exact test.
_DOMAIN_OPTION_PATTERN = re.compile(r'"(domain_tags|discriminator|discriminate)"')


@dataclass
class InitialModel:
    """A model that a run starts from.

    Args:
        directory (`ModelDirectory` or `None`):
            The pretrained model; `None` for a model that is trained from scratch.
        loaded (`LoadedModel` or `None`):
            The model in memory. It is released before the first stage runs.
        tokenization_spec (`TokenizationSpec` or `None`):
            The pretrained model's specification before any stage modifies it.
    """

    directory: ModelDirectory | None
    loaded: "LoadedModel | None"
    tokenization_spec: TokenizationSpec | None

    @property
    def name(self) -> str:
        return SCRATCH if self.directory is None else self.directory.name_or_path


@dataclass
class PreparedRun:
    """A validated recipe with its inputs loaded.

    Args:
        recipe (`Recipe`):
            The recipe, with its languages and model names resolved.
        direction (`Direction`):
            The run's source and target language.
        splits (`Splits`):
            The training, dev and test data.
        initial_models (`dict[str, InitialModel]`):
            By recipe key: `model`, and `reverse_model` if the run has a separate one.
        content_hashes (`Identity`):
            The hashes of the data and of the initial models.
        download_seconds (`float`):
            The time spent fetching models, which does not count towards `minutes`.
        directions (`list[Direction]`):
            The directions that the output model is trained for and evaluated in.
        glossary (`Glossary`, *optional*):
            The recipe's glossary.
    """

    recipe: Recipe
    direction: Direction
    splits: Splits
    initial_models: dict[str, InitialModel]
    content_hashes: Identity
    download_seconds: float
    directions: list[Direction] = field(default_factory=list)
    glossary: Glossary | None = None

    def create_context(self, stage_name: str, stage_directory: Path) -> Context:
        """Return the context of the stage `stage_name`, which writes to `stage_directory`."""
        recipe = self.recipe
        reverse_model = self.initial_models.get("reverse_model")
        earlier_stages = dict(takewhile(lambda entry: entry[0] != stage_name, recipe.stages.items()))
        input_keys = (key for stage in recipe.stages.values() for key in (*stage.needs(), *stage.get_optional_inputs()))
        return Context(
            self.direction,
            self.splits,
            recipe.seed,
            recipe.training,
            stage_directory,
            earlier_stages,
            reverse_model.loaded if reverse_model else None,
            is_last=len(earlier_stages) + 1 == len(recipe.stages),
            glossary=self.glossary,
            encoding=recipe.encoding,
            claimed_data_keys=frozenset(input_keys),
        )

    def compute_identity(self, recipe: Recipe | None = None) -> Identity:
        """Hash the options of `recipe`, the data and the initial models. Paths, `push` and hardware are excluded."""
        from hf_lowres.training.recipe_options import get_identity_options

        recipe = recipe or self.recipe
        stages = [[name, stage.get_identity_options()] for name, stage in recipe.stages.items()]
        options = {key: getattr(recipe, key) for key in ("src", "tgt", "seed", "minutes", "clean")}
        options |= {"training": get_identity_options(recipe.training), "stages": stages}
        options |= recipe.model_dump(include={"max_dev_pairs", "max_test_pairs"}, exclude_none=True)
        # In other runs, domain names only label the report.
        if _DOMAIN_OPTION_PATTERN.search(json.dumps(options)):
            options["domains"] = [
                [item.domain for item in recipe.get_data_items().get(key, [])] for key in TRAINING_DATA
            ]
        return self.content_hashes | {key: hash_json(value) for key, value in options.items()}


def prepare_run(recipe: Recipe, public: bool, run_directory: Path) -> PreparedRun:
    """Read the data, load the starting models and validate the stages.

    A run that is stored in `run_directory` is prepared under its original data version, and so keeps its splits.

    Args:
        recipe (`Recipe`):
            The recipe to run.
        public (`bool`):
            Whether the repository that the recipe pushes to is public.
        run_directory (`Path`):
            The run directory, which is not modified.
    """
    stored_identities = RunDirectory(run_directory, is_default=False).read_identities()
    stored_version = int(stored_identities[0].get(DATA_VERSION_KEY, 1)) if stored_identities else DATA_VERSION
    if stored_version < DATA_VERSION:
        log.info("%s holds a run with data version %d. Checking whether it is this run.", run_directory, stored_version)
        if prepared := _prepare_stored_run(recipe, public, run_directory, stored_identities, stored_version):
            return prepared
    return _prepare_from_splits(recipe, public, run_directory, *load_splits(recipe))


def _prepare_stored_run(
    recipe: Recipe, public: bool, run_directory: Path, stored_identities: list[Identity], data_version: int
) -> PreparedRun | None:
    """Return `None` if `recipe` is another run than the stored one."""
    try:
        splits, content_hashes = load_splits(recipe, data_version)
    except UserError:
        # The stored run's data passed these rules. An error that remains is raised under the current ones.
        return None
    if not content_hashes.items() <= stored_identities[0].items():
        return None
    prepared = _prepare_from_splits(recipe, public, run_directory, splits, content_hashes)
    return prepared if prepared.compute_identity() in stored_identities else None


def _prepare_from_splits(
    recipe: Recipe, public: bool, run_directory: Path, splits: Splits, content_hashes: Identity
) -> PreparedRun:
    data_version = splits.data_version
    if data_version > 1:
        content_hashes[DATA_VERSION_KEY] = str(data_version)
    direction = splits.dev.direction
    glossary = Glossary.read(recipe.glossary, direction, recipe.encoding, data_version) if recipe.glossary else None
    if glossary:
        content_hashes["glossary"] = hash_json(glossary.to_bytes().decode())
    pa.default_memory_pool().release_unused()
    if recipe.push:
        from hf_lowres.hub.upload import check_repository

        check_repository(recipe.push, public)
    elif public:
        raise UserError("--public has no effect without `push`. Add push=USER/NAME, or remove --public.")

    start_time = time.monotonic()
    model_directories = _fetch_models(recipe, Context(direction, splits, recipe.seed, recipe.training, run_directory))
    download_seconds = time.monotonic() - start_time
    is_multilingual = recipe.last_stage.capabilities.is_multilingual
    log.info(
        "Starting from %s%s.", model_directories["model"] or "scratch", "" if is_multilingual else f", {direction}"
    )

    from hf_lowres.training.recipe_options import parse_training_options

    training = parse_training_options(recipe.training, "training")
    processes.init_process_group(bool(training.get("use_cpu")))
    initial_models = {
        key: _load_initial_model(model_directory, direction if key == "model" else direction.reversed, splits, recipe)
        for key, model_directory in model_directories.items()
    }
    model = initial_models["model"].loaded
    reverse = initial_models.get("reverse_model")
    assert model
    if reverse and reverse.loaded:
        validate_reverse_model(reverse.loaded.spec, model.spec, direction, reverse.name)
    if (
        model_directories["model"]
        and not (is_multilingual or recipe.last_stage.capabilities.is_inference_only)
        and not model.spec.can_translate(direction)
    ):
        log.info(
            "%s was not trained for %s, and will have to learn it from your pairs.",
            model_directories["model"],
            direction,
        )

    model_names = {"reverse_model": None} | {key: initial_model.name for key, initial_model in initial_models.items()}
    recipe = recipe.model_copy(update={"training": training, **model_names, **direction._asdict()})
    content_hashes |= {
        key: model_directory.compute_fingerprint() if model_directory else SCRATCH
        for key, model_directory in model_directories.items()
    }
    prepared = PreparedRun(
        recipe, direction, splits, initial_models, content_hashes, download_seconds, glossary=glossary
    )
    stages = {
        key: stage.checked(key, prepared.create_context(key, run_directory), model)
        for key, stage in recipe.stages.items()
    }
    prepared.recipe = recipe.model_copy(update={"stages": stages})
    prepared.directions = [direction]
    if any(len(stage.trained_directions) == 2 for stage in stages.values()):
        prepared.directions.append(direction.reversed)
    if is_multilingual:
        prepared.directions = recipe.last_stage.get_directions(
            prepared.create_context(list(stages)[-1], run_directory), model
        )
    return prepared


def _fetch_models(recipe: Recipe, context: Context) -> dict[str, ModelDirectory | None]:
    """Return the models by recipe key, with `None` for scratch. A bidirectional model is its own reverse model."""

    def fetch_by_name(name: str | None, direction: Direction | None) -> ModelDirectory | None:
        if name == SCRATCH:
            return None
        return fetch_default_model(direction) if direction and not name else fetch_model(name or FALLBACK_MODEL)

    direction = context.direction
    model = fetch_by_name(recipe.model, next(iter(recipe.stages.values())).get_initial_direction(context))
    is_reverse_required = any(stage.uses_reverse_model for stage in recipe.stages.values())
    if not (
        is_reverse_required
        or (recipe.mono_tgt and any(stage.capabilities.may_use_reverse_model for stage in recipe.stages.values()))
    ):
        if recipe.reverse_model:
            raise UserError(
                f"reverse_model={recipe.reverse_model} would have no effect without mono_tgt. Set both, or neither."
            )
        return {"model": model}
    is_bidirectional = model is not None and is_bidirectional_architecture(model.read_config())
    if is_bidirectional and recipe.reverse_model in (None, recipe.model):
        return {"model": model}
    try:
        if model and not (is_reverse_required or recipe.reverse_model):
            reverse = find_optional_reverse_model(direction.reversed, context.folder)
        else:
            reverse = fetch_by_name(recipe.reverse_model or (None if model else SCRATCH), direction.reversed)
    except UserError as error:
        raise UserError(f"This recipe needs a reverse_model, for {direction.reversed}. {error}") from error
    log.info("The reverse model is %s.", reverse or "made from scratch")
    return {"model": model, "reverse_model": reverse}


def _load_initial_model(
    model_directory: ModelDirectory | None, direction: Direction, splits: Splits, recipe: Recipe
) -> InitialModel:
    from hf_lowres.models.from_scratch import create_untrained_model
    from hf_lowres.models.pretrained_model import LoadedModel

    if model_directory:
        model = LoadedModel.load(model_directory)
        return InitialModel(model_directory, model, model.spec)
    corpora = [
        corpus.orient_pairs(direction) if direction_splits is splits else corpus
        for direction_splits in splits.all_directions
        for corpus in direction_splits.training.values()
    ]
    pairs = Corpus.concatenate(corpora)
    sides = [pairs.sources, pairs.targets]
    # With a pretrained forward model, `auto` must create the same reverse model as the stages in its recipe.yaml.
    stages = (
        stage
        for stage in recipe.stages.values()
        if recipe.model == SCRATCH or not stage.capabilities.may_use_reverse_model
    )
    if any(stage.capabilities.uses_monolingual_vocabulary for stage in stages):
        for sentences, language in zip(sides, direction, strict=True):
            sentences += sample_by_stride(splits.get_monolingual_text(language), _MAX_MONOLINGUAL_SENTENCES)
    if not any(sides):
        raise UserError("model=scratch learns its vocabulary from `train`, which is empty. Set `train` or `model`.")
    return InitialModel(None, create_untrained_model(sides[0], sides[1], direction, recipe.seed), None)
