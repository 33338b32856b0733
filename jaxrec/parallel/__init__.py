"""The device mesh, processes, chunk sizes and the compilation cache."""
