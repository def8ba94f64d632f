"""The shim, a static C program that runs commands and moves files inside a sandbox, and its client."""
