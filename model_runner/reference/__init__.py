"""The `torch` back end: plain, slow and obviously right. The other back ends are tested against it."""
