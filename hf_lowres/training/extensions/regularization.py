"""R-Drop, and L2 regularization toward the initial weights."""

from collections.abc import Mapping

from hf_lowres.errors import UserError
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.training.data.tasks import TRANSLATION_TASK
from hf_lowres.training.extensions.base import ObjectiveContext, TrainingExtension
from hf_lowres.training.objectives import Objective, RDropObjective, TranslationObjective, WeightDistanceObjective


class RegularizationExtension(TrainingExtension):
    """Implements `r_drop` and `l2_to_start`."""

    def validate_arguments(self, model: LoadedModel) -> None:
        if self.args.r_drop and self.args.dropout == 0:
            raise UserError("training.r_drop would have no effect with training.dropout=0. Remove one of the two.")

    def create_objectives(self, objectives: Mapping[str, Objective], context: ObjectiveContext) -> dict[str, Objective]:
        added: dict[str, Objective] = {}
        if self.args.r_drop:
            translation = objectives.get(TRANSLATION_TASK)
            if type(translation) is not TranslationObjective:
                raise UserError(f"training.r_drop does not combine with the loss of {context.trainer_name}. Remove it.")
            added[TRANSLATION_TASK] = RDropObjective(translation, self.args.r_drop)
        if self.args.l2_to_start:
            added["l2_to_start"] = WeightDistanceObjective(context.networks.values(), self.args.l2_to_start)
        return added
