"""One request in flight."""

import asyncio
from collections.abc import Callable

from server.choice import Choice
from server.errors import ApiError
from server.events import Event, GenerationRequest, Usage
from server.stops import StopStrings
lazy from server.vocabulary import Vocabulary

VALUES_A_TURN = 5000  # tokens and alternatives that one reply may write before the others have the event loop


class Generation:
    """One request's events, until its reply takes them."""

    def __init__(self, request: GenerationRequest, vocabulary: Vocabulary) -> None:
        self.request = request
        stops = StopStrings(request.stop_strings, request.include_stop)
        self.unfinished = request.sequences
        self.choices = [Choice(index, request, stops, vocabulary) for index in range(self.unfinished)]
        self.sequence_ids: list[int] = []
        self.cached_tokens = [0] * len(request.prompts)
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self.events: list[Event] = []
        self.unsent = 0  # tokens, and their alternatives, in those events
        self.unsent_echo = 0  # the most of them that can be an echo's, which has its own limits
        self.on_events: Callable[[], bool] | None = (
            None  # told of more until the end, and says if it wants another turn
        )
        self.ended = asyncio.Event()
        self.error: ApiError | None = None

    def take_events(self) -> list[Event]:
        """All of them, or the first few of very many. A share of those, so that writing keeps up with any engine."""
        events = self.events
        if self.unsent <= VALUES_A_TURN or not events:
            self.events, self.unsent, self.unsent_echo = [], 0, 0
            return events
        taken = events[: len(events) * max(VALUES_A_TURN, self.unsent // 16) // self.unsent + 1]
        self.unsent -= self.unsent * len(taken) // len(events)
        self.unsent_echo = min(self.unsent_echo, self.unsent)
        del events[: len(taken)]
        return taken

    @property
    def usage(self) -> Usage:
        prompt_tokens = sum(len(prompt.tokens) for prompt in self.request.prompts)
        reasoning_tokens = sum(choice.reasoning_tokens for choice in self.choices)
        completion_tokens = sum(choice.token_count for choice in self.choices)
        return Usage(prompt_tokens, sum(self.cached_tokens), completion_tokens, reasoning_tokens)

    def usage_of(self, index: int) -> Usage:
        """Of one choice, so far."""
        choice, cached_tokens = self.choices[index], self.cached_tokens[index // self.request.choices]
        return Usage(len(choice.prompt.tokens), cached_tokens, choice.token_count, choice.reasoning_tokens)
