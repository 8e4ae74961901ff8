import pytest

from .summary import model_tables, op_tables, sweep_tables

_results = []


@pytest.fixture(autouse=True)
def _keep_the_result(benchmark):
    yield
    _results.append(benchmark.extra_info)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    for tables in filter(
        None, (op_tables(_results), sweep_tables(_results), model_tables(_results))
    ):
        terminalreporter.write_line(f"\n{tables}\n")
    for result in _results:
        if "note" in result:
            terminalreporter.write_line(result["note"])
