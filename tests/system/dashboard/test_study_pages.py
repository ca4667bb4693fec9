"""The pages of a study and of a private job, in a browser."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect
from support.browser import assert_no_overflow, find_card, get_login_url
from support.datasets import make_blobs
from support.wait import wait_until

from edge_agent.data.dataset import Dataset
from mec_server.monitoring.study_view import build_study_view
from mecfl.reporting.study_report import format_summary_lines
from mecfl.study_client import StudyClient, parse_fleet_study

pytestmark = pytest.mark.system


def test_pages_show_pareto_front_and_privacy_budget(testbed, server, page):
    for number in range(2):  # whole agents, since only they measure what a trial costs
        testbed.start_agent(
            server, f"d{number}", testbed.write_dataset(f"d{number}", make_blobs(number))
        )
    server.run_job("private", privacy="record", epsilon=8)
    page.goto(get_login_url(server))
    spent = server.get_device("d0")["epsilon"]
    assert 0 < spent <= 8
    expect(find_card(page, "Devices").locator("tr", has_text="d0")).to_contain_text(
        f"{spent:.3g} of 8"
    )

    with StudyClient(server.state) as client:
        client.start_study(
            parse_fleet_study(
                {
                    "name": "search",
                    "budget_trials": 4,
                    "objectives": ["f1", "traffic_mib"],
                    "rounds": 20,
                }
            )
        )
        *_, study = client.follow_study("search")
    quality = study["quality"]
    scores = f"F1 {study['test']['f1']:.3f} (n={quality['examples']:,})"
    pattern = rf"^search .* {re.escape(scores)} +{quality['baseline']['f1']:.3f}"
    assert re.search(pattern, server.run_mecfl("status").stdout, re.MULTILINE)

    def list_study_versions():
        return [row for row in server.client.view("versions")["models"] if row["job"] == "search"]

    wait_until(list_study_versions)
    assert list_study_versions()[0]["beats_baseline"] == quality["beats_baseline"]
    find_card(page, "Studies").get_by_role("link", name="search").click()
    expect(find_card(page, "Trials").locator("tbody tr")).to_have_count(len(study["trials"]))
    expect(find_card(page, "Trials").locator("td.title").first).to_have_text(
        f"{study['chosen']} chosen"
    )
    expect(page.locator("main")).to_contain_text("mecfl pick search")
    front = page.locator(".plot .mark.dot").first
    outliers = server.client.view("study", "search")["outliers"]
    labels = [str(trial["number"]) for trial in study["pareto"] if trial["number"] not in outliers]
    assert front.get_attribute("d").count("M") == len(labels)
    assert set(labels) <= set(page.locator(".plot text").all_text_contents())
    expect(page.locator("main")).to_contain_text(study["choice_reason"])
    assert_no_overflow(page)


def test_overview_warns_of_a_study_on_random_labels(testbed, server, page):
    for number in range(2):
        dataset = make_blobs(number, row_count=600, class_count=1)
        labels = np.random.default_rng(number).random(len(dataset)) < 0.1
        data_path = testbed.write_dataset(f"d{number}", Dataset(dataset.x, labels.astype(int)))
        testbed.start_agent(server, f"d{number}", data_path)
    keys = {"name": "noise", "budget_rounds": 6, "model": "logistic", "objectives": ["accuracy"]}
    with StudyClient(server.state) as client:
        client.start_study(parse_fleet_study(keys))
        *_, study = client.follow_study("noise")
    assert study["warning"].endswith("better than the baseline")
    page.goto(get_login_url(server))
    expect(find_card(page, "noise").locator(".notice")).to_contain_text(study["warning"])


def test_regression_study_names_r2_and_omits_a_far_worse_trial(server, page):
    scores = [0.9, 0.88, 0.85, 0.8, 0.7, -886.2]
    model = "dense:128 relu dense:64 relu"
    trials = [
        {"number": number, "state": "done", "model": model, "params": {}, "rounds": 5}
        | {"values": {"r2": score}, "pareto": number == 1, "reason": ""}
        for number, score in enumerate(scores, 1)
    ]
    study = {"name": "heat", "cluster": "default", "state": "done", "detail": "", "left_out": {}}
    study |= {"objectives": [{"name": "r2", "direction": "max"}], "trials": trials, "chosen": 1}
    study |= {"test": {"r2": -8.862}, "accuracy": -8.862, "choice_reason": "It is the best."}
    study |= {"quality": {"examples": 200, "baseline": {"r2": 0}}}
    study |= {"warning": "no better than the baseline"}
    study |= {"rounds_spent": 30, "budget_rounds": 30, "seconds_spent": 1, "epsilon": None}
    page.route("**/api/study?*", lambda route: route.fulfill(json=build_study_view(study)))
    page.goto(f"{get_login_url(server)}#study=heat")
    expect(page.locator(".tile", has_text="test split")).to_contain_text(
        "-8.862R²; baseline 0.000; 200 examples"
    )
    expect(page.locator(".notice")).to_have_text("This model is no better than the baseline.")
    expect(page.locator("main")).to_contain_text("Not shown: 1 far worse trial")
    assert not any("-" in text for text in page.locator(".plot text").all_text_contents())
    model_cell = find_card(page, "Trials").get_by_text("dense:128").first
    assert model_cell.bounding_box()["width"] > 100  # no word of it is broken
    summary = " ".join(format_summary_lines(study))
    assert "On the test split: r2 -8.862 (baseline 0.000), on 200 examples." in summary
    assert "Its model is no better than the baseline." in summary
