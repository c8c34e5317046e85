"""Which checkpoints a folder has, in what order. This needs no PyTorch, since the file system of fsspec uses it too."""
