"""Demo datasets: public catalogs from the packages of the `demo` extra, and one model-written dataset."""

import atexit
import random
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp

from hf_lowres.errors import UserError
from hf_lowres.files import write_text

DEMO_PREFIX = "demo://"
# Locale and gettext domain of the community translations of JupyterLab and its Git extension (BSD license).
_CATALOGS = {
    "jupyterlab-fr": ("fr_FR", "jupyterlab"),
    "jupyterlab-de": ("de_DE", "jupyterlab"),
    "git-fr": ("fr_FR", "jupyterlab_git"),
}
_PRONOUN_DATASET = "pronouns-fr"
# Model-written `English:French` entries. A feminine noun has the article `une`.
_NOUNS = (
    "book:un livre,coat:un manteau,bag:un sac,bed:un lit,boat:un bateau,knife:un couteau,hat:un chapeau,"
    "table:une table,chair:une chaise,car:une voiture,lamp:une lampe,shirt:une chemise,box:une boîte,cup:une tasse"
)
_SUBJECT_VERBS = "I bought:J'ai acheté,We found:Nous avons trouvé,My sister has:Ma sœur a,They sell:Ils vendent"
_ADJECTIVES = "small:petit,green:vert,heavy:lourd,pretty:joli,black:noir,grey:gris,perfect:parfait,blue:bleu"
_COPULAS = "is:est,is very:est très,is not:n'est pas,was:était,seems:semble,is really:est vraiment"


@cache
def _write_pronoun_dataset() -> Path:
    """Write two-sentence documents in which only the first sentence determines whether "it" is "il" or "elle"."""
    generator = random.Random(0)
    documents: dict[str, None] = {}
    word_lists = [
        [entry.split(":") for entry in entries.split(",")]
        for entries in (_SUBJECT_VERBS, _NOUNS, _COPULAS, _ADJECTIVES)
    ]
    while len(documents) < 800:
        subject_verb, noun, copula, adjective = map(generator.choice, word_lists)
        pronoun, suffix = ("Elle", "e") if noun[1].startswith("une") else ("Il", "")
        first_pair = f"{subject_verb[0]} a {noun[0]}.\t{subject_verb[1]} {noun[1]}."
        second_pair = f"It {copula[0]} {adjective[0]}.\t{pronoun} {copula[1]} {adjective[1]}{suffix}."
        documents[f"{first_pair}\n{second_pair}\n"] = None
    directory = mkdtemp()
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    path = Path(directory, "pronouns.tsv")
    write_text(path, "\n".join(documents))
    return path


def resolve_demo_path(uri: str) -> Path:
    """Return the local file of a demo dataset, whose `uri` is `demo://NAME`."""
    name = uri.removeprefix(DEMO_PREFIX)
    if name == _PRONOUN_DATASET:
        return _write_pronoun_dataset()
    if name not in _CATALOGS:
        available = ", ".join(DEMO_PREFIX + dataset for dataset in (*_CATALOGS, _PRONOUN_DATASET))
        raise UserError(f"Unknown demo dataset {uri}. The demo datasets are {available}.")
    locale, domain = _CATALOGS[name]
    package = f"jupyterlab_language_pack_{locale}"
    module_spec = find_spec(package)
    if not module_spec or not module_spec.origin:
        raise UserError(f"The demo dataset {uri} is not installed. Run: pip install {package.replace('_', '-')}")
    return Path(module_spec.origin).parent / f"locale/{locale}/LC_MESSAGES/{domain}.mo"
