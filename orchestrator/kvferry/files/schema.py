"""Validates a document against a pydantic model, and words the errors for its author."""

import re
import typing
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from kvferry.files.document import Document, KeyPath
from kvferry.findings import Finding, InvalidInput, shown, suggest

MAX_FINDINGS = 50


_WANTED = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "string": "text",
    "list": "a list",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a whole number")
    return value


def listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _variables(env: dict[str, str | None]) -> dict[str, str | None]:
    for name, value in env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name!r} is not a variable's name; write `NAME: value`")
        if value and "\0" in value:
            raise ValueError(f"take the NUL character out of {name}")
    return env


Environment = Annotated[dict[str, str | None], AfterValidator(_variables)]
Whole = Annotated[int, BeforeValidator(_not_boolean)]
Count = Annotated[Whole, Field(ge=1, le=4096)]
Words = Annotated[list[str], BeforeValidator(listed)]


def validate[ModelT: BaseModel](model: type[ModelT], document: Document) -> ModelT:
    data = document.root.plain()
    if isinstance(data, dict):  # `x-` keys hold anchors, as in Compose files.
        data = {key: value for key, value in data.items() if not key.startswith("x-")}
    while True:
        try:
            return model.model_validate(data)
        except ValidationError as invalid:
            errors = invalid.errors(include_url=False)
        if not [error for error in errors if _forgive(model, document, data, error)]:
            raise InvalidInput(*_findings(model, document, errors[:MAX_FINDINGS]))


def _forgive(model: type[BaseModel], document: Document, data: Any, error: ErrorDetails) -> bool:
    """Mend, in place, a way of typing that can mean only one thing."""
    if not error["loc"]:
        return False
    *parents, key = path = error["loc"]
    if key == 0 and not isinstance(_descend(data, tuple(parents)), list):
        *parents, key = path = tuple(parents)  # One word where a list may stand.
    holder, kind = _descend(data, tuple(parents)), error["type"]
    if not isinstance(holder, dict | list):
        return False
    if kind == "extra_forbidden" and isinstance(holder, dict):
        spelt = str(key).replace("-", "_")
        if spelt not in _keys(model, tuple(parents)) or spelt in holder:
            return False
        holder[spelt] = holder.pop(key)
    elif kind in ("dict_type", "model_type") and error["input"] is None:
        holder[key] = {}  # type: ignore[index]
    elif kind == "string_type" and isinstance(error["input"], int | float):
        holder[key] = document.text(*path)  # type: ignore[index]
    else:
        return False
    return True


def _descend(data: Any, path: KeyPath) -> Any:
    try:
        for step in path:
            data = data[step]
    except LookupError, TypeError:
        return None
    return data


def _keys(model: type[BaseModel], path: KeyPath) -> list[str]:
    """The keys of the section at `path`."""
    kind: Any = model
    for step in path:
        is_section = isinstance(kind, type) and issubclass(kind, BaseModel)
        kind = kind.model_fields[step].annotation if is_section else typing.get_args(kind)[-1]
        while typing.get_origin(kind) not in (None, list, dict):
            kind = typing.get_args(kind)[0]
    return list(kind.model_fields)


def _findings(
    model: type[BaseModel], document: Document, errors: list[ErrorDetails]
) -> Iterator[Finding]:
    described = [(error, *_describe(model, error)) for error in errors]
    suggested = {fix for error, _, fix in described if error["type"] == "extra_forbidden"}
    for error, cause, fix in described:
        if error["type"] != "missing" or f"did you mean `{error['loc'][-1]}`?" not in suggested:
            yield Finding(document.at(*error["loc"]), cause, fix, rule="schema")


def _describe(model: type[BaseModel], error: ErrorDetails) -> tuple[str, str]:
    path, kind, value = error["loc"], error["type"], error["input"]
    name = shown(".".join(map(str, path))) if path else "the file"
    if kind == "extra_forbidden":
        key, known = str(path[-1]), _keys(model, path[:-1])
        if key.replace("-", "_") in known:
            return f"duplicate key {name}, in two spellings.", "keep one of the two."
        return f"unknown key {name}.", suggest(key, known)
    if kind == "missing":
        return f"{name} is missing.", f"add a line `{path[-1]}: ...`."
    found = "empty" if value is None else shown(value)
    if kind == "literal_error":
        choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{name} is {found}, which is not known.", suggest(str(value), choices)
    if kind.endswith(("_type", "_parsing", "_from_float")) and kind.split("_")[0] in _WANTED:
        wanted = _WANTED[kind.split("_")[0]]
        return f"{name} is {found}, which is the wrong type.", f"write {wanted}."
    if kind == "string_pattern_mismatch":
        return f"{name} is {found}, which is not a valid value.", f"match {error['ctx']['pattern']}"
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{name} is {found}, which is not allowed.", f"{reason[0].lower()}{reason[1:]}."
