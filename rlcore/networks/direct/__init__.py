"""The short cuts past the libraries' ordinary calls, which ``set_direct_calls(False)`` turns off."""
