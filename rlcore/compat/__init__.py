"""What exists only for TorchRL's sake: its types, and its state dicts. No loss or estimate is computed here."""
