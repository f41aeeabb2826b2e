"""The parts of scripts/calibrate.py."""
