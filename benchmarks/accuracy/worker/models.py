"""Seeded random models, written once against the few operations that each framework's `Ops` supplies."""

import dataclasses
import math

import numpy as np

VOCABULARY = 2000
FIELDS = 8  # Of a recommender's candidate.
BOXES = 4000

_NAMES = {
    "transformer": (("intent", "toxicity", "reranker", "tagger"), ("encoder_layer_{}", "block_{}", "h_{}", "xf{}")),
    "convolutional": (("thumbnail", "defects", "ocr", "faces"), ("res{}", "stage_{}", "bottleneck_{}", "conv{}_x")),
    "recommender": (("feed", "ads", "related", "homepage"), ("tower_{}", "deep_{}", "mlp{}", "cross_layer_{}")),
}
_WIDTHS = {"transformer": (64, 96, 128), "convolutional": (16, 24, 32), "recommender": (192, 256, 320)}
_SIDE_NAMES = {"lookup": ("user_features", "fetch_profile", "geo_lookup"), "suppression": ("detections", "prune_boxes")}


class Served:
    """Ways to change a model, whether it is random or pretrained."""

    def with_side(self, side, random):
        return dataclasses.replace(self, side=side, side_name=random.choice(_SIDE_NAMES[side]))

    def lengthened(self, factor):
        return dataclasses.replace(self, extent=round(self.extent * factor))


@dataclasses.dataclass(frozen=True)
class Model(Served):
    """A stem, residual layers and a head. An input is `rows` sequences, images or users."""

    family: str
    name: str
    trunk: str  # The scope around the layers.
    width: int
    layers: tuple  # Each a name and an inner width.
    rows: int
    extent: int  # The tokens of a sequence, the height and width of an image, or the candidates of a user.
    activation: str
    side: str | None = None  # An op beside the layers whose time depends on its data: "lookup" or "suppression".
    side_name: str | None = None

    def widened(self, factor, only=None):
        """Every layer, or `only` the one at that index."""
        layers = list(self.layers)
        for index in range(len(layers)) if only is None else [only]:
            name, inner = layers[index]
            layers[index] = (name, 4 * round(inner * factor / 4))
        return dataclasses.replace(self, layers=tuple(layers))

    def weights(self):
        width, window = self.width, (3, 3) if self.family == "convolutional" else ()
        shapes = {"head": (width, 10)}
        if self.family == "convolutional":
            shapes["stem"] = (3, 3, 3, width)
        else:
            shapes["stem"] = (VOCABULARY, width if self.family == "transformer" else width // FIELDS)
        for name, inner in self.layers:
            shapes |= {f"{name}_up": (*window, width, inner), f"{name}_down": (*window, inner, width)}
            if self.family == "transformer":
                shapes |= {f"{name}_{part}": (width, width) for part in ("query", "key", "value", "out")}
        normal = np.random.default_rng(0).standard_normal
        return {key: normal(shape, np.float32) / math.sqrt(math.prod(shape[:-1])) for key, shape in shapes.items()}

    def inputs(self, rows=None, extent=None, *, hard=0.0):
        """One request. The side op has `hard` seconds to wait, or that share of all boxes to go through."""
        rows, extent, random = rows or self.rows, extent or self.extent, np.random.default_rng(1)
        if self.family == "convolutional":
            inputs = [random.random((rows, extent, self.extent, 3), np.float32)]
        else:
            fields = (FIELDS,) if self.family == "recommender" else ()
            inputs = [random.integers(VOCABULARY, size=(rows, extent, *fields), dtype=np.int32)]
        if self.side == "lookup":
            inputs.append(np.array([hard], np.float32))
        elif self.side == "suppression":
            inputs.append((np.arange(BOXES) < max(BOXES * hard, 40)).astype(np.float32))
        return inputs

    def forward(self, ops, weights, x, side=None):
        with ops.scope("stem"):
            x = ops.convolve(x, weights["stem"]) if self.family == "convolutional" else ops.gather(weights["stem"], x)
            if self.family == "recommender":
                x = ops.join_last_axes(x)
        if self.side:
            with ops.scope(self.side_name):
                x = x * getattr(ops, self.side)(side, self.side_name)
        with ops.scope(self.trunk):
            for name, _ in self.layers:
                with ops.scope(name):
                    x = self._layer(ops, weights, name, x)
        with ops.scope("head"):
            pooled = ops.mean(x, (1, 2) if self.family == "convolutional" else (1,))
            return ops.softmax(pooled @ weights["head"])

    def _layer(self, ops, weights, name, x):
        if self.family == "transformer":
            with ops.scope("attention"):
                query, key, value = (x @ weights[f"{name}_{part}"] for part in ("query", "key", "value"))
                attended = ops.softmax(query @ ops.transpose(key) * self.width**-0.5) @ value
                x = x + attended @ weights[f"{name}_out"]
        apply = ops.convolve if self.family == "convolutional" else lambda left, right: left @ right
        with ops.scope("expand"):
            inner = getattr(ops, self.activation)(apply(x, weights[f"{name}_up"]))
        with ops.scope("project"):
            return x + apply(inner, weights[f"{name}_down"])


def draw(random, *, cost=1, rows=None, unlike=None):
    """A model whose usual request takes about `cost` times 200 million operations."""
    family = random.choice([family for family in _NAMES if not unlike or family != unlike.family])
    names, patterns = _NAMES[family]
    width, pattern, first = random.choice(_WIDTHS[family]), random.choice(patterns), random.randint(0, 1)
    inner = width * (random.choice((2, 3)) if family == "transformer" else 1)
    layers = tuple((pattern.format(first + index), inner) for index in range(random.randint(3, 8)))
    rows = rows or random.choice((2, 4, 8))
    # A convolution has 9 taps, and on so few channels each takes about twice the time of a product's.
    per_position = 4 * width * inner * (18 if family == "convolutional" else 1)
    per_position += 8 * width**2 if family == "transformer" else 0
    positions = cost * random.uniform(160e6, 240e6) / (rows * len(layers) * per_position)
    extent = max(3, round(math.sqrt(positions) if family == "convolutional" else positions))
    trunk, activation = random.choice(("backbone", "body", "net", "model")), random.choice(("relu", "tanh"))
    return Model(family, random.choice(names), trunk, width, layers, rows, extent, activation)
