"""What turns an image or a video into features for the decoder. Importing an encoder's module registers it."""

from zoo.encoders import grid, tiles  # noqa: F401
