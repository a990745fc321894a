"""Actors and critics on one encoder, in each of the usual forms."""

import copy
from collections import deque

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import nn
from torchrl.modules import ActorValueOperator, OneHotCategorical, ProbabilisticActor, TanhNormal

from rlcore import objectives as O
from rlcore.core.network_set import target_networks

STAGED = ["sequence", "operator", "two wrappers"]  # the forms in which the encoder is a stage, and so is shared
FORMS = [*STAGED, "inside"]
TRAINERS = ["actor", "critics", "both"]


class Encoder(nn.Module):
    def __init__(self, jitter=0.0, norm=nn.Identity, reuse=None):
        super().__init__()
        self.reuse_outputs = reuse
        self.body, self.jitter = nn.Sequential(nn.Linear(3, 5), norm(5), nn.Tanh()), jitter
        self.seen = deque()  # A target has its own copy of a list.

    def forward(self, observation):
        features = self.body(observation + self.jitter * torch.rand(observation.shape) if self.jitter else observation)
        self.seen.append(features.detach().clone())
        return features


class Head(nn.Module):
    def __init__(self, inputs, outputs, last=nn.Identity):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs), last())

    def forward(self, *inputs):
        return self.body(torch.cat(inputs, -1))


class Inside(nn.Module):
    def __init__(self, encoder, head):
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, observation, *rest):
        return self.head(self.encoder(observation), *rest)


class Networks:
    """Puts heads on one encoder in one of the usual ways; in the form "apart", each on a copy of it."""

    def __init__(self, form, encoder=None):
        torch.manual_seed(1)
        self.form, self.encoder, self.heads, self.copies = form, encoder or Encoder(), [], []
        self.trunk = Module(self.encoder, ["observation"], ["hidden"])

    def on_encoder(self, head, reads, writes, **sampling):
        self.heads.append(head)
        self.copies.append(copy.deepcopy(self.encoder) if self.form == "apart" else self.encoder)
        if self.form in ("inside", "apart"):
            module = Module(Inside(self.copies[-1], head), ["observation", *reads], writes)
        else:
            module = Module(head, ["hidden", *reads], writes)
        if self.form in ("sequence", "two wrappers"):
            trunk = self.trunk if self.form == "sequence" else Module(self.encoder, ["observation"], ["hidden"])
            module = Sequence(trunk, module)
        if sampling:
            module = ProbabilisticActor(module, writes, return_log_prob=True, **sampling)
        if self.form != "operator":
            return module
        if len(self.heads) == 1:
            return ActorValueOperator(self.trunk, module, Module(nn.Identity(), ["a"], ["b"])).get_policy_operator()
        return ActorValueOperator(self.trunk, Module(nn.Identity(), ["a"], ["b"]), module).get_value_operator()

    def gaussian(self):
        return self.on_encoder(Head(5, 4, NormalParamExtractor), [], ["loc", "scale"], distribution_class=TanhNormal)

    def categorical(self):
        return self.on_encoder(Head(5, 2), [], ["logits"], distribution_class=OneHotCategorical)

    def deterministic(self):
        return self.on_encoder(Head(5, 2, nn.Tanh), [], ["action"])

    def v(self):
        return self.on_encoder(Head(5, 1), [], ["state_value"])

    def q(self, outputs=1):
        return self.on_encoder(Head(7, outputs), ["action"], ["state_action_value"])

    def qs(self, outputs=1):
        return [self.q(outputs), self.q(outputs)]

    def tables(self):
        return [self.on_encoder(Head(5, 2), [], ["action_value"]) for _ in range(2)]


L2 = {"loss_function": "l2"}
# Each loss, and its distinct pairs of input and weights: now, next, and next or now under each target.
LOSSES = {
    "ppo": (lambda n, **k: O.ClipPPOLoss(n.gaussian(), n.v(), loss_critic_type="l2", entropy_bonus=False, **k), 1),
    "a2c": (lambda n, **k: O.A2CLoss(n.gaussian(), n.v(), **k), 1),
    "reinforce": (lambda n, **k: O.ReinforceLoss(n.gaussian(), n.v(), **k), 1),
    "sac": (lambda n, **k: O.SACLoss(n.gaussian(), n.qs(), **L2, **k), 3),
    "td3": (lambda n, **k: O.TD3Loss(n.deterministic(), n.qs(), bounds=(-1, 1), policy_noise=0, **L2, **k), 3),
    "td3bc": (lambda n, **k: O.TD3BCLoss(n.deterministic(), n.qs(), bounds=(-1, 1), **k), 3),
    "ddpg": (lambda n, **k: O.DDPGLoss(n.deterministic(), n.q(), **k), 3),
    "cql": (lambda n, **k: O.CQLLoss(n.gaussian(), n.qs(), num_random=2, **L2, **k), 3),
    "iql": (lambda n, **k: O.IQLLoss(n.gaussian(), n.qs(), n.v(), **k), 3),
    "redq": (lambda n, **k: O.REDQLoss(n.gaussian(), n.qs(), num_qvalue_nets=2, **k), 3),
    "tqc": (lambda n, **k: O.TQCLoss(n.gaussian(), n.qs(4), num_qvalue_nets=2, **k), 3),
    "crossq": (lambda n, **k: O.CrossQLoss(n.gaussian(), n.qs(), **k), 2),
    "mpo": (lambda n, **k: O.MPOLoss(n.gaussian(), n.q(), num_samples=2, **k), 5),
    "discrete sac": (lambda n, **k: O.DiscreteSACLoss(n.categorical(), n.tables(), num_actions=2, **k), 3),
}


def build(name, networks, **options):
    loss = LOSSES[name][0](networks, **options)
    if target_networks(loss):
        O.SoftUpdate(loss, tau=0.1)
    return loss


def move(networks):
    """Part the online weights from the targets'."""
    with torch.no_grad():
        for module in {*networks.copies, *networks.heads}:
            for parameter in module.parameters():
                parameter.mul_(1.3)


def transitions(name=""):
    torch.manual_seed(2)
    action = torch.eye(2)[torch.randint(2, (7,))] if "discrete" in name else torch.rand(7, 2) - 0.5
    ahead = {"observation": torch.randn(7, 3), "reward": torch.randn(7, 1), "done": torch.zeros(7, 1).bool()}
    batch = TensorDict(observation=torch.randn(7, 3), action=action, next=ahead, batch_size=[7])
    return batch.update(
        {"action_log_prob": -torch.rand(7) - 1, "advantage": torch.randn(7, 1), "value_target": torch.randn(7, 1)}
    )


def runs(networks, call):
    call()
    networks.encoder.seen.clear()
    call()
    return len(networks.encoder.seen)


def grads(term, modules):
    weights = [p for module in modules for p in module.parameters()]
    return torch.autograd.grad(term, weights, retain_graph=True, materialize_grads=True)
