from pathlib import Path

from hf_lowres.recipes import catalog, reference
from hf_lowres.recipes.groups import RECIPE_GROUPS


def test_listing_is_up_to_date():
    assert catalog.LISTING_FILE.read_text(encoding="utf-8") == reference.render_listing(), "Run `make reference`."


def test_reference_page_is_up_to_date():
    page = Path(__file__).parents[2] / "docs/reference.md"
    assert page.read_text(encoding="utf-8") == reference.render_reference(), "Run `make reference`."


def test_recipe_groups_contain_each_builtin_recipe_once():
    names = [name for group in RECIPE_GROUPS for name in (*group.main_recipes, *group.other_recipes)]
    assert sorted(names) == catalog.list_builtin_names()
