"""Resolution of a data path to its files and their readers."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hf_lowres.corpus.archives import extract_archive, is_archive
from hf_lowres.corpus.demo import DEMO_PREFIX, resolve_demo_path
from hf_lowres.corpus.readers import LanguageMismatchError, Request, Row
from hf_lowres.corpus.readers.aligned import read_aligned, read_monolingual_lines
from hf_lowres.corpus.readers.delimited import read_delimited
from hf_lowres.corpus.readers.gettext import read_gettext
from hf_lowres.corpus.readers.html import read_html
from hf_lowres.corpus.readers.hub import read_hub
from hf_lowres.corpus.readers.records import read_json, read_json_lines, read_parquet
from hf_lowres.corpus.readers.spreadsheets import read_ods, read_xlsx
from hf_lowres.corpus.readers.translation_memories import read_tbx, read_tmx
from hf_lowres.corpus.readers.xliff import XLIFF_FORMATS, read_xliff
from hf_lowres.corpus.spec import HUB_PREFIX
from hf_lowres.errors import UserError, format_suggestion
from hf_lowres.progress import log
from hf_lowres.text.languages import Direction, find_closest_languages, find_direction_in_name, parse_language
from hf_lowres.text.streams import get_format_suffix, strip_compression_suffix

Reader = Callable[[Path, Request], Iterator[Row]]
# A single file, or the source and target files of a line-aligned pair.
_FileGroup = tuple[Path, ...]

READERS: dict[str, Reader] = {
    **dict.fromkeys([".tsv", ".tab", ".csv"], read_delimited),
    **dict.fromkeys([".xlsx", ".xlsm"], read_xlsx),
    ".ods": read_ods,
    ".json": read_json,
    **dict.fromkeys([".jsonl", ".ndjson"], read_json_lines),
    ".parquet": read_parquet,
    ".tmx": read_tmx,
    **dict.fromkeys(XLIFF_FORMATS, read_xliff),
    **dict.fromkeys([".po", ".mo"], read_gettext),
    ".tbx": read_tbx,
}
# Formats in which a translation is entered under its source's key, so that the sides cannot be misaligned.
KEYED_READERS = (read_tbx, read_xliff, read_gettext)
# Formats that store a pair as one record, but that are also written by aligners and converted from line-aligned files.
RECORD_READERS = (read_tmx, read_json, read_json_lines, read_parquet)
# Read as monolingual text only.
_HTML_FORMATS = (".html", ".htm", ".xhtml")
_SPLIT_ALIASES = {
    "train": ("train", "training"),
    "dev": ("validation", "dev", "valid", "val"),
    "test": ("test", "devtest"),
}


def iterate_files(location: str, request: Request, split: str) -> Iterator[tuple[str, Iterable[Row]]]:
    """Yield the name and the rows of each file of a data item.

    Args:
        location (`str`):
            A file, prefix, directory or archive, or an `hf://` or `demo://` URI.
        request (`Request`):
            Languages and reader options.
        split (`str`):
            `"train"`, `"dev"` or `"test"`. Ignored for data without splits.
    """
    if location.startswith(HUB_PREFIX):
        yield location, read_hub(location, request, _SPLIT_ALIASES[split])
        return
    path = resolve_demo_path(location) if location.startswith(DEMO_PREFIX) else Path(location).expanduser()
    if not is_archive(path):
        yield from _read_file_groups(_find_file_groups(path, request.direction, split), request)
        return
    with extract_archive(path) as directory:

        def iterate_archive_rows(rows: Iterable[Row]) -> Iterator[Row]:
            with _rewrite_error_paths(directory, path):
                yield from rows

        with _rewrite_error_paths(directory, path):
            for origin, rows in _read_file_groups(_scan_directory(directory, request.direction, split), request):
                yield origin.replace(str(directory), str(path)), iterate_archive_rows(rows)


def is_input_file(file: Path, location: str, direction: Direction) -> bool:
    """Return whether `file` is read when the training data at `location` is loaded in `direction`."""
    if "://" in location:
        return False
    path = Path(location).expanduser()
    groups = [(path,)] if is_archive(path) else _find_file_groups(path, direction, "train")
    return any(file.samefile(input_file) for group in groups for input_file in group)


@contextmanager
def _rewrite_error_paths(directory: Path, archive: Path) -> Iterator[None]:
    """Replace the temporary `directory` with `archive` in error messages."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace(str(directory), str(archive))) from error


def _find_file_groups(path: Path, direction: Direction, split: str) -> list[_FileGroup]:
    if path.is_dir() and not _find_aligned_files(path, direction):
        return _scan_directory(path, direction, split)
    if path.is_file() and (get_format_suffix(path) in READERS or direction.src == direction.tgt):
        return [(path,)]
    return [_find_aligned_files(path, direction) or _require_delimited_text_file(path, direction)]


def _read_file_groups(groups: list[_FileGroup], request: Request) -> Iterator[tuple[str, Iterable[Row]]]:
    for path, *aligned_paths in groups:
        file_format = get_format_suffix(path)
        is_plain_text = aligned_paths or (request.is_monolingual and file_format not in READERS and not request.columns)
        reader = read_monolingual_lines if is_plain_text else READERS.get(file_format, read_delimited)
        if file_format in _HTML_FORMATS and request.is_monolingual:
            reader = read_html
            is_plain_text = True
        if request.columns and (is_plain_text or reader in (read_tmx, *KEYED_READERS)):
            raise UserError(f"{path} has no columns. Remove `columns`.")
        if request.separator and reader is not read_delimited:
            raise UserError(f"{path} is not delimited text. Remove `separator`.")
        if aligned_paths and not request.is_monolingual:
            rows = read_aligned(path, aligned_paths[0], request)
        else:
            rows = reader(path, request)
        yield str(path), _ignore_language_mismatch(rows) if len(groups) > 1 else rows


def _ignore_language_mismatch(rows: Iterator[Row]) -> Iterator[Row]:
    with suppress(LanguageMismatchError):
        yield from rows


def _parse_file_name(path: Path) -> tuple[Path, str]:
    """Return the prefix and language label: `train` and `en` for `train.en`, `train.en.txt` and `train_en.txt`."""
    uncompressed_path = strip_compression_suffix(path)
    stem = uncompressed_path.with_suffix("")
    if uncompressed_path.suffix.lower() != ".txt":
        return stem, uncompressed_path.suffix[1:]
    if stem.suffix:
        return stem.with_suffix(""), stem.suffix[1:]
    if parse_language(stem.name):
        # Files such as `en.txt` and `de.txt` share one prefix per directory.
        return stem.with_name(".txt"), stem.name
    match = re.fullmatch(r"(.+?)[-_ ]([A-Za-z]+(?:[-_](?:[A-Z]{2}|[A-Z][a-z]{3}))?)", stem.name)
    return (stem.with_name(match[1]), match[2]) if match else (stem, "")


def _infer_prefix_and_language(file: Path, direction: Direction) -> tuple[Path, str]:
    """Use the file name, or else the directory name: `en/news.txt` is the `en` side of `news.txt`."""
    prefix, label = _parse_file_name(file)
    name_matches, directory_matches = (
        any(find_closest_languages(code, [candidate]) for code in direction) for candidate in (label, file.parent.name)
    )
    if directory_matches and not name_matches:
        return file.parent.parent / file.name, file.parent.name
    return prefix, label


def _group_aligned_files(files: Iterable[Path], direction: Direction) -> dict[Path, _FileGroup]:
    files_by_prefix: dict[Path, dict[str, Path]] = defaultdict(dict)
    for file in files:
        prefix, label = _infer_prefix_and_language(file, direction)
        if get_format_suffix(file) not in READERS:
            files_by_prefix[prefix].setdefault(label, file)
    groups: dict[Path, _FileGroup] = {}
    for prefix, files_by_label in files_by_prefix.items():
        source_labels, target_labels = (find_closest_languages(code, files_by_label) for code in direction)
        if not (source_labels and target_labels):
            continue
        is_same_file = source_labels == target_labels and direction.src != direction.tgt
        if len(source_labels) > 1 or len(target_labels) > 1 or is_same_file:
            names = ", ".join(files_by_label[label].name for label in dict.fromkeys(source_labels + target_labels))
            raise UserError(
                f"{prefix}: cannot tell which of {names} to read. Set `src` and `tgt` to the codes in the file names."
            )
        groups[prefix] = (files_by_label[source_labels[0]], files_by_label[target_labels[0]])
    return groups


def _list_sibling_files(path: Path) -> list[Path]:
    return sorted(file for file in path.parent.iterdir() if file.is_file()) if path.parent.is_dir() else []


def _find_aligned_files(path: Path, direction: Direction) -> _FileGroup | None:
    """Return the two line-aligned files of which `path` is the prefix or a member."""
    if not path.name or path.name == "..":
        return None
    prefix = _parse_file_name(path)[0] if path.is_file() else path
    candidates = [file for file in _list_sibling_files(path) if _parse_file_name(file)[0] == prefix]
    group = _group_aligned_files(candidates, direction).get(prefix)
    if group and path.is_file() and strip_compression_suffix(path) not in map(strip_compression_suffix, group):
        return None
    return group


def _require_delimited_text_file(path: Path, direction: Direction) -> _FileGroup:
    """Accept an unpaired .txt or .dict file as delimited text, and raise `UserError` for any other `path`."""
    src, tgt = direction
    if path.is_file():
        prefix, label = _parse_file_name(path)
        if f".{label}" in path.suffixes and any(find_closest_languages(code, [label]) for code in direction):
            raise UserError(f"{path} holds one language. Both {prefix}.{src} and {prefix}.{tgt} must exist.")
        if get_format_suffix(path) in (".txt", ".dict"):
            return (path,)
        raise UserError(
            f"Cannot read {path}: the formats are {', '.join(READERS)}, and line-aligned NAME.{src} with NAME.{tgt}."
        )
    names = [file.name for file in _list_sibling_files(path)]
    prefixed_names = [name for name in names if name.startswith(f"{path.name}.")]
    if prefixed_names:
        hint = f" There is only {', '.join(prefixed_names)}."
    else:
        hint = format_suggestion(path.name, names) or " Check the path."
    if prefixed_names or not path.suffix or parse_language(path.suffix[1:].rpartition("-")[2]) in direction:
        raise UserError(f"{path} not found: no such file or directory, nor both {path}.{src} and {path}.{tgt}.{hint}")
    raise UserError(f"{path} not found: no such file or directory.{hint}")


def _scan_directory(directory: Path, direction: Direction, split: str) -> list[_FileGroup]:
    is_monolingual = direction.src == direction.tgt
    files = sorted(
        file
        for file in directory.rglob("*")
        if file.is_file()
        and not any(part.startswith((".", "~$", "_about")) for part in file.relative_to(directory).parts)
    )
    if is_monolingual and any(get_format_suffix(file) in _HTML_FORMATS for file in files):
        files = [file for file in files if get_format_suffix(file) != ".json" and file.name != "robots.txt"]
    aligned_groups = _group_aligned_files(files, direction)
    compiled_catalogs = {file.with_suffix(".mo") for file in files if file.suffix == ".po"}
    groups = list(aligned_groups.values())
    groups += [(file,) for file in files if get_format_suffix(file) in READERS and file not in compiled_catalogs]
    text_groups = []
    for file in files:
        prefix, label = _infer_prefix_and_language(file, direction)
        if prefix in aligned_groups or get_format_suffix(file) in READERS:
            continue
        if parse_language(label) in direction and f".{label}" in file.suffixes:
            _require_delimited_text_file(file, direction)
        is_text = get_format_suffix(file) == ".txt" or (get_format_suffix(file) in _HTML_FORMATS and is_monolingual)
        if is_text and not re.match("readme|licen[cs]e", file.name, re.IGNORECASE):
            text_groups.append((file,))
    if not groups or is_monolingual:
        groups += text_groups
    elif text_groups:
        log.warning(
            "Skipped %d .txt files, such as %s. If they contain pairs, list them explicitly.",
            len(text_groups),
            text_groups[0][0].name,
        )
    if not groups:
        if is_monolingual:
            raise UserError(f"{directory} has no {direction.src} text: no .txt, .html or .{direction.src} files.")
        raise UserError(f"{directory} has no parallel text for {direction}: no {', '.join(READERS)} or aligned files.")
    return _filter_by_split(_filter_by_direction(groups, direction), directory, split)


def _filter_by_direction(groups: list[_FileGroup], direction: Direction) -> list[_FileGroup]:
    """If a file name such as `en-de.tsv` matches `direction`, skip the files that are named for other languages."""
    declared_languages = [find_direction_in_name(group[0].name) if len(group) == 1 else None for group in groups]
    matches = [languages and Request(direction).find_sides(*languages) is not None for languages in declared_languages]
    return [group for group, is_match in zip(groups, matches, strict=True) if is_match is not False or not any(matches)]


def _filter_by_split(groups: list[_FileGroup], directory: Path, split: str) -> list[_FileGroup]:
    """`test.tsv` and `news_test.tsv` are test data if there is other data too. `blood test results.tsv` is not."""

    def infer_split(group: _FileGroup) -> str:
        words = set(re.split(r"[\d./\\_-]+", str(group[0].relative_to(directory)).lower()))
        return next((name for name, aliases in _SPLIT_ALIASES.items() if words & set(aliases)), "train")

    if len(set(map(infer_split, groups))) < 2:
        return groups
    selected = [group for group in groups if infer_split(group) == split]
    if not selected:
        raise UserError(f"{directory} has splits, but none is named {split}. Specify the file to use.")
    log.info("The directory has splits. Its %s data is %s.", split, ", ".join(group[0].name for group in selected[:10]))
    return selected
