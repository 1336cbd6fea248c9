import math

from hypothesis import given
from hypothesis import strategies as st

from kdhpc.progress import StageState
from kdhpc.reporting import page as charts
from kdhpc.reporting import sections
from kdhpc.reporting.blocks import Lines, Sampled, Section, SideBySide, Table, Text, Transcript
from kdhpc.reporting.page import render
from kdhpc.reporting.sections import StageFacts
from kdhpc.reporting.verdict import Place, Verdict
from tests.reporting.pages import Page


def page_with(words):
    ranking = [Place(words, 1.0, 2, 0.1, -0.5, -0.6, -0.4, True), Place("other", 1.5, 1, None)]
    verdict = Verdict(words, [words], words, False, words, words, "other", True, 9, ranking)
    blocks = [
        Text(words),
        Table([words, "n"], [[words, 1], [None, 0.25]]),
        Lines(words, words, words, {words: [(0, 1), (1, 2)]}),
        Transcript(words, [(words, False), (words, 0.5)]),
        SideBySide(words, words, [Sampled(words, words, words, right) for right in (True, False, None)]),
    ]
    return Page(render(words, verdict, [Section(words, blocks)], {words: words}, {words: [words]}))


def test_markup_in_any_text_stays_text():
    words = """"'></title></style></svg><script>alert(1)</script><img src=x onerror=a()> &amp; {{ 7 * 7 }} 値"""
    page, plain = page_with(words), page_with("plain")
    assert page.tags == plain.tags
    assert [name for name, _ in page.attributes] == [name for name, _ in plain.attributes]
    assert page.text == plain.text.replace("plain", words)


def test_a_fall_back_is_shown_once_with_its_stages_before_the_sections():
    slow, other = "Layers run uncompiled: no compiler.", "Flex is off: it differs."
    attempts = {"teach": [[slow], [slow, other]], "train-kd": [[], [slow]], "evaluate": [[]]}
    stages = [StageFacts(n, True, [StageState(fallbacks=one) for one in lines], None) for n, lines in attempts.items()]
    found = sections.fallbacks(stages)
    assert found == {"teach": [other, slow], "train-kd": [slow]}
    verdict = Verdict("headline", [], "kl", False, None, None, None, False, 0, [])
    text = Page(render("run", verdict, [Section("Results", [Text("")])], {}, found)).text
    assert text.count(slow) == 1 and text.index(f"teach, train-kd: {slow}") < text.index("Results")
    assert "fell back" not in Page(render("run", verdict, [], {}, {})).text


def test_half_a_surrogate_pair_is_shown_as_its_code():
    assert page_with("a\ud83d").marked == "a\\ud83d"


def test_the_page_needs_no_other_file():
    page = page_with("plain")
    assert not {"script", "link", "img"} & set(page.tags)
    assert not page.values("src")
    assert all(target.startswith("#") for target in page.values("href"))


def test_a_long_curve_is_averaged_and_skips_what_is_not_finite():
    points = [(step, math.nan if step == 5 else 1 + step % 2) for step in range(100_000)]
    plot = charts.plot(Lines("", "", "", {"a": points, "empty": []}))
    assert (list(plot.series), len(plot.series["a"]), plot.averaged) == (["a"], charts.MOST_POINTS, True)
    assert charts.plot(Lines("", "", "", {"a": [(0, math.inf)]})) is None


@given(st.lists(st.floats(-1e12, 1e12).filter(lambda x: not 0 < abs(x) < 1e-30), min_size=1, max_size=4))
def test_an_axis_holds_its_values_between_a_few_distinct_labels(values):
    axis = charts.Axis(values, 0, 100)
    assert all(0 <= axis.place(value) <= 100 for value in values)
    assert 2 <= len(axis.ticks) == len({tick.label for tick in axis.ticks}) <= 8


def test_only_a_winner_is_green_and_harm_is_red():
    def colour(**fields):
        return Page(render("run", Verdict("", best="a", beyond_noise=True, **fields), [], {})).values("class")[1]

    assert (colour(winner="a"), colour(), colour(worse=["a"])) == ("clear", "unclear", "bad")
    assert colour(worse=["b"]) == "unclear"
