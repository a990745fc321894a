"""A twin's own copy of a module that its critic shares with another loss."""

import pytest
import torch
from networks.encoders import FORMS, Networks, grads, transitions
from torch.testing import assert_close

from rlcore import objectives as O
from rlcore import toy


def fit(critic, batch):
    return (critic(batch.clone())["state_action_value"] - batch["next", "reward"]).square().mean()


@pytest.mark.parametrize("form", FORMS)
def test_a_twin_learns_its_copy(form):
    networks, batch = Networks(form), transitions()
    batch["next", "done"][:] = True
    main = O.TD3Loss(toy.deterministic_actor(), networks.q(), bounds=(-1, 1), loss_function="l2")
    loss = O.CombinedLoss({"main": main, "bc": O.BCLoss(networks.deterministic())})
    O.SoftUpdate(main, tau=0.1)
    members = [main.qvalue_network, *main.qvalue_network_others]
    found, expected = loss(batch)["loss_main_qvalue"], sum(fit(member, batch) for member in members)
    assert_close(found, expected)
    assert_close(grads(found, members), grads(expected, members))
    assert all(torch.any(grad) for grad in grads(found, members))
