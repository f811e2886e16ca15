"""Generate docs/api.md from the signatures and docstrings of `hf_lowres.__all__`, by parsing the source."""

import ast
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from textwrap import dedent, indent
from typing import Any, NamedTuple

import hf_lowres

# The supported members of the public classes. Other members are hooks and helpers that may change.
PUBLIC_MEMBERS = (
    *("translate", "stream", "translate_segments", "stream_segments", "events"),
    *("train", "evaluate", "predict", "save_model", "push_to_hub", "save_reverse_model", "duality_gap", "domains_of"),
    *("__call__", "forward", "note"),
)
_SOURCE_ROOT = Path(hf_lowres.__file__).parents[1]
_MAX_SIGNATURE_LENGTH = 100

_INTRODUCTION = """# Python API

`make reference` generates this page from the docstrings. Import every name from `hf_lowres`. The fields of
`TranslationArguments` are listed under [training options](reference.md#training-options).
"""
_TRAINER_INTRODUCTION = """## Shared trainer arguments

These arguments have the same meaning in every trainer whose signature has them. All trainers have the methods of
[`TranslationTrainer`](#translationtrainer).
"""


class _Definition(NamedTuple):
    module_name: str
    node: Any


@cache
def _parse_module(module_name: str) -> list[ast.stmt]:
    path = _SOURCE_ROOT.joinpath(*module_name.split(".")).with_suffix(".py")
    return ast.parse(path.read_text(encoding="utf-8")).body


def _find_definition(module_name: str, name: str) -> _Definition | None:
    """Return the class, function or assigned value of `name`, following imports within the package."""
    for node in _parse_module(module_name):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return _Definition(module_name, node)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return _Definition(module_name, node.value)
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("hf_lowres."):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return _find_definition(node.module, alias.name)
    return None


def _require_definition(module_name: str, name: str) -> _Definition:
    definition = _find_definition(module_name, name)
    if definition is None:
        raise LookupError(f"Module {module_name} does not define `{name}`.")
    return definition


def _iterate_hierarchy(definition: _Definition) -> Iterator[_Definition]:
    """Yield a class, and then its base classes within the package."""
    yield definition
    for base in definition.node.bases:
        if parent := _find_definition(definition.module_name, ast.unparse(base)):
            yield from _iterate_hierarchy(parent)


def _resolve_default(module_name: str, default: ast.expr) -> ast.expr:
    """Replace a named constant, or a field of a `Config.model_construct()` instance, with its value."""
    match default:
        case ast.Name(name) if constant := _find_definition(module_name, name):
            return constant.node
        case ast.Attribute(ast.Name(name), field_name) if instance := _find_definition(module_name, name):
            config = _require_definition(instance.module_name, instance.node.func.value.id)
            for ancestor in _iterate_hierarchy(config):
                for node in ancestor.node.body:
                    match node:
                        case ast.AnnAssign(ast.Name(target), value=ast.Call(args=[value, *_])) if target == field_name:
                            return value
    return default


def _format_signature(name: str, function: _Definition) -> str:
    def format_parameter(parameter: ast.arg, default: ast.expr | None) -> str:
        if default is None:
            return ast.unparse(parameter)
        return f"{ast.unparse(parameter)} = {ast.unparse(_resolve_default(function.module_name, default))}"

    arguments = function.node.args
    positional = [parameter for parameter in arguments.posonlyargs + arguments.args if parameter.arg != "self"]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = list(map(format_parameter, positional, defaults))
    if arguments.vararg:
        parameters.append(f"*{ast.unparse(arguments.vararg)}")
    elif arguments.kwonlyargs:
        parameters.append("*")
    parameters += map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append(f"**{ast.unparse(arguments.kwarg)}")

    parameter_list = ", ".join(parameters)
    if len(name + parameter_list) > _MAX_SIGNATURE_LENGTH:
        parameter_list = "".join(f"\n    {parameter}," for parameter in parameters) + "\n"
    signature = f"{name}({parameter_list})"
    if "property" in map(ast.unparse, function.node.decorator_list):
        signature = name
    if function.node.returns and function.node.name != "__init__":
        signature += f" -> {ast.unparse(function.node.returns)}"
    # An indented block, because the manual's fenced blocks are executed by its tests.
    return indent(signature, "    ") + "\n"


def _format_arguments(section: str) -> str:
    entries = re.split(r"\n(?=\S)", dedent(section).strip())
    return "".join(re.sub(r"^([*\w]+)", r"- `\1`", " ".join(entry.split())) + "\n" for entry in entries)


def format_docstring(docstring: str) -> str:
    """Convert a dedented Google-style `docstring` to Markdown."""
    description, *sections = re.split(r"^(Args|Returns|Yields|Raises):\n", docstring, flags=re.MULTILINE)
    parts = [description.strip() + "\n"]
    for title, section in zip(sections[::2], sections[1::2], strict=True):
        if title == "Args":
            parts.append(_format_arguments(section))
        else:
            parts.append(f"**{title}:** {' '.join(section.split())}\n")
    return "\n".join(parts)


def _render_function(heading: str, name: str, function: _Definition) -> list[str]:
    docstring = ast.get_docstring(function.node) or ""
    return [f"{heading} `{name}`\n", _format_signature(name, function), format_docstring(docstring)]


def _render_class(definition: _Definition, owners: dict[ast.FunctionDef, str]) -> list[str]:
    """Render a class. `owners` maps each method to the first class that showed it, so that none is repeated."""
    class_name = definition.node.name
    methods: dict[str, _Definition] = {}
    for ancestor in reversed(list(_iterate_hierarchy(definition))):
        for node in ancestor.node.body:
            if isinstance(node, ast.FunctionDef):
                methods[node.name] = _Definition(ancestor.module_name, node)
                owners.setdefault(node, class_name)

    parts = [f"## `{class_name}`\n"]
    if constructor := methods.get("__init__"):
        owner = owners[constructor.node]
        if owner == class_name:
            parts.append(_format_signature(class_name, constructor))
        else:
            parts.append(f"Takes the arguments of [`{owner}`](#{owner.lower()}).\n")
    parts.append(format_docstring(ast.get_docstring(definition.node) or ""))
    for name in PUBLIC_MEMBERS:
        if name in methods and owners[methods[name].node] == class_name:
            parts += _render_function("###", f"{class_name}.{name}", methods[name])
    return parts


def render_api_reference() -> str:
    """Return the content of docs/api.md."""
    links = ", ".join(f"[`{name}`](#{name.lower()})" for name in hf_lowres._EXPORTS)
    parts = [_INTRODUCTION, links + "\n"]
    owners: dict[ast.FunctionDef, str] = {}
    for name, module_name in hf_lowres._EXPORTS.items():
        if name == "TranslationTrainer":
            shared = _require_definition("hf_lowres.training.trainer_signature", "_SHARED_DOCUMENTATION")
            parts += [_TRAINER_INTRODUCTION, _format_arguments(ast.literal_eval(shared.node))]
        definition = _require_definition(f"hf_lowres.{module_name}", name)
        if isinstance(definition.node, ast.ClassDef):
            parts += _render_class(definition, owners)
        else:
            parts += _render_function("##", name, definition)
    return "\n".join(parts)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(render_api_reference(), encoding="utf-8")
