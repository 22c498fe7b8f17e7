"""Redraw docs/images from the examples: `python docs/make_images.py`."""

import io
import runpy
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).parent
EXAMPLES = [
    "basis_functions",
    "bias_and_variance",
    "circular_boundary",
    "claims_table",
    "gradient_descent",
    "insurance_pricing",
    "outliers",
]

plt.switch_backend("agg")
warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
for name in EXAMPLES:
    figure = runpy.run_path(str(DOCS.parent / "examples" / f"{name}.py"))["figure"]
    figure.savefig(picture := io.BytesIO(), dpi=90)
    Image.open(picture).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(
        DOCS / "images" / f"{name}.png", optimize=True
    )
