import csv
import gzip
import io
import json
import re

import numpy as np
import polars
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.factories import make_fleet, make_job, make_table_dataset, train_job

from edge_agent.data import spill_buffer
from edge_agent.data.readers import text_file
from edge_agent.data.readers.number_parsing import (
    ASSUMED_DECIMAL_POINT,
    parse_number,
    parse_plain_numbers,
)
from edge_agent.data.readers.registry import read_dataset
from edge_agent.data.readers.text_file import MAX_FILE_BYTES, MAX_LINE_LENGTH
from edge_agent.data.selection import ColumnSelection
from mec_core.errors import DataError

RNG = np.random.default_rng(0)
HEADER = ["heat", "load", "door", "y"]
ROWS = [
    [f"{heat:.2f}", f"{load:.1f}" if i % 9 else "", ["open", "shut, locked"][i % 2], int(heat > 20)]
    for i, (heat, load) in enumerate(RNG.normal([20, 1500], [3, 200], (60, 2)))
]


def format_csv(header=HEADER, rows=ROWS, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return stream.getvalue()


def format_csv_with_column(name, make_cell):
    return format_csv([name, *HEADER], [[make_cell(i), *row] for i, row in enumerate(ROWS)])


CSV_VARIANTS = {
    "tabs": format_csv(delimiter="\t"),
    "decimal commas": format_csv(delimiter=";").replace(".", ","),
    "quoted decimal commas": format_csv(quoting=csv.QUOTE_ALL).replace(".", ","),
    "thousands separators": re.sub(r"(\d)(\d{3}\.\d)", r'"\1,\2"', format_csv()),
    "BOM and CRLF": "\ufeff" + format_csv(lineterminator="\r\n"),
    "title rows": "Boiler log, y axis\ny,,,\n\n" + format_csv(),
    "blank rows": format_csv().replace("\n", "\n\n,,,\n"),
    "quoted": format_csv(quoting=csv.QUOTE_ALL),
    "column order": format_csv(HEADER[::-1], [row[::-1] for row in ROWS]),
    "case and padding": format_csv([f" {name.upper()} " for name in HEADER]),
    "trailing delimiter": format_csv().replace("\n", ",\n"),
    "NA": format_csv().replace(",,", ",NA,"),
    "labels as floats": format_csv(rows=[[*row[:3], float(row[3])] for row in ROWS]),
    "repeated header": format_csv(rows=[*ROWS[:30], HEADER, *ROWS[30:]]),
    "no final newline": format_csv()[:-1],
    "CR": format_csv(lineterminator="\r"),
    "units row": format_csv(rows=[["degC", "kg", "text", ""], *ROWS]),
    "words for missing": format_csv()
    .replace(",,", ",#DIV/0!,", 2)
    .replace(",,", ",inf,", 2)
    .replace(",,", ",stale,"),
    "category case": format_csv().replace("open", "OPEN", 7),
    "totals row": format_csv(rows=[*ROWS, ["Total", "", "", "30"]]),
    "repeated label": format_csv([*HEADER, "Y"], [[*row, row[3]] for row in ROWS]),
    "JSON Lines": "".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n" for row in ROWS),
    "elapsed time": format_csv_with_column("millis", lambda i: 1003 * i),
    "dates": format_csv_with_column("when", lambda i: f"{i % 28 + 1}/02/2026 10:{i:02}"),
    "Unix times": format_csv_with_column("t", lambda i: 1_770_000_000 + 60 * i),
    "row numbers": format_csv_with_column("sample", lambda i: i + 1),
    "pandas index": format_csv_with_column("", lambda i: 3 * i),
    "R row names": format_csv_with_column("", lambda i: f"r{i}")[1:],
    "free text": format_csv_with_column("remark", lambda i: f"seen by no. {i}"),
}


def compute_model_digest(splits):
    job = make_job(model="mlp:4", rounds=2, split="random")
    return train_job(job, make_fleet(splits.train)).weights.digest


def get_categories(splits):
    return {column.name: column.categories for column in splits.train.header.columns}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_train_the_same_model(tmp_path, variant):
    expected = compute_model_digest(make_table_dataset(tmp_path, format_csv()))
    assert compute_model_digest(make_table_dataset(tmp_path, CSV_VARIANTS[variant])) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_encodings_are_decoded(tmp_path, encoding, suffix):
    content = ("°C,room,y\r\n" + "1,Küche,a\r\n2,Büro,b\r\n" * 3).encode(encoding)
    (path := tmp_path / f"log.csv{suffix}").write_bytes(
        gzip.compress(content) if suffix else content
    )
    splits = read_dataset(path, ColumnSelection("y"))
    assert get_categories(splits) == {"room": ("Küche", "Büro"), "°C": ()}


def test_utf_8_survives_decomposed_accents_and_a_cut_character(tmp_path):
    rows = "1,Ku\u0308che,a\n".encode() + b"2,K\xc3\n" + "3,Küche,b\n".encode()
    (tmp_path / "log.csv").write_bytes(b"a,room,y\n" + rows)
    splits = read_dataset(tmp_path / "log.csv", ColumnSelection("y"))
    assert (get_categories(splits)["room"], splits.skipped_count) == (("Küche",), 1)


def test_column_names_stand_in_for_a_header(tmp_path):
    text = "1 2.5 0  \n2 3.5 1  \n"
    with pytest.raises(DataError, match=r"no header.*--column-names"):
        make_table_dataset(tmp_path, text)
    dataset = make_table_dataset(tmp_path, text, column_names=("a", "b", "y")).train
    assert dataset.x.tolist() == [[1, 2.5], [2, 3.5]]
    with pytest.raises(DataError, match="has 3 columns, and --column-names gives 2"):
        make_table_dataset(tmp_path, text, column_names=("a", "y"))


def test_a_repeated_name_is_numbered_and_dropped_with_the_first(tmp_path):
    text = "a,A ,b,y\n1,2,3,0\n"
    assert list(get_categories(make_table_dataset(tmp_path, text))) == ["a", "A (2)", "b"]
    assert list(get_categories(make_table_dataset(tmp_path, text, drop=("a",)))) == ["b"]


def test_a_parquet_duration_is_read_in_seconds(tmp_path):
    columns = {"wait": polars.Series([1500], dtype=polars.Duration("ms")), "l": [[1]], "y": [0]}
    polars.DataFrame(columns).write_parquet(tmp_path / "log.parquet")
    assert read_dataset(tmp_path / "log.parquet", ColumnSelection("y")).train.x.tolist() == [[1.5]]


def test_types_are_corrected_by_the_rows_after_the_sample(tmp_path):
    early = "warming up,,0\n" * 2100
    late = "".join(f"{20 + i % 50 / 10},{'ab'[i % 2]},{['0', 'fault'][i % 2]}\n" for i in range(99))
    splits = make_table_dataset(tmp_path, "heat,mode,y\n" + early + late)
    assert get_categories(splits) == {"heat": (), "mode": ("a", "b")}
    assert splits.train.encoded_labels[0] == ["0", "fault"]


def test_counters_are_not_features_but_a_sorted_or_resetting_reading_is(tmp_path):
    steps = np.random.default_rng(0).exponential(5, 300)
    rows = [[f"{total:.2f}", 2 * (i % 80), i % 2] for i, total in enumerate(steps.cumsum())]
    splits = make_table_dataset(tmp_path, format_csv(["energy", "wear", "y"], rows))
    assert list(get_categories(splits)) == ["energy", "wear"] and splits.train.times is None
    rows = [[1_770_000_000 + 60 * i, *row] for i, row in enumerate(rows)]
    splits = make_table_dataset(tmp_path, format_csv(["t", "energy", "wear", "y"], rows))
    assert splits.train.header.unused == {"t": "timestamps", "energy": "a counter"}


@pytest.mark.parametrize(
    ("header", "stamps"),
    [
        ("when", ["2026-03-12T23:00:00Z", "2026-03-13T02:00:00+01:00"]),
        ("when", ["12/03/2026 23:00", "13/03/2026 01:00"]),
        ("when", ["3/12/2026 11:00 PM", "3/13/2026 1:00 AM"]),
        ("when", ["12 Mar 2026 23:00:00", "13 Mar 2026 01:00:00"]),
        ("Date,Time", ["12.03.2026,23.00.00", "13.03.2026,01.00.00"]),
        ("ts", ["1773356400000", "1773363600000"]),
    ],
)
def test_timestamps_are_parsed_to_seconds(tmp_path, header, stamps):
    rows = "".join(f"{stamp},1,0\n" * 10 for stamp in stamps)
    dataset = make_table_dataset(tmp_path, f"{header},a,y\n{rows}").train
    assert dataset.times_are_seconds
    assert dataset.times[[0, -1]].tolist() == [1773356400, 1773363600]


@pytest.mark.parametrize(("code", "count"), [(-127, 60), (65535, 200), (16777214, 1)])
def test_a_code_or_a_spike_does_not_set_the_scale(tmp_path, code, count):
    values = np.random.default_rng(0).normal(20, 2, 600).round(1)
    values[: 3 * count : 3] = code
    text = format_csv(["heat", "y"], [[value, i % 2] for i, value in enumerate(values)])
    splits = make_table_dataset(tmp_path, text)
    assert splits.train.summarise().deviation[0] == pytest.approx(2, abs=0.2)
    assert (f"--missing={code}" if count > 1 else f"such as {code}") in splits.notes[0]
    splits = make_table_dataset(tmp_path, text, missing=(str(code),))
    assert np.isnan(splits.train.x).sum() == count and not splits.notes


def test_a_spike_is_clipped_in_the_models_input(tmp_path):
    splits = make_table_dataset(tmp_path, format_csv(rows=[*ROWS, ["1e7", "", "open", 1]]))
    schema = train_job(make_job(rounds=1), make_fleet(splits.train)).plan.data
    assert splits.train.preprocess_inputs(np.array([60]), schema).max() == schema.input_limit


def test_devices_that_spell_a_category_differently_share_one_input(tmp_path):
    texts = format_csv(), format_csv().replace("open", "OPEN")
    datasets = [make_table_dataset(tmp_path, text).train for text in texts]
    schema = train_job(make_job(rounds=1), make_fleet(*datasets)).plan.data
    first, second = (dataset.preprocess_inputs(np.arange(60), schema) for dataset in datasets)
    assert schema.shape == (4,) and (first == second).all()


def test_parquet_and_a_log_directory_train_the_same_model_as_csv(tmp_path):
    expected = compute_model_digest(make_table_dataset(tmp_path, format_csv()))
    polars.read_csv(tmp_path / "log.csv").write_parquet(tmp_path / "log.parquet")
    splits = read_dataset(tmp_path / "log.parquet", ColumnSelection("y"))
    assert compute_model_digest(splits) == expected

    (directory := tmp_path / "logs").mkdir()
    (directory / "1.csv").write_text(format_csv(rows=ROWS[:25]))
    (directory / "2.csv").write_text(format_csv(HEADER[::-1], [row[::-1] for row in ROWS[25:]]))
    (directory / "README.txt").write_text("Logs of the boiler")
    splits = read_dataset(directory, ColumnSelection("y"))
    assert compute_model_digest(splits) == expected
    assert "README.txt" in splits.notes[-1]


def test_a_table_over_the_memory_limit_is_memory_mapped(tmp_path, monkeypatch):
    text = format_csv(rows=ROWS * 3)
    expected = compute_model_digest(make_table_dataset(tmp_path, text))
    monkeypatch.setattr(spill_buffer, "MAX_IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(text_file, "CHUNK_LENGTH", 700)
    splits = make_table_dataset(tmp_path, text)
    assert isinstance(splits.train.x, np.memmap)
    assert compute_model_digest(splits) == expected


def test_an_unused_column_is_reported(tmp_path):
    notes = make_table_dataset(tmp_path, CSV_VARIANTS["dates"]).notes
    assert notes[0].endswith("'when' is not a feature (timestamps)")


def test_selection_overrides_type_inference(tmp_path):
    def count_categories(text, **selection):
        header = make_table_dataset(tmp_path, text, **selection).train.header
        return {column.name: len(column.categories) for column in header.columns}

    assert count_categories(format_csv(), drop=("LOAD",)) == {"door": 2, "heat": 0}
    assert count_categories(CSV_VARIANTS["row numbers"], columns=("sample",)) == {"sample": 0}
    assert count_categories("floor,y\n1,a\n2,b\n", categorical=("floor",)) == {"floor": 2}


def test_labels_with_leading_zeros_stay_text(tmp_path):
    dataset = make_table_dataset(tmp_path, "a,y\n1,007\n2,7\n3,None\n").train
    assert dataset.y.tolist() == ["007", "7", "None"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,y\n1,2,0\n" + "1,0\n" * 9, "line 3 does not have 3 cells, and 9 of 10 records"),
        ("a,y\n1.5 kg,0\n2 kg,1\n", "line 2: '1.5 kg' in column 'a' has a unit"),
        ("a;y\n7;0\n1.234;1\n", "line 3: '1.234' in column 'a' may have a decimal mark"),
        ('a,y\n7,0\n"1,234",1\n', "line 3: '1,234' in column 'a' may have a decimal mark"),
        ("a;y\n1,5;0\n2,5;0\n2.5;1\n", "line 4: '2.5' in column 'a' is not a number such as 12,5"),
        ("a,y\n1,\n2,\n", "the label 'y' is empty in every row"),
        ('[{"a": 1, "y": 0}]', "is not JSON Lines"),
        ("a,why\n1,0\n", "has no column 'y'"),
        ("a,y\n", "no rows"),
        ("", "no header"),
        pytest.param("a,y\n" + "1" * MAX_LINE_LENGTH + "\n", "line 2 is over 1 MiB", id="long"),
    ],
)
def test_an_invalid_table_is_refused_with_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(DataError, match=f"log.csv.*{re.escape(message)}"):
        make_table_dataset(tmp_path, text)


def test_an_oversized_table_is_refused_before_reading(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(DataError, match="over 4 GiB"):
        read_dataset(tmp_path / "huge.csv", ColumnSelection("y"))


def test_the_redacted_error_gives_the_location_of_a_cell_but_not_its_value(tmp_path):
    with pytest.raises(DataError) as error:
        make_table_dataset(tmp_path, "a,y\n1,0\n2,1\n17 kg,1\n")
    assert "line 4" in error.value.redacted_message and "17 kg" not in error.value.redacted_message


@given(st.floats(-1e12, 1e12), st.integers(0, 6), st.sampled_from([".,", ",.", ", ", ".'"]))
def test_numbers_round_trip_in_each_locale(value, decimal_count, marks):
    cell = f"{value:,.{decimal_count}f}".translate(str.maketrans(".,", marks))
    assert parse_number(cell, marks[0]) == float(f"{value:.{decimal_count}f}")


@given(
    st.text("0123456789.,-+e _", max_size=7), st.sampled_from([".", ",", "", ASSUMED_DECIMAL_POINT])
)
def test_the_vectorised_parser_agrees_with_the_scalar_parser(cell, decimal_mark):
    if (values := parse_plain_numbers([cell], decimal_mark)) is not None:
        np.testing.assert_equal(values[0], parse_number(cell, decimal_mark))


@given(st.text('ay01.,;"\n\r\t -', max_size=40), st.sampled_from(["", "a,y\n", "a;y\n1;0\n"]))
def test_arbitrary_text_is_read_or_refused_in_one_line(tmp_path_factory, text, prefix):
    try:
        splits = make_table_dataset(tmp_path_factory.getbasetemp(), prefix + text)
        assert splits.train.summarise().examples
    except DataError as error:
        assert "\n" not in str(error)
