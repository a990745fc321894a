"""The Dreamer example with DreamerV3."""

import math

from examples.running import rows, run
from peers import needs


@needs("torchrl 0.15", "DreamerV3's networks")
def test_a_short_run_trains_the_model_and_the_critic(tmp_path):
    printed = run("dreamer", f"algorithm=dreamer_v3 updates=2 iterations=2 hydra.run.dir={tmp_path}", tmp_path)
    before, after = rows(tmp_path)
    assert "No findings." in printed and all(map(math.isfinite, after.values()))
    assert after["loss_model_reward"] < before["loss_model_reward"]
    assert after["loss_replay_value"] < before["loss_replay_value"]
