"""Tells a change from noise: between two runs, and between a host and its peers."""
