"""Reading an item table: formats, roles, dirty rows, user vectors, and the check against a log."""

import gzip

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxrec
from jaxrec.common.errors import JaxrecError
from jaxrec.data.items.cells import parse_quantities
from jaxrec.data.items.loading import load_item_table
from jaxrec.data.items.roles import ItemColumn
from jaxrec.data.items.table import ItemTable
from jaxrec.data.options import DataConfig
from jaxrec.serving.attributes import ItemAttributes

PRODUCTS = pl.DataFrame(
    {
        "product_id": [1, 2, 3, 10],
        "title": ['Café mug, 12" tall', "Red shirt", None, "Blue shirt"],
        "brand": ["Acme", "Acme", "Zed", None],
        "tags": [["kitchen", "gift, small"], ["clothes"], None, ["clothes", "gift, small"]],
        "price": [5.04, 20.0, None, 1299.5],
    }
)
FLAT_PRODUCTS = PRODUCTS.with_columns(pl.col("tags").list.join("|"))
CSV = FLAT_PRODUCTS.write_csv()
WRITERS = {
    "csv": lambda path: path.write_text(CSV),
    "csv.gz": lambda path: path.write_bytes(gzip.compress(CSV.encode())),
    "tsv": lambda path: FLAT_PRODUCTS.write_csv(path, separator="\t"),
    "parquet": PRODUCTS.write_parquet,
    "jsonl": PRODUCTS.write_ndjson,
    "european.csv": lambda path: FLAT_PRODUCTS.write_csv(path, separator=";", decimal_comma=True, include_bom=True),
    "reversed.csv": lambda path: FLAT_PRODUCTS.reverse().select(FLAT_PRODUCTS.columns[::-1]).write_csv(path),
    "float_ids.csv": lambda path: FLAT_PRODUCTS.cast({"product_id": float}).write_csv(path),
    "list_literals.csv": lambda path: pd.DataFrame(PRODUCTS.to_dict(as_series=False)).to_csv(path),
    "titled.csv": lambda path: path.write_text("sep=,\nProduct export,,,,\n\n" + CSV + "Total,,,,1324.54\n"),
    "concatenated.csv": lambda path: path.write_text(CSV + CSV),
    "trailing_comma.csv": lambda path: path.write_text(CSV.replace("\n", ",\n")),
    "unicode_forms.csv": lambda path: path.write_text(CSV.replace("é", "e\u0301").replace("Red ", "Red\u00a0")),
    "letter_case.csv": lambda path: path.write_text(CSV.replace("Acme", "ACME.", 1).replace("title", "Title")),
}


def load_frame(frame, **fields):
    return load_item_table(DataConfig(**fields), frame)


def get_roles(table):
    return {column.name: column.role for column in table.columns}


def test_no_table_is_loaded_without_a_path_or_frame():
    assert load_item_table(DataConfig()) is None


@pytest.mark.parametrize("suffix", WRITERS)
def test_fingerprint_does_not_depend_on_the_file_format(suffix, tmp_path):
    WRITERS[suffix](path := tmp_path / f"items.{suffix}")
    assert load_item_table(DataConfig(items_path=str(path))).fingerprint == load_frame(PRODUCTS).fingerprint


@pytest.mark.parametrize(
    "frame",
    [
        PRODUCTS.to_pandas(),
        PRODUCTS.to_pandas().set_index("product_id"),
        PRODUCTS.lazy(),
        PRODUCTS.to_dict(as_series=False),
    ],
)
def test_fingerprint_does_not_depend_on_the_frame_library(frame):
    assert load_frame(frame).fingerprint == load_frame(PRODUCTS).fingerprint


def test_part_files_form_one_table(tmp_path):
    PRODUCTS[:2].write_parquet(tmp_path / "0.parquet")
    PRODUCTS[2:].write_parquet(tmp_path / "1.parquet")
    assert load_frame(tmp_path).fingerprint == load_frame(PRODUCTS).fingerprint


@pytest.mark.parametrize("name", PRODUCTS.columns[1:])
def test_fingerprint_changes_with_each_column(name):
    assert load_frame(PRODUCTS.with_columns(pl.col(name).reverse())).fingerprint != load_frame(PRODUCTS).fingerprint


def test_file_without_a_header_needs_column_names(tmp_path):
    (path := tmp_path / "movies.dat").write_text("1::Toy Story::Animation|Comedy\n2::Heat::Action\n")
    with pytest.raises(JaxrecError, match="data.item_column_names"):
        load_frame(path)
    assert get_roles(load_frame(path, item_column_names=("item", "title", "genres")))["genres"] == "list"


def test_nested_json_fields_get_dotted_names(tmp_path):
    (path := tmp_path / "items.jsonl").write_text(
        '{"asin": "007", "details": {"brand": "A"}, "categories": [["x", "y"]]}\n'
        '{"asin": 8, "details": {"brand": "B"}, "categories": "y"}\n'
    )
    table = load_frame(path)
    assert table.ids.to_list() == ["007", "8"]
    assert get_roles(table) == {"categories": "list", "details.brand": "category"}


@pytest.mark.parametrize(
    ("name", "values", "expected_role"),
    [
        ("x", [f"soft cotton shirt number {index}" for index in range(12)], "text"),
        ("x", [f"柔らかい綿のシャツ{index}" for index in range(12)], "text"),
        ("product_name", ["a", "b"] * 6, "text"),
        ("x", [f"Shirt {index} | Size {index}" for index in range(12)], "text"),
        ("x", ["red", "blue"] * 6, "category"),
        ("category_name", [f"c {index}" for index in range(12)], "category"),
        ("store_id", [7, 8] * 6, "category"),
        ("x", [True, False] * 6, "category"),
        ("x", ["a|b", "b|c", "a"] * 4, "list"),
        ("x", ["Home > Bath", "Home > Garden"] * 6, "list"),
        ("tags", ["a, b", "c"] * 6, "list"),
        ("x", [f"${index},299.00" for index in range(1, 13)], "number"),
        ("year", [1995, 1996] * 6, "number"),
        ("x", [[0.5, index] for index in np.arange(12.0)], "vector"),
        ("ean", list(range(12)), "ignored"),
        ("x", [f"https://shop.example/{index}" for index in range(12)], "ignored"),
        ("x", [f"2024-01-{index + 10}" for index in range(12)], "ignored"),
        ("x", ["same"] * 12, "ignored"),
        *[(name, list(range(12)), "ignored") for name in ("salesRank", "rating_number", "num_reviews", "units sold")],
        ("also_buy", ["1|2", "2|3"] * 6, "ignored"),
    ],
)
def test_role_is_inferred(name, values, expected_role):
    assert get_roles(load_frame({"item": range(12), name: values})) == {name: expected_role}


def test_column_that_may_reveal_the_future_is_used_only_if_named():
    frame = PRODUCTS.with_columns(sales_rank=pl.Series([4, 3, 2, 1]))
    table = load_frame(frame)
    assert "'sales_rank' (may reveal later events)" in table.notes[1]
    assert table.fingerprint == load_frame(PRODUCTS).fingerprint
    assert get_roles(load_frame(frame, item_roles=("Sales Rank:number",)))["sales_rank"] == "number"
    assert get_roles(load_frame(frame.drop("title"), item_roles=("*:category",)))["sales_rank"] == "ignored"


def test_wildcard_sets_the_role_of_the_other_columns():
    roles = get_roles(load_frame(PRODUCTS, item_roles=("title:text", "*:ignored")))
    assert roles == {"title": "text", "brand": "ignored", "price": "ignored", "tags": "ignored"}


@pytest.mark.parametrize(
    ("option", "message"),
    [("title", "COLUMN:ROLE"), ("title:txt", "COLUMN:ROLE"), ("name:text", "has only"), ("brand:number", "no number")],
)
def test_invalid_role_option_is_rejected(option, message):
    with pytest.raises(JaxrecError, match=message):
        load_frame(PRODUCTS, item_roles=(option,))


def test_quantities_are_parsed_in_common_notations():
    values = pl.Series(["$1,299.00", "5,04 €", "1.299,50", "1 299", "1e3", "1970-01-03", "inf", "about 5", None])
    assert parse_quantities(values).to_list() == [1299, 5.04, 1299.5, 1299, 1000, 2, None, None, None]


def test_notes_count_empty_cells_and_rows_without_an_id():
    notes = " ".join(load_frame({"item": ["a", "b", None, "c"], "title": ["x", "N/A", "y", "z"]}).notes)
    assert "'title' (1 empty)" in notes and "Dropped 1 rows of The item frame with no id".lower() in notes.lower()


@pytest.mark.parametrize("step", [1, -1])
def test_duplicate_id_keeps_the_most_complete_row_in_any_order(step):
    table = load_frame(
        {"item": ["a", "a", "b"][::step], "title": ["x", "y", "z"][::step], "brand": [None, "p", "q"][::step]}
    )
    assert table.cells["title"].to_list() == ["y", "z"]
    assert "The rows of 1 ids, such as 'a', differ" in table.notes[-1]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ({"user": [1, 2, 3], "item": [1, 1, 1]}, "looks like a log"),
        ({"key": [1], "title": ["a"]}, "Set data.item_id_column"),
        ({"item_id": [1], "product_id": [2]}, "could be in"),
        ({"item": [None], "title": ["a"]}, "no row with an id"),
        ({"item": np.array([1.5]), "title": ["a"]}, "is not an id"),
        ([1, 2], "must be a path, a data frame"),
    ],
)
def test_unusable_table_is_rejected(frame, message):
    with pytest.raises(JaxrecError, match=message):
        load_frame(frame)


def test_id_column_may_have_the_name_of_the_log_column():
    assert load_frame({"id": [1], "Artikel": ["a"]}, item_column="artikel").ids.to_list() == ["a"]


def test_check_counts_the_items_that_either_side_lacks():
    (note,) = load_frame(PRODUCTS).check_log_ids(pl.Series(["1", "2.0", "99"]))
    assert "2 of the log's 3 items" in note and "other 1, such as '99'" in note and "2 of its items" in note


def test_check_rejects_ids_that_hardly_match():
    with pytest.raises(JaxrecError, match=r"0 of the log's 2 items.*'001'.*leading zeros"):
        load_frame(PRODUCTS).check_log_ids(pl.Series(["001", "002"]))


def test_stored_table_keeps_the_attributes_and_not_the_text():
    assert get_roles(ItemTable.from_files(load_frame(PRODUCTS).to_files())).keys() == {"brand", "price", "tags"}


VECTORS = np.array([[0.5, -1.25, 3], [1, 2, 0.1]], np.float32)
VECTOR_WRITERS = {
    "npz": lambda path: np.savez(path, ids=[2, 1], vectors=VECTORS[::-1]),
    "parquet": pl.DataFrame({"item": [1, 2], "vector": VECTORS}).write_parquet,
    "jsonl": pl.DataFrame({"id": [1, 2], "vector": VECTORS.tolist()}).write_ndjson,
    "csv": pl.DataFrame(VECTORS).with_columns(item=pl.Series([1, 2])).write_csv,
    "literals.csv": lambda path: pd.DataFrame({"item": [1, 2], "vector": VECTORS.tolist()}).to_csv(path),
}


@pytest.mark.parametrize("suffix", VECTOR_WRITERS)
def test_embeddings_are_joined_by_id(suffix, tmp_path):
    VECTOR_WRITERS[suffix](path := tmp_path / f"vectors.{suffix}")
    table = load_frame(PRODUCTS, item_embeddings_path=str(path))
    vectors = table.parse_column(ItemColumn("item_embeddings", "vector")).to_numpy()
    np.testing.assert_array_equal(vectors[table.get_row_indices(pl.Series(["1", "2", "3"]))], [*VECTORS, [0, 0, 0]])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids": [1, 2], "vectors": VECTORS * np.nan}, "not a finite number"),
        ({"ids": [1], "vectors": VECTORS}, "ids of shape"),
        ({"vectors": VECTORS}, "numpy.savez"),
        ({"ids": np.array([1, 2], object), "vectors": VECTORS}, "numpy.savez"),
        ({"ids": [7, 8], "vectors": VECTORS}, "Their ids differ"),
    ],
)
def test_invalid_embeddings_are_rejected(arrays, message, tmp_path):
    np.savez(path := tmp_path / "vectors.npz", **arrays)
    with pytest.raises(JaxrecError, match=message):
        load_frame(PRODUCTS, item_embeddings_path=str(path))


def test_audit_describes_the_item_table():
    audit = jaxrec.audit(pl.DataFrame({"user": [1, 1, 1], "item": [1, 2, 99]}), items=PRODUCTS)
    assert (audit["item_table"]["log_items_missing"], audit["item_table"]["items_not_in_log"]) == (1, 2)
    assert "list: 'tags' (3 values, 1 empty)" in audit.findings[-1]["found"]


@pytest.mark.parametrize(
    "name",
    ["viewcount", "pageviews", "unitssold", "times_purchased", "qty_on_hand", "n_users", "deleted_at", "end_date"],
)
def test_column_that_can_hold_the_future_is_ignored(name):
    assert get_roles(load_frame({"item": [1, 2, 3], name: [5, 70, 9]})) == {name: "ignored"}


def test_sale_price_and_discount_are_numbers():
    table = load_frame({"item": [1, 2], "sale_price": ["60.00 USD", "5 EUR"], "discount": [0, 10]})
    assert get_roles(table) == {"sale_price": "number", "discount": "number"}
    assert parse_quantities(table.cells["sale_price"]).to_list() == [60, 5]


def test_event_columns_of_a_table_that_was_cut_from_the_log_are_ignored():
    columns = {"shopper": list("aabb"), "timestamp": [1, 2, 3, 4], "event": ["buy", "view"] * 2, "price": [1, 2, 3, 4]}
    roles = get_roles(load_frame({"item": [1, 2, 3, 4]} | columns, user_column="shopper"))
    assert roles == {"shopper": "ignored", "timestamp": "ignored", "event": "ignored", "price": "number"}


@pytest.mark.parametrize("cells", [["['a', 'b c']", "['b c']", "x y"], ['{a,"b c"}', "{b c}", "x y"]])
def test_list_literals_are_parsed_beside_a_plain_cell(cells):
    assert load_frame({"item": [1, 2, 3], "tags": cells}).cells["tags"].to_list() == [["a", "b c"], ["b c"], ["x y"]]


def test_condition_matches_an_element_of_an_ignored_list():
    table = load_frame({"item": [1, 2, 3], "available_in": ["US|DE", "DE", "US"]})
    assert ItemAttributes(table.ids, (table,)).find_items("available_in=US", "blocked").tolist() == [1, 3]


def test_embeddings_file_with_a_column_that_can_hold_the_future_is_rejected(tmp_path):
    (tmp_path / "vectors.csv").write_text("item,d0,d1,sales_rank\na,0.1,0.2,3\n")
    with pytest.raises(JaxrecError, match="'sales_rank' may reveal later events"):
        load_item_table(DataConfig(item_embeddings_path=str(tmp_path / "vectors.csv")))


def test_index_that_is_also_a_column_is_read_once():
    assert (
        load_frame(PRODUCTS.to_pandas().set_index("product_id", drop=False)).fingerprint
        == load_frame(PRODUCTS).fingerprint
    )


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ({"item": "new-1", "price": 59}, "must be a list"),
        (pd.DataFrame([[1, 2, 3]], columns=["item", "a", "a"]), "two columns"),
    ],
)
def test_malformed_frame_is_rejected(frame, message):
    with pytest.raises(JaxrecError, match=message):
        load_frame(frame)
