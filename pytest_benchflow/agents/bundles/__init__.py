"""Bundles: agents and their runtimes, installed once on the host and mounted into sandboxes."""
