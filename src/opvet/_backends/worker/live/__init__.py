"""The side of `opvet watch` that lives in the watched program: it copies calls out, and judges nothing."""
