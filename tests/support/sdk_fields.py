"""Walks the request types of an official client, and tries each field with values that its type allows."""

import collections.abc
import functools
import types
import typing

import pydantic
import typing_extensions

NAMES = ["P1", "P2"]
"""The values of any text, so that a request can have tools and calls for a field to refer to."""
PLAIN = {str: NAMES, bool: [True, False], int: [2, 3], float: [0.5]}
SCHEMAS = [{"properties": {name: {"type": "string"}}} for name in NAMES]
"""The values of any object. Each is valid as a schema, and as a schema's properties."""
WRAPPERS = (typing.Union, types.UnionType, typing.Required, typing.NotRequired)


@functools.cache
def fields_of(kind):
    """By name, each one's type and whether it is required. None if the type is not a record."""
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        return {name: (hint, typing.get_origin(hint) is typing.Required) for name, hint in hints.items()}
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        return {
            field.alias or name: (field.annotation, field.is_required()) for name, field in kind.model_fields.items()
        }
    return None


def choices(kind):
    """Each type that a field may have, and how many lists it lies within."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in WRAPPERS:
        return [choice for argument in arguments for choice in choices(argument)]
    if origin is typing.Annotated:
        return choices(arguments[0])
    if isinstance(origin, type) and issubclass(origin, collections.abc.Iterable) and len(arguments) == 1:
        return [(inner, depth + 1) for inner, depth in choices(arguments[0])]
    return [] if kind is types.NoneType else [(kind, 0)]


def in_lists(value, depth):
    return [in_lists(value, depth - 1)] if depth else value


def values_of(kind):
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    if fields := fields_of(kind):
        given = [name for name, (_, is_required) in fields.items() if is_required or name in ("type", "content")]
        return [{name: samples(fields[name][0])[0] for name in given}]
    return [{"5": 1}] if typing.get_args(kind) == (str, int) else PLAIN.get(kind, SCHEMAS)


def samples(kind):
    return [in_lists(value, depth) for choice, depth in choices(kind) for value in values_of(choice)]


def fields_without_effect(kind, record, outcome, is_excused, path=(), seen=None):
    """The paths of the fields that make no difference to `outcome(record, path)`, which is None for a refusal."""
    seen = set() if seen is None else seen
    if (kind, path[-1:]) in seen or (usual := outcome(record, path)) is None:
        return
    seen.add((kind, path[-1:]))
    for name, (hint, _) in fields_of(kind).items():
        if is_excused(here := (*path, name)):
            continue
        inner = [(choice, depth) for choice, depth in choices(hint) if fields_of(choice)]
        for choice, depth in inner:

            def within(value, path, name=name, depth=depth):
                return outcome(record | {name: in_lists(value, depth)}, path)

            yield from fields_without_effect(choice, values_of(choice)[0], within, is_excused, here, seen)
        values = samples(hint)
        is_tag = name == "type" or (len(values) == 1 and isinstance(values[0], str))
        if not inner and not is_tag and all(outcome(record | {name: value}, here) == usual for value in values):
            yield ".".join(here)
