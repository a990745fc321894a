# For episodic_q.py: where EPyMARL's iql.yaml differs from its qmix.yaml.
model:
  recurrent: true
  width: 128
loss:
  algorithm: iql
exploration:
  frames: 200000
train:
  lr: 3e-4
