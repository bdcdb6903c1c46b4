from reports.export.sarif import Source, as_sarif
from reports.findings import Evidence, Finding, finding_id
from tests.support.sarif import as_github_sees, valid_sarif


def finding(subject, severity, file=None):
    words = dict.fromkeys(("threat", "title", "summary", "harmed", "remedy"), "words")
    evidence = (Evidence(description="It won.", file=file),)
    named = {"id": finding_id("upload/evict", subject), "rule": "upload/evict"}
    return Finding(**named, **words, severity=severity, share=None, evidence=evidence, references=())


def logged(tmp_path, *findings):
    (tmp_path / "log.sarif").write_text(as_sarif([Source("run", findings, "results.json")]), "utf-8")
    return valid_sarif(tmp_path / "log.sarif")["runs"][0]


def test_findings_of_one_kind_each_keep_their_severity_and_their_identity(tmp_path):
    long_name = "名" * 100
    first = logged(tmp_path, finding("plain", "critical", "attacked/a.png"), finding(long_name, "low"))
    later = logged(tmp_path, finding(long_name, "high"), finding("plain", "medium", "attacked/b.png"))
    before, after = as_github_sees(first), as_github_sees(later)
    assert [(severity, after[alert]) for alert, severity in before.items()] == [("critical", "medium"), ("low", "high")]
    assert max(len(rule_id) for rule_id, _, _ in before) <= 255


def test_a_log_that_is_cut_to_githubs_limit_says_that_it_is_not_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("reports.export.sarif._MOST_RESULTS", 1)
    log = logged(tmp_path, finding("a", "high"), finding("b", "low"))
    assert list(as_github_sees(log).values()) == ["high"] and not log["invocations"][0]["executionSuccessful"]
