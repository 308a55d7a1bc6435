"""A runner with no model that still keeps real pages, so that any wrong sharing changes its output.

A place in a page holds a digest of the token there and of the place before it, as keys and values depend on all
that came earlier. A token is chosen from everything that attention would read through the page tables.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import count

from scheduler.messages import Logprob
from scheduler.plan import PAGE_TOKENS, StepResult

VOCABULARY = 50


def mix(*values):
    return hash(values) >> 8 & 0xFFFFFFFF


def any_token(digest, tokens, position):
    return digest % VOCABULARY


def echoing_token(digest, tokens, position):
    """Mostly repeats the text 37 places back, so that n-gram drafts are often right."""
    return tokens[position - 36] if position >= 36 and digest % 8 else digest // 8 % VOCABULARY


def flat_cost(plan):
    return 0.01


def cpu_cost(plan):
    """A 360M model on two cores."""
    rows = sum(chunk.count for chunk in plan.chunks)
    positions = sum(chunk.count * (chunk.start + chunk.count / 2) for chunk in plan.chunks)
    return max(0.019, 0.010 + 0.00225 * rows) + positions * 0.0024 / 3500


def gpu_cost(plan):
    """An 8B model on an H100."""
    rows = sum(chunk.count for chunk in plan.chunks)
    positions = sum(chunk.count * (chunk.start + chunk.count / 2) for chunk in plan.chunks)
    return max(0.006, 0.000027 * rows) + positions * 0.000027 / 27000


def choose(read, tokens, position, admission, rule):
    """The token after `position` and its logprob, from the places that each group read."""
    state = mix(*(sum(places) for places in read))
    if position + 1 < admission.prompt_length:
        token = tokens[position + 1]
    else:
        token = rule(mix(state, admission.sampling.seed, admission.choice, position), tokens, position)
    return token, Logprob(-mix(state, token) / 2**32, [])


def nearest_allowed(token, mask):
    allowed = [each for each in range(VOCABULARY) if mask[each // 8] >> each % 8 & 1]
    return min(allowed, key=lambda each: (each - token) % VOCABULARY)


def first_read(position, window):
    return 0 if window is None else max(position - window + 1, 0)


@dataclass
class Memory:
    """Slots and pages. A model's low-bit copy shares them with the model."""

    pages: dict = field(default_factory=dict)
    admissions: dict = field(default_factory=dict)
    tokens: dict = field(default_factory=dict)
    tables: dict = field(default_factory=dict)


class FakeRunner:
    """With an `accuracy` it is a drafter, which picks the true token only that often."""

    def __init__(self, capacity, cost=flat_cost, rule=any_token, accuracy=None, shares=None):
        self.capacity, self.cost, self.rule, self.accuracy = capacity, cost, rule, accuracy
        self.memory = shares.memory if shares else Memory()
        self.shared = shares is not None
        self.plans = []
        self.most_in_flight = 0
        self._results = deque()
        self._forwarded = None
        self._junk = count(1 << 40)

    @property
    def rows(self):
        return sum(chunk.count for plan in self.plans for chunk in plan.chunks)

    def forward(self, plan):
        self._check_limits(plan)
        memory = self.memory
        for admission in plan.admissions:
            memory.admissions[admission.slot] = admission
            memory.tokens[admission.slot] = {}
            memory.tables[admission.slot] = [{} for _ in self.capacity.windows]
        for write in plan.token_writes:
            memory.tokens[write.slot].update(enumerate(write.tokens, write.position))
        for write in plan.page_writes:
            assert write.pages and all(0 <= page < self.capacity.pages for page in write.pages)
            memory.tables[write.slot][write.group].update(enumerate(write.pages, write.index))
        memory.pages.update({to: self._page(source).copy() for source, to in plan.page_copies})
        written = [place for chunk in plan.chunks for place in self._store(chunk)]
        assert len(written) == len(set(written)), "two rows wrote one place"
        self._forwarded = plan
        self.plans.append(plan)

    def sample(self, masks=None):
        plan, self._forwarded = self._forwarded, None
        tokens, logprobs, confidence = [], {}, []
        for chunk in plan.chunks:
            admission, known = self.memory.admissions[chunk.slot], self.memory.tokens[chunk.slot]
            stop = chunk.start + chunk.count
            for position in range(stop - chunk.outputs, stop):
                read = [self._read(chunk.slot, *group, position) for group in enumerate(self.capacity.windows)]
                token, logprob = choose(read, known, position, admission, self.rule)
                if masks and len(tokens) in masks:
                    token = nearest_allowed(token, masks[len(tokens)])
                if self.accuracy is not None:
                    token, sureness = self._blur(token, logprob)
                    confidence.append(sureness)
                if admission.sampling.logprobs is not None:
                    logprobs[len(tokens)] = logprob
                tokens.append(token)
            known.update(enumerate(tokens[len(tokens) - chunk.outputs :], stop - chunk.outputs + 1))
        self._results.append(StepResult(tokens, logprobs, self.cost(plan), confidence))
        self.most_in_flight = max(self.most_in_flight, len(self._results))

    def result(self):
        return self._results.popleft()

    def _blur(self, token, logprob):
        """Half of the drafts are sure and nearly always right; the others make up the accuracy."""
        luck = int(-logprob.value * 2**32)
        spread = min(self.accuracy, 1 - self.accuracy) * 0.9
        sureness = self.accuracy + (spread if luck % 2 else -spread)
        return (token if luck // 2 % 1000 < sureness * 1000 else (token + 1) % VOCABULARY), sureness

    def _check_limits(self, plan):
        capacity = self.capacity
        assert self._forwarded is None and len(self._results) < capacity.plans_in_flight
        assert 0 < len(plan.chunks) == len({chunk.slot for chunk in plan.chunks})
        assert len(plan.admissions) == len({admission.slot for admission in plan.admissions})
        assert len(plan.page_copies) == len({to for _, to in plan.page_copies})
        assert sum(chunk.count for chunk in plan.chunks) <= capacity.step_tokens
        assert sum(chunk.outputs for chunk in plan.chunks) <= capacity.step_outputs
        assert not (self.shared and plan.admissions)
        for chunk in plan.chunks:
            assert 0 <= chunk.slot < capacity.slots and chunk.count > 0 and 0 <= chunk.outputs <= chunk.count
            assert chunk.start + chunk.count < capacity.context

    def _page(self, page):
        if page not in self.memory.pages:
            self.memory.pages[page] = [next(self._junk)] * PAGE_TOKENS
        return self.memory.pages[page]

    def _store(self, chunk):
        tokens = self.memory.tokens[chunk.slot]
        for group, table in enumerate(self.memory.tables[chunk.slot]):
            index, offset = divmod(chunk.start - 1, PAGE_TOKENS)
            digest = self._page(table[index])[offset] if chunk.start else group
            for position in range(chunk.start, chunk.start + chunk.count):
                index, offset = divmod(position, PAGE_TOKENS)
                # A low-bit copy stores negatives, which it can read and which spoil the model's answer.
                digest = mix(abs(digest) if self.shared else digest, tokens[position])
                self._page(table[index])[offset] = -digest if self.shared else digest
                yield table[index], offset

    def _read(self, slot, group, window, position):
        table, first = self.memory.tables[slot][group], first_read(position, window)
        places = []
        for index in range(first // PAGE_TOKENS, position // PAGE_TOKENS + 1):
            places += self._page(table[index])
        places = places[first % PAGE_TOKENS :][: position + 1 - first]
        return map(abs, places) if self.shared else places
