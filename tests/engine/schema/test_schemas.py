"""A reply keeps to its schema: what the grammar enforces, and the validator's check of the rest."""

import datetime
import enum
import ipaddress
import json
import random
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from engine_text import RefusalError

DIGITS, NUMBER = r"^\d+$", {"type": "number"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": DIGITS, "minLength": 2, "maxLength": 3}, "123", "1234"),
        ({"pattern": r"\d+", "minLength": 2}, "12", "1"),
        ({"type": ["string", "null"], "pattern": DIGITS}, None, "a"),
        ({"type": "string", "allOf": [{"pattern": "[A-Z]+"}, {"pattern": r"\d+"}]}, "A1", "A"),
        ({"pattern": DIGITS, "anyOf": [{"type": "string"}, {"type": "null"}]}, "1", "a"),
        ({"pattern": DIGITS, "$ref": "#/$defs/short", "$defs": {"short": {"maxLength": 2}}}, "12", "ab"),
        ({"type": "object", "patternProperties": {DIGITS: NUMBER}}, {"1": 2}, {"a": 2}),
        ({"type": "object", "propertyNames": {"pattern": DIGITS}}, {"1": "a"}, {"a": "a"}),
        ({"type": "array", "items": True}, [1, "a"], 1),
        ({"type": "array", "items": False}, [], [1]),
        ({"type": "array", "prefixItems": [NUMBER], "items": False}, [1], [1, 2]),
        ({"type": "array", "prefixItems": [NUMBER], "items": {"type": "string"}}, [1], ["a"]),
        ({"properties": {"any": True, "never": False}}, {"any": [1]}, {"never": 1}),
        ({"anyOf": [False, NUMBER]}, 1, "a"),
        ({"properties": {"next": {"$ref": "#"}}}, {"next": {"next": {}}}, {"next": 1}),
        ({"properties": {f"p{i}": NUMBER for i in range(2000)}}, {"p3": 1, "p1999": 2}, {"p2000": 1}),
        ({"enum": ["1", "a"], "pattern": DIGITS}, "1", "a"),
        ({"properties": {"a": {"pattern": DIGITS}}, "anyOf": [{"required": ["a"]}]}, {"a": "1"}, {"a": "b"}),
        (
            {"properties": {"a": {"type": "string"}}, "patternProperties": {"^a": {"pattern": DIGITS}}},
            {"a": "1"},
            {"a": "b"},
        ),
        (
            {
                "prefixItems": [{"$ref": "#/$defs/名"}, {"$ref": "#/$defs/数"}],
                "$defs": {"名": {"const": 1}, "数": {"const": 2}},
            },
            [1, 2],
            [1, 1],
        ),
        ({"enum": [f"value {i}" for i in range(10_000)]}, "value 9999", "value 10000"),
        ({"oneOf": [{"const": i, "title": "A number"} for i in range(3000)]}, 2999, 3000),
        ({"patternProperties": {"^a": NUMBER, "^b": {"type": "string"}}}, {"a": 1, "b": ""}, {"b": 1}),
        ({"allOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, 2, 1),
        ({"type": "string", "nullable": True}, None, 1),
        ({"type": "number", "maximum": 1, "exclusiveMaximum": True}, 0.5, 1),
        ({"type": "array", "items": [NUMBER], "additionalItems": False}, [1], [1, 2]),
        ({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}, ["b", "a"], ["a", "a"]),
        ({"type": "object", "additionalProperties": NUMBER, "maxProperties": 1}, {"a": 1}, {"a": 1, "b": 2}),
        ({"type": "object", "additionalProperties": NUMBER, "minProperties": 2}, {"a": 1, "b": 2}, {"a": 1}),
        ({"properties": {"a": NUMBER}, "additionalProperties": {"type": "string"}}, {"ab": ""}, {"a": ""}),
        ({"type": "object", "propertyNames": {"enum": ["a", "b"]}}, {"b": 1}, {"c": 1}),
        ({"type": "object", "required": ["a"]}, {"a": 1, "b": 2}, {"b": 2}),
        ({"properties": {"a": {"not": {}}, "b": NUMBER}}, {"b": 1}, {"a": 1}),
        ({"$ref": "#a", "$defs": {"x": {"$anchor": "a"} | NUMBER, "unused": {"pattern": "(?<=a)b"}}}, 1, "a"),
    ],
)
def test_schemas_are_obeyed(vocabulary, schema, good, bad):
    assert vocabulary.allows(schema, good) and not vocabulary.allows(schema, bad)


def doubling_references(join):
    definitions = {f"d{i + 1}": join({"$ref": f"#/$defs/d{i}"}) for i in range(30)}
    return {"$defs": definitions | {"d0": NUMBER}, "$ref": "#/$defs/d30"}


def doubling_types(depth):
    return {"type": ["object", "object"], "properties": {"a": doubling_types(depth - 1)}} if depth else NUMBER


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"pattern": r"^(a)\1$"}, r"\(a\).* backreferences"),
        ({"pattern": "(?<=a)b"}, "lookbehind"),
        ({"pattern": "(?i)a"}, "flags"),
        ({"pattern": r"\p{Han}"}, "Unicode classes"),
        ({"pattern": "^(a$"}, "ends within a group"),
        ({"pattern": "a**"}, "nothing to repeat"),
        ({"pattern": "(" * 1000}, "nested"),
        ({"pattern": "^[ab]*a[ab]{30}$"}, "too many states"),
        ({"pattern": "^((a{1000}){1000}){1000}$"}, "too many states"),
        ({"pattern": r"^\d{4}$", "maxLength": 3}, "no string"),
        (False, "is false"),
        ({"enum": ["a"], "pattern": DIGITS}, "No value fits"),
        ({"type": "integer", "minimum": 0.1, "maximum": 0.9}, "No value fits"),
        ({"type": "integer", "minimum": 1, "maximum": 9, "multipleOf": 10}, "multipleOf"),
        ({"properties": {"a": {"$ref": "https://example.com/a"}}}, r"`\$ref` .* another document"),
        ({"$ref": "#/$defs/missing"}, "names nothing"),
        ({"type": "str"}, "`type`"),
        ({"items": {"minLength": -1}}, "`minLength`"),
        ({"enum": [f"{i:0500}" for i in range(10_000)]}, "4 MiB"),
        (doubling_references(lambda ref: {"anyOf": [ref, ref]}), "too large"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused_with_the_cause(vocabulary, schema, cause):
    with pytest.raises(RefusalError, match=cause):
        vocabulary.grammar_of(schema)


def test_a_schema_that_doubles_at_each_level_has_a_small_grammar(vocabulary):
    shared = doubling_references(lambda ref: {"properties": {key: {"allOf": [ref]} for key in "ab"}})
    assert all(len(vocabulary.grammar_of(schema)) < 20_000 for schema in (doubling_types(30), shared))


def test_a_number_is_allowed_exactly_within_its_bounds_and_steps(vocabulary):
    rng, n_allowed = random.Random(0), 0
    numbers = [
        sign + size for sign in ("", "-") for size in ("0.001", "0.25", "0.3", "1", "1.5", "9", "10", "95", "120")
    ]
    for _ in range(150):
        names = rng.sample(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], rng.randint(0, 2))
        given = {name: rng.choice([*numbers, "0"]) for name in names}
        given |= {"multipleOf": rng.choice(["0.1", "0.25", "3", "10"])} if rng.random() < 0.4 else {}
        kind = "number" if "." in given.get("multipleOf", "") else rng.choice(["integer", "number"])
        exact = jsonschema.Draft202012Validator({name: Decimal(text) for name, text in given.items()})
        texts = [*numbers, "0", "0.251", "0.999", "-1.01", "119", "121", "1200"]
        expected = [text for text in texts if exact.is_valid(Decimal(text)) and (kind == "number" or "." not in text)]
        try:
            grammar = vocabulary.grammar_of({"type": kind} | {name: json.loads(text) for name, text in given.items()})
        except RefusalError:
            assert not expected, given
            continue
        assert [text for text in texts if vocabulary.admits(grammar, text)] == expected, (kind, given)
        n_allowed += len(expected)
    assert n_allowed > 500


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", ["2024-02-29", "2000-02-29", "2025-12-31"], ["2025-02-29", "1900-02-29", "2025-04-31", "0000-01-01"]),
        ("time", ["23:59:59Z", "08:00:00.123456+05:30"], ["24:00:00Z", "8:00"]),
        ("date-time", ["2026-12-31T10:00:00Z"], ["2026-02-30T10:00:00Z", "2026-12-31"]),
        ("duration", ["P1Y2M3DT4H5M6.5S", "P2W", "PT1M"], ["P", "PT", "P1H", "some day"]),
        ("email", ["a.b+c@example.org"], ["a..b@example.org", "a@b", "é@example.org"]),
        ("idn-email", ["é@例え.jp"], ["é"]),
        ("hostname", ["a-b.example"], ["-a", "a_b", "a" * 64]),
        ("ipv4", ["192.0.2.255"], ["192.0.2.256", "01.2.3.4"]),
        ("ipv6", ["::", "2001:db8::1", "1:2:3:4:5:6:7:8", "::ffff:192.0.2.1"], ["1::2::3", "1:2:3:4:5:6:7::8"]),
        ("uri", ["https://example.org/a%20b?c=d#e", "urn:a:b"], ["some day", "/a", "a:%zz"]),
        ("uri-reference", ["/a", "#b"], ["a b"]),
        ("uuid4", [str(uuid.UUID(int=1, version=4))], [str(uuid.UUID(int=1, version=1))]),
        ("json-pointer", ["", "/a~0b"], ["a", "/~"]),
        ("password", ["anything"], []),
    ],
)
def test_a_format_means_the_same_to_the_grammar_and_the_validator(vocabulary, replies, name, good, bad):
    schema, expected = {"type": "string", "format": name}, [True] * len(good) + [False] * len(bad)
    assert [vocabulary.allows(schema, text) for text in good + bad] == expected
    assert [error is None for error in replies.errors(schema, good + bad)] == expected


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=1, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    puppy: "Dog | None"


class Record(pydantic.BaseModel):
    score: Annotated[float, pydantic.Field(gt=0, le=1)]
    price: Annotated[int, pydantic.Field(ge=0, lt=500, multiple_of=5)]
    name: Annotated[str, pydantic.Field(min_length=2, max_length=5)]
    born: datetime.date
    seen: datetime.datetime
    key: pydantic.UUID4
    address: ipaddress.IPv6Address
    colours: set[Colour]
    place: tuple[Annotated[float, pydantic.Field(ge=-90, le=90)], bool]
    counts: Annotated[dict[Colour, pydantic.PositiveInt], pydantic.Field(min_length=1)]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def test_whatever_the_grammar_of_a_pydantic_model_allows_is_valid(vocabulary):
    rng, grammar = random.Random(0), vocabulary.grammar_of(Record.model_json_schema())
    for _ in range(20):
        Record.model_validate_json(vocabulary.random_reply(grammar, rng), strict=True)


VALUES = [None, True, 0, 1, 1.0, 2.5, -3, "", "a", "ab", [], [1], [1, 1.0], [1, "a"], ["a", 2, None], [[1]], {}]
VALUES += [{"a": 1}, {"b": "a"}, {"a": "a", "b": 1}, {"a": {"a": 1}}, {"c": [1], "a": None}]


def random_schema(rng, depth=0):
    def inner():
        return random_schema(rng, depth + 1) if rng.random() < 0.85 else rng.random() < 0.5

    def several():
        return [inner() for _ in range(rng.randint(1, 2))]

    def by_name():
        return {name: inner() for name in rng.sample("abc", rng.randint(1, 2))}

    counts = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]
    makers = dict.fromkeys([*counts, "minimum", "exclusiveMaximum"], lambda: rng.randrange(3)) | {
        "type": lambda: rng.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 3),
        "enum": lambda: rng.sample(VALUES, 5),
        "multipleOf": lambda: rng.choice([2, 0.5]),
        "pattern": lambda: rng.choice(["^a", "b"]),
        "uniqueItems": lambda: True,
        "required": lambda: rng.sample("abc", 1),
        "dependentRequired": lambda: {"a": ["b"]},
    }
    if depth < 2:
        makers |= dict.fromkeys(["items", "contains", "not", "if", "then", "else", "propertyNames"], inner)
        makers |= dict.fromkeys(["additionalProperties", "unevaluatedProperties", "unevaluatedItems"], inner)
        makers |= dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several)
        makers |= dict.fromkeys(["properties", "patternProperties", "dependentSchemas"], by_name)
    return {name: makers[name]() for name in rng.sample(sorted(makers), rng.randint(1, 5 - depth))}


def test_the_validator_agrees_with_the_jsonschema_library(replies):
    rng, verdicts = random.Random(0), []
    for schema in (random_schema(rng) for _ in range(1000)):
        expected = list(map(jsonschema.Draft202012Validator(schema).is_valid, VALUES))
        try:
            errors = replies.errors(schema, VALUES)
        except RefusalError as refusal:
            assert "fits" in str(refusal) or "no string" in str(refusal), schema
            continue
        assert [error is None for error in errors] == expected, schema
        verdicts += expected
    assert min(verdicts.count(True), verdicts.count(False)) > 5000


@pytest.mark.parametrize(
    ("schema", "value", "said"),
    [
        ({"properties": {"tags": {"uniqueItems": True}}}, {"tags": [7, 7]}, "`uniqueItems` is broken at /tags"),
        ({"anyOf": [{"type": "null"}, {"multipleOf": 777}]}, 1, "`multipleOf` under `anyOf`"),
        ({"oneOf": [NUMBER, {"minimum": 0}]}, 1, "`oneOf`"),
        ({"not": {"pattern": "a"}}, "a", "`not`"),
        ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1}, "`required` under `then` is broken at /b"),
        ({"dependencies": {"a": ["b"]}}, {"a": 1}, "`dependentRequired`"),
        ({"type": "array", "$ref": "#"}, [], "`$ref` never ends"),
    ],
)
def test_an_error_names_the_keyword_and_the_place(replies, schema, value, said):
    assert said in replies.errors(schema, [value])[0]


def test_references_reach_other_resources_and_dynamic_anchors(replies):
    items = {"$id": "list", "items": {"$dynamicRef": "#item"}, "$defs": {"any": {"$dynamicAnchor": "item"}}}
    number = {"$dynamicAnchor": "item", "$ref": "#/$defs/a~1b%20c"}
    schema = {"$id": "https://example.com/a/b", "$ref": "./list", "$defs": {"x": items, "y": number, "a/b c": NUMBER}}
    assert [error is None for error in replies.errors(schema, [[1], ["a"]])] == [True, False]
