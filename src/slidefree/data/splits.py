"""Splits by patient, slide or volume. No group is ever on two sides."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from slidefree.errors import InputError

SPLITS = "train", "validation", "test"
SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
HELD_OUT = 0.1  # Of the groups, for validation and again for testing.


@dataclass(frozen=True)
class Member:
    group: str
    split: str  # As the user wrote it, or empty.
    where: str  # For messages, such as a table's line.


def assign_splits(members: Sequence[Member]) -> list[str]:
    """Each member's split. If the user gave any, the groups without one train. Otherwise a tenth is held out twice."""
    given: dict[str, tuple[str, str]] = {}
    for member in members:
        if not member.split:
            continue
        if (split := SPELLINGS.get(member.split.casefold())) is None:
            raise InputError(f"{member.where}: the split is {member.split!r}. Write one of {', '.join(SPLITS)}.")
        first, where = given.setdefault(member.group.casefold(), (split, member.where))
        if first != split:
            raise InputError(
                f"{member.where}: {member.group} is in {split} here and in {first} at {where}. Keep it in one split."
            )
    chosen = {group: split for group, (split, _) in given.items()}
    if not chosen:
        # By hash, so that neither the rows' order nor the names' decides.
        groups = sorted(
            {m.group.casefold() for m in members}, key=lambda group: hashlib.sha256(group.encode()).digest()
        )
        count = max(1, round(HELD_OUT * len(groups)))
        held_out = ["validation"] * count * (len(groups) >= 3) + ["test"] * count * (len(groups) >= 5)
        chosen = dict(zip(groups, held_out, strict=False))
    return [chosen.get(member.group.casefold(), "train") for member in members]
