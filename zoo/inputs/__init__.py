"""The host side: media, chat templates, positions and padding."""
