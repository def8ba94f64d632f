"""BenchFlow's settings and names that have no equal here."""

import pytest

import pytest_benchflow as bf


def test_what_we_leave_out_of_benchflow_names_its_replacement():
    with pytest.raises(bf.BenchError, match=r"sandbox_setup_timeout: .* Use setup_timeout_multiplier"):
        bf.RolloutConfig(task_path="task", sandbox_setup_timeout=5)
    with pytest.raises(AttributeError, match="TaskRuntime"):
        _ = bf.SDK
