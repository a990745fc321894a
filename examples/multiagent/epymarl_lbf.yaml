# For episodic_q.py: the settings that Papoudakis et al. (2021) tuned for QMIX on Level-Based Foraging.
env:
  scenario_name: Foraging-2s-8x8-2p-2f-coop-v3
model:
  recurrent: true
collector:
  frames: 2000000
loss:
  target_update: 0.01
exploration:
  frames: 200000
train:
  lr: 3e-4
eval:
  policy: epsilon_greedy
