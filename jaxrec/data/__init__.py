"""From a file to packed batches: readers, named sources, filters, splits, the TFDS builder and packing."""
