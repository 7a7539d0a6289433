"""ImageDecoder, through Pillow, which is optional."""

import io
from importlib.util import find_spec

import numpy as np

from graph.errors import ModelError
from graph.ops.common import check_choice, flip
from graph.registry import composite, primitive
from graph.tracer import Tracer
from graph.types import Array, TensorType
from graph.var import Var

# Only those that ONNX names. Pillow hands some of its others to outside programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def image_type(b: Tracer, data: Var, *, mode: str) -> TensorType:
    return TensorType(np.dtype(np.uint8), (b.fresh(), b.fresh(), len(mode)))


@primitive("decode_image", image_type)
def decode_image(data: Array, *, mode: str) -> Array:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data.tobytes()), formats=_FORMATS) as image:
            return np.array(image.convert(mode)).reshape(image.height, image.width, len(mode))
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"the bytes are no image that can be decoded: {error}") from error


@composite("ImageDecoder")
def image_decoder(b: Tracer, data: Var, *, pixel_format: str = "RGB") -> Var:
    check_choice("pixel_format", pixel_format, ("RGB", "BGR", "Grayscale"))
    if find_spec("PIL") is None:
        raise ModelError("decoding images needs Pillow: pip install 'hybrid-executor[images]'")
    image = b.op.decode_image(data, mode="L" if pixel_format == "Grayscale" else "RGB")
    return flip(image, 2) if pixel_format == "BGR" else image
