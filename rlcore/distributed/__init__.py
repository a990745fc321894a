"""One loss across many processes: ordinary collectives for its statistics, and DDP for its gradients."""
