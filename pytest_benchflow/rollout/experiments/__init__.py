"""Settling a doubt about a grade by grading something else, and comparing. docs/experiments.md has the rules.

doubts         what about a grade calls for an experiment; an ordinary rollout loads nothing else
settle         takes each doubt in turn, with the three modules below
no_reward      was it the work or the verifier that broke grading?
forged_reward  does the reward agree with its own evidence?
suspect_work   did a suspect change earn the reward?
verdicts       what those three can conclude: a forfeit, a mark, or nothing
runner         makes the experiments, and records each
controls       the oracle's and nop's gradings, which workers share
recent_control which of those can still vouch for the verifier
sandboxes      the fresh sandboxes in which experiments run
cache_filling  grades the untouched task for its downloads, where `--bench-verifier-cache` finds none
"""
