"""File formats, time formats and errors for invalid input."""

import gzip
from datetime import UTC, datetime, timedelta, timezone

import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrec.common.errors import JaxrecError
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.columns import parse_interactions
from jaxrec.data.readers.files import convert_to_polars, read_interaction_files
from jaxrec.data.readers.partitioned_reader import read_partitions
from jaxrec.datasets.sources import resolve_reading_options

ROWS = [
    ("u1", "007", 1_614_852_000),
    ("u1", "7", 1_616_234_460),
    ("na", "1e3", 1_617_300_000),
    ("é", "0", 1_600_000_020),
]
EXPECTED = [(user, item, time * 10**6) for user, item, time in ROWS]


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(content, name="log.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_interaction_files(tmp_path / name, DataConfig(**options)).events.rows()

    return read_rows


def format_log(header, template, end="\n"):
    rows = [template.format(u=u, i=i, t=t, d=datetime.fromtimestamp(t, UTC), n=n) for n, (u, i, t) in enumerate(ROWS)]
    return end.join([header, *rows] if header else rows) + end


CLEAN_CSV = format_log("user,item,time", "{u},{i},{t}")
FILE_VARIANTS = {
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "bars": CLEAN_CSV.replace(",", "|"),
    "spaces": CLEAN_CSV.replace(",", "  "),
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "no last newline": CLEAN_CSV.strip(),
    "quotes": format_log('"user","item","time"', '"{u}","{i}","{t}"'),
    "padding": format_log(" user , item , time ", " {u} ,\t{i}, {t} "),
    "padded quotes": format_log('"user", "item", "time"', '"{u}", "{i}", "{t}"'),
    "empty rows": "\n,,\n" + CLEAN_CSV.replace("\n", "\n\n,,\n"),
    "title": "User and item export\nMade on 3 May, by time\n\n" + CLEAN_CSV,
    "unnamed index": format_log(",user,item,time,note,,", '{n},{u},{i},{t},"a, ""b""\nc",,'),
    "trailing delimiter": format_log("user,item,time", "{u},{i},{t},"),
    "repeated header": CLEAN_CSV.replace("na,", "user,item,time\nna,"),
    "default names": format_log("Event Time,PRODUCT_ID,product,customerId", "{t},{i},a title,{u}"),
    "recbole": format_log("user_id:token\titem_id:token\ttimestamp:float", "{u}\t{i}\t{t}"),
    "separate date and time": format_log("user,item,date,time", "{u},{i},{d:%Y-%m-%d},{d:%H:%M}"),
    "order date and time": format_log("user,item,Order Time,Order Date", "{u},{i},{d:%I:%M %p},{d:%Y%m%d}"),
    "date and full timestamp": format_log("user,item,date,time", "{u},{i},{d:%Y-%m-%d} 00:00:00,{t}"),
    "other ids": format_log("date_id,user,item,date", "{n},{u},{i},{t}"),
    "title over tabs": "User item export\n" + CLEAN_CSV.replace(",", "\t"),
    "concatenated with byte-order marks": CLEAN_CSV.replace("na,", "\ufeffuser,item,time\nna,"),
    "inch marks": format_log("user,title,item,time", '{u},TV 32",{i},{t}'),
    "padding after quotes": format_log("user,item,note,time", '"{u}" , "{i}" , "x, y",{t}'),
    "wrapped header": format_log('user,"Unit\nprice",item,time', "{u},1,{i},{t}"),
    "nested json": format_log(
        "", '{{"user": "{u}", "item": "{i}", "tags": [{{}}], "date": "{d:%F}", "time": "{d:%T}"}}'
    ),
    "movielens": format_log("", "{u}::{i}::5::{t}"),
    "json lines": format_log("", '{{"text": ["x"], "user_id": "{u}", "item_id": "{i}", "timestamp": {t}}}'),
    "json lines with a byte-order mark": "\ufeff"
    + format_log("", '{{"user": "{u}", "item": "{i}", "time": "{d}"}}', "\r\n\r\n"),
}
TIME_TEMPLATES = [
    *["{t}.0", "{t}000", "{t}000.0", "{t}000000", "{t}000000000", '"{t:,}"', "{t:.18e}", "{d:%Y%m%d%H%M%S}"],
    *["{d}", "{d:%Y-%m-%dT%H:%M:%SZ}", "{d:%Y-%m-%d %H:%M:%S.000 UTC}", "{d:%Y/%m/%d %H:%M}", "{d:%d.%m.%Y %H:%M}"],
    *["{d:%m/%d/%Y %I:%M %p}", "{d:%d/%m/%Y %H:%M:%S}", '"{d:%B %d, %Y %H:%M}"', "{d:%d-%b-%Y %H:%M}"],
    '"{d:%a, %d %b %Y %H:%M:%S GMT}"',
]


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_match_clean_csv(read_rows, name):
    assert (
        read_rows(FILE_VARIANTS[name])
        == read_rows(gzip.compress(FILE_VARIANTS[name].encode()), "log[1].gz")
        == EXPECTED
    )


@pytest.mark.parametrize("template", TIME_TEMPLATES)
def test_time_formats_parse_to_same_timestamp(read_rows, template):
    assert read_rows(format_log("user,item,time", "{u},{i}," + template)) == EXPECTED


def test_iso_times_may_differ_in_zone_and_precision(read_rows):
    time_texts = ["2021-03-04", "2021-03-04T02:00:00+02:00", "2021-03-03 19:00:00-0500", "2021-03-04 00:00:00.000001"]
    rows = read_rows("user,item,time\n" + "".join(f"u,i,{time}\n" for time in time_texts))
    assert [row[2] - 1_614_816_000 * 10**6 for row in rows] == [0, 0, 0, 1]


def test_frames_and_parquet_match_csv(read_rows, tmp_path):
    zone = timezone(timedelta(hours=-5))
    frame = pd.DataFrame(
        [(u, i, datetime.fromtimestamp(t, zone)) for u, i, t in ROWS], columns=["user", "item", "date"]
    )
    for variant in frame, frame.set_index("user"), frame.astype({"item": "category"}), pl.from_pandas(frame).lazy():
        assert parse_interactions(convert_to_polars(variant), DataConfig(), "frame").events.rows() == EXPECTED
    frame.to_parquet(tmp_path / "frame.parquet")
    assert read_rows((tmp_path / "frame.parquet").read_bytes(), "log.parquet") == EXPECTED


def test_frame_ids_are_converted_to_text():
    numeric_frame = pd.DataFrame({"user": [1.0, 2.0], "item": [7, "007"]})
    assert parse_interactions(convert_to_polars(numeric_frame), DataConfig(), "frame").events.rows() == [
        ("1", "7"),
        ("2", "007"),
    ]


ID_STRATEGY = st.text(
    st.characters(codec="utf-8", exclude_categories=["Cc", "Z"]) | st.sampled_from(' ,;"\n'), min_size=1
)


@pytest.mark.slow
@given(st.lists(st.tuples(*[ID_STRATEGY.map(lambda text: f"<{text}>")] * 2, st.integers(10**9, 2 * 10**9)), min_size=1))
def test_arbitrary_ids_round_trip_through_csv(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "ids.csv"
    pl.DataFrame(rows, ["user", "item", "time"], orient="row").write_csv(path)
    assert read_interaction_files(path, DataConfig()).events.rows() == [
        (user, item, time * 10**6) for user, item, time in rows
    ]


def test_files_without_times_keep_row_order(read_rows):
    expected = [("1", "5"), ("1", "3"), ("2", "9"), ("2", "5"), ("2", "4")]
    assert read_rows("1 5\n1 3\n\n2\t9\n2 5\n2 4") == read_rows("1 5 3\n2 9 5 4\n") == expected
    assert read_rows("1,5,3\n2,9,5,4\n", format="user_lines") == expected


def test_empty_time_column_option_ignores_time_like_column(read_rows):
    assert read_rows("user,item,dwell_time\n1,5,30\n", time_column="") == [("1", "5")]


def test_format_option_sets_column_order(read_rows):
    assert read_rows(format_log("", "{u},{i},5.0,{t}"), format="amazon2014") == EXPECTED
    assert read_rows(format_log("", "{i},{u},5.0,{t}"), format="amazon2018") == EXPECTED


def test_column_options_select_columns(read_rows):
    column_options = {"user_column": "who", "item_column": "WHAT", "time_column": "when"}
    assert read_rows(format_log("who,what,when", "{u},{i},{t}"), **column_options) == EXPECTED


def test_time_format_resolves_ambiguous_dates(read_rows):
    assert read_rows("user,item,date\nu,i,03/04/2021\n", time_format="%d/%m/%Y")[0][2] == 1_617_408_000 * 10**6
    for time_text, pattern in ("03/04/2021 00:00:00 UTC", "%d/%m/%Y"), ("03042021", "%d%m%Y"), ("2021040300", None):
        assert read_rows(f"user,item,date\nu,i,{time_text}\n", time_format=pattern)[0][2] == 1_617_408_000 * 10**6


def test_rating_id_is_not_rating_column(read_rows):
    assert read_rows("rating_id,user,item,rating\n101,u,i,2\n", min_rating=1) == [("u", "i", 2)]


def test_excel_time_format_parses_serial_days(read_rows):
    assert read_rows("user,item,date\nu,i,44289.5\n", time_format="excel")[0][2] == (1_617_408_000 + 43_200) * 10**6


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("user,item,time\n", {}, "no events"),
        ("user,item,date\nu,i,03/04/2021\nu,j,05/06/2021", {}, "row 2.*two ways.*data.time_format.*%d/%m/%Y"),
        ("user,item,date\nu,i,13/04/2021\nu,j,04/13/2021", {}, "row [23], column 'date'.*not a time"),
        ("user,item,date\nu,i,2021-01-01\nu,j,2021-02-30", {}, "row 3, column 'date': '2021-02-30'"),
        ("Title\n\nuser,item,time\nu,i,1600000000\n\nu,j,soon", {}, "row 6, column 'time': 'soon'"),
        ("user,item,time\nu,i,1600000000\nu,j,1600000000000\nu,k,1600000000", {}, "row 3, column 'time'"),
        ("user,item,time\nu,i,1600000000000\nu,j,1600000000\nu,k,1600000000000", {}, "row 3.*isn't in ms"),
        ("user,item,time\nu,i,1.6E+12", {}, "row 2.*lost digits"),
        ("user,item,time\nu,i,44289", {}, "excel or s"),
        ("user,item,time\nu,i,1\nu,1,000,2", {}, "row 3: expected 3 cells"),
        ("user,item,time\nu,i,1\nu,1,0,,2", {}, "expected 3 cells"),
        ("1 2\n1 3\n" * 60 + "1 2 3\n", {}, "row 121: expected 2 cells"),
        ("user,item,rating\nu,i,good", {"min_rating": 4}, "row 2, column 'rating'.*not a number"),
        ("a,b,5.0,1600000000\n", {}, "data.format.*amazon2014.*amazon2018"),
        ("who,what\nu1,i1\n", {}, "data.user_column"),
        ("who what\nu1 i1\n", {}, "data.user_column"),
        ("user,thing\nu,i\n", {}, "no item column.*thing.*data.item_column"),
        ("user,item_id,product_id\nu,i,p\n", {}, "'item_id' or 'product_id'"),
        ("user,item,item\nu,i,p\n", {}, "data.item_column"),
        ("user,item,when\nu,i,2021-03-04\n", {}, "'when' may hold.*data.time_column"),
        (CLEAN_CSV, {"time_column": "tim"}, "no column 'tim'"),
        (CLEAN_CSV, {"user_column": "item", "item_column": "user"}, "swapped"),
        ("B00005N7P0,A000018387931,5.0,1005177600\n", {"format": "amazon2014"}, "swapped"),
        (CLEAN_CSV, {"format": "xml"}, "data.format can't be"),
        (CLEAN_CSV.encode("utf-16"), {}, "not UTF-8"),
        (("user,item\n" + "u,i\n" * 9000 + "é,i\n").encode("latin-1"), {}, "not UTF-8"),
        ('{"user": "u", "item": "i"}\n{"user": "u", ', {}, "row 2.*not a whole JSON object"),
        ('{"user": "u", "item": "i"}\n' * 200 + "{", {}, "row 201.*not a whole JSON object"),
        ('user\titem\ttitle\nu\ta\t"Weird\nu\tb\tx\nu\tc\t12"\n', {}, "row 2, column 'title'.*quote is left open"),
        ('user,item,title\nu,a,"Weird\n' + "u,b,x\n" * 9, {}, "row 2, column 'title'.*quote is left open"),
        ("user,item,date\nu,i,03042021\nu,j,12252020", {}, "may be a date.*%d%m%Y"),
        (b"\x80\x04cos\nsystem\n.", {}, "names os.system"),
    ],
)
def test_invalid_input_error_names_cause(read_rows, content, options, message):
    with pytest.raises(JaxrecError, match=message) as caught:
        read_rows(content, **options)
    assert "\n" not in str(caught.value)


def test_read_parts_infers_one_date_format_for_all_partitions(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrec.data.readers.partitioned_reader._SAMPLE_STRIDE", 1)
    (path := tmp_path / "log.csv").write_text("user,item,date\na,x,03/04/2021\nb,y,25/04/2021\nc,y,05/04/2021\n")
    parts = [log.events for log, _ in read_partitions(path, DataConfig(), tmp_path, partition_row_count=1)]
    assert len(parts) == 3 and pl.concat(parts).sort("user").equals(read_interaction_files(path, DataConfig()).events)
    path.write_text(path.read_text() + "d,y,04/25/2021\n")
    with pytest.raises(JaxrecError, match="not written like the others"):
        list(read_partitions(path, DataConfig(), tmp_path, partition_row_count=1))


def test_truncated_gzip_file_is_rejected(read_rows):
    compressed = gzip.compress(("user,item\n" + "".join(f"u{n},i{n}\n" for n in range(50_000))).encode())
    with pytest.raises(JaxrecError, match="can't be read"):
        read_rows(compressed[: len(compressed) // 2], "log.csv.gz")


def test_steam_reviews_are_matched_and_never_evaluated(read_rows):
    reviews = (
        """{u'text': u"u'username': u'fake', ", u'username': u'caf\\xe9 \\'x\\'', u'product_id': u'10', """
        "u'date': u'2016-07-23', u'hours': 1 / 0}\n"
        """{u'username': u"it's", u'product_id': u'20', u'date': u'2016-07-24'}\n"""
    )
    assert [row[:2] for row in read_rows(reviews)] == [("café 'x'", "10"), ("it's", "20")]
    with pytest.raises(JaxrecError, match="row 3.*username"):
        read_rows(reviews + "{u'product_id': u'20', u'date': u'2016-07-24'}")


@pytest.mark.parametrize(
    ("name", "first_event"),
    [
        ("amazon2014-ratings.csv", ("A000010468931", "0132793040", 1365811200_000)),
        ("amazon2014-reviews.json", ("A000001892654", "120401325X", 1400630400_000)),
        ("amazon2018-ratings.csv", ("A000018387931", "B00005N7P0", 1005177600_000)),
        ("amazon2018-reviews.json", ("A000005511637", "B0000530HU", 1472688000_000)),
        ("amazon2023-ratings.csv", ("A000009455299", "B07J3GH1W1", 1547589356557)),
        ("amazon2023-reviews.jsonl", ("A000009415704", "B0BQSK9QCF", 1562182632076)),
        ("movielens-1m-ratings.dat", ("1", "1193", 978300760_000)),
        ("recbole.inter", ("1", "31", 1260759144_000)),
        ("steam_reviews.json", ("player0", "286690", 1469232000_000)),
    ],
)
def test_raw_download_formats_are_parsed(raw_dir, name, first_event):
    path = raw_dir / "formats" / name
    file_format = name[:10] if name in ("amazon2014-ratings.csv", "amazon2018-ratings.csv") else "auto"
    events = read_interaction_files(path, DataConfig(format=file_format)).events
    assert events.with_columns(pl.col("time") // 1000).row(0) == first_event
    assert len(events) == len(path.read_bytes().splitlines()) - (name in ("amazon2023-ratings.csv", "recbole.inter"))


@pytest.mark.parametrize(
    ("source", "template"),
    [
        ("movielens_100k", "{u}\t{i}\t5\t{t}"),
        ("amazon2014_Books", "{u},{i},5,{t}"),
        ("amazon2018_Books", "{i},{u},5,{t}"),
    ],
)
def test_read_parts_defaults_to_format_of_source(tmp_path, source, template):
    (path := tmp_path / "log").write_text(format_log("", template))
    [(interactions, _)] = read_partitions(path, resolve_reading_options(DataConfig(source=source))[0], tmp_path)
    assert interactions.events.rows() == EXPECTED
