"""Random schemas, each with a function that draws values which are likely to be valid under it."""

import random

from jsonschema import Draft202012Validator

WORDS = ["", "a", "id", "ids", "name", "é", "naïve 元", 'say "hi"', "a/b", "x\\y", "\n", "😀", "k9"]
PATTERNS = {
    r"^[A-Z]{2}-\d{1,4}$": ["AB-1", "ZZ-0420"],
    r"^\w+(\.\w+)?$": ["a_b", "file.txt"],
    r"^(red|green|blue)$|^#[0-9a-f]{3}$": ["red", "#0af"],
    r"\d": ["7", "a1é"],
    r"^\S\D\W$": ["ab-", "é !"],
    r'^["\\\n]{1,3}é?$': ['"', "\\\né"],
    r"^(?!ab)(?=.*c)[a-c]{2,5}$": ["ac", "bbcab"],
    r"^(ab)*$": ["", "ab", "abab"],
}


def anything(rng, depth=2):
    makers = [
        lambda: rng.choice([None, True, False, 0, -7, 2**63, 0.5, -1.25e-9]),
        lambda: rng.choice(WORDS),
        lambda: [anything(rng, depth - 1) for _ in range(rng.randrange(3))],
        lambda: {key: anything(rng, depth - 1) for key in rng.sample(WORDS, rng.randrange(3))},
    ]
    return rng.choice(makers[: 4 if depth else 2])()


class SchemaMaker:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.definitions = {}

    def make(self):
        schema, draw = self.any_kind(3)
        return schema | {"$defs": self.definitions}, draw

    def any_kind(self, depth):
        leaves = [self.string, self.number, self.enum, self.simple]
        nested = [self.array, self.object, self.object, self.mapping, self.any_of, self.one_of]
        nested += [self.all_of, self.tree]
        if depth == 0 or self.rng.random() < 0.2:
            return self.rng.choice(leaves)()
        return self.rng.choice(nested)(depth - 1)

    def some(self, **keywords):
        return {key: value for key, value in keywords.items() if self.rng.random() < 0.4}

    def simple(self):
        types = self.rng.sample(["null", "boolean", "integer", "number", "string", "array"], 2)
        schema = self.rng.choice([{}, {"type": types}, {"not": {"type": "object"}}])
        return schema, lambda: anything(self.rng)

    def string(self):
        rng = self.rng
        schema = self.some(minLength=rng.randrange(4), maxLength=rng.randrange(4, 40))
        schema |= self.some(pattern=rng.choice(list(PATTERNS)))
        examples = PATTERNS.get(schema.get("pattern"), WORDS)
        return {"type": "string", **schema}, lambda: rng.choice(examples)

    def number(self):
        rng = self.rng
        kind = rng.choice(["integer", "number"])
        low = rng.choice([0, 1, -1, -250, 99, 0.25, -10.5, 12345])
        high = low + rng.choice([8, 10.75, 100, 2**40])
        schema = self.some(**{rng.choice(["minimum", "exclusiveMinimum"]): low})
        schema |= self.some(**{rng.choice(["maximum", "exclusiveMaximum"]): high})
        schema |= self.some(multipleOf=rng.choice([2, 3, 7] if kind == "integer" else [0.5, 0.25]))

        def draw():
            value = rng.choice([low, high]) + rng.choice([0, 1, -1, 0.5, -0.25, rng.uniform(-9, 9)])
            return int(value) if kind == "integer" else value

        return {"type": kind, **schema}, draw

    def enum(self):
        values = [anything(self.rng) for _ in range(self.rng.randrange(1, 5))]
        schema = {"enum": [*values, "abc", 5], **self.some(minLength=2, maximum=5, maxItems=1)}
        return self.rng.choice([schema, {"const": values[0]}]), lambda: self.rng.choice(values)

    def array(self, depth):
        rng = self.rng
        prefix = [self.any_kind(depth) for _ in range(rng.choice([0, 0, 1, 3]))]
        rest, draw_rest = self.any_kind(depth)
        schema = {"type": "array", "items": rest}
        schema |= self.some(minItems=rng.randrange(3), maxItems=rng.randrange(2, 5))
        if prefix:
            schema["prefixItems"] = [item for item, _ in prefix]
        draws = [draw for _, draw in prefix] + [draw_rest] * 4
        return schema, lambda: [draw() for draw in draws[: rng.randrange(5)]]

    def object(self, depth, names=WORDS, closed=(True, False, {"type": "integer"})):
        rng = self.rng
        parts = {name: self.any_kind(depth) for name in rng.sample(names, rng.randrange(1, 4))}
        required = [name for name in parts if rng.random() < 0.5]
        schema = {
            "type": "object",
            "properties": {name: part for name, (part, _) in parts.items()},
            "required": required,
            "additionalProperties": rng.choice(closed),
            **self.some(minProperties=1, maxProperties=rng.choice([3, 4])),
        }

        def draw():
            kept = (name for name in parts if name in required or rng.random() < 0.6)
            extra = self.some(idea=1, nam=2) if names is WORDS else {}
            return {name: parts[name][1]() for name in kept} | extra

        return schema, draw

    def mapping(self, depth):
        value, draw = self.any_kind(depth)
        names = self.rng.choice([{"maxLength": 3}, {"enum": WORDS[:4]}, {"pattern": "^[a-z]+$"}])
        schema = {"type": "object", "additionalProperties": value}
        schema |= self.some(
            propertyNames=names, patternProperties={"^i": {"type": "null"}, "s": {}}
        )
        return schema, lambda: {self.rng.choice(WORDS): self.rng.choice([draw(), None])}

    def any_of(self, depth):
        parts = [self.any_kind(depth) for _ in range(self.rng.randrange(2, 4))]
        schema = {"anyOf": [part for part, _ in parts]}

        def is_valid(value, under):
            return Draft202012Validator(under | {"$defs": self.definitions}).is_valid(value)

        def draw():
            # A value that only fits another branch may have its keys in the wrong order for it.
            part, draw_part = self.rng.choice(parts)
            value = draw_part()
            return value if is_valid(value, part) == is_valid(value, schema) else None

        return schema, draw

    def one_of(self, depth):
        parts = [self.any_kind(depth) for _ in range(3)]
        branches = [
            {"properties": {"tag": {"const": tag}, "value": part}}
            for tag, (part, _) in enumerate(parts)
        ]

        def draw():
            tag = self.rng.randrange(3)
            return {"tag": tag, "value": parts[tag][1]()}

        return {"type": "object", "required": ["tag"], "oneOf": branches}, draw

    def all_of(self, depth):
        first, draw_first = self.object(depth, WORDS[:6], [True])
        second, draw_second = self.object(depth, WORDS[6:], [True])
        first.pop("maxProperties", None)
        second.pop("maxProperties", None)
        return {"allOf": [first, second]}, lambda: draw_first() | draw_second()

    def tree(self, depth):
        value, draw_value = self.any_kind(depth)
        name = f"node{len(self.definitions)}"
        reference = {"$ref": f"#/$defs/{name}"}
        self.definitions[name] = {
            "type": "object",
            "properties": {"value": value, "children": {"type": "array", "items": reference}},
            "required": ["value", "children"],
        }

        def draw(levels=2):
            children = [draw(levels - 1) for _ in range(self.rng.randrange(levels + 1))]
            return {"value": draw_value(), "children": children}

        return reference, draw
