"""Options shared by the multilingual trainers and the `multilingual` stage."""

from typing import Literal

from pydantic import Field

from hf_lowres.corpus.spec import Language, Options
from hf_lowres.errors import UserError


class MultilingualConfig(Options):
    """Options for temperature sampling, zero-shot directions and language adapters."""

    temperature: float = Field(
        5.0, gt=0, description="T: a direction's sampling ratio is proportional to its size to the power of 1/T."
    )
    zero_shot: list[tuple[Language, Language]] | None = Field(
        None, description="Directions without parallel data to support. Default: each source with each target."
    )
    online: Literal["none", "paired", "target"] = Field(
        "none", description="Side of a real pair that online back-translation translates for the zero-shot directions."
    )
    anchor: float = Field(
        0.0, ge=0, description="Weight of the KL penalty toward the initial model in the direction `paired` generates."
    )
    adapters: int = Field(0, ge=0, le=512, description="Rank of each language's adapters; 0 for none.")
    only: list[str] | None = Field(
        None, description="Adapters to train in addition to new ones. Default: all, if none is new."
    )
    train_base: bool = Field(False, description="Train the shared weights together with the adapters.")

    def validate_options(self) -> None:
        """Raise `UserError` for options that conflict or would have no effect."""
        if self.train_base and not self.adapters:
            raise UserError("train_base would have no effect with adapters=0: the base is trained anyway. Remove it.")
        if self.only and (self.train_base or not self.adapters):
            raise UserError(
                "`only` selects the adapters to train on a frozen base, and would have no effect. Remove it."
            )
        if self.anchor and self.online != "paired":
            raise UserError(f"anchor would have no effect with online={self.online}. Set it to 0.")
        for src, tgt in self.zero_shot or ():
            if src == tgt:
                raise UserError(f"zero_shot has {src} as both source and target. Specify two different languages.")
