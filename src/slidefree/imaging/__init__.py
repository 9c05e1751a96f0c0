"""Arrays and physical units: reading, writing, tissue, tiles and optics."""

from slidefree.imaging.image import Image
from slidefree.imaging.readers import ImageSource, image_id, open_image

__all__ = ["Image", "ImageSource", "image_id", "open_image"]
