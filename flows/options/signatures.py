"""Generating a function's signature and docstring from its option model."""

import inspect
from collections.abc import Callable, Collection
from functools import update_wrapper
from inspect import Parameter, Signature
from typing import Annotated, Any, cast, get_args, get_origin

from pydantic.fields import FieldInfo

from tessera.flows.options.base import PYTHON_ONLY_OPTIONS, Options


def list_fields(options_type: type[Options], excluded: Collection[str] = ()) -> dict[str, FieldInfo]:
    """Return the fields of `options_type` that are not in `excluded`, positional ones first and Python's last."""
    fields = ((name, field) for name, field in options_type.model_fields.items() if name not in excluded)
    return dict(sorted(fields, key=lambda item: (item[1].kw_only is not False, item[0] in PYTHON_ONLY_OPTIONS)))


def _get_public_type(field: FieldInfo) -> Any:
    """Remove the validators from an optional `Annotated` type. pydantic has already done so for other types."""
    members = get_args(field.annotation)
    return get_args(members[0])[0] | None if members and get_origin(members[0]) is Annotated else field.annotation


def apply_signature(
    function: Callable[..., Any],
    options_type: type[Options],
    excluded: Collection[str] = (),
    get_type: Callable[[FieldInfo], Any] = _get_public_type,
) -> None:
    """Give `function` a parameter and a line of documentation for each option.

    Args:
        function: Takes the options as `*args` and `**kwargs`.
        options_type: The option model.
        excluded: The options to omit.
        get_type: Returns the annotation for a field.
    """
    fields = list_fields(options_type, excluded)
    parameters = [
        Parameter(
            name,
            Parameter.POSITIONAL_OR_KEYWORD if field.kw_only is False else Parameter.KEYWORD_ONLY,
            default=Parameter.empty if field.is_required() else field.default,
            annotation=get_type(field),
        )
        for name, field in fields.items()
    ]
    return_type = inspect.signature(function).return_annotation
    vars(function)["__signature__"] = Signature(parameters, return_annotation=return_type)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    function.__annotations__["return"] = return_type
    descriptions = "".join(f"    {name}: {field.description}\n" for name, field in fields.items())
    function.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:\n{descriptions}"


def bind_options[T: Options, **P, R](options_type: Callable[P, T]) -> Callable[[Callable[[T], R]], Callable[P, R]]:
    """Turn a function of one `options_type` instance into a public function that takes each option as a parameter."""
    model = cast(type[T], options_type)

    def decorate(implementation: Callable[[T], R]) -> Callable[P, R]:
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            # Unknown keywords skip the binding, so that they raise InputError like other invalid options.
            known_kwargs = {name: value for name, value in kwargs.items() if name in model.model_fields}
            bound = inspect.signature(call).bind_partial(*args, **known_kwargs)
            return implementation(model.parse(kwargs | bound.arguments))

        update_wrapper(call, implementation)
        apply_signature(call, model)
        vars(call)["options_type"] = model
        return call

    return decorate


def unbind_options(function: Callable[..., Any]) -> tuple[type[Options], Callable[[Any], Any]]:
    """Return the option model and the implementation of a `function` that `bind_options` made."""
    return vars(function)["options_type"], vars(function)["__wrapped__"]
