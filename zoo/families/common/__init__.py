"""The config keys, tensor names and position rules that several families spell alike."""
