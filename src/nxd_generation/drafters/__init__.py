"""Ways of guessing the next tokens, and how many to guess. The target's runner verifies them."""
