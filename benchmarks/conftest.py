import pytest

from .summary import ROW_TABLES, model_tables, op_tables, row_table, sweep_tables

_results = []


@pytest.fixture(autouse=True)
def _keep_the_result(benchmark, pytestconfig):
    benchmark.extra_info["is_dry_run"] = pytestconfig.getoption("--dry-run")
    yield
    _results.append(benchmark.extra_info)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    every = [op_tables(_results), sweep_tables(_results), model_tables(_results)]
    every += [row_table(_results, name) for name in ROW_TABLES]
    for tables in filter(None, every):
        terminalreporter.write_line(f"\n{tables}\n")
    for result in _results:
        if "note" in result:
            terminalreporter.write_line(result["note"])
