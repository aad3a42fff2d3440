"""Processes, threads, devices, memory, signals and caches."""
