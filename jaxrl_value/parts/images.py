"""Which axes of an observation are an image's height and width."""

from jaxrl_value.errors import InputError


def channel_axes(shape: tuple[int, ...], frame_stack: int = 1, axis: int | None = None) -> tuple[int, ...] | None:
    """The axes that hold an image's frames and channels. None if `shape` is no image, or does not tell.

    `axis` is where the user says that one frame has its channels.
    """
    stack = (0,) if frame_stack > 1 or len(shape) == 4 else ()
    frame = shape[len(stack) :]
    if axis is not None and (len(frame) != 3 or isinstance(axis, bool) or axis not in (0, 2, -1)):
        raise InputError(f"channel_axis is 0 or -1, for frames with three axes; got {axis!r} for the shape {frame}.")
    if len(frame) != 3:
        return stack if len(frame) == 2 else None
    axis = _channel_axis(*frame) if axis is None else axis % 3
    return None if axis is None else (*stack, len(stack) + axis)


def plain_channel_axes(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """For an image of which nothing is known: channels lie last, unless the first axis has at most four."""
    return (0,) if len(shape) == 3 and _few_channels_first(shape) else {2: (), 3: (2,), 4: (0, 3)}.get(len(shape))


def _few_channels_first(shape: tuple[int, ...]) -> bool:
    return shape[0] <= 4 and shape[0] < min(shape[1:])


def _channel_axis(first: int, middle: int, last: int) -> int | None:
    """Up to four are channels. Otherwise the sides are two that are equal, or else both the largest and most alike."""
    if _few_channels_first((first, middle, last)):
        return 0
    if last <= 4 or first == middle:
        return 2
    if middle == last:
        return 0
    smaller_first = first < last
    last_two_alike = max(middle / last, last / middle) < max(middle / first, first / middle)
    return None if smaller_first != last_two_alike or first == last else 0 if smaller_first else 2
