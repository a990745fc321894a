"""Runs a loss beside its formula, and compares outputs, gradients, priority and state.

A formula takes a ``Model``, a ``Batch`` and the loss's options, whose defaults it states itself. It returns the outputs
by name, and under "priority" what the loss writes into the batch.
"""

import copy
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributions as D
from cases import CASES
from tensordict import TensorDict
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

TOLERANCE = {"rtol": 1e-10, "atol": 1e-10}


@dataclass
class Formula:
    function: Callable
    names: list
    settings: tuple
    when: Callable

    def __call__(self, *args, **options):
        return self.function(*args, **options)


def formula(names, *settings, when=lambda case: True):
    """Mark the formula of the rows with these names, and say what to try besides the rows' own variants."""
    return lambda function: Formula(function, names.split(), settings, when)


class RepeatedNoise(TorchFunctionMode):
    """A draw depends on its size only, so the order of draws is free. Unlike in ``FixedNoise``, samples differ."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        if name == "randperm":
            return torch.arange(len(result)).roll(1)
        if name in ("randn", "randn_like", "normal_", "rand", "rand_like"):
            draw = torch.rand if name in ("rand", "rand_like") else torch.randn
            noise = draw(result.numel(), generator=torch.Generator().manual_seed(1), dtype=result.dtype)
            result.copy_(noise.view(result.shape))
        return result


def distance(x, y, kind):
    d = (x - y).abs()
    return {"l1": d, "l2": d**2, "smooth_l1": torch.where(d < 1, d**2 / 2, d - 0.5)}[kind]


def normal(loc, scale):
    return D.Independent(D.Normal(loc, scale), 1)


def draw(pi, *count):
    """Return reparameterised actions and their log-probabilities."""
    action = pi.rsample(count)
    return action, pi.log_prob(action)


def pick(values, index):
    return values.take_along_dim(index.expand(values.shape[:-1])[..., None], -1)[..., 0]


def call(module, *inputs):
    """Make the ordinary call, and return the module's distribution, values or action."""
    data = module(TensorDict(dict(zip(module.in_keys, inputs, strict=True))))
    out = {key if isinstance(key, str) else key[-1]: data[key] for key in module.out_keys}
    if "loc" in out:
        return D.TransformedDistribution(normal(out["loc"], out["scale"]), D.TanhTransform(cache_size=1))
    if "logits" in out:
        return D.Categorical(logits=out["logits"])
    names = ("action_value", "state_action_value", "state_value", "chosen_action_value", "joint_value", "action")
    return next(out[name] for name in names if name in out).squeeze(-1)


class Net:
    """A network as a function of tensors. An ensemble's values are stacked along a first dimension."""

    def __init__(self, model, name, count=None, kind="trained"):
        self.model, self.name, self.count, self.kind = model, name, count, kind

    @cached_property
    def members(self):
        indices = range(self.count or 1)
        if self.kind == "target":
            homes = [f"target_{self.name}.{i}" for i in indices]
        else:
            homes = [f"{self.name}_others.{i - 1}" if i else self.name for i in indices]
        return [self.model.module(self.name, home, frozen=self.kind != "trained") for home in homes]

    def __call__(self, *inputs):
        results = [call(member, *inputs) for member in self.members]
        return results[0] if self.count is None else torch.stack(results)

    @cached_property
    def frozen(self):
        """The same weights, which get no gradient."""
        return Net(self.model, self.name, self.count, "frozen")

    def target(self, delayed=True):
        return Net(self.model, self.name, self.count, "target") if delayed else self.frozen


class Model:
    """A copy of a loss's state dict, and copies of its modules that compute with it."""

    def __init__(self, loss, assigned=(), trainer="both", shared=None):
        self.loss, self.assigned, self.trainer = loss, assigned, trainer
        self.state = copy.deepcopy(loss.state_dict(keep_vars=True))
        self.unread = {".".join(name.split(".")[:2]) for name in self.state if re.match(r"target_\w+\.", name)}
        self.shared = set() if shared is None else set(shared.parameters())

    def module(self, name, home=None, frozen=False):
        module, memo = getattr(self.loss, name), {}
        self.unread.discard(home)
        trains_shared = self.trainer in ("both", "actor" if name in ("actor_network", "flow_policy") else "critics")
        for key, own in module.state_dict(keep_vars=True).items():
            tensor = self.state[f"{home or name}.{key}"]
            memo[id(own)] = tensor.detach() if frozen or (own in self.shared and not trains_shared) else tensor
        return copy.deepcopy(module, memo)

    def net(self, name, count=None):
        return Net(self, name, count)

    def own(self, name, initial):
        """Return one of the loss's own tensors. It must have its initial value, unless the test assigned another."""
        tensor = self.state[name]
        if name not in self.assigned:
            assert_close(tensor.detach().squeeze(), torch.as_tensor(initial, dtype=tensor.dtype), **TOLERANCE)
        return tensor


def lift(x, like):
    """Line ``x`` up with ``like`` from the left."""
    return x.reshape(*x.shape, *[1] * (like.ndim - x.ndim))


class Batch:
    """The entries under the papers' names, with no last dimension of size 1, and the batch's sums over steps."""

    def __init__(self, data, group=None, reduction="mean", weighted=True, estimator=None):
        self.data, self.reduction, self.estimator = data, reduction, estimator or {}
        self.now, ahead = (data, data["next"]) if group is None else (data[group], data["next", group])
        self.s, self.next_s, self.a = self.now["observation"], ahead["observation"], self.now["action"]
        if self.a.dtype is torch.bool:
            self.a = self.a.long().argmax(-1)
        self.r = ahead.get("reward", data.get(("next", "reward"), None))[..., 0]
        self.terminated, self.done = data["next", "terminated"][..., 0], data["next", "done"][..., 0]
        self.log_mu = self.now["action_log_prob"]
        self.weights = data.get("priority_weight", None) if weighted else None

    def reduce(self, x, reduction=None, live=True):
        weights = live * (torch.ones_like(x) if self.weights is None else lift(self.weights, x).expand_as(x))
        x = weights * x
        return {"none": x, "sum": x.sum(), "mean": x.sum() / weights.sum()}[reduction or self.reduction]

    def next_or_now(self):
        """The next observation, or the current one where there is no next state."""
        return torch.where(lift(self.terminated, self.s), self.s, self.next_s)

    @torch.no_grad()
    def returns(self, next_value, value=None, ratio=None, default="td0", reward=None, gamma=0.99):
        """``G_t = r + gamma (V'_t + c (G_t+1 - V_t+1))``, where the estimator says what ``c`` and ``V_t+1`` are."""
        kind, lmbda = self.estimator.get("value_type", default), self.estimator.get("lmbda", 0.95)
        steps = self.data.get("steps_to_next_obs", torch.ones(self.data.shape))
        discount = self.estimator.get("gamma", gamma) ** steps * ~self.terminated
        G = lift(self.r if reward is None else reward, next_value) + lift(discount, next_value) * next_value
        if kind == "td0":
            return G

        def at(x, t):
            return x.select(self.data.ndim - 1, t)

        for t in reversed(range(self.data.shape[-1] - 1)):
            c = lmbda * at(ratio, t + 1).clamp(max=1) if kind == "retrace" else lmbda
            baseline = at(next_value, t) if kind == "tdlambda" else at(value, t + 1)
            at(G, t).add_(at(lift(discount * ~self.done, G), t) * c * (at(G, t + 1) - baseline))
        return G


def gradients(term, parameters):
    """Differentiate an uneven sum, so that every element of an unreduced term matters on its own."""
    total = (term.flatten() * torch.linspace(1, 2, term.numel())).sum()
    found = [None] * len(parameters)
    if total.requires_grad:
        found = torch.autograd.grad(total, list(parameters.values()), retain_graph=True, allow_unused=True)
    return {n: torch.zeros_like(p) if g is None else g for (n, p), g in zip(parameters.items(), found, strict=True)}


def assert_agree(found, expected, what):
    """Compare two dicts of tensors. Dimensions of size 1 are free."""
    assert found.keys() == expected.keys(), f"{what}: {sorted(found)} and not {sorted(expected)}"
    for name, value in found.items():
        x, y = value.detach().squeeze(), expected[name].detach().squeeze()
        if x.shape != y.shape or x.dtype != y.dtype or not torch.allclose(x, y, **TOLERANCE):
            assert_close(x, y, **TOLERANCE, msg=lambda text, name=name: f"{what}, {name}: {text}")


def assert_equal(found, expected):
    assert_agree({"value": found}, {"value": torch.as_tensor(expected)}, "the result")


def assert_follows(loss, model, out, expected):
    """Compare the outputs, each term's gradient for every parameter, and the state that the call left behind."""
    out = dict(out.items())
    assert_agree(out, expected, "the outputs")
    assert_agree(loss.state_dict(), model.state, "the state")
    trained = {name: p for name, p in loss.named_parameters() if p.requires_grad}
    copies = {name: model.state[name] for name in trained}
    for name, value in out.items():
        if name.startswith("loss"):
            assert_agree(gradients(value, trained), gradients(expected[name], copies), f"the gradient of {name}")
        else:
            assert not value.requires_grad, f"{name} is not detached"


def rows(*names):
    return [case for case in CASES if case.name in names]


def log_bounds(low, high):
    return math.log(low) if low else -math.inf, math.log(high) if high else math.inf
