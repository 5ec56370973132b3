"""What turns a picture or a sound into features for the decoder. Importing an encoder's module registers it."""

from zoo.encoders import grid, speech, tiles  # noqa: F401
