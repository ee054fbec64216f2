import math

import numpy
import pytest
from codec_cases import CODECS, assert_kernel_matches_reference, heavy_tailed, reseal, shapes
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import hadamard

from chainer_ub import codecs
from chainer_ub.codecs import _registry, _rotated
from chainer_ub.codecs._reference import Batch
from chainer_ub.codecs.cpu import native
from chainer_ub.native import kernels

each_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)


@pytest.fixture(params=["reference", "baseline", "avx2", "avx512"])
def path(request, monkeypatch):
    assert native.instruction_set(), "the C kernels are not built"
    if request.param not in ("reference", *kernels.instruction_sets()):
        pytest.skip(f"this processor lacks {request.param}")
    chosen = None if request.param == "reference" else request.param
    monkeypatch.setattr(native, "instruction_set", lambda: chosen)
    return request.param


def round_trip(codec, x, **options):
    return codec.decode(codec.encode(x, **options), x.shape)


@each_codec
@settings(max_examples=15)
@given(shape=shapes, seed=st.integers(0, 2**32 - 1), scale=st.sampled_from([1e-36, 1e-3, 1, 1e30]))
def test_kernels_match_the_reference(codec, shape, seed, scale):
    assert_kernel_matches_reference(codec, heavy_tailed(shape, seed) * scale, seed)


@each_codec
def test_bits_depend_on_neither_instructions_nor_threads(codec, monkeypatch):
    def run(isa, threads, x, before):
        monkeypatch.setattr(native, "instruction_set", lambda: isa)
        monkeypatch.setattr(native, "_threads", lambda values: threads)
        residual, unsent, total = before.copy(), x.copy(), before.copy()
        room = numpy.empty(codec.max_bytes(x.shape), "u1")
        ahead = room[: codec._encode_into(unsent, unsent, 3, room)]
        codec._decode_into(ahead, total, 0.3, True)
        payloads = ahead, codec.encode(x), codec.encode(x, residual)
        assert numpy.isfinite(residual).all() and numpy.isfinite(unsent).all()
        return tuple(e.tobytes() for e in (*payloads, residual, unsent, numpy.nan_to_num(total)))

    for shape in (0,), (7,), (3, 17), (5, 96), (3, 1057), (9, 4096), (2, 9000):
        x, before = heavy_tailed(shape, 0), heavy_tailed(shape, 1)
        any_bits = numpy.random.default_rng(0).integers(2**32, size=shape, dtype="u4").view("f")
        largest = numpy.copysign(numpy.finfo("f").max, x)
        for values in x, numpy.round(x, 2), x * 1e-37, any_bits, largest:
            sets = kernels.instruction_sets()
            assert (
                len({run(isa, threads, values, before) for isa in sets for threads in (1, 3)}) == 1
            )


def test_coding_takes_threads_only_while_they_are_spare(monkeypatch):
    monkeypatch.setattr(native.host, "threads", lambda: 8)
    assert [native._threads(values) for values in (1000, 2**18, 2**24)] == [1, 4, 8]
    answers = [True, False]
    with native.one_thread_until(answers.pop):
        assert [native._threads(2**24), native._threads(2**24)] == [1, 8]


@each_codec
def test_the_residual_is_what_was_lost(codec, path):
    x, before = heavy_tailed((5, 700), 0), heavy_tailed((5, 700), 1)
    residual, kept = before.copy(), x.copy()
    decoded = round_trip(codec, x, residual=residual)
    assert numpy.array_equal(residual, x + before - decoded)
    assert numpy.array_equal(x, kept)


@each_codec
def test_feedback_delivers_a_constant_input(codec):
    x, total = heavy_tailed((4, 300), 0), 0
    residual = numpy.zeros_like(x)
    for step in range(2000):
        total = total + round_trip(codec, x, residual=residual, seed=step).astype("d")
    assert numpy.linalg.norm(total / 2000 - x) < 0.1 * numpy.linalg.norm(x)


@each_codec
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_bad_value_arrives_and_poisons_nothing(codec, path, bad):
    x = heavy_tailed((3, 4096), 0)
    x[1, 7], residual = bad, numpy.zeros_like(x)
    decoded = round_trip(codec, x, residual=residual)
    assert not math.isfinite(decoded[1, 7])
    assert numpy.isfinite(decoded[[0, 2]]).all() and numpy.isfinite(residual).all()


@each_codec
def test_rows_of_zeros_stay_zero(codec, path):
    x = heavy_tailed((50, 24), 0)
    x[::2] = 0
    assert not round_trip(codec, x)[::2].any()


@each_codec
def test_any_layout_and_precision_will_do(codec):
    x = heavy_tailed((40, 30), 0)
    expected = round_trip(codec, x)
    residual, out = numpy.zeros((30, 40), "f").T, numpy.ones((30, 40), "f").T
    payload = codec.encode(numpy.asfortranarray(x, "d"), residual)
    assert codec.decode(numpy.repeat(payload, 2)[::2], x.shape, out, accumulate=True) is out
    assert numpy.array_equal(out, 1 + expected)
    assert numpy.array_equal(residual, x - expected)


def test_one_bit_decodes_to_the_means(path):
    x = numpy.array([[1, 3, -2, 0, -6], [5, 5, 5, 5, 10]], "f")
    expected = [[4 / 3, 4 / 3, -4, 4 / 3, -4], [6] * 5]
    numpy.testing.assert_allclose(round_trip(CODECS["onebit"], x), expected, 1e-6)


@pytest.mark.parametrize("rice", [False, True])
@pytest.mark.parametrize("proportion", [1, 3, 64, 5000])
def test_adaptive_sends_the_largest_of_each_sign(path, proportion, rice):
    x = numpy.round(heavy_tailed((1, 4096), 0) * 300)  # Full of ties.
    expected = numpy.zeros(4096)
    for sign in 1, -1:
        ranked = sorted((-sign * v, i) for i, v in enumerate(x[0].tolist()) if sign * v > 0)
        top = [i for _, i in ranked[: math.ceil(len(ranked) / proportion)]]
        expected[top] = x[0, top].mean(dtype="d")
    codec = codecs.get("adaptive", proportion=proportion, golomb_rice=rice)
    numpy.testing.assert_allclose(round_trip(codec, x)[0], expected, 1e-5)


def test_golomb_rice_is_shorter():
    x = heavy_tailed((8, 4096), 0)
    assert len(CODECS["adaptive-rice"].encode(x)) < 0.62 * len(CODECS["adaptive"].encode(x))


def test_threshold_sends_what_reaches_it(path):
    x = numpy.array([0.5, -0.49, -3, 0, 0.7], "f")
    assert round_trip(codecs.get("threshold", threshold=0.5), x).tolist() == [0.5, 0, -0.5, 0, 0.5]
    assert not round_trip(codecs.get("threshold", threshold=4), x).any()
    level = 1.5 * numpy.sqrt((x**2).mean())
    numpy.testing.assert_allclose(round_trip(CODECS["threshold"], x), [0, 0, -level, 0, 0], 1e-6)
    assert round_trip(CODECS["threshold"], numpy.full(9, 2, "f")).tolist() == [2] * 9


def test_rotated_follows_its_formula_and_has_little_bias(path):
    x, codec = heavy_tailed((256,), 0), CODECS["rotated"]
    rotation = hadamard(256) / 16 * _rotated._random_signs(Batch(256, numpy.arange(1), 9))
    r = rotation @ x
    expected = rotation.T @ numpy.sign(r) * (r @ r) / abs(r).sum()
    numpy.testing.assert_allclose(round_trip(codec, x, seed=9), expected, 1e-4, 1e-8)
    mean = numpy.mean([round_trip(codec, x, seed=seed) for seed in range(300)], axis=0)
    assert numpy.linalg.norm(mean - x) < 0.15 * numpy.linalg.norm(x)


@pytest.mark.parametrize("name, steps", [("int8", 127), ("int4", 7)])
def test_integers_are_off_by_half_a_step(path, name, steps):
    x = heavy_tailed((255,), 0)
    assert abs(round_trip(CODECS[name], x) - x).max() <= abs(x).max() / steps * 0.5001


@pytest.mark.parametrize("name, precision", [("fp16", 2**-11), ("bf16", 2**-8)])
@pytest.mark.parametrize("size", [1e-30, 1e-7, 80_000, 3.4e38])
def test_halves_keep_their_precision_at_any_size(path, name, precision, size):
    x = (numpy.linspace(0.001, 1, 999) * size).astype("f")
    numpy.testing.assert_allclose(round_trip(CODECS[name], x), x, precision)


@pytest.mark.parametrize("bound", [2**-6, 2**-8, 2**-10, 1e-3, 3e-7, 5.0])
def test_inceptionn_keeps_its_bound_for_every_exponent(path, bound):
    random = numpy.random.default_rng(0)
    edges = 2.0 ** math.floor(math.log2(bound)) * numpy.array([1, 3, 255, 257, 65535, 65537])
    near = edges.astype("f").view("i4")[:, None] + numpy.arange(-2, 3, dtype="i4")
    bits = numpy.concatenate(
        [random.integers(0, 2**32, 60_000).astype("u4"), near.ravel().view("u4")]
    )
    x = numpy.append(bits.view("f"), numpy.array([math.inf, -math.inf], "f"))
    decoded = round_trip(codecs.get("inceptionn", error_bound=bound), x)
    finite = numpy.isfinite(x)
    assert abs(decoded[finite].astype("d") - x[finite]).max() <= bound
    assert numpy.array_equal(decoded[~finite], x[~finite], equal_nan=True)


def test_inceptionn_has_the_layout_of_the_network_card(path):
    x = numpy.array([0, 3 / 512, -1, 1000, 1e-4, -1 / 512, 0, 0, 0], "f")
    tags = 0b00_00_01_00_11_10_01_00
    stream = tags.to_bytes(2, "little") + b"\x03\x00\x82" + x[3].tobytes() + b"\x81" + bytes(2)
    assert CODECS["inceptionn"].encode(x).tobytes().startswith(stream)


@each_codec
def test_damage_is_an_error_and_writes_nothing(codec, path):
    x, random = heavy_tailed((2, 300), 0), numpy.random.default_rng(0)
    payload, out = codec.encode(x), numpy.zeros((2, 300), "f")
    damaged = [payload[:0], payload[:-1], payload[:-4], numpy.tile(payload, 2), payload.view("i1")]
    for position in random.integers(len(payload), size=30):
        damaged.append(payload.copy())
        damaged[-1][position] ^= 1 << int(random.integers(8))
    for each in damaged:
        with pytest.raises(codecs.PayloadError):
            codec.decode(each, x.shape, out)
    with pytest.raises(codecs.PayloadError, match="another shape"):
        codec.decode(payload, (601,))
    assert not out.any()


@pytest.mark.parametrize("name", [name for name, codec in CODECS.items() if codec._indexed])
def test_all_paths_judge_forged_payloads_alike(name, monkeypatch):
    codec, random = CODECS[name], numpy.random.default_rng(0)
    payload, refused = codec.encode(heavy_tailed((2, 90), 0)), 0
    paths = None, *kernels.instruction_sets()
    for _ in range(60):
        forged, verdicts = payload.copy(), set()
        forged[random.integers(len(forged) - 8)] = random.integers(256)
        for chosen in paths:
            monkeypatch.setattr(native, "instruction_set", lambda chosen=chosen: chosen)
            try:
                decoded = codec.decode(reseal(codec, forged, (2, 90)), (2, 90))
                verdicts.add(numpy.nan_to_num(decoded).tobytes())
            except codecs.PayloadError:
                verdicts.add(None)
        assert len(verdicts) == 1
        refused += None in verdicts
    assert 0 < refused < 60


def test_names_and_options_as_people_type_them():
    assert {repr(codecs.get(name)) for name in ("onebit", "One-Bit", "one_bit", " 1bit")} == {
        repr(CODECS["onebit"])
    }
    for bound in "2**-10", "2^-10", " 0.0009765625", numpy.float32(2**-10):
        assert repr(codecs.get("INCEPTIONN", error_bound=bound)) == repr(CODECS["inceptionn"])
    typed = codecs.get("adaptive", proportion="64", golomb_rice="Yes")
    assert repr(typed) == repr(CODECS["adaptive-rice"])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: codecs.get("twobit"), "unknown codec 'twobit'; the codecs are exact"),
        (lambda: codecs.get("onebit", proportion=3), "proportion.*it takes error_feedback"),
        (lambda: codecs.get("adaptive", proportion=0.5), "proportion is 0.5: expected a whole"),
        (lambda: codecs.get("inceptionn", error_bound=0), "error_bound is 0"),
        (lambda: codecs.get("inceptionn", error_bound="99**999"), "error_bound is"),
        (lambda: codecs.get("threshold", threshold=math.nan), "threshold is nan"),
        (lambda: codecs.get(CODECS["int8"], error_feedback=0), "made already"),
        (lambda: codecs.register("One-bit", Stepped), "is taken"),
        (lambda: CODECS["int8"].encode([1.0]), "NumPy or CuPy array, not list"),
        (lambda: CODECS["int8"].encode(numpy.arange(3)), "floating-point values, not int64"),
        (lambda: CODECS["int8"].encode(numpy.ones(3), numpy.ones(2, "f")), "residual must be"),
        (lambda: CODECS["int8"].decode(numpy.ones(8, "u1"), 0, accumulate=True), "needs an array"),
        (lambda: CODECS["int8"].max_bytes((2, -1)), "negative size"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


class Stepped(codecs.Codec):
    def __init__(self, step=1.0):
        self.step = step

    def quantize(self, values, seed):
        return numpy.rint(values / self.step).astype("i1").ravel().view("u1")

    def dequantize(self, payload, shape):
        return payload.view("i1") * numpy.float32(self.step)


def test_a_users_codec_gets_error_feedback(monkeypatch):
    monkeypatch.setattr(_registry, "_factories", dict(_registry._factories))
    codecs.register("stepped", Stepped)
    codec, residual = codecs.get("Stepped", step=0.5), numpy.array([[0.125, 0]], "f")
    assert round_trip(codec, numpy.array([[0.25, -2]], "f"), residual=residual).tolist() == [
        [0.5, -2]
    ]
    assert residual.tolist() == [[-0.125, 0]]
