"""Record sources, the image transform and prefetching. All of it is host work."""
