from tessera.ledger import Ledger


def test_coverage_combines_the_test_runs_of_two_devices(cli, home, tmp_path):
    path = tmp_path / "junit.xml"
    for device, outcome in (("cpu", '<skipped message="needs a GPU"/>'), ("sm_90", "")):
        test_cases = f'<testcase classname="t" name="a">{outcome}</testcase><testcase name="b"><failure/></testcase>'
        path.write_text(f"<testsuites><testsuite>{test_cases}</testsuite></testsuites>", "utf-8-sig")
        assert cli("ledger", "tests", path, "--commit", "c0ffee", "--device", device)[0] == 0
    rows = Ledger().sql("SELECT test, passed_on, failed_on, skipped_on, skip_reason FROM test_coverage ORDER BY test")
    assert [list(row.values()) for row in rows] == [
        ["b", [], ["cpu", "sm_90"], [], None],
        ["t::a", ["sm_90"], [], ["cpu"], "needs a GPU"],
    ]
    assert Ledger().query("FROM test_runs ORDER BY device")["skipped"].tolist() == [1, 0]
