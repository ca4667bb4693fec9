"""A model's quality is the same in the page, the terminal, a report and Prometheus."""

import csv
import re

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from support.browser import PHONE_VIEWPORT, assert_no_overflow, find_card, get_login_url, read_table
from support.dashboard import fetch_page
from support.quality_jobs import QUALITY_JOBS, run_quality_jobs
from support.testbed import Testbed
from support.wait import wait_until

from mec_core.tasks.metric_format import format_metric, format_metric_name
from mecfl.commands.display import create_console
from mecfl.commands.quality_display import render_job

pytestmark = pytest.mark.system

WARNING = "no better than the baseline"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Testbed(tmp_path_factory.mktemp("quality")) as testbed:
        run_quality_jobs(testbed, server := testbed.start_server())
        yield server


def open_job_page(server, page, name):
    page.goto(f"{get_login_url(server)}#job={name}")
    expect(page.get_by_role("heading", level=1)).to_have_text(name)


def render_terminal_text(server, name):
    with (console := create_console()).capture() as capture:
        console.print(render_job(server.get_job(name), []))
    return capture.get()


def fetch_model_samples(server, name):
    """Return the value of each sample of a model, by its family and its other labels."""
    families = text_string_to_metric_families(fetch_page(server.dashboard, "/metrics")[1])
    return {
        (sample.name.removeprefix("mecfl_model_"), *labels.values()): sample.value
        for family in families
        for sample in family.samples
        if (labels := dict(sample.labels)).pop("job_name", None) == labels.pop("model", "") == name
    }


def test_overview_tells_useless_models_from_good_ones(server, page):
    page.goto(get_login_url(server))
    jobs = read_table(find_card(page, "Jobs"))
    assert {name for name, cells in jobs.items() if WARNING in cells[-1].lower()} == {
        "useless",
        "overfit",
    }
    assert re.fullmatch(r"R² -\d+\.\d{3}", jobs["overfit"][3])
    assert jobs["useless"][3] == f"accuracy {jobs['useless'][4]}"
    assert_no_overflow(page)

    page.get_by_role("link", name="Models").click()
    versions = read_table(find_card(page, "Versions"))
    assert (versions["good"][0], versions["useless"][0]) == ("deployed", "rejected")
    assert_no_overflow(page)
    status_text, models_text = (server.run_mecfl(each).stdout for each in ("status", "models"))
    for name, cells in jobs.items():
        score, baseline = cells[3:5]
        assert versions[name][2:4] == [score, baseline]
        pattern = rf"^.*\b{name} .* {re.escape(score)}.* {re.escape(baseline)} "
        for text in (status_text, models_text):
            assert re.search(pattern, text, re.MULTILINE), text
        is_flagged = name in ("useless", "overfit")
        assert (WARNING in versions[name][-1].lower()) == is_flagged
        assert bool(re.search(rf"^{name} .*{WARNING}", models_text, re.MULTILINE)) == is_flagged


def test_useless_model_keeps_its_warning_after_a_forced_deployment(server, page):
    server.client.deploy("useless", force=True)
    assert re.search(rf"useless .* deployed .*{WARNING}", server.run_mecfl("models").stdout)
    page.goto(f"{get_login_url(server)}#models=all")
    row = find_card(page, "Versions").locator("tr", has_text="useless")
    expect(row.locator(".badge")).to_have_text("deployed")
    expect(row.locator("p.warn")).to_have_text(WARNING.capitalize())


@pytest.mark.parametrize("name", QUALITY_JOBS)
def test_every_view_has_the_same_metrics(server, page, tmp_path, name):
    (model,) = server.get_job(name)["tracks"]
    html_path, rounds_path, _ = server.client.report(name, tmp_path / "report.html")
    *_, csv_row = csv.DictReader(rounds_path.read_text().splitlines())
    samples, terminal_text = fetch_model_samples(server, name), render_terminal_text(server, name)
    open_job_page(server, page, name)
    table = read_table(find_card(page, "Metrics"))
    example_count = model["quality"]["examples"]
    expect(find_card(page, "Metrics")).to_contain_text(
        f"Round {model['round']}, {example_count:,} "
    )
    assert int(csv_row["examples"]) == samples[("evaluated_examples",)] == example_count
    assert model["quality"]["baseline"]
    for metric, baseline in model["quality"]["baseline"].items():
        label, values = format_metric_name(metric), [model["metrics"][metric], baseline]
        texts = [format_metric(metric, value) for value in values]
        assert table[label[0].upper() + label[1:]][:2] == texts
        assert re.search(rf"^{label} +{texts[0]} +{texts[1]}", terminal_text, re.MULTILINE)
        assert [samples["score", metric], samples["baseline_score", metric]] == values
        assert [float(csv_row[key]) for key in (metric, f"baseline_{metric}")] == values
    assert_no_overflow(page)
    page.goto(html_path.as_uri())
    assert read_table(find_card(page, "Metrics")) == table


@pytest.mark.parametrize("name", ["useless", "good", "sealed"])
def test_confusion_matrix_counts_every_example(server, page, name):
    quality = server.get_job(name)["tracks"][0]["quality"]
    open_job_page(server, page, name)
    texts = find_card(page, "Confusion matrix").locator("text.count").all_text_contents()
    samples = fetch_model_samples(server, name)
    counts = [count for key, count in samples.items() if key[0] == "confusion_examples" and count]
    assert list(map(int, texts)) == counts and sum(counts) == quality["examples"]
    assert list(read_table(find_card(page, "Classes"))) == [r["name"] for r in quality["classes"]]


def test_each_task_has_its_own_plot(server, page):
    for name, title, page_text, terminal_text in [
        ("many", "Confusion matrix", "20 most often confused of 40", "confused of 40 classes"),
        ("forecast", "Error by horizon", "Steps ahead", "STEPS AHEAD"),
        ("anomaly", "Anomaly scores", "labelled as anomalous", "ANOMALOUS"),
    ]:
        open_job_page(server, page, name)
        expect(find_card(page, title)).to_contain_text(page_text)
        assert terminal_text in render_terminal_text(server, name)


def test_useless_model_is_flagged_with_the_class_that_it_misses(server, page):
    open_job_page(server, page, "useless")
    expect(page.locator(".notice")).to_contain_text(WARNING)
    assert read_table(find_card(page, "Classes"))["occupied"][1] == "0.0%"
    output = server.run_mecfl("status", "useless").stdout
    assert WARNING in output and re.search(r"occupied +\d+ +0\.0%", output)


@pytest.mark.parametrize("name", ["useless", "good"])
def test_accuracy_axis_has_distinct_labels_up_to_100_percent(server, page, name):
    open_job_page(server, page, name)
    ticks = find_card(page, "Accuracy").locator("text", has_text="%").all_text_contents()
    assert len(set(ticks)) == len(ticks) > 1 and float(ticks[-1].rstrip("%")) <= 100


def test_map_draws_all_of_its_rounds_on_a_phone(server, page):
    page.set_viewport_size(PHONE_VIEWPORT)
    open_job_page(server, page, "useless")
    rows = page.locator(".map .row:not(.axis)")
    expect(rows.locator(".summary")).to_have_text([re.compile(r"\b70 \w+")] * 3)
    cells = rows.filter(has_text="70 accepted").first.locator(".cell.accepted")
    wait_until(lambda: cells.get_attribute("d").count("M") == 60)
