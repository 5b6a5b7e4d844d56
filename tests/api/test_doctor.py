"""The report of `tessera doctor` on kernel routes and engines."""


def test_doctor_reports_executed_routes_and_missing_engines(cli):
    exit_status, report, _ = cli("doctor", "--device", "cpu", "--json")
    assert exit_status == 0
    assert len(report["routes"]) == 8
    assert report["routes"][0]["routes"] == ["cpu-direct", "cpu-decode"]
    assert 'pip install ".[serve]"' in cli("doctor", "--device", "cpu")[1]
