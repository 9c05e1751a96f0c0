"""The processes of `accelerate launch`, sharing one job. All of them compute, and the first one writes."""

import atexit
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from slidefree.errors import InputError


class _SharedError(InputError):
    """Every process is raising it."""


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def writes(self) -> bool:
        return self.rank == 0

    def exchange(self, value: Any, *, failure: str | None = None) -> list[Any]:
        """Everyone's value. All messages have one form, so a failure reaches the others wherever they wait."""
        messages: list[Any] = [(value, failure)] * self.size
        if self.size > 1:
            dist.all_gather_object(messages, (value, failure), self.group)
        if failures := [text for _, text in messages if text is not None]:
            raise _SharedError(failures[0])
        return [own for own, _ in messages]

    def decide[Result](self, question: Callable[[], Result]) -> Result:
        """The writer's answer, as only it may look at the output."""
        answer: Result = self.exchange(question() if self.writes else None)[0]
        return answer

    @contextmanager
    def together(self) -> Iterator[None]:
        """All finish the block, or all raise the same error."""
        try:
            yield
        except InputError as error:
            if self.size > 1 and not isinstance(error, _SharedError):
                self.exchange(None, failure=str(error))
            raise
        self.exchange(None)

    def share[Item, Result](
        self, work: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item]
    ) -> Iterator[Result]:
        """What `work(items)` would give, one result for each item and in their order."""
        own = iter(work(items[self.rank :: self.size]))
        for first in range(0, len(items), self.size):
            yield from self.exchange(next(own, None))[: len(items) - first]

    def write[Result](self, writer: Callable[[Iterable[Result]], object], parts: Iterable[Result]) -> None:
        """The others only do their share of the parts."""
        if self.writes:
            writer(parts)
        else:
            deque(parts, maxlen=0)


ALONE = Team()


def _leave() -> None:
    """Gloo's threads abort the process if they outlive the interpreter."""
    _launched.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def _launched() -> Team:
    from accelerate import PartialState
    from accelerate.utils import parse_flag_from_env

    state = PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.cuda.is_available())
    atexit.register(_leave)
    return Team(state.process_index, state.num_processes, dist.new_group(backend="gloo"))


def team_for(out: object) -> Team:
    """The launched processes, if all of them were given this output. Call it before a model is loaded."""
    if out is None or int(os.environ.get("WORLD_SIZE", 1)) < 2:
        return ALONE
    return _launched() if len(set(_launched().exchange(str(out)))) == 1 else ALONE
