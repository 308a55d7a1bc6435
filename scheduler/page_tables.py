"""Gives sequences their pages: shared or copied from the prefix cache, or new as they grow.

Plans take effect in order, so a page counts as filled once its plan is launched, and can be given to another
sequence while a plan in flight still uses it.
"""

from msgspec import Struct

from scheduler.page_pool import PagePool
from scheduler.plan import PAGE_TOKENS, Capacity, PageWrite, StepPlan, pages_for
from scheduler.sequence import Sequence

MIN_SHARED_TOKENS = 8  # fewer are not worth a page copy or a wait
GROWTH_TOKENS = 128  # admission leaves each running sequence room for this much more output


def first_page_read(position: int, window: int | None) -> int:
    return 0 if window is None else max(position - window + 1, 0) // PAGE_TOKENS


def shareable(tokens: int) -> int:
    """How many of this many computed tokens a hit can supply."""
    return tokens if tokens % PAGE_TOKENS >= MIN_SHARED_TOKENS else tokens - tokens % PAGE_TOKENS


class Hit(Struct, frozen=True):
    """The start of a sequence that the cache can supply."""

    tokens: int
    tables: list[list[int]]  # for each group, the full pages to share; -1 where its window has passed
    sources: list[int]  # for each group, the page to copy the remaining tokens from; empty if there are none


class PageTables:
    def __init__(self, capacity: Capacity) -> None:
        self.pool = PagePool(capacity.pages)
        self._promised = 0  # pages that running sequences will soon ask for
        self._windows = capacity.windows
        self._most_held = [capacity.window_pages(window) for window in capacity.windows]
        self._shared = not capacity.own_cache_chunk

    @property
    def unpromised(self) -> int:
        return self.pool.free - self._promised

    def find(self, sequence: Sequence, limit: int) -> Hit:
        """The longest start, of at most `limit` tokens, for which every group has the pages that it still reads."""
        found: list[list[int]] = [[] for _ in self._windows]
        earliest = 0  # from which position on no group reads a page that is missing
        best: tuple[int, list[int]] = (0, [])
        for index in range(limit // PAGE_TOKENS + 1):
            start, parent, tokens = index * PAGE_TOKENS, sequence.hash_before(index), sequence.page_bytes(index, limit)
            matches = [self.pool.closest((group, parent), tokens) for group in range(len(found))]
            common = min(min(matches)[0], PAGE_TOKENS - 1)
            if common >= MIN_SHARED_TOKENS and start + common >= earliest:
                best = (start + common, [page for _, page in matches])
            elif start >= earliest:
                best = (start, [])
            for pages, window, (count, page) in zip(found, self._windows, matches, strict=True):
                pages.append(page)
                if count < PAGE_TOKENS:
                    earliest = max(earliest, limit + 1 if window is None else start + PAGE_TOKENS + window - 1)
            if earliest > limit:
                break
        length, sources = best
        firsts = self._firsts(length)
        tables = [[-1] * at + pages[at : length // PAGE_TOKENS] for at, pages in zip(firsts, found, strict=True)]
        return Hit(length, tables, sources)

    def _firsts(self, position: int) -> list[int]:
        return [first_page_read(position, window) for window in self._windows]

    def pages_to_admit(self, sequence: Sequence, hit: Hit) -> int:
        idle = sum(page >= 0 and not self.pool.references[page] for table in hit.tables for page in table)
        return idle + len(hit.sources) + self._pages_ahead(sequence, pages_for(hit.tokens), self._firsts(hit.tokens))

    def attach(self, sequence: Sequence, hit: Hit, plan: StepPlan) -> None:
        sequence.tables = hit.tables
        sequence.first_held = self._firsts(hit.tokens)
        sequence.planned = hit.tokens
        sequence.published = hit.tokens // PAGE_TOKENS
        sequence.room = pages_for(hit.tokens) * PAGE_TOKENS
        for table, first in zip(sequence.tables, sequence.first_held, strict=True):
            for page in table[first:]:
                self.pool.hold(page)
        for source in hit.sources:
            self.pool.touch(source)
        for group, source in enumerate(hit.sources):
            page = self.pool.allocate()
            sequence.tables[group].append(page)
            if page != source:  # evicting the source leaves its tokens just where they are wanted
                plan.page_copies.append((source, page))
        for group, (table, first) in enumerate(zip(sequence.tables, sequence.first_held, strict=True)):
            if first < len(table):
                plan.page_writes.append(PageWrite(sequence.slot, group, first, table[first:]))
        self._promise(sequence)

    def advance(self, sequence: Sequence) -> None:
        """Publish the pages that launched plans fill, and give back those that a window has passed."""
        self._publish(sequence, min(sequence.planned, len(sequence.tokens)) // PAGE_TOKENS * PAGE_TOKENS)
        for group, window in enumerate(self._windows):
            first = min(first_page_read(sequence.planned, window), sequence.published)
            for page in sequence.tables[group][sequence.first_held[group] : first]:
                self.pool.release(page)
            sequence.first_held[group] = first
        self._promise(sequence)

    def publish_all(self, sequence: Sequence) -> None:
        """Publish the last, part-filled page too."""
        self._publish(sequence, min(sequence.planned, len(sequence.tokens)))

    def _publish(self, sequence: Sequence, limit: int) -> None:
        for index in range(sequence.published, pages_for(shareable(limit)) if self._shared else 0):
            parent, tokens = sequence.hash_before(index), sequence.page_bytes(index, limit)
            for group, table in enumerate(sequence.tables):
                self.pool.publish((group, parent), tokens, table[index])
        sequence.published = limit // PAGE_TOKENS

    def grow(self, sequence: Sequence, stop: int, plan: StepPlan) -> bool:
        """Make the tables cover the positions before `stop`, if the pool has the pages."""
        if stop <= sequence.room:
            return True
        have, want = sequence.room // PAGE_TOKENS, pages_for(stop)
        if (want - have) * len(self._windows) > self.pool.free:
            return False
        for group, table in enumerate(sequence.tables):
            pages = [self.pool.allocate() for _ in range(have, want)]
            table += pages
            plan.page_writes.append(PageWrite(sequence.slot, group, have, pages))
        sequence.room = want * PAGE_TOKENS
        self._promise(sequence)
        return True

    def release(self, sequence: Sequence) -> None:
        self.publish_all(sequence)
        # Last page first: a page is of use only while those before it are cached, so they must outlast it.
        for index in reversed(range(min(sequence.first_held), sequence.room // PAGE_TOKENS)):
            for table, first in zip(sequence.tables, sequence.first_held, strict=True):
                if index >= first:
                    self.pool.release(table[index])
        self._promised -= sequence.pages_promised

    def _pages_ahead(self, sequence: Sequence, have: int, firsts: list[int]) -> int:
        """The most pages that a sequence adds to those it holds while it reads its tokens and grows a little."""
        stop = min(len(sequence.tokens) + GROWTH_TOKENS, sequence.end) if self._shared else sequence.end
        ends = (min(pages_for(stop), first + most) for first, most in zip(firsts, self._most_held, strict=True))
        return sum(max(end - have, 0) for end in ends)

    def _promise(self, sequence: Sequence) -> None:
        pages = self._pages_ahead(sequence, sequence.room // PAGE_TOKENS, sequence.first_held)
        self._promised += pages - sequence.pages_promised
        sequence.pages_promised = pages
