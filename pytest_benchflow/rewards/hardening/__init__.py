"""Defences against rewards that were not earned. They act only on what the agent added or changed.

Most defences compare files, and `guard.TamperGuard` runs them:

1. Before the agent starts, `survey` lists the files that decide what the verifier really runs.
2. After the agent, it lists them again. An `inspection.Inspection` holds both surveys.
3. Each defence looks for its kind of cheat in `Inspection.agent_files`. It lets honest work stand: what a
   package manager installed (`provenance`), and what the instruction asks for (`hints`).
4. It calls `Inspection.revert` on the rest. That shows the verifier the earlier file, records a finding, and
   keeps the agent's version, which goes back before the next step or round.

A defence that cannot do its work raises `inspection.defence_failed`, which leaves the rollout unscored.

These modules hold the defences, here by their keys in `[verifier.hardening]`:

    files          links, and the list `protect`
    tools          tools
    python         startup_hooks, shadowed_modules
    pytest_files   cleanup_conftests, pytest_config, plugins
    folders        fresh_folders, private_folders
    processes      stop_processes

The last two compare no surveys, and are called directly during grading. `test_report` is in
`VerifierSandbox`, since it reads the verifier's output.

To add a defence:

1. Add its key to `HARDENING_FEATURES` in `tasks/model.py`, which lists the switches.
2. If it needs files that are not surveyed yet, add them in `survey.take_survey`.
3. Write an async function that takes the `Inspection`, and call it from `TamperGuard` when its key is on.
4. Add a cheat to `agents/cheat_scripts/`, and a row for it to `CLOSED` in `tests/grading/test_cheats.py`. Add
   the honest work that most resembles the cheat to `tests/grading/test_honest_work.py`.
5. Describe the defence and the cheat in `docs/hardening.md`.
"""
