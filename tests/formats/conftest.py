import re
import shutil
import subprocess
from pathlib import Path

import pytest

from hf_lowres.decoding.file_translation import FileOptions, translate_file
from hf_lowres.decoding.results import TranslationResult
from hf_lowres.text.placeholders import find_placeholders


def uppercase_text(text):
    """Uppercase everything but placeholders, which the segment pipeline preserves."""
    characters = [character.upper() for character in text]
    for match in find_placeholders(text):
        characters[match.start() : match.end()] = match[0]
    return "".join(characters)


class FakeTranslator:
    """Applies `function` to each segment, and flags those that contain `doubtful`."""

    window = 0

    def __init__(self, function=uppercase_text, target="de", source="en"):
        self.function = function
        self.src_lang = source
        self.tgt_lang = target
        self.segments = []

    def stream_segments(self, lines, n_best=1, *, progress=None):
        for line in lines:
            self.segments.append(line)
            text = self.function(line)
            flags = ("number",) if "doubtful" in line else ()
            alternatives = tuple(text + "!" * rank for rank in range(1, n_best))
            yield TranslationResult(line, text, 0.5, flags, "model", alternatives)


@pytest.fixture(scope="session")
def make_translator():
    return FakeTranslator


@pytest.fixture
def translate():
    """Write `content` to the file `name`, translate it into `output`, and return the text of that."""

    def translate_content(name, content, translator=None, output=None, **options):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        output_path = Path(output or f"output{Path(name).suffix}")
        if output is None:
            output_path.unlink(missing_ok=True)
        translate_file(lambda: translator or FakeTranslator(), Path(name), output_path, FileOptions(**options))
        return output_path.read_bytes().decode()

    return translate_content


@pytest.fixture
def run_msgfmt():
    """Return the errors that `msgfmt -c --use-fuzzy` finds in the text of a catalog."""
    if not shutil.which("msgfmt"):
        pytest.skip("needs GNU gettext")

    def list_errors(text):
        command = ["msgfmt", "-c", "--use-fuzzy", "-o", "checked.mo", "-"]
        process = subprocess.run(command, input=text.encode(), capture_output=True)
        return re.findall(r".+", process.stderr.decode()) if process.returncode else []

    return list_errors
