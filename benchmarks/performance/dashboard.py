"""The dashboard's load time, and the slowdown of rounds while a page is open on the same host.

The devices are no-op agents, so the host is saturated while the job runs.
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
from support.dashboard import fetch_page, launch_chromium

from benchmarks.harness.federation import enrol_device, start_no_op_pools, start_server
from benchmarks.harness.markdown import print_header, print_row
from benchmarks.harness.process_monitor import (
    ProcessMonitor,
    read_cpu_seconds,
    require_network_namespace,
)
from mec_core.reasons import ReasonCode
from mec_server.rounds.report import REPORT_ADAPTER
from mec_server.storage.checkpoint_store import MAX_HISTORY_BYTES, CheckpointStore
from mec_server.storage.database import Database
from mec_server.storage.round_metrics import insert_round_metrics
from mec_server.storage.state_directory import ServerStateDirectory

HISTORY_ROUNDS = 5000
PAGES = {  # name -> URL fragment and API path
    "overview": ("", "overview"),
    "job": ("#job=bench", "job?name=bench"),
    "device": ("#device=0", "device?name=0"),
    "audit": ("#audit=log", "audit"),
}
INTERVAL_PAIR_COUNT = 5
INTERVAL_SECONDS = 6
SETTLING_SECONDS = 1

# Resolves to the milliseconds from navigation to the first painted frame that has data.
WAIT_FOR_PAINT_SCRIPT = """() => new Promise((resolve) => {
    const resolveAfterPaint = () => setTimeout(() => resolve(performance.now()));
    const poll = () =>
        document.querySelector("main .card") ? resolveAfterPaint() : requestAnimationFrame(poll);
    requestAnimationFrame(poll);
})"""


class Interval(NamedTuple):
    round_count: int
    seconds: float
    browser_cpu_seconds: float


def prepare_state(server_directory, device_directories):
    """Enrol the devices, and store a job that is stopped at round `HISTORY_ROUNDS`."""
    with ProcessMonitor() as monitor:
        client = start_server(monitor, server_directory)

        def enrol_devices(directories):
            for directory in directories:
                enrol_device(client, directory)
                monitor.wait_for_event("enrolled")

        enrol_devices(device_directories[:5])  # a job would wait for any that are offline
        start_no_op_pools(monitor, device_directories[:5])
        keys = {"model": "mlp:16", "rounds": 10**6, "evaluate_every": 0, "adapt_to_speed": False}
        client.submit(name="bench", **keys)
        monitor.wait_for_event("round committed", 2)
        client.steer_job("bench", "stop")
        enrol_devices(device_directories[5:])
    write_synthetic_history(ServerStateDirectory(server_directory), len(device_directories))


def write_synthetic_history(state_directory, device_count):
    """Repeat a real round's report with scores and 10% rejections, within the retention limit."""
    with closing(Database(state_directory.database_file)) as database:
        store = CheckpointStore(state_directory.checkpoint_directory, database)
        checkpoint = store.load_latest("bench")
        accepted = replace(checkpoint.report.verdicts["0"], accepted=True, reason="", code=None)
        code = ReasonCode.ZERO_UPDATE
        rejected = replace(accepted, accepted=False, reason=code.message, code=code)
        verdicts = {str(i): accepted if i % 10 else rejected for i in range(device_count)}
        template = replace(checkpoint.report, verdicts=verdicts)
        retained_count = MAX_HISTORY_BYTES // len(REPORT_ADAPTER.dump_json(template))
        with database.transaction() as connection:
            for round_number in range(1, HISTORY_ROUNDS + 1):
                scores = {"accuracy": 1 - round_number**-0.3, "loss": round_number**-0.3}
                report = replace(template, round=round_number, meta=scores, personal=scores)
                insert_round_metrics(connection, "bench", report)
                if round_number >= HISTORY_ROUNDS - retained_count:
                    row = [round_number, REPORT_ADAPTER.dump_json(report)]
                    connection.execute("REPLACE INTO rounds VALUES ('bench', ?, 1, ?)", row)
        store.commit("bench", replace(checkpoint, report=report))


@contextmanager
def pause_processes(processes):
    """The agents represent other machines, and their threads would starve the browser."""
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def measure_load_seconds(browser, url):
    """Time from the request to the first frame with data, with an empty browser cache."""
    with closing(browser.new_page()) as page:
        time.sleep(0.3)  # until the window is open
        page.goto(url, wait_until="commit")
        return page.evaluate(WAIT_FOR_PAINT_SCRIPT) / 1000


def measure_response_seconds(url, password, api_path):
    """Time the server's part of a load: the page and then its data, each on a new connection."""
    time.sleep(SETTLING_SECONDS)
    start_time = time.perf_counter()
    for path in ("/", f"/api/{api_path}"):
        assert fetch_page(url, path, Authorization=f"Bearer {password}")[0] == 200
    return time.perf_counter() - start_time


def measure_interval(monitor):
    """Measure whole rounds for at least `INTERVAL_SECONDS`."""
    children = psutil.Process().children(recursive=True)
    browser_processes = [process for process in children if "chrom" in process.name()]

    def read_browser_cpu_seconds():
        return sum(read_cpu_seconds(p) for p in browser_processes if p.is_running())

    monitor.skip_log_backlog()
    start_time, start_cpu_seconds, round_count = time.perf_counter(), read_browser_cpu_seconds(), 0
    while time.perf_counter() < start_time + INTERVAL_SECONDS:
        monitor.wait_for_event("round committed")
        round_count += 1
    seconds = time.perf_counter() - start_time
    return Interval(round_count, seconds, read_browser_cpu_seconds() - start_cpu_seconds)


def measure_slowdown(monitor, browser, url):
    """Alternate intervals with the page open and closed, so that drift affects both equally."""
    page, intervals = browser.new_page(), {True: [], False: []}
    for pair_index in range(INTERVAL_PAIR_COUNT):
        for is_open in (pair_index % 2 == 0, pair_index % 2 == 1):
            with pause_processes(monitor.devices):
                page.goto(url if is_open else "about:blank")
                if is_open:
                    page.evaluate(WAIT_FOR_PAINT_SCRIPT)
            time.sleep(SETTLING_SECONDS)  # excludes the cost of loading the page
            intervals[is_open].append(measure_interval(monitor))
    open_seconds, closed_seconds = (
        [interval.seconds / interval.round_count for interval in intervals[is_open]]
        for is_open in (True, False)
    )
    slowdowns = [a / b - 1 for a, b in zip(open_seconds, closed_seconds, strict=True)]
    standard_error = statistics.stdev(slowdowns) / INTERVAL_PAIR_COUNT**0.5
    browser_cpu_seconds = sum(interval.browser_cpu_seconds for interval in intervals[True])
    browser_load = browser_cpu_seconds / sum(interval.seconds for interval in intervals[True])
    print(
        f"A round takes {statistics.mean(closed_seconds):.3f} s. With a page open: "
        f"{statistics.mean(slowdowns):+.1%} ± {standard_error:.1%}. "
        f"The browser uses {browser_load:.1%} of a core."
    )


def measure_dashboard(server_directory, device_directories):
    with ProcessMonitor() as monitor, launch_chromium() as browser:
        client = start_server(monitor, server_directory)
        start_no_op_pools(monitor, device_directories)
        url, password = (client.dashboard()[key] for key in ("login_url", "password"))
        title = f"{len(device_directories):,} devices, after {HISTORY_ROUNDS:,} rounds; in seconds"
        print_header("Page", "First visit", "Later visit", "Server only", title=title)
        for name, (fragment, api_path) in PAGES.items():
            with pause_processes(monitor.devices):
                times = [measure_load_seconds(browser, url + fragment) for _ in range(2)]
            times.append(measure_response_seconds(url, password, api_path))
            print_row(name, *(f"{seconds:.2f}" for seconds in times))
        client.steer_job("bench", "resume")
        print("\nServer only, during rounds:", end="", flush=True)
        for name, (_, api_path) in PAGES.items():
            seconds = measure_response_seconds(url, password, api_path)
            print(f" {name} {seconds:.2f}", end="", flush=True)
        print()
        monitor.wait_for_event("round committed", 2)
        measure_slowdown(monitor, browser, url + PAGES["job"][0])


def main():
    require_network_namespace()
    for device_count in map(int, sys.argv[1:] or (30, 1000)):
        with tempfile.TemporaryDirectory() as state_root:
            device_directories = [Path(state_root, str(index)) for index in range(device_count)]
            prepare_state(Path(state_root, "server"), device_directories)
            measure_dashboard(Path(state_root, "server"), device_directories)


if __name__ == "__main__":
    main()
