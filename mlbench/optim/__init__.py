"""The optimizers that no library offers as we need them, and the factory for all of them."""
