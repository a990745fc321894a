"""An encoder that the parts of a combined loss, or a loss and its estimator, have in common."""

import pytest
import torch
from networks.encoders import FORMS, STAGED, Networks, build, grads, runs, transitions
from support import FixedNoise
from torch.testing import assert_close

from rlcore import Learner
from rlcore import objectives as O


@pytest.mark.parametrize("form", STAGED)
@pytest.mark.parametrize("name, count", [("ppo", 1), ("sac", 3)])
def test_the_parts_of_a_combined_loss_run_it_once(form, name, count):
    networks, batch = Networks(form), transitions()
    main = build(name, networks)
    cloning = O.CombinedLoss({"bc": O.BCLoss(main.actor_network), "other": O.BCLoss(networks.deterministic())})
    loss = O.CombinedLoss({"main": main, "cloning": cloning})
    learner = Learner(loss)
    assert runs(networks, lambda: loss(batch)) == runs(networks, lambda: learner.step(batch)) == count


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("trainers", ["actor", "critics", "both"])
def test_each_term_has_the_gradient_that_it_has_in_its_own_loss(form, trainers):
    networks, batch = Networks(form), transitions()
    sac = build("sac", networks, encoder_trained_by=trainers)
    parts = {"sac": sac, "bc": O.BCLoss(sac.actor_network)}
    loss = O.CombinedLoss(parts)
    with FixedNoise():
        together, alone = loss(batch), {name: part(batch) for name, part in parts.items()}
    for name, term in [("sac", "qvalue"), ("sac", "actor"), ("bc", "bc")]:
        assert_close(grads(together[f"loss_{name}_{term}"], [loss]), grads(alone[name][f"loss_{term}"], [loss]))
    for term in ("loss_sac_qvalue", "loss_sac_actor", "loss_bc_bc"):
        together[term].backward()


@pytest.mark.parametrize("form", STAGED)
def test_v_trace_weighs_with_the_features_that_the_loss_has(form):
    networks, batch = Networks(form), transitions().exclude("advantage", "value_target")
    loss = build("ppo", networks).make_value_estimator("vtrace")
    assert runs(networks, lambda: loss(batch)) == 2


def test_a_result_does_not_outlive_the_call():
    networks, batch = Networks("sequence"), transitions()
    parts = {"first": O.BCLoss(networks.deterministic()), "second": O.BCLoss(networks.deterministic())}
    loss = O.CombinedLoss(parts)
    loss(batch)
    with torch.no_grad():
        networks.encoder.body[0].weight.mul_(2)
    expected = (networks.heads[1](networks.encoder(batch["observation"])) - batch["action"]).square().mean()
    assert_close(loss(batch)["loss_second_bc"], expected)
