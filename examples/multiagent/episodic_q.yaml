# EPyMARL's qmix.yaml.
compile: true
env:
  scenario_name: Foraging-8x8-2p-2f-coop-v3
  scenario: {}
  max_steps: null
  team_reward: sum
model:
  recurrent: false
  width: 64
  shared_parameters: true
  agent_id: true
  last_action: false
  standardize_observations: false
collector:
  frames: 2050000
  episodes: 10
loss:
  algorithm: qmix
  gamma: 0.99
  double_dqn: true
  standardize_rewards: true
  target_update: 200
  mixer_width: 32
  hypernet_width: 64
exploration:
  start: 1.0
  end: 0.05
  frames: 50000
train:
  lr: 5e-4
  max_grad_norm: 10.0
  batch_size: 32
  buffer_size: 5000
  updates_per_episode: 1
  device: cpu
eval:
  frames: 50000
  evaluation_episodes: 100
  policy: greedy
  absolute_metric: true
  render: false
