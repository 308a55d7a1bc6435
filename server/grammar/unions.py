"""Turns a tagged union's `oneOf` into an `anyOf` that means the same.

llguidance takes a `oneOf` only if it sees that no value fits two branches. It does not see that through a recursive
reference, for tags that are numbers, or for a tag with a default, which Pydantic leaves out of `required`.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Schema = dict[str, Any]


def follow(root: Schema, reference: str) -> Any:
    """What a `$ref` points to, or None."""
    node: Any = root
    for step in reference.split("/")[1:]:
        node = node.get(step) if isinstance(node, dict) else None
    return node if reference.partition("/")[0] == "#" else None


class Unclear(Exception):
    """The union is left for llguidance to judge."""


class Unions:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps_left = 2 * len(str(root))  # references could make the work quadratic, or endless

    def settle(self, union: Schema, discriminator: Any) -> None:
        """Changes the schema in place. Tags become required: no parser could choose a branch without one."""
        with suppress(Unclear, TypeError, AttributeError):  # a malformed schema is refused later
            branches = [list(self._leaves(branch)) for branch in union["oneOf"]]
            objects = [leaf for leaves in branches for leaf in leaves if leaf.get("type") == "object"]
            named = discriminator.get("propertyName")
            for tag in [named] if named else [None, *(objects[0].get("properties", ()) if objects else ())]:
                kinds = [{kind for leaf in leaves for kind in self._kinds(leaf, tag)} for leaves in branches]
                distinct = set().union(*kinds)
                if len(distinct) == sum(map(len, kinds)) and (tag is None or "object" not in distinct):
                    for leaf in objects if tag else ():
                        self._spend(len(required := leaf.get("required", [])))
                        leaf["required"] = required + [tag] * (tag not in required)
                    union["anyOf"] = union.pop("oneOf")
                    return

    def _leaves(self, schema: Any) -> Iterator[Schema]:
        """Whatever fits the schema fits one of these."""
        pending = [schema]
        while pending:
            schema = pending.pop()
            if "$ref" in schema:
                inner = [follow(self._root, schema["$ref"])]
            else:
                inner = schema.get("oneOf") or schema.get("anyOf") or schema.get("allOf")
            self._spend(len(inner or ()) + 1)
            if inner:
                pending += inner
            else:
                yield schema

    def _kinds(self, leaf: Schema, tag: str | None) -> list[Any]:
        """Its type or, for an object that has the tag, each value of that."""
        self._spend(1)
        if not isinstance(kind := leaf.get("type"), str):
            raise Unclear
        if kind != "object" or tag not in leaf.get("properties", ()):
            return ["number" if kind == "integer" else kind]
        schemas = self._leaves(leaf["properties"][tag])
        choices: list[Any] = [[each["const"]] if "const" in each else each.get("enum") for each in schemas]
        if not all(choices):
            return [kind]
        self._spend(sum(map(len, choices)))
        return [(tag, value) for values in choices for value in values]

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise Unclear
