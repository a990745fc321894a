"""CrossQ, CQL and MPO call a critic on concatenated frames, whose parts a shared encoder may have seen."""

import pytest
import torch
from networks import zoo
from networks.encoders import FORMS, STAGED, Encoder, Networks, grads, runs, transitions
from support import FixedNoise
from torch import nn
from torch.testing import assert_close
from torchrl.modules import TanhNormal

from rlcore import objectives as O


def centred(_):
    return zoo.Net(lambda _, x: (x - x.mean(0)) / (x.var(0) + 1e-5).sqrt())


def scaled(_):
    return zoo.Net(lambda _, x: x / x.abs().max())


def gated(width):
    """Its statistics have no effect until it has learnt."""
    return zoo.Net(lambda m, x: x + m.gain * x.mean(0), gain=nn.Parameter(torch.zeros(width)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("norm", [centred, scaled, gated, nn.BatchNorm1d])
def test_crossq_takes_an_encoders_statistics_over_both_frames(norm, form):
    networks, batch = Networks(form, Encoder(norm=norm)), transitions()
    loss, encoder = O.CrossQLoss(networks.gaussian(), networks.qs(), loss_function="l2"), networks.encoder
    loss(batch)
    for parameter in encoder.body[1].parameters():
        nn.init.ones_(parameter)
    actor, *critics = networks.heads
    with FixedNoise():
        found, policy = loss(batch)["loss_qvalue"], TanhNormal(*actor(encoder(batch["next", "observation"])))
        drawn = policy.rsample().detach()
    hidden = encoder(torch.cat([batch["observation"], batch["next", "observation"]]))
    now, ahead = torch.stack([critic(hidden, torch.cat([batch["action"], drawn])) for critic in critics]).chunk(2, 1)
    target = batch["next", "reward"] + 0.99 * (ahead.amin(0) - policy.log_prob(drawn)[:, None])
    expected = (now - target.detach()).square().sum(0).mean()
    assert_close(found, expected)
    assert_close(grads(found, [encoder]), grads(expected, [encoder]))


@pytest.mark.parametrize("form", STAGED)
def test_statistics_in_the_critics_heads_cost_no_further_run(form):
    networks, batch = Networks(form), transitions()
    actor, critics = networks.gaussian(), networks.qs()
    for head in networks.heads[1:]:
        head.body.insert(1, nn.BatchNorm1d(6))
    loss = O.CrossQLoss(actor, critics)
    assert runs(networks, lambda: loss(batch)) == 2
    assert {len(features) for features in networks.encoder.seen} == {7}
