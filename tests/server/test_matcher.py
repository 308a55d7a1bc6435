"""llguidance under the scheduler's Constraint protocol."""

import random
import threading

import pytest

from server import limits
from server.grammar import checker, matcher, rules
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
