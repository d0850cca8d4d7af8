"""Compare runs, and render self-contained HTML pages from the Jinja templates in `templates/`."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np

from ..utils.files import write_text
from ..video.images import encode_jpeg

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"


def write_html_page(path: Path, template: str, **values: Any) -> None:
    """Render a template to a single HTML file, with all text escaped.

    A template embeds an RGB image with the filter `photo`, and a Matplotlib figure with the filter `plot`.

    Args:
        template: A file name in `TEMPLATE_DIRECTORY`.
        values: The template's variables. An undefined variable is an error.
    """
    import jinja2

    loader = jinja2.FileSystemLoader(TEMPLATE_DIRECTORY)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(photo=encode_image_uri, plot=encode_figure_uri)
    write_text(path, environment.get_template(template).render(values))


def encode_image_uri(image: np.ndarray) -> str:
    """Encode a uint8 RGB image `[H, W, 3]` as a JPEG data URI."""
    return "data:image/jpeg;base64," + base64.b64encode(encode_jpeg(image)).decode()


def encode_figure_uri(figure: Any) -> str:
    """Encode a Matplotlib figure as an SVG data URI. Text is not converted to paths, so the browser's fonts apply."""
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata=dict(Date=None))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
