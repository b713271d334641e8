"""NVML and the host."""
