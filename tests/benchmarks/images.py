"""How far a tuned image lies from stock's."""


def image_error(image, expected):
    """Relative to the contrast of `expected`, which its brightness would hide."""
    return ((image - expected).norm() / (expected - expected.mean()).norm()).item()
