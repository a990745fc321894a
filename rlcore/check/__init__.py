"""What ``loss.check`` looks for."""
