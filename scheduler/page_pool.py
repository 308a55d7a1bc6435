"""Reference-counted pages, and the prefix cache that finds them again by their tokens."""

from bisect import bisect_left, insort
from collections import OrderedDict

from scheduler.sequence import common_tokens

Parent = tuple[int, bytes]  # a group of layers, and the hash of all that comes before a page


class PagePool:
    def __init__(self, pages: int) -> None:
        self.total = pages
        self.references = [0] * pages
        self._blank = list(range(pages - 1, -1, -1))  # a stack, so that memory is touched only as it is needed
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and held by nobody, least recently used first
        # Sorted by tokens, so the page with the longest common start is a neighbour of where a query would go.
        self._children: dict[Parent, list[tuple[bytes, int]]] = {}
        self._cached: dict[int, tuple[Parent, bytes]] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if not self._blank:
            self._forget(next(iter(self._idle)))
        page = self._blank.pop()
        self.references[page] = 1
        return page

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self.references[page] += 1

    def release(self, page: int) -> None:
        self.references[page] -= 1
        if self.references[page] == 0:
            if page in self._cached:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def touch(self, page: int) -> None:
        if page in self._idle:
            self._idle.move_to_end(page)

    def closest(self, parent: Parent, tokens: bytes) -> tuple[int, int]:
        """The most leading tokens that a cached page has in common with these, and that page."""
        children = self._children.get(parent, [])
        at = bisect_left(children, (tokens,))
        neighbours = children[max(at - 1, 0) : at + 1]
        return max(((common_tokens(tokens, cached), page) for cached, page in neighbours), default=(0, -1))

    def publish(self, parent: Parent, tokens: bytes, page: int) -> None:
        """Record what a held page starts with. Its holder may add to it, and publish it again."""
        if page in self._cached:
            self._forget(page)
        children = self._children.get(parent, [])
        at = bisect_left(children, (tokens,))
        for cached, other in children[max(at - 1, 0) : at + 1]:
            if other in self._idle and tokens.startswith(cached):
                self._forget(other)  # this page serves every request that the other would
            elif cached == tokens:
                return
        insort(self._children.setdefault(parent, []), (tokens, page))
        self._cached[page] = (parent, tokens)

    def _forget(self, page: int) -> None:
        parent, tokens = self._cached.pop(page)
        children = self._children[parent]
        del children[bisect_left(children, (tokens, page))]
        if not children:
            del self._children[parent]
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)
