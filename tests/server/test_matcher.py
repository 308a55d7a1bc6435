"""llguidance under the scheduler's Constraint protocol."""

import asyncio
import json
import random
import threading

import jsonschema
import pytest

from server import limits
from server.grammar import Grammar, checker, matcher, rules
from server.grammar.compiler import Compiler
from server.grammar.matcher import Matchers
from tests.conftest import wait_for
from tests.structured_replies import SCHEMAS

VOCABULARY = 49152
GRAMMARS = {name: f"start: {rules.json_value(schema)}" for name, schema in SCHEMAS.items()} | {
    "after thinking": f"start: /[a-z ]{{0,20}}/ {rules.token(1)} answer\nanswer: {rules.json_value(SCHEMAS['enum'])}",
    "lazy": 'start: text "the end of it"\ntext[lazy]: /[a-c]{0,9}[.]/',
}


@pytest.fixture(scope="module")
def matchers(folder):
    return Matchers(folder, VOCABULARY)


def started(matchers, lark):
    constraint = matchers.start(lark)
    wait_for(constraint.ready)
    return constraint


def walk(constraint, rng):
    """Random tokens that the grammar allows, and the mask before each."""
    tokens, masks = [], []
    while len(tokens) < 30:
        masks += constraint.allowed([])
        if not (bits := int.from_bytes(masks[-1].tokens, "little")):
            return tokens, masks
        tokens.append((bits & (1 << rng.randrange(VOCABULARY)) - 1 or bits).bit_length() - 1)
        if constraint.advance(tokens[-1]):
            break
    return tokens, masks


@pytest.mark.parametrize("name", GRAMMARS)
def test_looking_ahead_changes_no_mask(matchers, name):
    rng = random.Random(name)
    tokens, masks = walk(started(matchers, GRAMMARS[name]), rng)
    constraint = started(matchers, GRAMMARS[name])
    for position, token in enumerate(tokens):
        forced = constraint.forced()
        assert forced[: len(tokens) - position] == tokens[position : position + len(forced)]
        right = tokens[position : position + rng.randrange(4)]
        ahead = constraint.allowed([*right, rng.randrange(VOCABULARY)])
        assert all(seen == mask for seen, mask in zip(ahead[: len(right) + 1], masks[position:], strict=False))
        assert constraint.advance(token) == (position == len(masks) - 1 and len(tokens) < 30) or position == 29


def test_a_slow_grammar_has_its_masks_made_by_another_thread(matchers, monkeypatch):
    lark = GRAMMARS["person"]
    tokens, masks = walk(started(matchers, lark), random.Random(0))
    monkeypatch.setattr(matcher, "MASK_SECONDS", -1)  # every mask overspends
    started(matchers, lark).allowed([])
    constraint, lane_is_open = started(matchers, lark), threading.Event()
    for token, mask in zip(tokens, masks, strict=True):
        assert (constraint.allowed([token]), constraint.forced()) == ([mask], [])
        constraint.advance(token)
        lane_is_open.clear()
        matchers._slow_lane.submit(lane_is_open.wait)
        assert not constraint.ready()
        lane_is_open.set()
        while not constraint.ready():
            constraint.wait()
    monkeypatch.setattr(matcher, "MASK_SECONDS", 1)
    started(matchers, lark)  # its first mask pays the debt
    assert len(started(matchers, lark).allowed(tokens[:2])) == 3


def test_a_compilation_is_cut_off_at_the_time_limit(folder, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from server import limits\nlimits.GRAMMAR_SECONDS = 0.01\n")
    monkeypatch.syspath_prepend(tmp_path)
    schema = {"properties": {f"p{size}": {"type": "string", "maxLength": size} for size in range(3000)}}
    assert f"{limits.GRAMMAR_SECONDS} seconds" in checker.GrammarChecker(folder)._ask(
        f"start: {rules.json_value(schema)}"
    )


def test_one_key_s_grammars_do_not_keep_another_s_waiting(folder):
    grammars, asked = checker.GrammarChecker(folder), []
    grammars._ask = lambda lark: asked.append(lark) or ""

    async def flood():
        first = [grammars.check(Grammar(str(number), "tools"), 1, 0, lambda: False) for number in range(50)]
        await asyncio.gather(*first, grammars.check(Grammar("other", "tools"), 1, 1, lambda: False))

    asyncio.run(flood())
    assert asked.index("other") < 25


def test_a_grammar_is_checked_only_while_a_client_waits_for_it(folder):
    grammars, asked = checker.GrammarChecker(folder), []
    grammars._ask = lambda lark: asked.append(lark) or ""

    def check(lark, gone):
        return grammars.check(Grammar(lark, "tools"), 1, 0, lambda: gone)

    async def run():
        await asyncio.gather(check("left", True), check("shared", True), check("shared", False), return_exceptions=True)
        assert asked == ["shared"]
        await check("left", False)

    asyncio.run(run())
    assert asked == ["shared", "left"]


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


@pytest.fixture(scope="module")
def compiler(folder):
    return Compiler(folder)


@pytest.mark.parametrize(
    "schema, values",
    [
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, ["a.b@c.de", ".a@c.de", "a..b@c.de", "a@c.d"]),
        ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}}, [{"a": 1}, 1]),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, ["a", 1]),
        ({"type": "array", "uniqueItems": False}, [[1, 1], 1]),
        ({"type": "string", "format": "password"}, ["a", 1]),
        (
            {"type": "object", "properties": {"format": {"const": "path"}, "not": {}}},
            [{"format": "path"}, {"format": 1}],
        ),
    ],
)
def test_schemas_as_generators_write_them_are_enforced(compiler, tokenizer, schema, values):
    start = compiler.compile(f"start: {rules.json_value(schema)}")
    for value in values:
        trial = start.deep_copy()
        fits = trial.consume_tokens(tokenizer.encode(json.dumps(value)).ids) and trial.is_accepting()
        assert fits == jsonschema.Draft202012Validator(schema).is_valid(value), value


@pytest.mark.parametrize("pattern", ["^(?!x)", r"\bx", r"(a)\1"])
def test_only_a_lenient_schema_may_have_a_pattern_that_cannot_be_enforced(compiler, pattern):
    schema = {"type": "string", "pattern": pattern}
    compiler.compile(f"start: {rules.json_value(schema, lenient=True)}")
    with pytest.raises(Exception, match="not supported"):
        compiler.compile(f"start: {rules.json_value(schema)}")
