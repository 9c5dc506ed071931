"""The parts of bench/gpu-host.py."""
