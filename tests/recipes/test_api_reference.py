import re
from pathlib import Path

import pytest

import hf_lowres
from hf_lowres.recipes import api_reference


@pytest.fixture(scope="module")
def page():
    return api_reference.render_api_reference()


def test_api_page_is_up_to_date(page):
    stored_page = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
    assert stored_page == page, "Run `make reference`."


def test_api_page_has_a_section_for_each_export(page):
    assert sorted(re.findall(r"^## `(\w+)`", page, re.MULTILINE)) == hf_lowres.__all__


def test_api_page_has_each_public_member(page):
    assert set(re.findall(r"^### `\w+\.(\w+)`", page, re.MULTILINE)) == set(api_reference.PUBLIC_MEMBERS)


@pytest.mark.parametrize("parameter", ["beam: int = 4,", "policy_weight: float = 0.1,"])
def test_api_page_shows_the_values_of_named_defaults(page, parameter):
    assert parameter in page


def test_format_docstring_converts_sections_to_markdown():
    docstring = (
        "Add.\n\nArgs:\n    first (`int`):\n        A term.\n    *rest: More\n        terms.\n\nReturns:\n    The sum."
    )
    expected = "Add.\n\n- `first` (`int`): A term.\n- `*rest`: More terms.\n\n**Returns:** The sum.\n"
    assert api_reference.format_docstring(docstring) == expected
