import importlib

import pytest

import chainer_ub


@pytest.mark.parametrize("name", chainer_ub.__all__)
def test_public_names_load(name):
    assert name in dir(chainer_ub)
    assert getattr(chainer_ub, name).__name__.rpartition(".")[2] == name


def test_subpackages_are_the_imported_ones():
    assert chainer_ub.links is importlib.import_module("chainer_ub.links")


def test_unknown_name():
    with pytest.raises(AttributeError, match="no attribute 'absent'"):
        _ = chainer_ub.absent
