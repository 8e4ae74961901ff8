from rich.console import Console

from uavkernels.cli import demo
from uavkernels.workloads import comparison, headline_workloads


def test_no_name_is_broken_at_80_columns(monkeypatch, capsys):
    slow_machine = comparison.Measurement(1e-7, 0.1234), comparison.Measurement(1e-7, 12.345)
    monkeypatch.setattr(comparison, "compare_with_pytorch", lambda _: slow_machine)
    monkeypatch.setattr(demo, "console", Console(width=80))
    demo._print_ops()
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 80
    assert printed.count("12345.0") == len(headline_workloads())
    for workload in headline_workloads():
        assert workload.op in printed
        assert workload.case in printed
