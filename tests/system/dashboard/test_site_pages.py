"""A smaller site whose devices attack is named in every view."""

import pytest
from playwright.sync_api import expect
from support.browser import assert_no_overflow, find_card, get_login_url, read_table
from support.dashboard import fetch_page
from support.datasets import make_blobs
from support.sites import TwoSites

pytestmark = pytest.mark.system


def test_screened_site_is_shown_with_its_reason(testbed, server, page):
    peer, datasets = testbed.start_peer(server), list(map(make_blobs, range(10)))
    sites = TwoSites(testbed, server, peer, datasets, make_blobs(99))
    # Without `round_seconds`, the larger site can finish before the smaller one has the job.
    name, _ = sites.run_job({"model": "logistic", "rounds": 30}, round_seconds=0.3, scale=-50)
    (site,) = server.get_job(name)["tracks"][0]["sites"]
    assert (site["name"], site["verdict"]) == (peer.name, "rejected")
    warning = f"site {peer.name} rejected: {site['reason']}"
    assert warning in server.run_mecfl("status").stdout
    labels = f'job_name="{name}",model="{name}",server="{peer.name}"'
    assert f"mecfl_model_site_rejected{{{labels}}} 1" in fetch_page(server.dashboard, "/metrics")[1]

    page.goto(get_login_url(server))
    expect(page.locator(".notice")).to_contain_text(warning, ignore_case=True)
    find_card(page, "Jobs").get_by_role("link", name=name).click()
    verdict, weight, _, reason = read_table(find_card(page, "Smaller sites"))[peer.name]
    assert (verdict, weight) == ("rejected", "0.0%") and site["meaning"][:30] in reason
    assert_no_overflow(page)
