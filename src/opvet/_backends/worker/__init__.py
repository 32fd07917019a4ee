"""The process that a backend runs in.

It is loaded by path into any Python from 3.9 that has NumPy and the runtime, so nothing in this
package imports the rest of opvet.
"""
