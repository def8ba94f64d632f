"""Running a task's `test.sh` in a sandbox, and reading the reward and the test report that it writes."""
