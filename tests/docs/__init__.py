"""The README and the docs, held to the product."""
