"""Plain modules that know nothing of measuring."""
