"""Chooses what each step computes: streams first, then admissions, then prompts."""

from collections import Counter
from collections.abc import Callable

from msgspec import Struct, structs

from scheduler.following import Leaders
from scheduler.messages import Started, Stats
from scheduler.pacing import Pacer
from scheduler.page_tables import PageTables, shareable
from scheduler.plan import PAGE_TOKENS, Admission, Capacity, Chunk, StepPlan, TokenWrite
from scheduler.sequence import Sequence
from scheduler.waiting import WaitingQueue

READERS_AHEAD = 16  # a caller's prompts admitted even when a step cannot read them all, so that short can pass long
ADMITTED_TOKENS = 1 << 17  # a step stops admitting after this many: even cached ones must be hashed and copied


class Step(Struct):
    """A plan, and whose its chunks are: first one for each of `streams`, then one for each of `readers`."""

    plan: StepPlan
    streams: list[Sequence] = []
    readers: list[Sequence] = []
    started: dict[int, Started] = {}  # by id
    drafts: dict[Sequence, list[int]] = {}  # the tokens after a stream's last, which its chunk checks
    draft_seconds: float = 0.0
    # For each constrained sequence that samples here, the masks of as many of its rows as can be used.
    masks: dict[Sequence, list[bytes | None]] = {}


class Planner:
    def __init__(self, capacity: Capacity) -> None:
        self.pages = PageTables(capacity)
        self.pacer = Pacer(capacity)
        self.queue = WaitingQueue()
        self.sequences: dict[int, Sequence] = {}  # all that have not ended
        # Dictionaries serve as ordered sets, oldest first.
        self.readers: dict[Sequence, None] = {}  # running, with known tokens still to compute
        self.streams: dict[Sequence, None] = {}  # running, one new token a step
        self.on_release: Callable[[Sequence], None] | None = None  # told of each sequence that gives up its slot
        self._leader_of: dict[Sequence, Sequence] = {}  # for each sequence that waits for another's prompt
        self._capacity = capacity
        # Every running sequence must be able to get a row in every step.
        self._free_slots = list(reversed(range(min(capacity.slots, capacity.step_tokens))))
        self._blocked: tuple[Sequence, int] | None = None  # the first in the queue and the pages that it waits for
        self._preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        self.queue.push(sequence)

    def remove(self, sequence: Sequence) -> None:
        sequence.live = False
        del self.sequences[sequence.id]
        if sequence.slot >= 0:
            self.readers.pop(sequence, None)
            self.streams.pop(sequence, None)
            self._free_slots.append(sequence.slot)
            self.queue.count_running(sequence, -1)
            self.pages.release(sequence)
            if self.on_release:
                self.on_release(sequence)
            self._wake_followers(sequence)
        elif sequence in self._leader_of:
            self._stop_following(sequence)
        else:
            self.queue.remove(sequence)

    def plan(self) -> Step | None:
        """The next step, which the caller must launch; None if nothing can be done before a result arrives."""
        step = Step(StepPlan([], [], [], [], []))
        self._make_way()
        self._plan_streams(step)
        self._admit(step)
        if self.readers:
            self._plan_readers(step)
        return step if step.plan.chunks else None

    def stats(self) -> Stats:
        running = [*self.streams, *self.readers]
        pool = self.pages.pool
        used = pool.total - pool.free
        empty = sum([sequence.room - sequence.planned for sequence in running]) * len(self._capacity.windows)
        waiting = len(self.sequences) - len(running)
        return Stats(len(running), waiting, used, pool.total, used * PAGE_TOKENS - empty, self._preemptions)

    def _plan_streams(self, step: Step) -> None:
        chunks, streams = step.plan.chunks, step.streams
        for sequence in list(self.streams):
            position = sequence.planned
            if position == sequence.end or not sequence.live:
                continue
            if sequence.constraint and not sequence.constraint.ready():
                continue
            on_new_page = position == sequence.room or position // PAGE_TOKENS > sequence.published
            if on_new_page and not self._make_room(sequence, position + 1, step.plan):
                continue
            sequence.planned = position + 1
            chunks.append(Chunk(sequence.slot, position, 1, 1))
            streams.append(sequence)

    def _plan_readers(self, step: Step) -> None:
        for reader, count in self.pacer.share(self.readers, len(step.streams)).items():
            start, stop = reader.planned, reader.planned + count
            if count and reader.live and self._make_room(reader, stop, step.plan):
                reader.planned = stop
                outputs = max(stop - max(start, reader.first_output), 0)
                step.plan.chunks.append(Chunk(reader.slot, start, count, outputs))
                step.readers.append(reader)
        for reader in step.readers:
            self.pages.publish_all(reader)
            self._wake_followers(reader)
            if not reader.unread:
                del self.readers[reader]
                self.streams[reader] = None

    def _make_room(self, sequence: Sequence, stop: int, plan: StepPlan) -> bool:
        """Preempt the newest until the pages are there. False if that came to the sequence itself.

        Streams are planned before readers, and each oldest first, so a victim never has a chunk in this plan.
        """
        self.pages.advance(sequence)
        while sequence.live and not self.pages.grow(sequence, stop, plan):
            self._preempt(next(reversed(self.readers or self.streams)))
        return sequence.live

    def _make_way(self) -> None:
        """Take a slot or a claim from the caller that holds the most, if that keeps out one that holds fewer."""
        running = self.queue.running
        if not self.queue or not running or self._capacity.own_cache_chunk:
            return
        first, [(largest, held)] = self.queue.first(), running.most_common(1)
        kept_out = len(self._free_slots) <= len(self._leader_of) or self._lacks_pages(first)
        # With a difference of one, the two would only trade places for ever.
        if kept_out and held >= running[first.request.caller] + 2:
            newest_first = reversed([*self.streams, *self.readers, *self._leader_of])
            self._preempt(next(each for each in newest_first if each.request.caller == largest))

    def _preempt(self, victim: Sequence) -> None:
        self.remove(victim)
        self.add(victim.restarted())
        self._preemptions += 1

    def _lacks_pages(self, sequence: Sequence) -> bool:
        return self._blocked is not None and self._blocked[0] is sequence and self._blocked[1] > self.pages.unpromised

    def _admit(self, step: Step) -> None:
        unread, examined = sum(reader.unread for reader in self.readers), 0
        leaders, reading = Leaders(self.readers), Counter(reader.request.caller for reader in self.readers)
        while (
            self.queue
            and len(self._free_slots) > len(self._leader_of)  # a follower keeps its claim to a slot
            and examined < ADMITTED_TOKENS
            and (unread < self._capacity.step_tokens or reading[self.queue.first().request.caller] < READERS_AHEAD)
        ):
            sequence = self.queue.first()
            if self._lacks_pages(sequence):
                return
            self._blocked = None
            sequence.first_output = sequence.scored if sequence.scoring else len(sequence.tokens) - 1
            # Turns of one conversation that arrive together follow each other, and need not search the cache each time.
            if (awaited := shareable(sequence.awaited)) and self._follow(sequence, awaited, leaders):
                examined += sequence.awaited - awaited
                continue
            examined += len(sequence.tokens)
            hit = self.pages.find(sequence, sequence.first_output)
            if self._follow(sequence, hit.tokens, leaders):
                continue
            pages = self.pages.pages_to_admit(sequence, hit)
            if pages > self.pages.unpromised:
                self._blocked = (sequence, pages)  # none behind it passes, or a long prompt could wait for ever
                return
            self.queue.remove(sequence)
            self.readers[sequence] = None
            sequence.slot = self._free_slots.pop()
            self.queue.count_running(sequence, 1)
            self.pages.attach(sequence, hit, step.plan)
            leaders.add(sequence)
            _write_admission(sequence, step.plan)
            unread += sequence.unread
            reading[sequence.request.caller] += 1
            if not sequence.started:
                sequence.started = True
                step.started[sequence.id] = Started(sequence.id, hit.tokens)

    def _follow(self, sequence: Sequence, cached: int, leaders: Leaders) -> bool:
        """Set a sequence aside if a reader is about to compute the tokens that it needs next."""
        if self._capacity.own_cache_chunk or not (found := leaders.find(sequence, cached)):
            return False
        leader, shared = found
        self.queue.remove(sequence)
        self.queue.count_running(sequence, 1)
        self._leader_of[sequence] = leader
        leader.followers[sequence] = sequence.awaited = shared
        return True

    def _wake_followers(self, leader: Sequence) -> None:
        for follower, position in list(leader.followers.items()):
            if position <= leader.planned or not leader.live:
                self._stop_following(follower)
                self.queue.push(follower)

    def _stop_following(self, follower: Sequence) -> None:
        del self._leader_of.pop(follower).followers[follower]
        self.queue.count_running(follower, -1)


def _write_admission(sequence: Sequence, plan: StepPlan) -> None:
    request, sampling = sequence.request, sequence.request.sampling
    if request.score_prompt and sampling.logprobs is None:
        sampling = structs.replace(sampling, logprobs=0)
    if sequence.constraint:
        sampling = structs.replace(sampling, min_tokens=0)  # its masks see to that
    plan.admissions.append(Admission(sequence.slot, len(request.prompt), request.choice, sampling))
    plan.token_writes.append(TokenWrite(sequence.slot, 0, sequence.tokens.copy()))
