"""Statistics, figures and files for papers."""

import csv
import io
import shutil
from xml.etree import ElementTree

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image, ImageColor

import cig_audit
from reports.export import as_csv, as_latex, as_markdown
from reports.export.gate import Check, GateVerdict
from reports.figures import Axis, Chart, Panel, Series, drawing
from reports.measures.numbers import Share, ceiling, floor
from tests.reports.conftest import HOSTILE
from tests.support.handmade import result, run_of, stored
from tests.support.world import final, radii, results, select


@given(st.floats(0, 1e4))
def test_radii_are_printed_on_the_safe_side(radius):
    assert 0.99 * radius <= float(floor(radius)) <= radius <= float(ceiling(radius))


def test_shares():
    assert (str(Share(9999, 10_000)), str(Share(1, 1)), Share(0, 0).value) == ("99.9%", "100%", None)
    assert Share(20, 20).interval() == pytest.approx((0.025 ** (1 / 20), 1))


def test_figure_data_counts_what_the_results_hold(run_folder):
    content, panel = results(run_folder), "K = 1, σ = 0.1, offset none"
    own = radii(content, method="quantile", offset="none")
    curve = select(cig_audit.figure_data(run_folder, "certified"), panel=panel, series="certified, quantile")
    assert [point["y"] for point in curve] == [sum(0 < r >= point["x"] for r in own) / 4 for point in curve]
    assert list(dict.fromkeys(point["y"] for point in curve)) == [0.75, 0.5, 0.25, 0]
    for name in ("abstention", "abstention-by-margin"):
        points = select(cig_audit.figure_data(run_folder, name), panel=panel, series="retrievalguard", projected=False)
        assert [point["x"] for point in points] == [10, 20, 50, 100, 200, 500]
        for point in points:
            rows = select(content["certificates"], method="retrievalguard", offset="none", n=point["x"])
            assert point["y"] == len(select(rows, status="abstain")) / (3 if name == "abstention" else 4)
    figure = cig_audit.figure(run_folder, "gap")
    assert isinstance(figure, Figure)
    assert sorted(figure.axes[0].lines[0].get_xdata()) == sorted(own)[1:]
    with pytest.raises(ValueError, match="choose from summary, steps, certified"):
        cig_audit.figure(run_folder, "other")


def test_a_figure_takes_a_method_and_overlays_offsets(run_folder):
    content = results(run_folder)
    points = cig_audit.figure_data(run_folder, "certified", method="text-margin", overlay="offsets")
    assert {point["panel"] for point in points} == {"K = 1, σ = 0.1"}
    proved = [name for name in dict.fromkeys(point["series"] for point in points) if "certified" in name]
    assert proved == [f"σ = 0.1, offset {each}, certified, text-margin" for each in ("none", "query (conditional)")]
    for name, offset in zip(proved, ("none", "query"), strict=True):
        own, curve = radii(content, method="text-margin", offset=offset), select(points, series=name)
        assert [point["y"] for point in curve] == [sum(0 < r >= point["x"] for r in own) / 4 for point in curve]
    for method in content["provenance"]["methods"]:
        pairs = select(cig_audit.figure_data(run_folder, "offsets"), series=method)
        assert [point["y"] for point in pairs] == radii(content, method=method, offset="query")
    with pytest.raises(ValueError, match='no method "margin"; it has quantile'):
        cig_audit.figure(run_folder, "bounds", method="margin")


def test_a_method_that_proves_nothing_stays_in_the_figure_of_bounds(tmp_path):
    run = run_of([result(name, {"quantile": 0, "vote": 0.5, "served": 0.1}) for name in "ab"])
    (axes,) = cig_audit.figure(stored(run, tmp_path), "bounds").axes
    assert (list(axes.lines[0].get_ydata()), axes.get_ylim()[0] < 0) == ([0, 0], True)


def test_lines_that_coincide_can_be_told_apart():
    lines = [Series(f"method {i}", [0, 1], [0.5, 0.5], i, "steps") for i in range(5)]
    figure = drawing.figure(Chart("", "", "", Axis("x"), Axis("y", share=True), [Panel("", lines)]))
    figure.legends[0].remove()
    shown = {
        colour
        for count, colour in Image.open(io.BytesIO(drawing.encoded(figure, "png"))).getcolors(10**6)
        if count > 30
    }
    colours = [ImageColor.getcolor(colour, "RGBA") for colour in drawing.COLOURS]
    assert set(colours[:5]) < shown
    assert sum(blue > 1.2 * max(red, green) for red, green, blue, _ in colours) == 1


def test_every_figure_and_table_exports(cli, run_folder, tmp_path, without_charts, monkeypatch):
    encoded, forms = drawing.encoded, iter(["pdf", "svg", "png"])  # only the first figure: encoding is most of the time
    monkeypatch.setattr(drawing, "encoded", lambda figure, form: encoded(figure, form) if next(forms, None) else b"")
    assert cli("report", run_folder, "--out", tmp_path / "page.html", "--export", tmp_path).code == 0
    assert (tmp_path / "figure-summary.pdf").read_bytes().startswith(b"%PDF")
    assert ElementTree.parse(tmp_path / "figure-summary.svg").getroot().tag.endswith("svg")
    assert Image.open(tmp_path / "figure-summary.png").width > 500
    for (
        name
    ) in "summary certified vote abstention margins bounds offsets gap noise certified-by-offset-text-margin".split():
        assert all((tmp_path / f"figure-{name}.{form}").exists() for form in ("pdf", "svg", "png"))
        assert len(pandas.read_csv(tmp_path / f"figure-{name}.csv"))
    latex = (tmp_path / "table-certified.tex").read_text()
    assert r"\ensuremath{\sigma} = 0.1, offset none & 1 & quantile & " in latex
    assert r"& quantile & \begin{tabular}[t]{@{}l@{}}75\% \\ (19{\textendash}99)" in latex
    assert r"queries = 4, n = 500, \ensuremath{\alpha} = 0.001" in latex
    assert (tmp_path / "table-certified.md").read_text().endswith("queries = 4, n = 500, α = 0.001\n")
    assert set(pandas.read_csv(tmp_path / "table-certified.csv")["n"]) == {500}
    assert (tmp_path / "table-gap.md").read_text().startswith("| Retriever | K |")
    log = pandas.read_csv(tmp_path / "cohen" / "quantile-sigma0.1-k1-offset-none.tsv", delimiter="\t")
    assert list(log) == ["idx", "label", "predict", "radius", "correct", "time"]
    assert log["radius"].tolist() == [
        row["radius"] for row in final(results(run_folder), method="quantile", offset="none")
    ]
    assert (log["correct"] & (log["radius"] >= 0.01)).mean() == 0.75  # as Cohen et al.'s analysis reads it
    assert (tmp_path / "cohen" / "quantile-sigma0.1-k1-offset-query-conditional.tsv").exists()
    assert pandas.read_csv(tmp_path / "queries.csv")["text"].tolist()[:3] == [*HOSTILE[:2], f"'{HOSTILE[2]}"]


def test_runs_are_compared(run_folder, tmp_path):
    shutil.copytree(run_folder, other := tmp_path / run_folder.name)
    labels = {point["series"] for point in cig_audit.figure_data([run_folder, other], "comparison")}
    assert len(labels) == 4
    assert sum("conditional" in label for label in labels) == 2
    overlaid = cig_audit.figure_data([run_folder, other], "abstention", method="vote")
    assert ({point["panel"] for point in overlaid}, len({point["series"] for point in overlaid})) == ({"K = 1"}, 4)
    assert cig_audit.figure([run_folder, other], "comparison").savefig(io.BytesIO()) is None  # "$" is no formula


@pytest.mark.parametrize(
    ("name", "latex"),
    [
        ("ε-4", r"\ensuremath{\varepsilon}-4"),
        ("β ≥ 3", r"\ensuremath{\beta} \ensuremath{\geq} 3"),
        ("[ℓ∞|ℓ2]*", r"{[}$\ell_\infty$\textbar{}$\ell_2$]{*}"),
    ],
)
def test_a_runs_name_is_spelt_so_that_pdflatex_takes_it(name, latex):
    assert f"\n{latex} \\\\\n" in as_latex(["Run"], [[name]], "queries = 1")


def test_text_stays_text_in_every_format():
    cells = ["=cmd()", " +1", "-x", "@a", "007", "plain", -1.5]
    (row,) = csv.DictReader(io.StringIO(as_csv([dict(enumerate(cells))]).decode("utf-8-sig")))
    assert list(row.values()) == ["'=cmd()", "' +1", "'-x", "'@a", "'007", "plain", "-1.5"]
    assert as_markdown(["h"], [["a|<b>\n*c*"]]).splitlines()[2] == r"| a\|\<b\> \*c\* |"
    assert r"{\textbackslash}input\{x\} 5\% \&" in as_latex(["h"], [[r"\input{x} 5% &"]], "queries = 1")
    document = GateVerdict("<run>", [Check("a & b", False, "]]>\x07", queries=(HOSTILE[0],))], []).as_junit()
    assert HOSTILE[0] in ElementTree.fromstring(document).find(".//failure").get("message")
