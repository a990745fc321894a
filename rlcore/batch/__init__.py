"""The reader: every rule about keys, shapes, dtypes, masks and episode boundaries."""
