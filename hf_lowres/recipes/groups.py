"""The order in which the built-in recipes are listed: by the data that a user has, with the main recipes first."""

from typing import NamedTuple


class RecipeGroup(NamedTuple):
    """The built-in recipes for one kind of data.

    Attributes:
        title: The data that the recipes need.
        main_recipes: The recipes to try first, in order of preference.
        other_recipes: The remaining recipes.
    """

    title: str
    main_recipes: tuple[str, ...]
    other_recipes: tuple[str, ...]


RECIPE_GROUPS = (
    RecipeGroup(
        "Parallel data",
        ("quickstart", "finetune", "auto", "new-language"),
        (
            "filtering",
            "terminology",
            "student",
            "augment",
            "paraphrase",
            "curriculum",
            "dual-supervised",
            "pretrained-encoder",
        ),
    ),
    RecipeGroup(
        "Parallel and monolingual data",
        ("backtranslation", "iterative-backtranslation", "dual-learning"),
        ("pretrain", "mixed-pretrain", "word-vectors", "lm-fusion", "deep-fusion", "multitask"),
    ),
    RecipeGroup(
        "Parallel data from several domains",
        ("mixed-finetune", "domain-discriminator"),
        ("data-selection", "domain-distillation", "vocabulary"),
    ),
    RecipeGroup("Parallel documents", ("doc2doc",), ()),
    RecipeGroup(
        "Data or models for other language pairs",
        ("language-adapters", "multilingual", "transfer", "pivot"),
        ("teacher-student", "transfer-three-step"),
    ),
    RecipeGroup(
        "Monolingual or comparable data only",
        ("mining", "unsupervised-phrase", "unsupervised"),
        ("word-by-word", "anchored", "embedding-fusion", "dual-encoder", "single-encoder"),
    ),
)
