"""Holds the arguments of a public function to its annotations, as click does for flags."""

import functools
import inspect
from collections.abc import Callable, Iterator, Set, ValuesView
from typing import Any, Literal, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError

from lmprep.errors import LmprepError, suggest

_CONFIG = ConfigDict(arbitrary_types_allowed=True)


def checking_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which now gets each argument in its declared type or not at all."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        bound = signature.bind(*args, **keywords)
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                bound.arguments[name] = _parsed(function.__name__, parameter, value)
        return function(*bound.args, **bound.kwargs)

    call.__module__ = "lmprep"  # where pickle finds this very object
    return call


def _parsed(function: str, parameter: inspect.Parameter, value: Any) -> Any:
    if isinstance(value, Iterator | Set | ValuesView):  # such as what `Path.glob` gives
        value = sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)
    try:
        parsed = TypeAdapter(parameter.annotation, config=_CONFIG).validate_python(value)
    except ValidationError as error:
        advice = _advice(parameter.annotation, value, error)
    else:
        if isinstance(parsed, bool) or not isinstance(value, bool):
            return parsed
        advice = "it takes a value, not True or False"
    raise LmprepError(f"{function}() cannot take {parameter.name}={value!r}; {advice}")


def _advice(annotation: Any, value: Any, error: ValidationError) -> str:
    if choices := literal_choices(annotation):
        given = value if isinstance(value, list | tuple) else [value]
        wrong = next((each for each in given if str(each) not in choices), value)
        return suggest(str(wrong), choices)
    if len(faults := error.errors()) == 1 and not faults[0]["loc"]:
        return faults[0]["msg"].replace("Input should", "it should")
    return f"it should be {inspect.formatannotation(annotation).replace('collections.abc.', '')}"


def literal_choices(annotation: Any) -> set[str]:
    """The values of every `Literal` in an annotation."""
    if get_origin(annotation) is Literal:
        return {str(choice) for choice in get_args(annotation)}
    return {choice for inner in get_args(annotation) for choice in literal_choices(inner)}
