"""Networks whose output depends on other steps: how to tell, and how to run them."""
