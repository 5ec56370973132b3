"""The few sizes that inputs are padded to. Every new shape is a new compilation."""

from zoo.layers.kernels.dispatch import on_cpu

# The last leaves room for 65,536 patches, the most by default, and for filling up their windows.
_PATCH_BUCKETS = (512, 1280, 2560, 4096, 6144, 12288, 24576, 73728)
_SHORTEST_PROMPT = 16
_FINER_FROM = 256
_SMALLEST_CACHE = 256
# Tokens of all rows together in one pass. Accelerators need many to amortise reading the experts.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 512, 4096
_SHORTEST_CHUNK = 64


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def length_bucket(tokens: int) -> int:
    """16, 32, ... 256, and then 384, 512, 768, 1024, ...: padding costs more as prompts grow."""
    power = max(power_of_two(tokens), _SHORTEST_PROMPT)
    between = power // 4 * 3
    return between if power > _FINER_FROM and tokens <= between else power


def capacity_bucket(tokens: int) -> int:
    return max(power_of_two(tokens), _SMALLEST_CACHE)


def patch_bucket(patches: int, multiple: int) -> int:
    """One of eight sizes up to the families' largest pictures, rounded up to whole windows or tokens."""
    size = next((size for size in _PATCH_BUCKETS if patches <= size), power_of_two(patches))
    return -(-size // multiple) * multiple


def default_chunk(batch: int) -> int:
    return max((_CPU_CHUNK if on_cpu() else _ACCELERATOR_CHUNK) // power_of_two(batch), _SHORTEST_CHUNK)


def chunk_sizes(length: int, chunk: int) -> list[int]:
    """Only the last can be shorter, or padded."""
    return [min(length_bucket(length - start), chunk) for start in range(0, length, chunk)]
