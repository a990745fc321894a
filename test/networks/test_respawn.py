"""An agent's own ``is_init``, against ordinary calls step by step."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.modules import LSTMModule

import rlcore
from rlcore.objectives.value import TD0Estimator

STEPS = 6


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 5)

    def forward(self, x, h, is_init):
        h = self.cell(x.reshape(-1, 3), (h * ~is_init).reshape(-1, 5)).view(h.shape)
        return h, h


@pytest.mark.parametrize("shape", [(STEPS,), (2, 3)])
@pytest.mark.parametrize(("agents", "who"), [((2,), 1), ((1,), 0), ((2,), ...), ((), ...)])
def test_memory_is_cleared_in_a_value_and_in_a_bootstrap(agents, who, shape):
    reads = [("agents", name) for name in ("observation", "h", "is_init")]
    critic = TensorDictSequential(
        TensorDictModule(Cell(), reads, [("agents", "features"), ("next", "agents", "h")]),
        TensorDictModule(nn.Linear(5, 1), [("agents", "features")], [("agents", "state_value")]),
    )
    states = TensorDict(batch_size=[STEPS + 1, *agents])
    states.update({"observation": torch.randn(*states.shape, 3), "h": torch.zeros(*states.shape, 5)})
    states["is_init"] = torch.zeros(*states.shape, 1, dtype=torch.bool)
    states["is_init"][0] = states["is_init"][3][who] = True
    values = []
    with torch.no_grad():
        for t in range(STEPS + 1):
            out = critic(TensorDict(agents=states[t].clone()))
            values.append(out["agents", "state_value"])
            states["h"][t + 1 : t + 2] = out["next", "agents", "h"]
    never = torch.zeros(STEPS, 1, dtype=torch.bool)
    ahead = {"agents": states[1:], "reward": torch.ones(STEPS, 1), "done": never}
    batch = TensorDict(agents=states[:-1], is_init=torch.arange(STEPS)[:, None] == 0, next=ahead, batch_size=[STEPS])
    estimator = TD0Estimator(gamma=0.9, value_network=critic)
    estimator.set_group("agents")
    out = estimator(batch.reshape(shape)).reshape(-1)
    assert_close(out["agents", "state_value"], torch.stack(values[:-1]))
    assert_close(out["next", "agents", "state_value"], torch.stack(values[1:]))


def test_observations_that_never_change_do_not_look_like_skipped_frames():
    head = TensorDictModule(nn.Linear(8, 1), ["features"], ["state_value"])
    critic = TensorDictSequential(LSTMModule(1, 8, in_key="observation", out_key="features"), head)
    state, steps = TensorDict(recurrent_state_h=torch.zeros(1, 8), recurrent_state_c=torch.zeros(1, 8)), []
    with torch.no_grad():
        for t in range(9):
            steps.append(
                critic(state.clone().update({"observation": torch.ones(1), "is_init": torch.tensor([t == 0])}))
            )
            state = steps[-1]["next"]
    batch = torch.stack(steps)
    batch["next"].update({"observation": torch.ones(9, 1), "reward": torch.zeros(9, 1), "done": torch.zeros(9, 1) > 0})
    targets = TD0Estimator(gamma=1.0, value_network=critic)(rlcore.n_step(batch, 3, 1.0)[:3])["value_target"]
    assert_close(targets, batch["state_value"][3:6])
