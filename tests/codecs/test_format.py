import json
import os
import subprocess
from pathlib import Path

import numpy
import pytest
from codec_cases import CODECS

from chainer_ub.native import kernels

HERE = Path(__file__).parent
TRIALS = os.environ.get("FUZZ_TRIALS", "150")


@pytest.mark.parametrize("isa", kernels.instruction_sets())
def test_the_decoders_survive_fuzzing_under_sanitizers(isa, tmp_path):
    source = f"codecs/cpu/isa_{isa}.c"
    folder = HERE.parent.parent / "chainer_ub"
    names = f'-DSOURCE="{source}"', f"-DENCODE=ub_encode_{isa}", f"-DDECODE=ub_decode_{isa}"
    flags = "-O0", "-w", "-Wno-psabi", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    program = tmp_path / "fuzz"
    subprocess.run(
        [
            "cc",
            *flags,
            *names,
            f"-I{folder}",
            f"-I{folder}/native",
            HERE / "fuzz.c",
            "-lm",
            f"-o{program}",
        ],
        check=True,
    )
    shapes = (0,), (1,), (3, 9), (2, 257), (2, 64), (4100,)
    frames = b"".join(bytes(codec._frame(shape)) for codec in CODECS.values() for shape in shapes)
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
    run = subprocess.run([program, TRIALS], input=frames, capture_output=True, env=environment)
    assert run.returncode == 0, run.stderr.decode()
    accepted, refused = map(int, run.stdout.split())
    assert accepted > 500 and refused > 500


@pytest.mark.parametrize("name", CODECS)
def test_payloads_of_format_1_still_decode(name):
    stored = json.loads((HERE / "payloads-v1.json").read_text())[name]
    payload = numpy.frombuffer(bytes.fromhex(stored["payload"]), "u1")
    assert CODECS[name].decode(payload, (2, 9)).tobytes().hex() == stored["values"]
