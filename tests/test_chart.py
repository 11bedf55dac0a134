"""The README's chart shows the figures of the benchmarks' page."""

from xml.etree import ElementTree

import pytest

from benchmarks import chart, tables


def texts(path):
    """The texts of a chart, without the ticks of its x axes, which matplotlib chooses."""
    tree = ElementTree.parse(path)
    for group in tree.findall(".//{*}g"):
        if group.get("id", "").startswith("xtick"):
            group.clear()
    return [text.text for text in tree.iterfind(".//{*}text")]


def test_a_printed_table_reads_back_as_its_rows(capsys):
    shown = tables.show(tables.Table("Title", "size | ms | note", [["tiny", 0.5, ""]]))
    assert list(tables.read(capsys.readouterr().out)) == shown
    assert shown == [{"size": "tiny", "ms": "0.5", "note": ""}]


@pytest.mark.parametrize("panel", chart.PANELS, ids=lambda panel: panel.title)
def test_each_bar_has_exactly_one_figure_in_the_docs(panel):
    assert [bar for bar, _ in chart.figures(panel, chart.documented())] == list(panel.bars)


def test_the_chart_in_the_docs_is_up_to_date(tmp_path):
    chart.draw(chart.PANELS, chart.documented(), tmp_path / "chart.svg")
    drawn = texts(tmp_path / "chart.svg")
    assert drawn == texts(chart.DOCS / "speed.svg"), "run `make docs`"
    for panel in chart.PANELS:
        assert {figure for _, figure in chart.figures(panel, chart.documented())} <= set(drawn)
