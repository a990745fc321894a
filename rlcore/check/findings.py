"""What ``loss.check`` returns."""

from __future__ import annotations

from dataclasses import dataclass

from rlcore.batch.keys import Key


@dataclass(frozen=True)
class Finding:
    """One thing that ``loss.check`` found.

    Attributes:
        kind: "error", "all_masked", "non_finite", "illegal_action", "log_prob_mismatch", "shuffled",
            "time_limit_as_termination", "reset_observation", "filler_step", "stand_in", "wrong_declaration",
            "hidden_encoder", "no_updater" or "no_gradient".
        key: the entry concerned, if there is one.
        problem: what is wrong.
        fix: what to do.
    """

    kind: str
    key: Key | None
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"[{self.kind}] {self.problem} {self.fix}"
