"""Einsum, as matrix products from left to right."""

from collections.abc import Collection, Sequence
from string import ascii_letters

from attrs import frozen

from graph import dims
from graph.dims import Dim
from graph.errors import ShapeError
from graph.ops.common import in_float32, reduce
from graph.ops.gathers import index
from graph.registry import composite
from graph.tracer import Tracer
from graph.var import Var


@frozen(eq=False)
class Term:
    """A tensor with a label for each axis. The axes of an ellipsis are "-1", "-2" and so on."""

    var: Var
    labels: Sequence[str]

    @property
    def sizes(self) -> dict[str, Dim]:
        return dict(zip(self.labels, self.var.shape, strict=True))

    def arranged(self, labels: Sequence[str]) -> Var:
        return self.var.transpose([self.labels.index(label) for label in labels])

    def keeping(self, wanted: Collection[str]) -> "Term":
        """Sums over every other axis."""
        total = reduce(self.var, "sum", [k for k, label in enumerate(self.labels) if label not in wanted])
        kept = [label for label in self.labels if label in wanted]
        return Term(total.reshape([self.sizes[label] for label in kept]), kept)


def _labels(text: str, rank: int) -> list[str]:
    before, dots, after = text.partition("...")
    hidden = rank - len(before + after)
    if not set(before + after) <= set(ascii_letters) or hidden < 0 or (hidden and not dots):
        raise ShapeError(f"the term {text!r} does not fit rank {rank}")
    return [*before, *map(str, range(-hidden, 0)), *after]


def _without_repeats(b: Tracer, term: Term) -> Term:
    """Takes the diagonal wherever a label stands twice."""
    x, labels = term.var, list(term.labels)
    while repeated := [label for label in labels if labels.count(label) > 1]:
        axes = [k for k, label in enumerate(labels) if label == repeated[0]]
        rest = [k for k in range(x.rank) if k not in axes]
        for axis in axes:
            b.same(x.shape[axes[0]], x.shape[axis], "a diagonal cannot join sizes {} and {}")
        x = index(b, x.transpose(axes + rest), [b.op.iota(size=x.shape[axes[0]])] * len(axes))
        labels = [repeated[0], *(labels[k] for k in rest)]
    return Term(x, labels)


def _multiply(b: Tracer, left: Term, right: Term, wanted: Collection[str]) -> Term:
    left, right = left.keeping({*wanted, *right.labels}), right.keeping({*wanted, *left.labels})
    batch = [label for label in left.labels if label in right.labels and label in wanted]
    summed = [label for label in left.labels if label not in wanted]
    inner = b.broadcast_shapes(*(tuple(term.sizes[label] for label in summed) for term in (left, right)))
    matrices, labels, sizes = [], list(batch), []
    for term, other in (left, right), (right, left):
        own = [label for label in term.labels if label not in other.labels]
        leading, free = ([term.sizes[label] for label in group] for group in (batch, own))
        x = term.arranged(batch + own + summed).expand((*leading, *free, *inner))
        matrices.append(x.reshape((*leading, dims.product(free), dims.product(inner))))
        labels += own
        sizes += free
    x, y = matrices[0], matrices[1].transpose((*range(len(batch)), len(batch) + 1, len(batch)))
    product = x @ y if summed else x * y
    return Term(product.reshape((*product.shape[:-2], *sizes)), labels)


@composite("Einsum")
@in_float32
def einsum(b: Tracer, *operands: Var, equation: str) -> Var:
    sources, arrow, target = equation.replace(" ", "").partition("->")
    texts = sources.split(",")
    if len(texts) != len(operands):
        raise ShapeError(f"the equation has {len(texts)} terms for {len(operands)} inputs")
    terms = [Term(x, _labels(text, x.rank)) for x, text in zip(operands, texts, strict=True)]
    known = {label for term in terms for label in term.labels}
    if not arrow:
        target = "..." + "".join(sorted(label for label in ascii_letters if sources.count(label) == 1))
    hidden = len(known.difference(ascii_letters)) * ("..." in target)
    output = _labels(target, len(target.replace("...", "")) + hidden)
    if len(set(output)) < len(output) or not known.issuperset(output):
        raise ShapeError(f"the output {target!r} repeats a label, or has one that no input has")
    result, *rest = (_without_repeats(b, term) for term in terms)
    for k, term in enumerate(rest):
        later = {label for other in rest[k + 1 :] for label in other.labels}
        result = _multiply(b, result, term, later.union(output))
    return result.keeping(output).arranged(output)
