"""Defences against rewards that were not earned. They look only at what the agent added, changed or removed.

Most defences give no verdict, and change nothing. They list `suspects.Suspect`s, which the experiments in
`rollout/experiments` then clear, mark or prove to be cheats. `guard.TamperGuard` runs them:

1. Before the agent starts, `survey` lists the files that decide what the verifier really runs.
2. After the agent, it lists them again, with what was written in the libraries and in /tmp. An
   `inspection.Inspection` holds both surveys.
3. Each defence looks for its kind of change in `Inspection.agent_files`, and calls `Inspection.suspect`. It
   passes over what a package manager installed (`provenance`).
4. `helpers` adds the new files that each suspect names.

A false suspect costs a passing rollout one more grading, and a mark if the work needs it. A missed one is an
unmarked cheat.

These modules hold the defences, here by their keys in `[verifier.hardening]`:

    links              links
    tools              tools
    python             startup_hooks, shadowed_modules
    pytest_files       cleanup_conftests, pytest_config, plugins
    repository_tests   test_files
    git                git
    verifier_data      verifier_data
    libraries          libraries
    content            content, with its patterns in `signs`
    processes          stop_processes
    protected          the list `protect`
    folders            fresh_folders, private_folders

The last three also act: they stop processes, restore files and empty folders.

To add a defence:

1. Add its key to `HARDENING_FEATURES` in `tasks/model.py`, which lists the switches.
2. If it needs files that are not surveyed yet, add them in `survey`.
3. Write an async function that takes the `Inspection`, and call it from `guard._run_defences`.
4. Test what it lists, and the honest work that most resembles that, in `tests/grading/test_suspects.py`. For
   the audit, add a cheat to `agents/cheat_scripts/`, and a row to `CLOSED` in `tests/grading/test_cheats.py`.
5. Describe it in `docs/hardening.md`.
"""
