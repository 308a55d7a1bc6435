"""A grammar such as "complete 30": what it allows depends on every token so far, and it ends so after 30 of them."""

from scheduler.constraint import Allowed, ConstraintError
from tests.scheduler.fake_runner import VOCABULARY, mix


def bits(tokens):
    return sum(1 << token for token in tokens).to_bytes(8, "little")


class FakeConstraint:
    def __init__(self, grammar, is_late=lambda: False):
        self.ending, length = grammar.split()
        self.length, self.is_late, self.taken = int(length), is_late, []

    def ready(self):
        return not self.is_late()

    def wait(self):
        pass

    def allowed(self, drafts):
        if self.ending == "fail-mask" and len(self.taken) == self.length:
            raise ConstraintError("too hard")
        masks = []
        for count in range(len(drafts) + 1):
            taken = self.taken + drafts[:count]
            masks.append(Allowed(bits(self._next(taken)), len(taken) % 10 < 3 or len(taken) >= self.length))
            if count < len(drafts) and (drafts[count] not in self._next(taken) or self.is_late()):
                break
        return masks

    def forced(self):
        tokens = []
        while len(only := self._next(self.taken + tokens)) == 1:
            tokens += only
        return tokens

    def advance(self, token):
        assert token in self._next(self.taken)
        self.taken.append(token)
        if self.ending == "fail-token" and len(self.taken) == self.length:
            raise ConstraintError("too hard")
        return len(self.taken) == self.length and self.length % 2 == 0  # else only the next mask shows it

    def _next(self, taken):
        if len(taken) >= self.length:
            return []
        odd_one = mix(*taken) % VOCABULARY
        return [odd_one] if len(taken) % 10 >= 6 else [token for token in range(VOCABULARY) if (token + odd_one) % 5]
