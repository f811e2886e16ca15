"""Runs each page of the manual from top to bottom on toy data and toy models, and checks its links.

Training is limited to two optimizer steps, which need not improve on the initial model. `make`, `accelerate launch` and
requests to Wikipedia have their own tests, and are skipped.
"""

import ast
import json
import re
import shlex
import shutil
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

import hf_lowres
from hf_lowres import Translator, load_corpus, run
from hf_lowres.cli import dictionary  # noqa: F401  (it registers its commands)
from hf_lowres.cli.commands import app
from hf_lowres.lexicon.dictionaries.mediawiki import MediaWiki
from hf_lowres.methods.mining.stages import DEFAULT_ENCODER
from hf_lowres.models.pretrained_model import LoadedModel
from hf_lowres.recipes import catalog, recipe_loader, schema
from hf_lowres.training import translation_trainer

from fixtures import manual, toys

PAGES_WITH_CODE = [page for page in [*manual.PAGES, manual.NOTEBOOK] if manual.extract_code_blocks(page)]


@pytest.fixture(autouse=True)
def patch_slow_operations(monkeypatch):
    def create_short_schedule(*inputs, create_schedule=translation_trainer.create_schedule):
        return replace(create_schedule(*inputs), requested_steps=2, max_steps=2)

    article = {"ns": 0, "title": "Computer", "langlinks": [{"lang": "sw", "title": "Tarakilishi"}]}
    monkeypatch.setattr(translation_trainer, "create_schedule", create_short_schedule)
    monkeypatch.setattr(translation_trainer.TranslationTrainer, "_evaluate_baseline", lambda self: None)
    monkeypatch.setattr(MediaWiki, "iterate_pages", lambda self, **_: iter([article]))
    monkeypatch.setattr(schema, "STAGES", dict(schema.STAGES))


class PageRunner:
    """Runs a page's code blocks, after creating the files, variables and earlier runs that they assume."""

    def __init__(self, page, trilingual, capfd):
        self.page = page
        self.trilingual = trilingual
        self.capfd = capfd
        self.namespace = {}

    def create_inputs(self, text):
        matches = (re.search(rf"(?<![.\w]){side}(?:=|-lang |: )\"?(\w+)", text) for side in ("src", "tgt"))
        manual.write_files(*(match[1] if match else code for match, code in zip(matches, ("en", "de"), strict=True)))
        english, german = manual.create_sentences("en", 200, 40), manual.create_sentences("de", 300, 40)
        self.namespace |= {"english_sentences": english, "german_sentences": german}
        self.namespace |= {"sources": english, "targets": manual.create_sentences("de", 200, 40)}
        if self.page.stem == "no-parallel-text":
            self.namespace |= manual.write_monolingual_files()

    def create_runs(self, arguments):
        for directory in map(Path, re.findall(r"(?<!out=)runs/[\w-]+", " ".join(arguments))):
            if directory.name == "dual-encoder":
                model = LoadedModel.load(self.trilingual)
                model.set_second_encoder(LoadedModel.load(self.trilingual), 0.1)
                model.save(directory)
            elif not directory.exists():
                if not Path("earlier").exists():
                    run("finetune", src="en", tgt="de", train="pairs.tsv", test="test.tsv", out="earlier")
                shutil.copytree("earlier", directory)

    def run_yaml(self, text):
        self.create_inputs(text)
        recipe = yaml.safe_load(text)
        if "extends" not in recipe:
            assert len(load_corpus(recipe["train"], "en", "de")) == 120
            return
        name = next(iter(re.findall(r"run (\w+\.yaml)", manual.PAGES[self.page])), None)
        Path(name or "own.yaml").write_text(text, encoding="utf-8")
        assert name or run("own.yaml").metrics["test"]

    def run_python(self, text):
        self.create_inputs(text)
        exec(text, self.namespace)

    def run_sh(self, text):
        for line in re.findall(r"^python -c .*", text, re.MULTILINE):
            self.run_python(shlex.split(line)[2])
        for arguments, stdin in manual.extract_commands(text):
            self.create_inputs(" ".join(arguments))
            self.create_runs(arguments)
            Path("input").write_text(stdin or "red dog.\n", encoding="utf-8")
            with open("input", encoding="utf-8") as stream, patch.object(sys, "stdin", stream):
                assert not app(arguments, standalone_mode=False)
            stdout = self.capfd.readouterr().out
            assert stdout or {"-o", "push"} & {*arguments}
            for output_file in (name for flag, name in pairwise(arguments) if flag in ("-o", "--report")):
                assert Path(output_file).stat().st_size
            if arguments[0] == "run":
                model, report = re.search(r"Model:  ([^,\n]+).*\nReport: (.*)", stdout).groups()
                assert Path(report).exists()
                assert len(Translator(model, beam=1)(["red dog."])) == 1
                recipe_dict = recipe_loader.apply_user_overrides(
                    recipe_loader.read_recipe(catalog.find_recipe(arguments[1])),
                    recipe_loader.parse_overrides(arguments[2:]),
                )
                metrics = json.loads(Path(report).with_name("metrics.json").read_text(encoding="utf-8"))
                assert [stage["name"] for stage in metrics["stages"]] == list(recipe_dict["stages"])
                assert metrics["test"] or not {"train", "test", "demo"} & recipe_dict.keys()

    def run_bash(self, text):
        """Run a job script, whose command is inside quotes."""
        self.run_sh(re.search(r"-m hf_lowres[^']*", text)[0])


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_page_code_blocks_run(page, hub, toy, trilingual, capfd):
    hub.add("google-t5/t5-small", toy("t5", trained=True))
    hub.add("facebook/nllb-200-distilled-600M", toy("nllb"))
    hub.add("Helsinki-NLP/opus-mt-en-de", toy(trained=True))
    for name in ("de-en", "en-fr", "fr-en"):
        hub.add(f"Helsinki-NLP/opus-mt-{name}", trilingual)
    for name in ("mbart-large-50", "mbart-large-50-many-to-many-mmt"):
        hub.add(f"facebook/{name}", trilingual)
    if page.stem == "mining":
        hub.add(DEFAULT_ENCODER, toys.save_encoder(toys.LEXICON))
    runner = PageRunner(page, trilingual, capfd)
    for language, text in manual.extract_code_blocks(page):
        getattr(runner, f"run_{language}")(text)


def test_python_snippets_import_only_public_names_from_the_package():
    snippets = (
        text for page in manual.PAGES for language, text in manual.extract_code_blocks(page) if language == "python"
    )
    imports = [node for text in snippets for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
    names = {alias.name for node in imports if node.module == "hf_lowres" for alias in node.names}
    assert "Translator" in names
    assert names <= {*hf_lowres.__all__, "metrics"}


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_page_links_resolve_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", manual.PAGES[page]):
        file = (page.parent / name).resolve() if name else page
        assert file.exists(), name
        headings = re.findall(r"^#+ (.*)", manual.PAGES.get(file, ""), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
