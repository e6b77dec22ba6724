import csv
import io
import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightscore.config.formats import ReadSettings
from nightscore.errors import DataError
from nightscore.tables.formats import text
from nightscore.tables.readers import open_source

CLEAN = 'id,spend,plan,y\n00123,1234.5,"a, b",Yes\n18446744073709551617,,NA,No\n7,-2.25,,No\n'
EXPECTED = {
    "id": ["00123", "18446744073709551617", "7"],
    "spend": [1234.5, None, -2.25],
    "plan": ["a, b", "NA", None],
    "y": ["Yes", "No", "No"],
}
SEMICOLONS = "id;spend;plan;y\n00123;1234,5;a, b;Yes\n18446744073709551617;;NA;No\n7;-2,25;;No\n"
JSON_LINES = (
    '{"id": "00123", "spend": 1234.5, "plan": "a, b", "y": "Yes", "tags": [1]}\n\n'
    '{"y": "No", "id": 18446744073709551617, "spend": null, "plan": "NA"}\n'
    '{"id": 7, "Spend": -225e-2, "y": "No"}'
)
COLUMN_TYPES = {"id": pa.string(), "y": None}


@pytest.fixture
def open_text(tmp_path):
    def open_content(content, name="t.csv", column_types=COLUMN_TYPES, **read):
        with pa.output_stream(tmp_path / name) as stream:  # compresses as the name says
            stream.write(content.encode() if isinstance(content, str) else content)
        return open_source(str(tmp_path / name), ReadSettings(**read), column_types)

    return open_content


EQUIVALENT_FILES = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("No\n", "No\n\n  \n,,,\n"),
    "title": "Customers, March 2024\n\n" + CLEAN,
    "title that is a column's name": "y,,,\n" + CLEAN,
    "export details": "Report,Customers,,\nRows,3,,\n,,,\n" + CLEAN,
    "two headers": ",X1,X2,X3\n" + CLEAN,
    "spaces": CLEAN.replace("a, b", "a@b").replace(",", ", ").replace("@", ", "),
    "NA": CLEAN.replace("617,,", "617,NA,"),
    "one space": CLEAN.replace("617,,", "617, ,"),
    "case": CLEAN.replace("id,spend,plan,y", "ID,Spend ,PLAN,Y"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "last separator": CLEAN.replace("\n", ",\n"),
    "decimal commas": SEMICOLONS,
    "decimal commas below a title": "Export\n" + SEMICOLONS.replace("1234", "1.234"),
    "tabs": SEMICOLONS.replace(";", "\t"),
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_read_gives_clean_result_for_csv_variant(open_text, variant):
    assert open_text(EQUIVALENT_FILES[variant]).read(list(EXPECTED)).to_pydict() == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "read"),
    [
        ("t.csv.gz", CLEAN, {}),
        ("t.TSV.bz2", EQUIVALENT_FILES["tabs"], {}),
        ("part-0.zst", CLEAN, {}),
        ("t.jsonl", JSON_LINES, {}),
        ("part-0.gz", JSON_LINES, {}),
        ("t.csv", CLEAN.encode("utf-16"), {"encoding": "UTF16"}),
        ("t.csv", CLEAN.replace("617,,", "617,?,"), {"blank": "?"}),
        ("t.csv", CLEAN.partition("\n")[2], {"columns": list(EXPECTED)}),
        ("t.json", SEMICOLONS.replace(";", "~"), {"format": "csv", "delimiter": "~"}),
    ],
)
def test_read_gives_clean_result_for_format_and_settings(open_text, name, content, read):
    assert open_text(content, name, **read).read(list(EXPECTED)).to_pydict() == EXPECTED


def test_read_detects_backslash_escapes(open_text):
    source = open_text('id,y\n1,"a \\"b\\", c"\n2,x\n')
    assert source.read(["y"]).to_pydict() == {"y": ['a "b", c', "x"]}


def test_read_parses_mysql_null(open_text):
    source = open_text('id,y,spend\n1,"a \\"b\\", c",\\N\n2,N,3\n')
    assert source.read(["y", "spend"]).to_pydict() == {"y": ['a "b", c', "N"], "spend": [None, 3]}


def test_read_keeps_multiline_fields(open_text):
    fields = ["12 High St\nLeeds, UK", 'a "5" disk', "a,b\nc,d\ne", "\nz"]
    content = "id,y\n\n" + "\n".join('1,"{}"'.format(field.replace('"', '""')) for field in fields)
    assert open_text(content).read(["y"])[0].to_pylist() == [field.strip() for field in fields]


@pytest.mark.parametrize(
    ("column_count", "field"),
    [
        (7, "Good, cheap, fast, and small.\n\nSadly, the lid, which is thin, broke."),
        (4, "a, b, c\nd, e, f, g\nh, i"),
        (3, "Flat 2, High St\n12, Leeds"),
        (3, "Sizes, 8\n10, 12, 14\n16, or more"),
        (2, "Bought it in\n2019, still good"),
    ],
)
def test_read_keeps_multiline_prose_with_delimiter_count_of_rows(open_text, column_count, field):
    header = ",".join(["id", "y", *"abcde"[: column_count - 2]])
    assert open_text(f'{header}\n1,"{field}"{",5" * (column_count - 2)}\n').read(["y"])[
        0
    ].to_pylist() == [field]


def test_schema_infers_types(open_text):
    source = open_text("id,flag,day,empty,y\n1,TRUE,31/01/2024,,a\n2,false,01/02/2024,,b\n")
    expected = [pa.string(), pa.bool_(), pa.date32(), pa.null(), pa.string()]
    assert source.schema().types == expected
    assert source.with_column_types({"flag": pa.float64()}).read(["flag"])[0].to_pylist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN.replace("-2.25", "oops"),
            "t.csv: Column 'spend' contains 'oops', which is not a num",
        ),
        ("id,spend\n" + "1,unknown\n" * 90 + "".join(f"1,{n}\n" for n in range(10)), "'unknown'"),
        ("id,spend\n1,$5\n2,$7\n", r"'\$5', which is not a number"),
        (
            "id;spend\n1;1.234\n2;17\n",
            "'1.234', where '.' may separate decimals or .*read: {decimal",
        ),
        ('id,spend\n1,"1,234"\n', "'1,234', where ',' may separate decimals or thousands"),
        ("id;spend\n1;1.5\n2;2,5\n", "'2,5', which is not a number. Set the decimal separator"),
        (CLEAN.replace("NA", "né").encode("cp1252"), "not valid utf-8.*read: {encoding"),
        (CLEAN.encode("utf-16"), "not valid utf-8.*read: {encoding"),
        (CLEAN + "8,1\n", "The row '8,1' has 2 fields, but the header has 4"),
        ("id\tspend\n1\t7.900\n2\t17\n", "'7.900', where '.' may separate decimals"),
        ("id;spend\n2.1;1,100\n", "'1,100', where ',' may separate decimals"),
        (
            'spend,note\n1,"call back\n2,ok\n3,ok\n',
            "quote opens in the row '1,\"call back'.* 2 line",
        ),
        ('spend,note\r1,"call back\r2,"soon\r3,ok', "quote opens in the row"),
        ('id,note,spend\n1,",5\n' + "2,ok,5\n" * 3 + '3,",5\n4,ok,5\n', "quote opens .* 4 line"),
        ('id,note,spend\n1,"a,0\n2,b",NA\n', "quote opens .* 1 line"),
        ('id,note,spend\na,"b,c\n' + "a,b,c\n" * 4 + 'a,5",c\n', "quote opens .* 5 line"),
        ('id,zip,note,spend\n1,123,"a,.6\n2,AB1,12,\n3,AB2,b","8,5"\n', "quote opens .* 2 line"),
        ('id,note,spend\na,"b,.6\nb,12,\nc,d",8\n', "quote opens .* 2 line"),
        ("spend;note, if any\n1,5;a\n2,5;b\n", "With the delimiter ','.*read: {delimiter"),
        ("1,2.5,pro\n2,3.5,free\n", "'spend' is missing.*no header row.*`read.columns`"),
        ("id,item\n1,spend\n2,rent\n", "'spend' is missing"),
        ("id,spend,spend\n1,2,3\n", "2 columns are called 'spend'"),
        ("id,spent\n1,2\n", "'spend' is missing. Did you mean 'spent'"),
    ],
)
def test_read_names_cause_of_invalid_or_ambiguous_file(open_text, content, message):
    with pytest.raises(DataError, match=message):
        open_text(content, column_types={"spend": None}).read(["spend"])


@pytest.mark.parametrize(("decimal", "value"), [(".", 1.234), (",", 1234)])
def test_decimal_setting_resolves_ambiguous_number(open_text, decimal, value):
    assert open_text("id;x\n1;1.234\n", decimal=decimal).read(["x"])[0].to_pylist() == [value]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "no rows"),
        ("t.xlsx", "PK", ".xlsx files cannot be read"),
        ("t.json", '[{"id": 1}]', "is not one JSON object"),
        ("t.jsonl", '{"id": 1}\n{"id": ', "is not one JSON object"),
        ("t.svm", "1 1:2 x:3\n", "'x:3' is not a LIBSVM entry"),
        ("t.svm", "1 1:high\n", "'high'.*are numbers"),
    ],
)
def test_schema_raises_for_invalid_file(open_text, name, content, message):
    with pytest.raises(DataError, match=message):
        open_text(content, name).schema()


def test_read_raises_for_truncated_compressed_file(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(pa.compress(CLEAN.encode(), "gzip", asbytes=True)[:-12])
    with pytest.raises(DataError, match=r"Cannot read .*t.csv.gz"):
        open_source(str(tmp_path)).read(["id"])


def test_read_raises_for_word_in_later_block(open_text, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 64)
    with pytest.raises(DataError, match="'spend' contains 'soon'"):
        open_text("id,spend\n" + "1,2.5\n" * 200 + "1,soon\n").read(["spend"])


def test_libsvm_distinguishes_zero_from_absent(open_text):
    content = "# made by hand\n+1 qid:4 3:0 1:2.5 # note\r\n\n-1\n0 10:1e3\n"
    source = open_text(content, "rows.txt.train", {"label": None})
    assert source.schema().names == ["label", "f1", "f3", "f10"]
    assert source.read(["f3", "label", "f10", "f99"]).to_pydict() == {
        "f3": [0, None, None],
        "label": [1, -1, 0],
        "f10": [None, None, 1000],
        "f99": [None] * 3,
    }


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    notes=st.lists(st.text('ab,;"\n é', max_size=8).map("<{}>".format), min_size=1, max_size=40),
    terminator=st.sampled_from(["\n", "\r\n", "\r", "jsonl"]),
    split_bytes=st.integers(40, 300),
)
def test_splits_yield_every_row_once_with_row_number(
    tmp_path_factory, notes, terminator, split_bytes
):
    rows = [{"id": f"0{index}", "note": note} for index, note in enumerate(notes)]
    content = io.StringIO(newline="")
    if terminator == "jsonl":
        content.writelines(json.dumps(row) + "\n" for row in rows)
    else:
        writer = csv.DictWriter(
            content, ["id", "note"], lineterminator=terminator, quoting=csv.QUOTE_ALL
        )
        writer.writeheader()
        writer.writerows(rows)
    directory = tmp_path_factory.mktemp("splits")
    for name in "ab":
        (directory / name).write_bytes(content.getvalue().encode())
    column_types = dict.fromkeys(["row_number", "id", "note"], pa.string())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK_BYTES", 64)
        source = open_source(str(directory), ReadSettings(delimiter=","), column_types)
    splits = list(source.iter_splits(split_bytes))
    batches = [
        batch for split in splits for batch in source.reader.iter_batches(split, [*column_types], 7)
    ]
    expected = [{"row_number": index + 1} | row for index, row in enumerate(rows * 2)]
    assert [row for batch in batches for row in batch.to_pylist()] == expected
    assert len(splits) > 2 or len(content.getvalue()) < 2 * split_bytes + 128


@pytest.mark.parametrize("block_bytes", [32, 4096])
@pytest.mark.parametrize("total_row", ["Total,1232.25,,\n\n,,,\n", '"Grand total:",1232.3,,'])
def test_read_raises_for_total_row(open_text, monkeypatch, total_row, block_bytes):
    monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
    source = open_text(CLEAN + total_row)
    with pytest.raises(DataError, match="is the total of the other rows"):
        for split in source.iter_splits(40):
            list(source.reader.iter_batches(split, ["id"], 10))


@pytest.mark.parametrize("row", ["sum,22,9.5", "total,22,3", "Total,,"])
def test_read_keeps_last_row_that_is_not_a_total(open_text, row):
    source = open_text(f"id,y,spend\nmin,10,1\nmax,12,1.5\n{row}\n")
    assert source.read(["id"])[0].to_pylist() == ["min", "max", row.split(",")[0]]


@pytest.mark.parametrize("title", ["", "Plans\n\n", "plan,,,\n"])
def test_read_never_takes_data_row_for_header(open_text, title):
    content = f"{title}id,2023,2024,plan\na,1,2,free\nb,low,high,plan\nc,3,4,pro\n"
    source = open_text(content, column_types={"plan": None})
    assert source.schema().names == ["id", "2023", "2024", "plan"]
    assert source.read(["plan"])[0].to_pylist() == ["free", "plan", "pro"]
