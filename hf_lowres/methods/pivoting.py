"""`use: pivot`: combine two models, or one multilingual model, into a cascade through a pivot language."""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field

from hf_lowres import processes
from hf_lowres.corpus.spec import Language
from hf_lowres.errors import UserError
from hf_lowres.files import whole
from hf_lowres.methods.second_model import resolve_second_model
from hf_lowres.models.fetch import fetch_model
from hf_lowres.models.manifest import ANCHORS_FILE, Manifest, Tags, remove_language_model
from hf_lowres.models.model_directory import PIVOT_DIRECTORIES, ModelDirectory
from hf_lowres.pipeline.capabilities import StageCapabilities
from hf_lowres.pipeline.stage import Context, Outcome, Stage, State
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction, get_english_name

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel


class PivotStage(Stage):
    """Saves a model directory that translates from the source to the pivot language, and then to the target."""

    capabilities: ClassVar[StageCapabilities] = StageCapabilities(requires_parallel_data=False, is_inference_only=True)
    model_options: ClassVar[tuple[str, ...]] = ("second_model",)

    via: Language = Field("en", description="Pivot language.")
    second_model: str | None = Field(None, description="Pivot-to-target model. Default: `model` again, or opus-mt.")
    pivots: int = Field(1, ge=1, le=16, description="n: number of pivot translations to marginalize over.")

    def get_initial_direction(self, context: Context) -> Direction:
        if self.via in context.direction:
            raise UserError(
                f"A pivot for {context.direction} needs a third language, got via={self.via}. Set `via` in its stage."
            )
        return Direction(context.direction.src, self.via)

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        if context.training and not context.earlier_stages:
            log.warning("training.%s has no effect: a pivot trains nothing.", next(iter(context.training)))
        first_direction = self.get_initial_direction(context)
        if not context.will_translate(first_direction, model):
            raise UserError(
                f"stages.{name} needs a `model` that translates {first_direction}. "
                f"Provide one, or set stages.{name}.via."
            )
        second_direction = Direction(self.via, context.direction.tgt)
        option_name = f"stages.{name}.second_model"
        second_model = resolve_second_model(self.second_model, second_direction, option_name, context, model)
        return self.model_copy(update={"second_model": second_model})

    def describe(self, context: Context, model: "LoadedModel") -> str:
        second_model = self.second_model or "the same model"
        return f"translate into {get_english_name(self.via)}, {self.pivots}-best, and then with {second_model}"

    def _save_cascade(self, first_model: ModelDirectory, direction: Direction, output_directory: Path) -> None:
        from hf_lowres.models.pretrained_model import LoadedModel

        model_directories = [first_model]
        if self.second_model:
            model_directories.append(fetch_model(self.second_model))
        licenses = {directory.read_manifest().licence for directory in model_directories}
        with whole(output_directory) as temporary_path:
            for subdirectory, directory in zip(PIVOT_DIRECTORIES, model_directories, strict=False):
                model = LoadedModel.load(directory)
                if ANCHORS_FILE in model.spec.manifest.parts:
                    raise UserError(f"{directory} needs its anchors, which a pivot does not apply. Use another model.")
                model.spec.manifest = remove_language_model(model.spec.manifest, "a pivot")
                if unused_components := model.spec.manifest.parts:
                    log.warning("A pivot does not use the %s of %s.", " or ".join(unused_components), directory)
                model.spec.manifest.parts = {}
                model.save(temporary_path / subdirectory)
            common_license = licenses.pop() if len(licenses) == 1 else None
            manifest = Manifest({direction: Tags()}, licence=common_license, pivot=self.via, pivots=self.pivots)
            manifest.write(temporary_path)

    def run(self, state: State, context: Context) -> Outcome:
        output_directory = context.folder / "model"
        processes.on_main(lambda: self._save_cascade(state.model, context.direction, output_directory))
        record = {"summary": f"The model translates through {get_english_name(self.via)}. Nothing was trained."}
        return Outcome(record, model=ModelDirectory(output_directory))
