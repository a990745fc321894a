"""An eager and a compiled learner that are given the same batches and changes, and must stay equal."""

import warnings

import pytest
import torch
from peers import require
from torch.testing import assert_close

import rlcore
from rlcore.training.compiled import inductor
from rlcore.training.compiled.rewrites import rewritten


@pytest.fixture
def traced(monkeypatch):
    """Run each graph as it would go to the compiler, with no compiler."""
    require("torch 2.13", "the compiled step")
    monkeypatch.setattr(inductor, "compile_graph", lambda graph, _: rewritten(graph))
    monkeypatch.setattr(inductor, "compile_body", lambda graph, _: lambda x, body=rewritten(graph): body(*x))  # noqa: B008
    monkeypatch.setattr(inductor, "lacks_compiler", lambda: False)


class Twins:
    """``make`` returns a loss, and ``options`` the learner's, given that loss."""

    def __init__(self, make, options=lambda _: {}, tolerance=1e-8, **plain):
        self.learners, self.tolerance, self.turn = [], tolerance, 0
        for compile in (False, True):
            torch.manual_seed(0)
            loss = make()
            given = {**plain, **options(loss)}
            if (
                "optimizer" not in given
            ):  # With Adam's usual eps, the rounding error of a zero gradient is a whole step.
                given = {"lr": 1e-2, **given}
            self.learners.append(rlcore.Learner(loss, compile=compile, **given))
            for group in [group for one in self.learners[-1].optimizers for group in one.param_groups]:
                group.update({"eps": 1e-3} if "eps" in group else {})
        self.eager, self.compiled = self.learners

    @property
    def counts(self):
        return self.compiled._compiled.counts

    def change(self, function):
        for learner in self.learners:
            torch.manual_seed(self.turn)
            function(learner)

    def step(self, batch):
        self.turn += 1
        results = []
        for learner in self.learners:
            torch.manual_seed(self.turn)
            own = batch.clone()
            out, handed_on = learner.step(own).to_dict(), learner.handed_on
            moments = [one.state_dict()["state"] for one in learner.optimizers]
            data = {"batch": own.to_dict(), "handed on": None if handed_on is None else handed_on.to_dict()}
            results.append(
                {**data, "out": out, "loss": learner.loss.state_dict(), "moments": moments, "noise": torch.rand(1)}
            )
        assert_close(results[1], results[0], rtol=self.tolerance, atol=self.tolerance, equal_nan=True)
        assert self.eager.steps == self.compiled.steps
        return results[1]["out"]

    def run(self, batch, steps=6):
        """Do several steps, each on a new batch, and return what the learner said of its graphs."""
        with warnings.catch_warnings(record=True, action="always") as said:
            for _ in range(steps):
                self.step(batch())
        return [str(one.message) for one in said if "compile=True" in str(one.message)]
