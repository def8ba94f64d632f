"""Sparing the garbage collector what lives as long as the process: modules, schemas and items.

Walking them again and again, at imports, at pytest's end and at exit, is a fifth of a one-task run.
"""

import atexit
import gc

import pytest

_PATIENT_THRESHOLD = 200_000
_usual: tuple[int, ...] | None = None
_begun = False


def begin_loading(config: pytest.Config) -> None:
    """Once for a process, so that one which runs pytest many times holds on to nothing of the later runs."""
    global _usual, _begun
    if not _begun:
        _begun, _usual = True, gc.get_threshold()
        # A threshold of 0 is someone's way of turning the collector off.
        gc.set_threshold(_usual[0] and _PATIENT_THRESHOLD)
        config.add_cleanup(end_loading)
        atexit.register(gc.freeze)


def end_loading() -> None:
    global _usual
    if _usual:
        gc.freeze()
        gc.set_threshold(*_usual)
        _usual = None
