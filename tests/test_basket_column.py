"""Order ids that group a user's events into baskets."""

import polars as pl
import pytest

from jaxrec.common.errors import JaxrecError
from jaxrec.data.options import DataConfig
from jaxrec.data.readers.columns import parse_interactions
from jaxrec.data.readers.files import read_interaction_files
from jaxrec.data.readers.partitioned_reader import read_partitions

SECOND_US = 10**6
LONG_BASKET = "user,item,time,cart_id\nu,a,1,7\nu,b,900000,7\n"


@pytest.fixture
def read_text(tmp_path):
    def read_text(content, for_training=True, **options):
        (tmp_path / "log.csv").write_text(content)
        return read_interaction_files(tmp_path / "log.csv", DataConfig(**options), for_training=for_training)

    return read_text


def get_seconds(interactions):
    return (interactions.events["time"] // SECOND_US).to_list()


@pytest.mark.parametrize("name", ["order_id", "Basket ID", "cart_id", "transaction_id", "Invoice", "InvoiceNo"])
def test_events_get_first_time_of_their_users_basket(read_text, name):
    interactions = read_text(f"user,item,time,{name}\nu,a,2,A\nu,b,1,A\nv,a,5,A\nu,c,9,B\n")
    assert get_seconds(interactions) == [1, 1, 5, 9]
    assert f"3 baskets from {name!r} (data.basket_column); moved 1 events" in interactions.notes[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [("session_id", {}), ("order_id", {"basket_column": ""}), ("order_id", {"user_column": "order_id"})],
)
def test_column_is_not_used_as_basket(read_text, name, options):
    assert get_seconds(read_text(f"user,item,time,{name}\nu,a,1,A\nu,b,2,A\n", **options)) == [1, 2]


def test_events_without_basket_id_keep_their_times(read_text):
    assert get_seconds(read_text("user,item,time,order_id\nu,a,1,\nu,b,2,NA\nu,c,3,A\nu,d,4,A\n")) == [1, 2, 3, 3]


def test_events_get_first_order_value_of_their_basket(read_text):
    interactions = read_text("user,item,n,order_id\nu,a,3,B\nu,b,1,A\nu,c,2,A\n", order_column="n")
    assert interactions.events["order"].to_list() == [3, 1, 1]


def test_detected_basket_over_a_day_is_rejected(read_text):
    with pytest.raises(JaxrecError, match="'cart_id'.*span over a day.*data.basket_column"):
        read_text(LONG_BASKET)


@pytest.mark.parametrize("options", [{"basket_column": "cart_id"}, {"for_training": False}])
def test_long_basket_is_accepted_if_explicit_or_in_small_request(read_text, options):
    assert get_seconds(read_text(LONG_BASKET, **options)) == [1, 1]


def test_baskets_without_times_are_ordered_by_first_row(read_text):
    interactions = read_text("user,item,order_id\nu,a,Z\nv,a,Y\nu,b,Z\nu,c,A\n")
    assert interactions.events["order"].to_list() == [1, 1, 1, 2]


@pytest.mark.parametrize(
    ("basket_ids", "reason", "expected"), [("ABA", "interleaved", [1, 2, 1]), ("221", "lower id", [1, 1, 2])]
)
def test_ambiguous_basket_order_requires_order_column_option(read_text, basket_ids, reason, expected):
    content = "user,item,order_id\n" + "".join(f"u,a,{basket_id}\n" for basket_id in basket_ids)
    with pytest.raises(JaxrecError, match=f"ambiguous.*{reason}.*data.order_column"):
        read_text(content)
    assert read_text(content, order_column="").events["order"].to_list() == expected


def test_basket_column_may_also_be_order_column(read_text):
    interactions = read_text("user,item,order_id\nu,a,9\nu,b,4\nu,c,9\n", order_column="order_id")
    assert interactions.events["order"].to_list() == [9, 4, 9]


def test_explicit_basket_column_is_required_only_in_training(read_text):
    assert read_text("user,item\nu,a\n", for_training=False, basket_column="bag").events.rows() == [("u", "a")]
    with pytest.raises(JaxrecError, match="data.basket_column is 'bag'"):
        read_text("user,item\nu,a\n", basket_column="bag")


def test_basket_id_is_read_from_json_lines(read_text):
    content = "".join(f'{{"user": "u", "item": "a", "time": {time}, "order_id": 5}}\n' for time in (1, 2))
    assert get_seconds(read_text(content)) == [1, 1]


def test_basket_id_is_read_from_parent_of_nested_item():
    orders = [{"order_id": 1, "lines": [{"sku": "a"}, {"sku": "b"}]}, {"order_id": 2, "lines": [{"sku": "c"}]}]
    frame = pl.DataFrame([{"user": "u", "orders": orders}])
    assert parse_interactions(frame, DataConfig(), "frame").events["order"].to_list() == [1, 1, 2]


def test_read_parts_assigns_same_baskets_as_read_log(tmp_path, monkeypatch, read_text):
    monkeypatch.setattr("jaxrec.data.readers.partitioned_reader._SAMPLE_STRIDE", 2)
    expected = read_text("user,item,order_id\nu,a,1\nu,b,2\nu,c,2\nv,a,3\nv,b,3\nv,c,4\n").events
    parts = read_partitions(tmp_path / "log.csv", DataConfig(), tmp_path, partition_row_count=1)
    assert pl.concat(interactions.events for interactions, _ in parts).sort("user", "item").equals(expected)
