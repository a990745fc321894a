# EPyMARL's mappo.yaml.
compile: true
env:
  scenario_name: Foraging-8x8-2p-2f-coop-v3
  scenario: {}
  max_steps: null
  team_reward: sum
model:
  recurrent: true
  width: 128
  shared_parameters: true
  agent_id: true
  last_action: false
  standardize_observations: false
  centralised_critic: true
collector:
  frames: 20050000
  episodes: 10
loss:
  gamma: 0.99
  n_steps: 5
  clip_epsilon: 0.2
  entropy_eps: 1e-3
  standardize_rewards: true
  standardize_returns: false
  target_update: 0.01
train:
  lr: 3e-4
  actor_lr: null
  num_epochs: 4
  max_grad_norm: 10.0
  device: cpu
eval:
  frames: 50000
  evaluation_episodes: 100
  policy: sampled
  absolute_metric: true
  render: false
