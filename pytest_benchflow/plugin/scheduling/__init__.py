"""Running many rollouts at once: on xdist's workers, or on one event loop."""
