"""What a picture may cost. Each limit is checked before the pixels are decoded."""

MAX_BYTES = 20 * 2**20  # of one file
MAX_PIXELS = 70_000_000  # a phone's 64 megapixels fit
MAX_PROMPT_PIXELS = 200_000_000  # and so do 16 photos of 12
MAX_ASPECT = 200  # Qwen's processor takes no more
LOW_DETAIL_SIDE = 512  # OpenAI's


class PictureError(ValueError):
    """What is wrong with one picture, worded to follow its name. It never quotes the picture's data."""


class TooManyPictures(ValueError):
    """A prompt has more pictures, or more pixels in all, than the model takes."""


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise PictureError(f"is larger than the limit of {MAX_BYTES >> 20} MiB. Save it smaller, or as a JPEG.")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise PictureError(f"has {width} x {height} pixels; the limit is {MAX_PIXELS:,}. Scale it down.")
    if not width or not height or max(width, height) > MAX_ASPECT * min(width, height):
        raise PictureError(
            f"has {width} x {height} pixels, and one side may be at most {MAX_ASPECT} times the other. Cut it in parts."
        )
