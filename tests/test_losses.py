import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, logsumexp

from jaxrec.objectives.contrastive import TemporalContrastiveLoss
from jaxrec.objectives.sampled import (
    SampledScores,
    compute_binary_loss,
    compute_gbce_loss,
    compute_sampled_softmax_loss,
)
from jaxrec.objectives.softmax import compute_softmax_loss

pytestmark = pytest.mark.usefixtures("exact_products")


def draw_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("chunk_size", [1, 7, 64])
def test_chunked_softmax_equals_dense_softmax(chunk_size):
    inputs = draw_normal(40, 8), draw_normal(25, 8), draw_normal(25)
    labels = jnp.array(np.random.default_rng(0).integers(25, size=40) * (np.arange(40) % 3 > 0))

    def compute_dense_loss(hidden, vectors, bias):
        return -2 * jnp.sum(jax.nn.log_softmax(hidden @ vectors.T + bias)[np.arange(40), labels] * (labels > 0))

    def compute_chunked_loss(*inputs):
        return 2 * compute_softmax_loss(*inputs, labels, chunk_size)

    actual, expected = (
        jax.tree.leaves(jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*inputs))
        for f in (compute_chunked_loss, compute_dense_loss)
    )
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-4, atol=1e-4)


def test_softmax_memory_does_not_grow_with_positions_times_catalog():
    def compute_gradient(hidden, vectors, labels):
        return jax.grad(compute_softmax_loss, (0, 1))(hidden, vectors, None, labels, 32)

    shapes = (jax.ShapeDtypeStruct(*x) for x in [((8192, 8), "float32"), ((50_000, 8), "float32"), ((8192,), "int32")])
    temporary_bytes = jax.jit(compute_gradient).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert temporary_bytes < 8192 * 50_000 * 4 / 50


def create_scores(positive, negative, labels, negative_items, log_probabilities=0.0):
    is_valid_negative = (negative_items > 0) & (negative_items != labels[:, None])
    return SampledScores(labels > 0, positive, negative, is_valid_negative, log_probabilities)


def test_sampled_softmax_with_every_item_once_equals_the_full_softmax():
    scores, labels = draw_normal(6, 9), np.array([1, 9, 4, 4, 0, 2])
    positive = scores[np.arange(6), labels - 1]
    loss = compute_sampled_softmax_loss(create_scores(positive, scores, labels, np.arange(1, 10)))
    assert loss == pytest.approx(np.sum((logsumexp(scores, axis=1) - positive)[labels > 0]), rel=1e-5)


def test_log_probability_correction_removes_the_bias_of_a_skewed_sampler():
    scores, probabilities = draw_normal(1, 5), np.array([0.5, 0.2, 0.15, 0.1, 0.05])
    samples = np.random.default_rng(0).choice(5, 50_000, p=probabilities)
    log_probabilities = np.log(50_000 * probabilities[samples])
    sampled_scores = create_scores(scores[:, 1], scores[:, samples], np.array([2]), samples + 1, log_probabilities)
    assert compute_sampled_softmax_loss(sampled_scores) == pytest.approx(logsumexp(scores) - scores[0, 1], abs=0.02)


@pytest.mark.parametrize(("calibration", "beta"), [(0, 1), (1, 0.03), (0.5, 0.515)])
def test_gbce_raises_the_positive_to_beta_and_skips_accidental_hits(calibration, beta):
    positive, negative = draw_normal(1), draw_normal(1, 3)
    loss = compute_gbce_loss(create_scores(positive, negative, np.array([7]), np.array([3, 7, 9])), 101, calibration)
    expected = -np.log(expit(positive[0]) ** beta) - np.log(1 - expit(negative[0, [0, 2]])).sum()
    assert loss == pytest.approx(expected / 4, rel=1e-5)


def test_binary_loss_skips_padding_and_missing_negatives():
    scores = create_scores(np.zeros(3), np.zeros((3, 1)), np.array([0, 4, 5]), np.array([[0], [0], [2]]))
    assert compute_binary_loss(scores) == pytest.approx(3 * np.log(2))


def compute_contrastive_loss_with_loops(sequences, second_views, days, loss):
    def compute_similarity(a, b):
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b) / loss.temperature

    anchor_losses = []
    for anchor, sequence in enumerate(sequences):
        logits = [np.array([compute_similarity(sequence[-1], vector) for vector in other]) for other in sequences]
        logits[anchor][-1] = compute_similarity(sequence[-1], second_views[anchor][-1])
        is_in_window = [abs(other_days - days[anchor][-1]) <= loss.window for other_days in days]
        negative_logits = np.concatenate(logits)[~np.concatenate(is_in_window)]
        positives = [(i, j) for i in range(len(sequences)) for j in np.flatnonzero(is_in_window[i]) if i != anchor]
        losses = [
            logsumexp(logits[i] if loss.form == "sequence" else [logits[i][j], *negative_logits]) - logits[i][j]
            for i, j in [(anchor, -1), *positives]
        ]
        anchor_losses.append(np.mean(losses))
    return np.mean(anchor_losses)


@pytest.mark.parametrize("form", ["sequence", "batch"])
@pytest.mark.parametrize("window", [5, 1000])
def test_contrastive_loss_equals_python_loops_and_ignores_padding(form, window):
    segments = np.array([1, 1, 1, 2, 0, 0, 3, 3, 3, 3, 4, 4, 0])
    days = np.array([1, 4, 9, 14, 9, 9, 2, 8, 15, 30, 25, 26, 9])
    hidden, second_view = draw_normal(13, 6), draw_normal(13, 6, seed=1)
    is_anchor = (segments > 0) & (segments != np.roll(segments, -1))
    loss = TemporalContrastiveLoss(window=window, temperature=0.1, form=form)

    differentiate = jax.jit(jax.value_and_grad(loss.compute_mean_loss), static_argnums=5)
    actual, gradient = differentiate(hidden, second_view, days, segments > 0, is_anchor, 6)
    unpacked = ([x[segments == segment] for segment in range(1, 5)] for x in (hidden, second_view, days))
    assert actual == pytest.approx(compute_contrastive_loss_with_loops(*unpacked, loss), rel=1e-4, abs=1e-6)
    assert np.isfinite(gradient).all()
    assert not gradient[segments == 0].any()
