"""Job and site files and overrides past a limit are refused, and those at the limit load."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kdhpc.errors import KdhpcError
from kdhpc.spec.job import MAX_ARMS, MAX_CHAIN, Job
from kdhpc.spec.settings import FROZEN, MAX_NESTING, load_settings, read_settings
from kdhpc.spec.site import Site
from tests.spec.test_job import JOB


def doubling(first, later, count=60):
    """Each anchor holds the one before it twice."""
    return (
        "{a0: &a0 "
        + first
        + "".join(f", a{n + 1}: &a{n + 1} " + later.replace("*", f"*a{n}") for n in range(count))
        + "}"
    )


PAST_A_LIMIT = {
    "aliases": (doubling("[x]", "[*, *]"), "100,000 values"),
    "merges": (doubling("{x: 1}", "{<<: [*, *]}"), "100,000 values|32 levels"),
    "long text": (doubling("x" * 5000, "[*, *]", 9), "1,000,000 characters"),
    "a cycle": ("&a {x: [*a]}", "inside the value"),
    "lists": ("[" * 5000 + "]" * 5000, "32 levels"),
    "sections": ("{x: " * 5000 + "}" * 5000, "32 levels"),
    "nested aliases": (doubling("[x]", "[*]", 2000), "32 levels"),
    "a tag": ("!!bool perhaps", "not valid YAML"),
}


@pytest.fixture
def file(tmp_path):
    def written(text):
        (tmp_path / "file.yaml").write_text(text)
        return tmp_path / "file.yaml"

    return written


@pytest.mark.parametrize("kind", PAST_A_LIMIT)
def test_a_file_or_override_past_a_limit_gets_one_short_line(kind, file):
    value, limit = PAST_A_LIMIT[kind]
    for schema, text, overrides in (
        (Job, f"{JOB}report: {value}", []),
        (Site, f"sbatch: {value}", []),
        (Job, JOB, [f"student.config={value}"]),
    ):
        with pytest.raises(KdhpcError, match=limit) as refusal:
            load_settings(schema, file(text), overrides)
        assert len(str(refusal.value)) < 300 and "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("override", "limit"),
    [
        ("x." * 5000 + "x=1", "32 levels"),
        ("x." * 20 + "x=" + "[" * 20 + "]" * 20, "32 levels"),
        ("arms.kd.sweep={" + "x." * 400 + "x: [1]}", "32 levels"),
        (
            f"arms.kd.sweep={ {f'train.{key}': [*range(1, 1000)] for key in ('lr', 'batch', 'seed')} }",
            "1,000 arms",
        ),
        (f"arms.kd.seeds={list(range(MAX_ARMS))}", "1,000 arms"),
    ],
    ids=range(5),
)
def test_keys_and_sweeps_past_a_limit(override, limit, file):
    with pytest.raises(KdhpcError, match=limit):
        load_settings(Job, file(JOB), [override])


def test_a_data_file_in_place_of_a_job_file_is_not_read_whole(file):
    with (path := file("")).open("wb") as opened:
        opened.truncate(10**11)
    with pytest.raises(KdhpcError, match="at most 20 MB"):
        read_settings(path)


def test_what_is_at_a_limit_loads(file):
    assert len(load_settings(Job, file(JOB), [f"arms.kd.seeds={list(range(MAX_ARMS - 1))}"]).arms) == MAX_ARMS
    deepest = read_settings(file("a: 1"), [".".join("x" * MAX_NESTING) + "=1"])
    assert read_settings(file(yaml.safe_dump(deepest))) == deepest
    shared = JOB.replace("sft: {", "sft: &sft {") + "  other: {<<: *sft, seeds: [4]}\n"
    assert load_settings(Job, file(shared)).arms["other-seed4"].loss.keys() == {"ce"}


def test_a_chain_of_arms_has_a_limit(file):
    links = [f"  a{n + 1}: {{loss: {{ce: 1}}, student: {{arm: a{n}}}}}\n" for n in range(MAX_CHAIN)]
    text = JOB.replace("sft:", "a0:")
    assert load_settings(Job, file(text + "".join(links[:-1]))).first_student("a49").model == "small"
    with pytest.raises(KdhpcError, match=r"arms\.a50: at most 50 arms"):
        load_settings(Job, file(text + "".join(links)))


def test_what_kdhpc_adds_to_a_job_does_not_take_it_past_a_limit(file, monkeypatch):
    monkeypatch.setattr("kdhpc.spec.settings.MAX_VALUES", 100)
    files = list(map(str, range(90)))
    assert read_settings(file(yaml.safe_dump({"data": files, FROZEN: {"pins": [files] * 3}})))["data"] == files


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*"[]{},:-?\n\t\x00", " ", "x", "&a ", "*a", "<<: ", "!!int ", "!!set ", "arms: ", "1e9"]))
)
def test_any_text_gives_settings_or_a_message(tmp_path_factory, pieces):
    (path := tmp_path_factory.getbasetemp() / "any.yaml").write_text("".join(pieces))
    with pytest.raises(KdhpcError):
        load_settings(Job, path)
