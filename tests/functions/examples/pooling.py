from functools import partial

import chainer.functions as F
import numpy

IMAGES, VOLUMES = (4, 8, 32, 33), (2, 9, 8, 9, 10)
WORDS = numpy.random.default_rng(0).integers(-1, 50, (30, 40))
EXAMPLES = {
    "max_pooling_2d": (partial(F.max_pooling_2d, ksize=3, stride=2), IMAGES),
    "max_pooling_nd": (partial(F.max_pooling_3d, ksize=2), VOLUMES),
    "average_pooling_2d": (partial(F.average_pooling_2d, ksize=3, stride=1, pad=1), IMAGES),
    "average_pooling_nd": (partial(F.average_pooling_3d, ksize=VOLUMES[2:]), VOLUMES),
    "unpooling_2d": (partial(F.unpooling_2d, ksize=2, cover_all=False), IMAGES),
    "unpooling_nd": (partial(F.unpooling_3d, ksize=2), VOLUMES),
    "resize_images": (partial(F.resize_images, output_shape=(50, 20)), IMAGES),
    "depth2space": (partial(F.depth2space, r=2), IMAGES),
    "space2depth": (partial(F.space2depth, r=3), (4, 8, 33, 33)),
    **{
        name: (lambda *xs, name=name: getattr(F, name)(xs), IMAGES, IMAGES)
        for name in ("concat", "hstack", "vstack", "stack")
    },
    "reshape": (lambda x: x.transpose(0, 2, 3, 1).reshape(-1, 8), IMAGES),
    "pad": (partial(F.pad, pad_width=1, mode="reflect"), IMAGES),
    "get_item": (lambda x: x[:, [1, 5, 1]], IMAGES),
    "scatter_add": (lambda a, b: F.scatter_add(a, WORDS, b), (50, 20), (30, 40, 20)),
    "embed_id": (lambda table: F.embed_id(WORDS, table, ignore_label=-1), (50, 70)),
}
