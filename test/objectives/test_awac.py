"""AWAC with a value for each action, and with a critic that cannot tell actions apart."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.modules import OneHotCategorical, ProbabilisticActor

from rlcore import toy
from rlcore.batch.keys import join
from rlcore.objectives import AWACLoss

pytestmark = pytest.mark.filterwarnings("ignore:.*no updater")


@pytest.mark.parametrize(("group", "is_one_hot"), [(None, False), (None, True), ("agents", False)])
def test_a_categorical_policy_with_a_value_for_each_action(group, is_one_hot):
    """The policy all but surely takes action 1, and action 3 is illegal."""
    seen, logits, action, values, reward = (
        join(group or (), name) for name in ("observation", "logits", "action", "action_value", "reward")
    )
    log_pi, illegal = torch.tensor([-40.0, 0, -50, -torch.inf]), torch.tensor([0, 0, 0, -torch.inf])
    trunk = TensorDictModule(lambda x: log_pi.expand(*x.shape[:-1], 4), [seen], [logits])
    kind = OneHotCategorical if is_one_hot else torch.distributions.Categorical
    layers, mask = [nn.Linear(3, 4), nn.Linear(3, 4)], lambda module, args, out: out + illegal
    critics = [TensorDictModule(layer, [seen], [values]) for layer in layers if layer.register_forward_hook(mask)]
    actor = ProbabilisticActor(trunk, [logits], [action], distribution_class=kind)
    loss = AWACLoss(actor, critics, num_samples=2, reduction="none")
    if group:
        loss.set_group(group)
    batch = toy.batch(group, discrete=True, size=(4,))
    a = batch[action] % 3
    batch[action] = nn.functional.one_hot(a, 4) if is_one_hot else a
    now, ahead = (torch.stack([layer(batch[key]) for layer in layers]) for key in (seen, ("next", seen)))
    q = now.take_along_dim(a[None, ..., None], -1).squeeze(-1)
    y, out = batch["next", reward].squeeze(-1) + 0.99 * ahead[..., 1].amin(0), loss(batch)
    assert_close(out["loss_actor"], -(q.amin(0) - now[..., 1].amin(0)).exp().clamp_max(20) * log_pi[a])
    assert_close(out["loss_qvalue"], (q - y).square().sum(0))


def test_a_critic_that_does_not_read_the_action_is_refused():
    critic = TensorDictModule(nn.Linear(3, 1), ["observation"], ["state_action_value"])
    with pytest.raises(ValueError, match='does not read "action"'):
        AWACLoss(toy.gaussian_actor(), critic)(toy.batch())
