"""`use: pretrained-encoder`: encode the sources with a pretrained BERT, RoBERTa or XLM-R model."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field

from hf_lowres.errors import UserError, summarize_error
from hf_lowres.methods.model_saving import save_model
from hf_lowres.models.fetch import fetch_model
from hf_lowres.pipeline.stage import Context, Outcome, Stage, State

if TYPE_CHECKING:
    from hf_lowres.models.components.text_encoders import TextEncoder
    from hf_lowres.models.pretrained_model import LoadedModel


class PretrainedEncoderStage(Stage):
    """Initializes a new model's encoder from a pretrained text encoder, or fuses that encoder's states into a model."""

    model_options: ClassVar[tuple[str, ...]] = ("encoder",)

    encoder: str = Field("FacebookAI/xlm-roberta-base", description="Directory or Hub name of the text encoder.")
    kind: Literal["start", "fused"] = Field(
        "fused", description="`start` initializes a new model's encoder; `fused` adds its states to the embeddings."
    )

    @property
    def downstream_training_options(self) -> dict[str, Any]:
        # The default learning rate of a model from scratch would overwrite the pretrained weights.
        return {"learning_rate": 5e-4} if self.kind == "start" else {}

    @property
    def requires_transformers_backend(self) -> bool:
        return self.kind == "fused"

    def _load_encoder(self) -> "TextEncoder":
        from hf_lowres.models.components.text_encoders import TextEncoder, validate_text_encoder_type
        from hf_lowres.models.pretrained_model import require_tokenizer, suppress_transformers_output

        directory = fetch_model(self.encoder)
        validate_text_encoder_type(directory.read_config(), self.encoder)
        require_tokenizer(directory, "vocab.txt", "merges.txt")
        try:
            with suppress_transformers_output():
                return TextEncoder(directory.path)
        except Exception as error:  # The exception type depends on which file is corrupt.
            raise UserError(f"Cannot load the encoder {directory}: {summarize_error(error)}.") from error

    def checked(self, name: str, context: Context, model: "LoadedModel") -> Self:
        from hf_lowres.training.validation import LORA_WITH_ENCODER_MESSAGE

        model.require_no_language_adapters()
        model.require_single_encoder("Adding a pretrained encoder")
        has_earlier_training = any(stage.trained_directions for stage in context.earlier_stages.values())
        if self.kind == "start" and (has_earlier_training or not model.spec.manifest.untrained):
            raise UserError(f"stages.{name}.kind=start builds a new model. Set model=scratch, or kind=fused.")
        if self.kind == "fused" and context.training.get("lora"):
            raise UserError(LORA_WITH_ENCODER_MESSAGE)
        self._load_encoder()
        return self.model_copy(update={"encoder": fetch_model(self.encoder).name_or_path})

    def describe(self, context: Context, model: "LoadedModel") -> str:
        if self.kind == "start":
            return f"initialize the encoder from {self.encoder}"
        return f"add the states of {self.encoder} to the source embeddings"

    def run(self, state: State, context: Context) -> Outcome:
        import torch

        from hf_lowres.models.components.text_encoders import Reader
        from hf_lowres.models.pretrained_model import LoadedModel
        from hf_lowres.models.tokenization.translation_tokenizer import TranslationTokenizer

        model = LoadedModel.load(state.model)
        encoder = self._load_encoder()
        torch.manual_seed(context.seed)
        if self.kind == "start":
            network = encoder.initialize_translation_model(model.model, model.spec.vocabulary)
            model = LoadedModel(network, model.tokenizer, replace(model.spec.manifest))
            model.set_default_direction(TranslationTokenizer(model.spec, context.direction))
            summary = "The encoder is initialized from pretrained layers."
        else:
            token_ids = torch.arange(min(1000, len(model.model.lm_head.weight)))
            embeddings = model.architecture.encoder.embed_tokens(token_ids)
            # The projected encoder states are scaled to the standard deviation of the embeddings they are added to.
            model.set_reader(Reader(encoder, embeddings.shape[1], embeddings.std().item()))
            summary = "A pretrained encoder's states are added to the source embeddings."
        return Outcome({"summary": summary}, model=save_model(model, context.folder / "model"))
