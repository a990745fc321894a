# For episodic_ppo.py: where EPyMARL's ippo.yaml differs from its mappo.yaml.
model:
  centralised_critic: false
