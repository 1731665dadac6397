"""halfstep-check on this machine."""

from halfstep import check


def test_it_reports_each_backend(capsys):
    assert check.main([]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[3].startswith("portable: ok") and lines[4].startswith("cpu (") and ": ok" in lines[4]
    assert lines[5].startswith("cuda")


def test_it_fails_on_a_wrong_result_and_says_why_a_backend_is_missing(monkeypatch, capsys):
    def wrong(*_, **__):
        raise AssertionError("the update is off")

    monkeypatch.setattr(check, "check_optimizer", wrong)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert check.main([]) == 1
    report = capsys.readouterr().out
    assert "portable: FAILED. the update is off" in report and "cpu: unavailable. No C++ compiler" in report
