# For episodic_q.py: where EPyMARL's vdn.yaml differs from its qmix.yaml.
loss:
  algorithm: vdn
