"""Encoding an item table as arrays: text, categories, numbers, vectors, storage and the cache."""

import sys

import numpy as np
import polars as pl
import pytest

from jaxrec.common.errors import JaxrecError
from jaxrec.data.items import cache, pretrained, text
from jaxrec.data.items.features import FeatureEncoder
from jaxrec.data.items.loading import load_item_table
from jaxrec.data.options import DataConfig

PRODUCTS = {
    "item": ["a", "b", "c", "d", "e"],
    "title": ["red cotton shirt", "blue cotton shirt", "steel frying pan", "steel sauce pan", None],
    "brand": ["Acme", "Acme", "Zed", "Zed", None],
    "tags": ["clothes|sale|clothes", "clothes", "kitchen", "kitchen|sale", None],
    "price": [10, 20, 30, 1000, None],
    "embedding": [[1.5, 0.0, 0.0], [1.5, 0.1, 0.0], [0.0, 2.0, 0.5], [0.0, 2.0, 0.7], None],
}


def fit_encoder(frame=PRODUCTS, **fields):
    config = DataConfig(**fields)
    table = load_item_table(config, frame)
    return FeatureEncoder.fit(table, config), table


def encode_frame(encoder, frame):
    return encoder.encode(load_item_table(DataConfig(), frame), pl.Series(frame["item"]))


def find_nearest_rows(vectors):
    return (vectors @ vectors.T - 9 * np.eye(len(vectors))).argmax(axis=1).tolist()


@pytest.mark.parametrize(
    "titles",
    [
        PRODUCTS["title"][:4],
        ["红色纯棉衬衫", "蓝色纯棉衬衫", "不锈钢煎锅", "不锈钢汤锅"],
        ["เสื้อผ้าฝ้ายสีแดง", "เสื้อผ้าฝ้ายสีฟ้า", "กระทะเหล็ก", "หม้อเหล็ก"],
        ["लाल सूती कमीज़", "नीली सूती कमीज़", "स्टील कड़ाही", "स्टील पतीला"],
    ],
)
def test_similar_titles_have_the_nearest_vectors(titles):
    encoder, table = fit_encoder({"item": range(4), "title": titles})
    vectors = encoder.encode(table, table.ids).vectors
    assert find_nearest_rows(vectors) == [1, 0, 3, 2]
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-3)


def test_text_includes_the_names_of_categories():
    encoder, table = fit_encoder({"item": range(4), "brand": ["Acme", "Zed", "Acme", "Zed"]}, item_inputs=("text",))
    assert find_nearest_rows(encoder.encode(table, table.ids).vectors) == [2, 3, 0, 1]


def test_user_vectors_keep_their_neighbors():
    encoder, table = fit_encoder(item_inputs=("vectors",))
    assert find_nearest_rows(encoder.encode(table, table.ids[:4]).vectors) == [1, 0, 3, 2]


def test_absent_item_and_item_with_empty_cells_are_zeros():
    encoder, table = fit_encoder()
    for array in encoder.encode(table, pl.Series(["unknown", "e", "a"])):
        assert not array[:2].any() and array[2].any()


def test_list_is_averaged_over_its_distinct_known_values():
    encoder, table = fit_encoder(item_inputs=("categories",))
    features = encoder.encode(table, pl.Series(["a", "c"]))
    assert encoder.category_count == 6 and features.vectors.shape == (2, 0)
    assert features.categories.tolist() == [[1, 3, 5], [2, 4, 0]]
    assert features.category_weights.tolist() == [[1, 0.5, 0.5], [1, 1, 0]]
    new_features = encode_frame(encoder, {"item": ["x"], "brand": ["New"], "tags": ["new|sale"]})
    assert (new_features.categories.tolist(), new_features.category_weights.tolist()) == ([[0, 5, 0]], [[0, 1, 0]])


def test_number_is_interpolated_between_quantiles_and_clipped():
    encoder, _ = fit_encoder(item_inputs=("numbers",))
    vectors = encode_frame(encoder, {"item": ["x", "y"], "price": [12.5, 1e9]}).vectors
    assert vectors.tolist() == [[0.75, 0.25, 0, 0], [0, 0, 0, 1]]


def test_restored_encoder_encodes_a_later_table_identically():
    encoder, table = fit_encoder()
    later_frame = {name: values[3:4] for name, values in PRODUCTS.items()}  # alone, each column would be constant
    actual = encode_frame(FeatureEncoder.from_files(encoder.to_files()), later_frame)
    for actual_array, expected_array in zip(actual, encoder.encode(table, table.ids), strict=True):
        np.testing.assert_allclose(actual_array, expected_array[3:4], atol=1e-6)


@pytest.mark.parametrize(
    ("frame", "message"),
    [({"item": ["x"], "stock": [1]}, "none of the columns"), ({"item": ["x"], "embedding": [[0.5]]}, "trained with 3")],
)
def test_later_table_that_does_not_fit_is_rejected(frame, message):
    with pytest.raises(JaxrecError, match=message):
        encode_frame(fit_encoder()[0], frame)


@pytest.mark.parametrize("columns", [{}, {"title": ["?", "!"]}, {"sales": [1, 2]}])
def test_table_without_features_is_rejected(columns):
    with pytest.raises(JaxrecError, match="gives no feature"):
        fit_encoder({"item": [1, 2], **columns})


def test_cache_is_keyed_by_content_and_survives_corruption(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "MIN_CACHED_ROW_COUNT", 1)
    tokenized_texts, tokenize_texts = [], text.tokenize_texts
    monkeypatch.setattr(text, "tokenize_texts", lambda texts: tokenized_texts.append(texts) or tokenize_texts(texts))

    def encode_and_count(frame):
        tokenized_texts.clear()
        return encode_frame(fit_encoder(frame)[0], frame).vectors.tolist(), len(tokenized_texts)

    expected, _ = encode_and_count(PRODUCTS)
    assert encode_and_count(PRODUCTS) == (expected, 0)
    assert encode_and_count(PRODUCTS | {"title": PRODUCTS["title"][::-1]})[1] == 3
    for path in tmp_path.rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:100])
    assert encode_and_count(PRODUCTS) == (expected, 3)


def test_terms_are_ordered_by_weight_and_survive_storage():
    encoder = FeatureEncoder.from_files(fit_encoder(item_roles=("title:text", "*:ignored"))[0].to_files())
    features = encode_frame(encoder, {"item": ["x", "y"], "title": ["Cotton, red and new", "unknown"]})
    vocabulary = ["", "blue", "cotton", "frying", "pan", "red", "sauce", "shirt", "steel"]
    assert [[vocabulary[index] for index in row] for row in features.terms] == [["red", "cotton", ""], ["", "", ""]]
    assert np.linalg.norm(features.term_weights, axis=1) == pytest.approx([1, 0], abs=1e-3)


def save_static_model(directory, seed):
    """Saves a model2vec model in which `shirt` is a synonym of `blouse`, and `pan` of `pot`."""
    from model2vec import StaticModel
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[UNK]", "[PAD]", "shirt", "blouse", "pan", "pot"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    vectors = np.random.default_rng(seed).normal(size=(3, 8)).repeat(2, axis=0).astype(np.float32)
    StaticModel(vectors, tokenizer).save_pretrained(directory)
    pretrained._load_model.cache_clear()


def test_pretrained_model_encodes_text_until_its_weights_change(tmp_path):
    save_static_model(tmp_path, seed=0)
    frame = {"item": ["1", "2", "3", "4"], "title": ["shirt", "pan", "blouse", "pot"]}
    encoder = FeatureEncoder.from_files(fit_encoder(frame, text_encoder=str(tmp_path))[0].to_files())
    assert find_nearest_rows(encode_frame(encoder, frame).vectors) == [2, 3, 0, 1]
    save_static_model(tmp_path, seed=1)
    with pytest.raises(JaxrecError, match="other weights"):
        encode_frame(encoder, frame)


def test_directory_without_a_model_is_rejected(tmp_path):
    with pytest.raises(JaxrecError, match="can't be loaded"):
        fit_encoder(text_encoder=str(tmp_path))


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "model2vec", None)
    with pytest.raises(JaxrecError, match=r"pip install \".\[text\]"):
        fit_encoder(text_encoder=str(tmp_path))
