"""Drafts the tokens that a grammar leaves no choice about, such as a property's name."""

from scheduler.sequence import Sequence
from scheduler.speculation.drafting import Draft, Round
from scheduler.speculation.estimates import Acceptance

MOST_DRAFTS = 15


class ForcedDrafter:
    def __init__(self) -> None:
        self._acceptance = Acceptance(prior=1.0)

    def draft(self, round: Round, length: int | None) -> None:
        for sequence in round.streams:
            if sequence.constraint and (tokens := sequence.constraint.forced()):
                draft = Draft(sequence)
                for token in tokens[: min(length or MOST_DRAFTS, sequence.end - sequence.planned)]:
                    draft.add(token, self._acceptance)
                round.offer(draft)

    def forget(self, sequence: Sequence) -> None:
        """It keeps nothing for a sequence."""
