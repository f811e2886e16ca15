"""Resolution of the model that translates from a pivot language into the target language."""

from typing import TYPE_CHECKING

from hf_lowres.decoding.backend_loading import load_inference_spec
from hf_lowres.errors import UserError
from hf_lowres.models.fetch import fetch_default_model, fetch_model
from hf_lowres.pipeline.stage import Context
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction

if TYPE_CHECKING:
    from hf_lowres.models.pretrained_model import LoadedModel


def resolve_second_model(
    model_name: str | None, direction: Direction, option_name: str, context: Context, model: "LoadedModel"
) -> str | None:
    """Download and validate the pivot-to-target model.

    Args:
        model_name: Directory or Hub name from the recipe, or `None` for the default model of `direction`.
        direction: Pivot-to-target direction.
        option_name: Recipe option that holds `model_name`, for error messages.
        context: Stage context.
        model: The run's initial model.

    Returns:
        The model's name or path, or `None` if `model_name` is unset and `model` translates `direction`.
    """
    if not model_name and context.will_translate(direction, model):
        return None
    try:
        directory = fetch_model(model_name) if model_name else fetch_default_model(direction)
        spec = load_inference_spec(directory)
        spec.require_direction(direction, str(directory))
        if directory.is_converted or spec.manifest.kind or spec.manifest.untrained:
            raise UserError(
                f"{directory} is {spec.manifest.kind or 'an export or untrained'}. Use a trained Transformers model."
            )
    except UserError as error:
        raise UserError(f"{option_name} must translate {direction}. {error}") from error
    log.info("For %s, the model is %s.", direction, directory)
    return directory.name_or_path
