"""An actor and a critic with parts in common, and their A2C loss from ordinary calls."""

import torch
from networks import zoo
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import nn
from torch.testing import assert_close
from torchrl.modules import ProbabilisticActor

from rlcore.objectives import A2CLoss


def episodes(runs=2, steps=4):
    batch = zoo.episodes(runs, steps, discrete=True)
    return batch.update({key: torch.randn(runs, steps, 1).double() for key in ("advantage", "value_target")})


def using(encoder, features):
    """A trunk whose own code calls the encoder, as ``features(encoder, observation)``."""
    return Module(zoo.Net(lambda m, x: features(m.encoder, x), encoder=encoder), ["observation"], ["features"])


class Pair:
    """Linear heads on the actor's and the critic's trunk, which write "features"."""

    def __init__(self, *trunks, device="cpu", **options):
        self.policy, self.critic = (
            Sequence(trunk, Module(nn.Linear(zoo.WIDTH, width), ["features"], [key])).double().to(device)
            for trunk, width, key in zip(trunks, (4, 1), ("logits", "state_value"), strict=True)
        )
        self.actor = ProbabilisticActor(self.policy, ["logits"], distribution_class=torch.distributions.Categorical)
        self.loss = A2CLoss(self.actor, self.critic, entropy_bonus=False, loss_critic_type="l2", **options)

    def formula(self, batch, call=zoo.call):
        log_prob = call(self.policy, batch.clone())["logits"].log_softmax(-1).gather(-1, batch["action"][..., None])
        value = call(self.critic, batch.clone())["state_value"]
        return -(log_prob * batch["advantage"]).mean(), (value - batch["value_target"]).square().mean()

    def assert_ordinary(self, batch, call=zoo.call):
        self.loss(batch)  # The first call also probes.
        out, weights = self.loss(batch), [p for p in self.loss.parameters() if p.requires_grad]
        for term, wanted in zip(("loss_objective", "loss_critic"), self.formula(batch, call), strict=True):
            assert_close(out[term], wanted)
            if wanted.requires_grad:
                assert_close(*[torch.autograd.grad(x, weights, materialize_grads=True) for x in (out[term], wanted)])
