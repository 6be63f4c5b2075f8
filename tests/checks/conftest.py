import pytest

from ffn_inspect import check_model
from fixtures.hub_fixture import hub  # noqa: F401
from fixtures.small_models import Model


@pytest.fixture
def check(tmp_path):
    def run(model, **options):
        return check_model(model.save(tmp_path / "model") if isinstance(model, Model) else model, **options)

    return run


@pytest.fixture
def only(check):
    """The one finding of a model, notes aside: one cause must not give a cascade."""

    def run(model, code, severity, *words, **options):
        result = check(model, **options)
        findings = [finding for finding in result.findings if finding.severity != "note" or finding.code == code]
        assert [(finding.code, finding.severity) for finding in findings] == [(code, severity)], findings
        assert result.status == ("failed" if severity == "error" else "passed")
        for word in words:
            assert word in f"{findings[0].message} {findings[0].hint}"
        return findings[0]

    return run


@pytest.fixture
def clean(check):
    def run(model, **options):
        result = check(model, strict=True, **options)
        assert result.status == "passed", (result.findings, result.unchecked)
        return result

    return run
