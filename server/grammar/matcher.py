"""Follows grammars inside the engine process, without letting a hard one hold up a step.

Compiling is always done in the background. Masks are made in the step while they are cheap; a grammar whose masks are
not moves to a background thread, and its sequences sit out the steps that they are not ready for.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

from scheduler.constraint import Allowed
from server import limits

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from server.grammar.compiler import Compiler

CACHED_GRAMMARS = 64
MASK_SECONDS = 0.002  # what a mask may cost on average
SLOW_DEBT_SECONDS = 0.03  # a grammar that has overspent by this much is slow, until cheap masks have paid it back
MOST_DEBT_SECONDS = 0.2
WAIT_SECONDS = 0.005


@dataclass(slots=True)
class Compiled:
    """What the sequences of one grammar share."""

    compiler: Compiler
    start: LLMatcher
    debt: float = 0.0

    @property
    def slow(self) -> bool:
        return self.debt > SLOW_DEBT_SECONDS

    def charge(self, since: float, allowance: float = 0.0) -> None:
        self.debt = min(max(self.debt + time.thread_time() - since - allowance, 0), MOST_DEBT_SECONDS)


class Matchers:
    def __init__(self, folder: Path, vocabulary: int) -> None:
        self._folder, self._vocabulary = folder, vocabulary
        self._compiling = ThreadPoolExecutor(limits.GRAMMARS_AT_ONCE)
        self._slow_lane = ThreadPoolExecutor(1)
        self._loading = Lock()
        self._compiled = lru_cache(CACHED_GRAMMARS)(lambda lark: self._compiling.submit(self._compile, lark))

    def prepare(self) -> None:
        """Index the vocabulary now. Later, that would pause the streams and delay the first grammar."""
        self._compiling.submit(self._load)

    def start(self, lark: str) -> Matcher:
        return Matcher(self._compiled(lark), self._slow_lane, self._vocabulary)

    @cached_property
    def _compiler(self) -> Compiler:
        from server.grammar.compiler import Compiler

        return Compiler(self._folder)

    def _load(self) -> Compiler:
        with self._loading:
            return self._compiler

    def _compile(self, lark: str) -> Compiled:
        compiler = self._load()
        return Compiled(compiler, compiler.compile(lark))


class Matcher:
    """The scheduler's `Constraint`. The engine's thread leaves llguidance's matcher alone while a job has it."""

    def __init__(self, compiling: Future[Compiled], slow_lane: ThreadPoolExecutor, vocabulary: int) -> None:
        self._compiling, self._slow_lane, self._vocabulary = compiling, slow_lane, vocabulary
        self._job: Future[Allowed] | None = None  # makes the next mask, if the grammar was slow
        self._copy: LLMatcher | None = None

    def ready(self) -> bool:
        if not self._compiling.done():
            return False
        if not self._job and not self._compiling.exception():
            if self._grammar.slow:
                self._job = self._slow_lane.submit(self._mask)
            else:
                self._own()
        return not self._job or self._job.done()

    def wait(self) -> None:
        with suppress(TimeoutError):
            (self._job or self._compiling).exception(WAIT_SECONDS)

    def allowed(self, drafts: list[int]) -> list[Allowed]:
        if self._job:
            return [self._job.result()]
        grammar, matcher = self._grammar, self._own()
        masks = [self._mask()]
        taken = 0
        for draft in drafts:
            if grammar.slow or not masks[-1].tokens[draft // 8] >> draft % 8 & 1:
                break
            taken += 1
            if self.advance(draft):
                break
            masks.append(self._mask())
        if taken:
            matcher.rollback(taken)
        return masks

    def forced(self) -> list[int]:
        if self._job:
            return []
        since = time.thread_time()
        tokens = self._own().compute_ff_tokens()
        self._grammar.charge(since)
        return tokens if max(tokens, default=0) < self._vocabulary else []

    def advance(self, token: int) -> bool:
        if self._job and not self._job.cancel():
            wait([self._job])
        self._job = None
        matcher, since = self._own(), time.thread_time()
        matcher.consume_token(token)
        self._grammar.charge(since)
        self._grammar.compiler.check(matcher)
        return matcher.is_stopped()

    @cached_property
    def _grammar(self) -> Compiled:
        return self._compiling.result()

    def _own(self) -> LLMatcher:
        if self._copy is None:
            grammar, since = self._grammar, time.thread_time()
            self._copy = grammar.start.deep_copy()
            grammar.charge(since)
        return self._copy

    def _mask(self) -> Allowed:
        matcher, since = self._own(), time.thread_time()
        allowed = self._grammar.compiler.allowed(matcher, self._vocabulary)
        self._grammar.charge(since, MASK_SECONDS)
        return allowed
